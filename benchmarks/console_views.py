"""How long the console's views take on a large recording.

A thousand requests of three questions are counted as a server would count them. SQL then copies those rows over 30
days, and tallies them with the server's own statements. The times are those of each view's work in the server.
"""

import argparse
import json
import random
import sqlite3
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from turnout.heads.recording import open_to_read
from turnout.server.console import browsing, totals
from turnout.server.console.overview import overview
from turnout.server.profiles import Profile
from turnout.server.recording.counting import count_batch
from turnout.server.recording.database import RecordingFile, open_to_write, transaction
from turnout.server.recording.tallies import DAY_S, tally
from turnout.server.watching.watch import Watch

ORIGINALS, DAYS = 1000, 30
NAMES = ["refund", "urgent", "angry"]
PROFILE = Profile(key="benchmark", name="benchmark", description="", promises={})


def write_originals(database: sqlite3.Connection) -> None:
    rng, questions = random.Random(0), {name: {"type": "noul", "instructions": f"Is it {name}?"} for name in NAMES}
    for number in range(ORIGINALS):
        state = {"message": "I was charged twice for my order. " * 3, "after_error": number == 0}
        verdicts = [{"x_accept": True}] * 4 + [{"x_accept": False, "x_reason": "below_threshold"}]
        ours = {name: {"type": "noul", "noul": 0.9} | rng.choice(verdicts) for name in NAMES}
        theirs = {name: {"type": "noul", "noul": float(rng.random() > 0.05)} for name in NAMES}
        columns = [{"state": state, "questions": questions}, ours, theirs, dict.fromkeys(NAMES, 1.0)]
        database.execute(
            """INSERT INTO requests (id, time, dialect, decider, request, answers, upstream_answers, chances)
               VALUES (?, 0, 'typesafe', ?, ?, ?, ?, ?)""",
            (str(number), PROFILE.key, *map(json.dumps, columns)),
        )
        if number % 100 == 0:
            database.execute("INSERT INTO outcomes VALUES (?, ?, 'true', 0, 'feedback')", (str(number), NAMES[0]))


def build(path: Path, count: int) -> None:
    RecordingFile(path, max_bytes=0).close()
    with closing(open_to_write(path, lock_timeout_s=1)) as database:
        write_originals(database)
        started = time.process_time()
        while count_batch(database):
            pass
        print(f"Counting takes {1e6 * (time.process_time() - started) / ORIGINALS:.0f} CPU microseconds a request.")
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -1000000")
        first_time, step_s = time.time() - DAYS * DAY_S, DAYS * DAY_S / count
        with transaction(database):
            database.execute("CREATE TEMP TABLE copies (shift INTEGER)")
            database.executemany("INSERT INTO copies VALUES (?)", [(n,) for n in range(ORIGINALS, count, ORIGINALS)])
            when = f"{first_time} + (position + shift) * {step_s}"
            copy_rows(database, "summaries", "position", position="position + shift", time=when)
            copy_rows(database, "verdicts", "position", position="position + shift", draw="abs(random()) >> 16")
            copy_rows(database, "requests", "rowid", id="id + shift")
            database.execute(f"UPDATE summaries SET time = {first_time} WHERE position <= {ORIGINALS}")
            for table in ("uncounted", "request_tallies", "question_tallies", "batch"):
                database.execute(f"DELETE FROM {table}")
            database.execute("INSERT INTO batch SELECT position, 0 FROM summaries")
            tally(database, sign=1)


def copy_rows(database: sqlite3.Connection, table: str, key: str, **changed: str) -> None:
    columns = [changed.get(name, name) for _, name, *_ in database.execute(f"PRAGMA table_info({table})")]
    database.execute(
        f"""INSERT INTO {table} SELECT {", ".join(columns)} FROM copies CROSS JOIN {table}
            WHERE {table}.{key} <= {ORIGINALS}"""
    )


def time_views(path: Path) -> None:
    chosen: dict[str, Any] = {"decider": PROFILE.key, "question": NAMES[0]}
    views: dict[str, Callable[[sqlite3.Connection], Any]] = {
        "overview": partial(overview, watch=Watch(None), served=[PROFILE], key=None),
        **{f"charts by the {period}": partial(totals.history, **chosen, period=period) for period in totals.PERIODS_S},
        **{view: partial(browsing.page, **chosen, view_name=view, before=1 << 62) for view in browsing.VIEWS},
        "one request": partial(browsing.detail, request_id="500", name=NAMES[0]),
    }
    for name, read in views.items():
        wall_ms, cpu_ms = [], []
        for _ in range(5):
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            with closing(open_to_read(path)) as database:
                to_json(read(database))
            wall_ms.append(1e3 * (time.perf_counter() - wall_start))
            cpu_ms.append(1e3 * (time.process_time() - cpu_start))
        print(f"{name:22} {statistics.median(cpu_ms):6.1f} ms of CPU, {max(wall_ms):6.1f} ms at worst")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the recording, which is built unless it is there")
    parser.add_argument("--requests", type=int, default=1_000_000)
    args = parser.parse_args()
    if not args.file.exists():
        build(args.file, args.requests)
    with closing(open_to_read(args.file)) as database:
        count = totals.request_totals(database, PROFILE.key)["requests"]
    print(f"{count:,} requests in {args.file.stat().st_size / (1 << 20):,.0f} MiB")
    time_views(args.file)


if __name__ == "__main__":
    main()

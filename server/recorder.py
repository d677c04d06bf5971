"""Writing the recording. One thread owns the file, so no request ever waits for the disk."""

import logging
import os
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import Field
from pydantic_core import to_json

from turnout.heads import recording
from turnout.heads.cases import Label, outcome_of
from turnout.heads.errors import BadRequest, TurnoutError
from turnout.heads.questions import Choice, Request, Schema
from turnout.server.errors import NotFound
from turnout.server.exchange import Exchange

log = logging.getLogger(__name__)

MAX_WAITING, MAX_WAITING_BYTES = 10_000, 64 << 20
REQUESTS_SHARE = 0.95  # Of the size cap. The rest is kept for the outcomes of what was recorded.


class Feedback(Schema):
    request_id: str = Field(description="The reply's x-request-id header, or the `id` in its body.")
    labels: dict[str, Label] = Field(min_length=1, description="By question, as in a case.")


class Recorder:
    """A full file is left as it is: what does not fit is counted, and nothing stored is ever removed."""

    def __init__(self, path: Path, max_gib: float, count: Callable[[str, int], None]) -> None:
        self.path, self._max_bytes, self._count = path, max_gib * (1 << 30), count
        self._lock = threading.Lock()  # Guards the three fields below.
        self._waiting: list[tuple[Any, ...]] = []
        self._waiting_bytes = 0
        self._lost = Counter[str]()  # Those that the file does not know of yet.
        self._warned: set[str] = set()
        self._thread = ThreadPoolExecutor(1, "turnout-recorder")
        self._thread.submit(self._open).result()

    def add(self, exchange: Exchange) -> None:
        call, ours = exchange.call, exchange.decision
        if call is None:
            return self.count_lost("unreadable")
        session = call.data.get("session_id")
        row = (
            *(exchange.id, exchange.upstream_id, time.time(), call.name, session if isinstance(session, str) else None),
            call.request.model_dump_json(include={"state", "questions"}, exclude_unset=True),
            *((ours.model, to_json(ours.answers).decode()) if ours else (None, None)),
            *((exchange.upstream_model, to_json(exchange.opinions).decode()) if exchange.opinions else (None, None)),
        )
        with self._lock:
            if fits := len(self._waiting) < MAX_WAITING and self._waiting_bytes < MAX_WAITING_BYTES:
                if not self._waiting:
                    self._thread.submit(self._write)
                self._waiting.append(row)
                self._waiting_bytes += _size(row)
        return None if fits else self.count_lost("queue_full")

    def add_feedback(self, feedback: Feedback) -> Future[None]:
        """Resolves once it is on the disk. It runs after the requests that were added before it."""
        return self._thread.submit(self._write_feedback, feedback)

    def count_lost(self, reason: str, count: int = 1) -> None:
        with self._lock:
            self._lost[reason] += count
        self._count(reason, count)
        if reason not in self._warned:
            self._warned.add(reason)
            log.warning("Some requests are not being recorded (%s). turnout_records_total counts them.", reason)

    def close(self) -> None:
        self._thread.submit(self._write)
        self._thread.submit(self._database.close)
        self._thread.shutdown()

    def _open(self) -> None:
        try:
            if not self.path.exists():  # SQLite gives its journal files the same mode.
                os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
            self._database = sqlite3.connect(self.path, timeout=30, isolation_level=None)
            with self._transaction():
                if not self._database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                    for statement in recording.TABLES:
                        self._database.execute(statement)
                recording.check_version(self._database, self.path)
            for path in (self.path, *self.path.parent.glob(f"{self.path.name}-[ws][ah][lm]")):
                path.chmod(0o600)
            # What is committed then survives a kill, and a reader never blocks the server.
            self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        except (OSError, sqlite3.Error) as error:
            raise TurnoutError(f"Cannot record to {self.path}: {error}.") from None

    def _write(self) -> None:
        with self._lock:
            rows, lost = self._waiting, self._lost
            self._waiting, self._waiting_bytes, self._lost = [], 0, Counter()
        try:
            with self._transaction():
                kept = 0
                for row in rows:
                    if self._used_bytes() + _size(row) <= REQUESTS_SHARE * self._max_bytes:
                        self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
                        kept += 1
                self._database.executemany(
                    "INSERT INTO lost VALUES (?, ?) ON CONFLICT (reason) DO UPDATE SET count = count + excluded.count",
                    lost.items(),
                )
        except sqlite3.Error:
            with self._lock:
                self._lost += lost
            self.count_lost("write_failed", len(rows))
            return
        self._count("written", kept)
        if kept < len(rows):
            self.count_lost("file_full", len(rows) - kept)

    def _write_feedback(self, feedback: Feedback) -> None:
        try:
            with self._transaction():
                query = "SELECT id, request FROM requests WHERE id = :id OR upstream_id = :id"
                if not (found := self._database.execute(query, {"id": feedback.request_id}).fetchone()):
                    raise NotFound(f"No request with the id {feedback.request_id[:80]!r} is in the recording.")
                if self._used_bytes() >= self._max_bytes:
                    raise TurnoutError("The recording is full, so this outcome was not stored.")
                outcomes = _outcomes(Request.model_validate_json(found[1]), feedback.labels)
                rows = [(found[0], name, label, time.time()) for name, label in outcomes.items()]
                self._database.executemany("INSERT OR REPLACE INTO outcomes VALUES (?, ?, ?, ?)", rows)
        except sqlite3.Error as error:
            raise TurnoutError(f"This outcome was not stored: {error}. Retry.") from None

    def _used_bytes(self) -> int:
        return self._database.execute(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        ).fetchone()[0]

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._database.execute("BEGIN IMMEDIATE")
        with self._database:
            yield


def _size(row: tuple[Any, ...]) -> int:
    return sum(len(value.encode()) for value in row if isinstance(value, str))


def _outcomes(request: Request, labels: Mapping[str, Label]) -> dict[str, str | None]:
    outcomes = {}
    for name, label in labels.items():
        if (question := request.questions.get(name)) is None:
            raise BadRequest(f"labels: that request has no question named {name[:80]!r}.")
        outcomes[name] = outcome_of(question, label)
        if outcomes[name] is None and not (label is None and isinstance(question, Choice)):
            raise BadRequest(f"labels: {str(label)[:80]!r} is not one of the outcomes of {name[:80]!r}.")
    return outcomes

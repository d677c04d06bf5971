"""Counting what was recorded: a summary of each request, a verdict on each of its questions, and their tallies.

It follows behind the recorder, from a queue in the file itself. So no reply waits for it, a kill loses no count,
replicas share the work, and an older recording is counted like any backlog. A request that changes, as when its
outcome arrives, is taken out of the tallies and put in again.
"""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import from_json

from turnout.heads.questions import Answer, MalformedAnswer, Question
from turnout.server.recording.database import transaction
from turnout.server.recording.tallies import tally
from turnout.server.verdicts import ACCEPTED, CLEARED, Verdict, verdicts_of

BATCH_REQUESTS = 200
BATCH_CHARACTERS = 4 << 20
IDLE_PAUSE_S = 0.25
REST_PER_SECOND_OF_WORK = 3  # A backlog gets a quarter of one core, since decisions share Python's lock with it.
MAX_TOPICS = 100  # For one decider. Callers choose the names of questions, so there could be no end of them.
MAX_TOPIC_CHARACTERS = 200
OTHER_QUESTIONS = "(other questions)"
EARLIER = "earlier:"  # With a model's name, it stands for the decider in rows from before format 3.

QUESTIONS: TypeAdapter[dict[str, Question]] = TypeAdapter(dict[str, Question])

# The newest come first, so that a long backlog does not hold up today's figures. States stay in the file.
NEXT_BATCH = f"""
    SELECT change, position, id, time, coalesce(decider, '{EARLIER}' || coalesce(model, '')) AS decider,
           json_extract(request, '$.questions') AS questions, length(request) AS characters,
           json_type(request, '$.state.after_error') IS 'true' AS after_error,
           answers, upstream_answers, upstream_tokens, chances, calibrated_as
    FROM uncounted JOIN requests ON requests.rowid = position ORDER BY change DESC LIMIT {BATCH_REQUESTS}"""
OUTCOMES = "SELECT question, label, source FROM outcomes WHERE request_id = ?"
# A batch is made ready in these, so that the file is locked only for a few statements that run without Python.
STAGING_TABLES = """
    CREATE TEMP TABLE IF NOT EXISTS batch (position INTEGER PRIMARY KEY, change INTEGER);
    CREATE TEMP TABLE IF NOT EXISTS new_summaries AS SELECT * FROM summaries LIMIT 0;
    CREATE TEMP TABLE IF NOT EXISTS new_verdicts AS SELECT * FROM verdicts LIMIT 0;
    DELETE FROM batch; DELETE FROM new_summaries; DELETE FROM new_verdicts"""
IN_BATCH = "position IN (SELECT position FROM batch)"


class SummaryRow(NamedTuple):
    position: int
    decider: str
    time: float
    all_accepted: bool  # In fallback mode, only an audit would have taken it upstream.
    saved: bool  # It was answered with no call to the upstream.
    characters: int
    metered_tokens: int  # What the upstream charged for it, if it was sent whole. Otherwise 0.


class VerdictRow(NamedTuple):
    position: int
    name: str  # As the caller had it.
    topic: int  # The decider and the question, by the name that it was calibrated under.
    draw: int  # The request's place in the fair sample. It depends on nothing but its random id.
    after_error: bool
    reason: str
    blocks_alone: bool  # Every other question of its request was accepted.
    ours: str | None
    theirs: str | None
    chance: float  # Of going upstream.
    truth: str | None  # Also None if no option is right, but then there is a `label_source`.
    label_source: str | None
    # Whether the two count as the same answer. Equal ones always do, and rows from before format 4 do not say so.
    ours_near_theirs: bool
    ours_near_truth: bool
    theirs_near_truth: bool


def count_backlog(database: sqlite3.Connection) -> float:
    """Count one batch. Returns the seconds to wait before the next."""
    started = time.thread_time()
    more_is_waiting = count_batch(database)
    return REST_PER_SECOND_OF_WORK * (time.thread_time() - started) if more_is_waiting else IDLE_PAUSE_S


def count_batch(database: sqlite3.Connection) -> bool:
    """Returns whether the batch was a full one."""
    rows, is_full = _next_batch(database)
    if not rows:
        return False
    topics = Topics(database)
    questions_by_text = {text: QUESTIONS.validate_json(text) for text in {row["questions"] for row in rows}}
    summaries: list[SummaryRow] = []
    verdict_rows: list[VerdictRow] = []
    for row in rows:
        questions = questions_by_text[row["questions"]]
        opinions = sound_opinions(questions, from_json(row["upstream_answers"] or "{}"))
        verdicts = verdicts_of(questions, from_json(row["answers"] or "{}"), opinions)
        summaries.append(_summary(row, verdicts))
        verdict_rows += _verdict_rows(database, row, questions, verdicts, topics)

    database.executescript(STAGING_TABLES)
    with transaction(database, "DEFERRED"):  # It writes only to temporary tables, so it does not lock the file.
        _stage(database, "batch", [(row["position"], row["change"]) for row in rows])
        _stage(database, "new_summaries", summaries)
        _stage(database, "new_verdicts", verdict_rows)
    with transaction(database):
        # Meanwhile a request may have changed again, or another replica may have counted it.
        database.execute("DELETE FROM batch WHERE NOT EXISTS (SELECT 1 FROM uncounted WHERE change = batch.change)")
        tally(database, sign=-1)
        database.execute(f"INSERT OR REPLACE INTO summaries SELECT * FROM new_summaries WHERE {IN_BATCH}")
        database.execute(f"INSERT OR REPLACE INTO verdicts SELECT * FROM new_verdicts WHERE {IN_BATCH}")
        tally(database, sign=1)
        database.execute(f"DELETE FROM uncounted WHERE {IN_BATCH}")
    return is_full


def sound_opinions(questions: dict[str, Question], upstream_answers: dict[str, Answer]) -> dict[str, Answer]:
    """Version 1 let some malformed answers in."""
    opinions = {}
    for name, answer in upstream_answers.items():
        with suppress(MalformedAnswer):
            if opinion := questions[name].read_opinion(answer):
                opinions[name] = opinion
    return opinions


class Topics:
    """The ids of each decider's questions. A new one is added when it is first asked for."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._ids_by_decider: dict[str, dict[str, int]] = {}

    def id_of(self, decider: str, question: str, is_calibrated: bool) -> int:
        if decider not in self._ids_by_decider:
            self._read(decider)
        known, question = self._ids_by_decider[decider], question[:MAX_TOPIC_CHARACTERS]
        if question not in known and len(known) >= MAX_TOPICS and not is_calibrated:
            question = OTHER_QUESTIONS
        if question not in known:
            self._database.execute("INSERT OR IGNORE INTO topics VALUES (NULL, ?, ?)", (decider, question))
            self._read(decider)
        return self._ids_by_decider[decider][question]

    def _read(self, decider: str) -> None:
        rows = self._database.execute("SELECT question, id FROM topics WHERE decider = ?", (decider,))
        self._ids_by_decider[decider] = dict(rows)


def _next_batch(database: sqlite3.Connection) -> tuple[list[sqlite3.Row], bool]:
    cursor = database.cursor()
    cursor.row_factory = sqlite3.Row
    rows, characters = [], 0
    for row in cursor.execute(NEXT_BATCH):
        rows.append(row)
        characters += row["characters"]
        if characters > BATCH_CHARACTERS:
            break
    cursor.close()
    return rows, len(rows) == BATCH_REQUESTS or characters > BATCH_CHARACTERS


def _summary(row: sqlite3.Row, verdicts: dict[str, Verdict]) -> SummaryRow:
    all_accepted = all(verdict.reason == ACCEPTED for verdict in verdicts.values())
    had_no_upstream = row["chances"] == "{}"
    had_to_go_upstream = 1 in from_json(row["chances"] or "{}").values()
    stayed_here = all_accepted and not had_to_go_upstream and not row["upstream_answers"]
    went_whole = all(verdict.theirs is not None for verdict in verdicts.values())
    return SummaryRow(
        position=row["position"],
        decider=row["decider"],
        time=row["time"],
        all_accepted=all_accepted,
        saved=had_no_upstream or stayed_here,
        characters=row["characters"],
        metered_tokens=(row["upstream_tokens"] or 0) if went_whole else 0,
    )


def _verdict_rows(
    database: sqlite3.Connection,
    row: sqlite3.Row,
    questions: dict[str, Question],
    verdicts: dict[str, Verdict],
    topics: Topics,
) -> Iterator[VerdictRow]:
    outcomes = {name: (label, source) for name, label, source in database.execute(OUTCOMES, (row["id"],))}
    chances, calibrated_as = from_json(row["chances"] or "{}"), from_json(row["calibrated_as"] or "{}")
    deferred = [name for name, verdict in verdicts.items() if verdict.reason != ACCEPTED]
    draw = int.from_bytes(blake2b(row["id"].encode(), digest_size=6).digest())
    for name, verdict in verdicts.items():
        truth, label_source = outcomes.get(name, (None, None))
        # A name that clears a threshold is the calibration's own, if the row is new enough to say what that was.
        is_calibrated = verdict.reason in CLEARED and not row["decider"].startswith(EARLIER)
        yield VerdictRow(
            position=row["position"],
            name=name,
            topic=topics.id_of(row["decider"], calibrated_as.get(name, name), is_calibrated),
            draw=draw,
            after_error=row["after_error"],
            reason=verdict.reason,
            blocks_alone=deferred == [name],
            ours=verdict.ours,
            theirs=verdict.theirs,
            chance=chances.get(name, 1.0),
            truth=truth,
            label_source=label_source,
            ours_near_theirs=verdict.are_near,
            ours_near_truth=truth is not None and questions[name].agree(verdict.ours, truth),
            theirs_near_truth=truth is not None and questions[name].agree(verdict.theirs, truth),
        )


def _stage(database: sqlite3.Connection, table: str, rows: list[Any]) -> None:
    database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)

"""Writing the recording. One thread owns the file, so the event loop never waits for the disk."""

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

from pydantic import Field

from turnout.heads import recording
from turnout.heads.cases import Label
from turnout.heads.errors import BadRequest, TurnoutError
from turnout.heads.masking.requests import find_masked_name
from turnout.heads.questions import Request, Schema
from turnout.server.errors import NotFound
from turnout.server.exchange import Exchange
from turnout.server.recording.records import Columns, Record

log = logging.getLogger(__name__)

MAX_WAITING, MAX_WAITING_BYTES = 10_000, 64 << 20
REQUESTS_SHARE = 0.95  # Of the size cap. The rest is kept for the outcomes of what was recorded.
LATE_ANSWERS_LOST = "late_answers_lost"  # Only a metric: the file's own counts are of whole requests.

ADD_REQUEST = """
    INSERT INTO requests (id, upstream_id, time, dialect, session, request, model, answers, upstream_model,
                          upstream_answers, chances, masked)
    VALUES (:id, :upstream_id, :time, :dialect, :session, :request, :model, :answers, :upstream_model,
            :upstream_answers, :chances, 1)"""
ADD_LATE_ANSWERS = """
    UPDATE requests SET model = :model, answers = :answers, upstream_id = :upstream_id,
                        upstream_model = :upstream_model, upstream_answers = :upstream_answers
    WHERE id = :id"""
ADD_LOST = "INSERT INTO lost VALUES (?, ?) ON CONFLICT (reason) DO UPDATE SET count = count + excluded.count"


class Feedback(Schema):
    request_id: str = Field(description="The reply's x-request-id header, or the `id` in its body.")
    labels: dict[str, Label] = Field(min_length=1, description="By question, as in a case.")


class Recorder:
    """A full file is left as it is: what does not fit is counted, and nothing stored is ever removed."""

    def __init__(self, path: Path, max_gib: float, count: Callable[[str, int], None]) -> None:
        self.path, self._max_bytes, self._count = path, max_gib * (1 << 30), count
        self._lock = threading.Lock()  # Guards the four fields below.
        self._waiting: list[Record] = []
        self._waiting_bytes = 0
        self._next_write: Future[None] | None = None  # The one that will take what is waiting.
        self._lost = Counter[str]()  # Those that the file does not know of yet.
        self._warned: set[str] = set()
        self._thread = ThreadPoolExecutor(1, "turnout-recorder")
        self._thread.submit(self._open).result()

    def add(self, exchange: Exchange, chances: Mapping[str, float]) -> Future[None] | None:
        """A request, with the answers that it has so far, and each question's chance of going upstream.

        The future resolves once the write is over. There is none if the request is lost at once.
        """
        written = None
        if exchange.call is None:
            self.count_lost("unreadable")
        elif not (written := self._queue(Record.of_request(exchange, exchange.call, chances))):
            self.count_lost("queue_full")
        return written

    def add_late_answers(self, exchange: Exchange) -> None:
        """Our answers in shadow mode, or an audit's: they come when the request has long been added."""
        if exchange.call and not self._queue(Record.of_late_answers(exchange, exchange.call)):
            self._count(LATE_ANSWERS_LOST, 1)

    def add_feedback(self, feedback: Feedback) -> Future[None]:
        """Resolves once it is on the disk. It runs after the requests that were added before it."""
        return self._thread.submit(self._write_feedback, feedback)

    def count_lost(self, reason: str) -> None:
        with self._lock:
            self._lost[reason] += 1
        self._count(reason, 1)
        if reason not in self._warned:
            self._warned.add(reason)
            log.warning("Some requests are not being recorded (%s). turnout_records_total counts them.", reason)

    def close(self) -> None:
        self._thread.submit(self._write)
        self._thread.submit(self._database.close)
        self._thread.shutdown()

    def _queue(self, record: Record) -> Future[None] | None:
        with self._lock:
            if len(self._waiting) >= MAX_WAITING or self._waiting_bytes >= MAX_WAITING_BYTES:
                return None
            if not self._waiting:
                self._next_write = self._thread.submit(self._write)
            self._waiting.append(record)
            self._waiting_bytes += record.size_bytes
            return self._next_write

    def _open(self) -> None:
        try:
            if not self.path.exists():  # SQLite gives its journal files the same mode.
                os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
            self._database = sqlite3.connect(self.path, timeout=30, isolation_level=None)
            with self._transaction():
                found_version = recording.migrate(self._database, self.path)
            if found_version == 1:
                log.warning(
                    "Upgraded %s to format version %d. Secrets are masked in new requests, but those that it already "
                    "holds stay as they were sent. Import it and record to a new file to be rid of them.",
                    self.path,
                    recording.FORMAT_VERSION,
                )
            for path in (self.path, *self.path.parent.glob(f"{self.path.name}-[ws][ah][lm]")):
                path.chmod(0o600)
            # What is committed then survives a kill, and a reader never blocks the server.
            self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        except (OSError, sqlite3.Error) as error:
            raise TurnoutError(f"Cannot record to {self.path}: {error}.") from None

    def _write(self) -> None:
        with self._lock:
            records, lost = self._waiting, self._lost
            self._waiting, self._waiting_bytes, self._lost = [], 0, Counter()
        try:
            rows = [record.masked() for record in records]  # Ahead of the transaction, which other replicas wait for.
            with self._transaction():
                results = ["written" if self._store(*pair) else "file_full" for pair in zip(records, rows, strict=True)]
                self._database.executemany(ADD_LOST, lost.items())
        except Exception as error:
            if not isinstance(error, sqlite3.Error):
                log.exception("Writing to the recording failed")
            with self._lock:
                self._lost += lost
            results = ["write_failed"] * len(records)
        for record, result in zip(records, results, strict=True):
            self._count_result(record, result)

    def _store(self, record: Record, row: Columns) -> bool:
        """False if the file has no room for it."""
        if self._used_bytes() + record.size_bytes > REQUESTS_SHARE * self._max_bytes:
            return False
        self._database.execute(ADD_REQUEST if record.is_new else ADD_LATE_ANSWERS, row)
        return True

    def _count_result(self, record: Record, result: str) -> None:
        if record.is_new and result == "written":
            self._count(result, 1)
        elif record.is_new:
            self.count_lost(result)
        elif result != "written":
            self._count(LATE_ANSWERS_LOST, 1)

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


def _outcomes(request: Request, labels: Mapping[str, Label]) -> dict[str, str | None]:
    """Feedback has the caller's names for questions and options, and the recorded request has them masked."""
    outcomes = {}
    for name, label in labels.items():
        if (recorded_name := find_masked_name(name, request.questions)) is None:
            raise BadRequest(f"labels: that request has no question named {name[:80]!r}.")
        question = request.questions[recorded_name]
        outcome = question.outcome_of(label)
        if outcome is None and question.has_options and isinstance(label, str):
            outcome = find_masked_name(label, question.outcomes)
        says_none_is_right = label is None and question.has_options
        if outcome is None and not says_none_is_right:
            raise BadRequest(f"labels: {str(label)[:80]!r} is not one of the outcomes of {name[:80]!r}.")
        outcomes[recorded_name] = outcome
    return outcomes

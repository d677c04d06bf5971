"""A recording's SQLite file, open for writing. `heads/recording.py` has its tables."""

import logging
import os
import sqlite3
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from turnout.heads import recording
from turnout.heads.errors import TurnoutError
from turnout.heads.questions import Request
from turnout.server.errors import NotFound
from turnout.server.recording.feedback import Feedback, recorded_outcomes
from turnout.server.recording.images import ImagesToStore, add_images
from turnout.server.recording.pending import Columns, PendingWrite

log = logging.getLogger(__name__)

OWNER_ONLY = 0o600
REQUESTS_SHARE = 0.95  # Of the size cap. The rest is kept for the outcomes of what was recorded.

ADD_REQUEST = """
    INSERT INTO requests (id, upstream_id, time, dialect, session, request, model, answers, upstream_model,
                          upstream_answers, chances, masked, decider, calibrated_as, upstream_tokens, agent_state,
                          images)
    VALUES (:id, :upstream_id, :time, :dialect, :session, :request, :model, :answers, :upstream_model,
            :upstream_answers, :chances, 1, :decider, :calibrated_as, :upstream_tokens, :agent_state, :images)"""
ADD_LATE_ANSWERS = """
    UPDATE requests SET model = :model, answers = :answers, upstream_id = :upstream_id,
                        upstream_model = :upstream_model, upstream_answers = :upstream_answers,
                        decider = :decider, calibrated_as = :calibrated_as, upstream_tokens = :upstream_tokens
    WHERE id = :id"""
ADD_LOST = "INSERT INTO lost VALUES (?, ?) ON CONFLICT (reason) DO UPDATE SET count = count + excluded.count"
ADD_DECIDER = "INSERT OR REPLACE INTO deciders VALUES (?, ?)"
# Correcting a fair label from another view leaves it a fair one, or corrections would thin the sample of hard cases.
ADD_OUTCOME = """
    INSERT OR REPLACE INTO outcomes VALUES (:id, :question, :label, :time, coalesce(
        (SELECT source FROM outcomes WHERE request_id = :id AND question = :question AND :source = 'picked'),
        :source))"""
FIND_REQUEST = "SELECT id, request FROM requests WHERE id = :id OR upstream_id = :id"
USED_BYTES = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"


class RecordingFile:
    """Only the thread that opened it may use it. Nothing stored is ever removed, even when the file is full."""

    def __init__(self, path: Path, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self._deciders_written: set[str] = set()
        try:
            self._open(path)
        except (OSError, sqlite3.Error) as error:
            raise TurnoutError(f"Cannot record to {path}: {error}. Choose another file for --record.") from None

    def write(self, writes: Sequence[PendingWrite], lost_by_reason: Mapping[str, int]) -> list[str]:
        """In one transaction. The result for each write is "written", "unreadable" or "file_full"."""
        rows = [write.masked_columns() for write in writes]  # Ahead of the transaction, which other replicas wait for.
        images = [ImagesToStore.of(write) for write in writes]
        profiles = {write.profile.key: write.profile for write in writes if write.profile}
        with transaction(self._database):
            results = [self._write_one(*each) for each in zip(writes, rows, images, strict=True)]
            self._database.executemany(ADD_LOST, lost_by_reason.items())
            for key in profiles.keys() - self._deciders_written:
                self._database.execute(ADD_DECIDER, (key, profiles[key].model_dump_json()))
        self._deciders_written |= profiles.keys()
        return results

    def _write_one(self, write: PendingWrite, row: Columns, images: ImagesToStore | None) -> str:
        if images is None:
            return "unreadable"
        new_files = images.missing_from(self._database)
        size_bytes = write.size_bytes + sum(len(file.data) for file in new_files.values())
        if self._used_bytes() + size_bytes > REQUESTS_SHARE * self._max_bytes:
            return "file_full"
        add_images(self._database, new_files)
        self._database.execute(ADD_REQUEST if write.is_new else ADD_LATE_ANSWERS, row | {"images": images.column})
        return "written"

    def write_feedback(self, feedback: Feedback, source: recording.LabelSource) -> None:
        try:
            with transaction(self._database):
                found = self._database.execute(FIND_REQUEST, {"id": feedback.request_id}).fetchone()
                if not found:
                    raise NotFound(f"No request with the id {feedback.request_id[:80]!r} is in the recording.")
                if self._used_bytes() >= self._max_bytes:
                    raise TurnoutError("The recording is full, so this outcome was not stored. Raise --record-gib.")
                request_id, request_json = found
                outcomes = recorded_outcomes(Request.model_validate_json(request_json), feedback.labels)
                shared = {"id": request_id, "time": time.time(), "source": source.value}
                rows = [shared | {"question": name, "label": outcome} for name, outcome in outcomes.items()]
                self._database.executemany(ADD_OUTCOME, rows)
        except sqlite3.Error as error:
            raise TurnoutError(f"This outcome was not stored: {error}. Retry.") from None

    def close(self) -> None:
        self._database.close()

    def _open(self, path: Path) -> None:
        if not path.exists():  # SQLite gives its journal files the same mode.
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, OWNER_ONLY))
        self._database = open_to_write(path, lock_timeout_s=30)
        with transaction(self._database):
            found_version = recording.migrate(self._database, path)
        if found_version == 1:
            log.warning(
                "Upgraded %s to format version %d. Secrets are masked in new requests, but those that it already "
                "holds stay as they were sent. Import it and record to a new file to be rid of them.",
                path,
                recording.FORMAT_VERSION,
            )
        for file in (path, Path(f"{path}-wal"), Path(f"{path}-shm")):
            if file.exists():
                file.chmod(OWNER_ONLY)
        self._database.execute("PRAGMA journal_mode = WAL")  # So that a reader never blocks the server.

    def _used_bytes(self) -> int:
        [used] = self._database.execute(USED_BYTES).fetchone()
        return used


def open_to_write(path: Path, lock_timeout_s: float) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=lock_timeout_s, isolation_level=None)
    # What is committed survives a kill. No text of a caller's may go to a temporary file.
    database.executescript("PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY")
    return database


@contextmanager
def transaction(database: sqlite3.Connection, kind: str = "IMMEDIATE") -> Iterator[None]:
    database.execute(f"BEGIN {kind}")
    with database:
        yield

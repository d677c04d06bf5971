"""The queue in front of a recording. One thread owns the file, so the event loop never waits for the disk."""

import asyncio
import logging
import sqlite3
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from turnout.heads.recording import LabelSource
from turnout.server.exchange import Exchange
from turnout.server.recording.counting import count_backlog
from turnout.server.recording.database import RecordingFile
from turnout.server.recording.feedback import Feedback
from turnout.server.recording.pending import PendingWrite
from turnout.server.recording.periodic import PeriodicWork

log = logging.getLogger(__name__)

MAX_WAITING_WRITES = 10_000
MAX_WAITING_BYTES = 64 << 20
MAX_REPLY_WAIT_S = 1.0
LATE_ANSWERS_LOST = "late_answers_lost"  # Only a metric: the file's own counts are of whole requests.
# The keys are stored in the file, and are labels of a metric.
WHY_LOST = {
    "unreadable": "this server cannot read them, as with audio, or an image that is a link or is too large",
    "queue_full": "they arrive faster than the disk takes them",
    "file_full": "the file has reached the size that --record-gib allows",
    "write_failed": "writing to the file failed; check that the disk has room",
}


class Recorder:
    """A request that cannot be recorded is still answered. It is counted as lost, in the file and in the metrics."""

    def __init__(self, path: Path, max_gib: float, count_result: Callable[[str, int], None]) -> None:
        self._count_result = count_result
        self._lock = threading.Lock()  # Guards the four fields below.
        self._waiting: list[PendingWrite] = []
        self._waiting_bytes = 0
        self._next_flush: Future[None] | None = None  # The one that will write what is waiting.
        self._lost_since_write = Counter[str]()  # By reason.

        self._reasons_logged: set[str] = set()
        self._overdue_flush: Future[None] | None = None
        self._thread = ThreadPoolExecutor(1, "turnout-recorder")
        self._file = self._thread.submit(RecordingFile, path, max_gib * (1 << 30)).result()
        self._counting = PeriodicWork(
            path, count_backlog, "turnout-counting", "The console's figures are falling behind"
        )

    def add(self, exchange: Exchange, chances: Mapping[str, float]) -> Future[None] | None:
        """A request, with the answers that it has so far, and each question's chance of going upstream.

        The future resolves once the write is over. There is none if the request is lost at once.
        """
        if exchange.call is None:
            self._count_lost("unreadable")
            return None
        written = self._queue(PendingWrite.of_request(exchange, exchange.call, chances))
        if written is None:
            self._count_lost("queue_full")
        return written

    async def wait_briefly_for(self, written: Future[None] | None) -> None:
        """Hold a reply back until its request is on the disk, so that no kill loses an answer that was paid for.

        Once a write is overdue, no reply waits until the disk has caught up.
        """
        disk_is_stalled = self._overdue_flush and not self._overdue_flush.done()
        if written is None or disk_is_stalled:
            return
        await asyncio.wait([asyncio.wrap_future(written)], timeout=MAX_REPLY_WAIT_S)
        if not written.done():
            self._overdue_flush = written

    def add_late_answers(self, exchange: Exchange) -> None:
        """The local answers in shadow mode, or an audit's: they come after the request has been added."""
        if exchange.call and not self._queue(PendingWrite.of_late_answers(exchange, exchange.call)):
            self._count_result(LATE_ANSWERS_LOST, 1)

    def add_feedback(self, feedback: Feedback, source: LabelSource = LabelSource.FEEDBACK) -> Future[None]:
        """Resolves once it is on the disk. It runs after the requests that were added before it."""
        return self._thread.submit(self._file.write_feedback, feedback, source)

    def close(self) -> None:
        self._thread.submit(self._flush)
        self._thread.submit(self._file.close)
        self._thread.shutdown()
        self._counting.close()

    def _queue(self, write: PendingWrite) -> Future[None] | None:
        """None if the queue is full."""
        with self._lock:
            if len(self._waiting) >= MAX_WAITING_WRITES or self._waiting_bytes >= MAX_WAITING_BYTES:
                return None
            if not self._waiting:
                self._next_flush = self._thread.submit(self._flush)
            self._waiting.append(write)
            self._waiting_bytes += write.held_bytes
            return self._next_flush

    def _flush(self) -> None:
        with self._lock:
            writes, self._waiting, self._waiting_bytes = self._waiting, [], 0
        # A request with images has a transaction to itself. So only one request's files are made ready at a time,
        # and a photo that does not fit on the disk takes no other request with it.
        together: list[PendingWrite] = []
        for write in writes:
            if write.has_images_to_store:
                self._write(together)
                self._write([write])
                together = []
            else:
                together.append(write)
        self._write(together)

    def _write(self, writes: list[PendingWrite]) -> None:
        """In one transaction, which also stores the counts of the requests that were lost since the last."""
        with self._lock:
            lost, self._lost_since_write = self._lost_since_write, Counter()
        if not writes and not lost:
            return
        try:
            results = self._file.write(writes, lost)
        except Exception as error:
            if not isinstance(error, sqlite3.Error):
                log.exception("Writing to the recording failed")
            with self._lock:
                self._lost_since_write += lost
            results = ["write_failed" for _ in writes]
        for write, result in zip(writes, results, strict=True):
            if write.is_new and result == "written":
                self._count_result(result, 1)
            elif write.is_new:
                self._count_lost(result)
            elif result != "written":
                self._count_result(LATE_ANSWERS_LOST, 1)

    def _count_lost(self, reason: str) -> None:
        with self._lock:
            self._lost_since_write[reason] += 1
        self._count_result(reason, 1)
        if reason not in self._reasons_logged:
            self._reasons_logged.add(reason)
            log.warning(
                "Some requests are not being recorded: %s. At /metrics, turnout_records_total counts them as %s.",
                WHY_LOST[reason],
                reason,
            )

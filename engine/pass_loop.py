"""An engine that runs the model itself: one thread owns the device, and turns waiting jobs into passes.

`submit` takes what it can from the result cache, and hands the rest to that thread. The thread starts a pass, and when
that ends, answers the jobs that are finished. A subclass says which jobs share a pass, and how one is run.
"""

import logging
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

import torch
from torch import Tensor

from turnout.engine.admissions import CLOSED, CRASHED
from turnout.engine.bookkeeping import Bookkeeping, Submission
from turnout.engine.futures import fail
from turnout.engine.interface import Variant
from turnout.engine.models.weights import use_device
from turnout.heads.errors import OutOfMemory, TurnoutError
from turnout.heads.segments import Segment

log = logging.getLogger(__name__)
T = TypeVar("T")
Started = TypeVar("Started")  # A subclass's record of a pass that has begun, and whose outputs are not yet collected.
# For one layer of a pass. A whole pass of a large model may take minutes on a CPU, and still be on its way.
PATIENCE_S = 60
POLL_S = 1  # How often a failing device is tried again, and a closing engine looked at.


class PassLoop(Bookkeeping, Generic[Started]):
    """A subclass starts `_thread` once it is ready. Only that thread calls the abstract methods."""

    def __init__(self, device: torch.device, *, result_bytes: int, max_queue: int) -> None:
        super().__init__(result_bytes=result_bytes, max_queue=max_queue, patience_s=PATIENCE_S)
        self._device = device
        self._changed = threading.Condition()  # Guards `_arrived` and `_closed`.
        self._arrived: list[Submission] = []
        self._variant_to_probe: Variant | None = None  # Set from a job's failure until a pass succeeds.
        self._thread = threading.Thread(target=self._serve, name="turnout-engine", daemon=True)

    def submit(self, variant: Variant, segments: Sequence[Segment], finish: Callable[[list[Tensor]], T]) -> Future[T]:
        submission = self._look_up(variant, segments, finish)
        with self._changed:
            self._admissions.admit(submission.future)
            self._arrived.append(submission)
            self._changed.notify()
        return submission.future

    def close(self) -> None:
        """Stop after the current pass, and fail what still waits. A pass that is stuck is left behind."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            while self._thread.is_alive() and not self._watchdog.stuck:
                self._thread.join(POLL_S)
        self._admissions.close(CLOSED)

    @abstractmethod
    def _admit(self, submissions: list[Submission]) -> None:
        """Queue these, each of which has something to compute. It is called before each pass, even with none."""

    @abstractmethod
    def _has_queue(self) -> bool:
        """Whether any job that was admitted may still need a pass."""

    @abstractmethod
    def _overlaps(self) -> bool:
        """Whether a pass may be started before the one ahead of it is finished."""

    @abstractmethod
    def _start_pass(self) -> Started | None:
        """None if no job can run now, or if the pass has failed already."""

    @abstractmethod
    def _finish_pass(self, started: Started) -> None:
        """Wait for its outputs, and answer the jobs that it completes."""

    @abstractmethod
    def _run_one_token(self, variant: Variant) -> Tensor:
        """The outputs of the smallest pass."""

    def _has_crashed(self) -> bool:
        return not self._thread.is_alive()

    @torch.inference_mode()
    def _serve(self) -> None:
        reason = CLOSED
        try:
            use_device(self._device)
            current: Started | None = None
            while self._take_arrivals(may_sleep=current is None):
                # Where the device allows it, the next pass is queued before this one's answers are worked out.
                following = self._start_pass() if current is None or self._overlaps() else None
                if current:
                    self._finish_pass(current)
                    self._watchdog.note_progress()
                current = following
                if self._variant_to_probe and current is None:
                    self._probe_device(self._variant_to_probe)
        except BaseException:
            log.exception("The engine has stopped")
            reason = CRASHED
        finally:
            self._closed = True
            self._admissions.close(reason)

    def _take_arrivals(self, may_sleep: bool) -> bool:
        """Queue the new jobs, after sleeping until one comes if there is no work. False once closed."""
        with self._changed:
            if may_sleep and not self._has_queue():
                self._watchdog.note_idle()
                self._changed.wait_for(lambda: self._arrived or self._closed, POLL_S if self._failing else None)
                self._watchdog.note_work()
            if self._closed:
                return False
            arrived, self._arrived = self._arrived, []
        self._admit([submission for submission in arrived if submission.uncached])
        for submission in arrived:
            if not submission.uncached:
                submission.answer()
        return True

    def _record_start(self, submissions: Sequence[Submission], tokens: int) -> float:
        """Count a pass that was put together from these jobs, and return the time."""
        now = time.perf_counter()
        queue_s = [now - submission.queued_at for submission in submissions if submission.queued_at is not None]
        self._counters.record_batch(tokens=tokens, jobs=len(submissions), queue_s=queue_s)
        for submission in submissions:
            submission.queued_at = None
        return now

    def _record_success(self, *, started_at: float, tokens: int, cached_tokens: int) -> None:
        self._variant_to_probe, self._failing = None, False
        model_s = time.perf_counter() - started_at
        self._counters.record_computed(passes=1, tokens=tokens, cached_tokens=cached_tokens, model_s=model_s)

    def _fail_if_alone(self, submissions: Sequence[Submission], error: Exception) -> None:
        """A failed pass fails a job only if that job was alone in it. Otherwise the subclass runs each again, alone."""
        if len(submissions) > 1:
            return
        (submission,) = submissions
        self._variant_to_probe = submission.variant
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            # A new exception, since the old one's traceback keeps the pass's tensors alive.
            error = OutOfMemory("This request does not fit in the device's memory. Send a shorter one.")
        elif not isinstance(error, TurnoutError):
            log.error("A pass failed", exc_info=error)
        fail(submission.future, error.with_traceback(None))

    def _probe_device(self, variant: Variant) -> None:
        """Run one token, to find out whether a failure was the job's own, or would be any job's."""
        try:
            works = bool(self._run_one_token(variant).isfinite().all())
        except Exception:
            works = False
        if not works and not self._failing:
            log.error("The model fails even on one token. /health reports a failure until that works again.")
        self._failing = not works
        self._variant_to_probe = None if works else variant

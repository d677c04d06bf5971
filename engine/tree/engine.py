"""The torch engine: one thread that owns the device and turns segments into vectors.

`submit` takes what it can from the result cache, and hands the rest to that thread. The thread asks the scheduler for
a pass, has the runner start it, and when it ends, answers the jobs that are finished.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from turnout.engine.admissions import CLOSED, CRASHED, Admissions
from turnout.engine.batching.cache import Block, PrefixCache, last_block
from turnout.engine.batching.plan import whole_pass
from turnout.engine.batching.reads import PendingSegment, PlannedRead
from turnout.engine.batching.scheduler import Job, ScheduledPass, Scheduler, Status
from turnout.engine.batching.watchdog import Watchdog
from turnout.engine.counters import Counters, Statistics
from turnout.engine.futures import fail, settle
from turnout.engine.interface import NOT_FINITE, Health, Variant
from turnout.engine.models.weights import use_device
from turnout.engine.results import ResultCache, result_key
from turnout.engine.tree.budget import GIB, Budget
from turnout.engine.tree.runner import Runner
from turnout.heads.errors import NotFinite, OutOfMemory, TurnoutError
from turnout.heads.segments import Segment

log = logging.getLogger(__name__)
T = TypeVar("T")
# For one layer of a pass. A whole pass of a large model may take minutes on a CPU, and still be on its way.
PATIENCE_S = 60
POLL_S = 1  # How often a failing device is tried again, and a closing engine looked at.


@dataclass(eq=False, kw_only=True)
class SubmittedJob(Job):
    """A job, with what is needed to answer it."""

    result_keys: list[Hashable]  # One for each segment that was submitted, in order.
    finish: Callable[[list[Tensor]], Any]
    # By result key. Complete for a finished segment, and a running sum for one that is computed in parts.
    vectors: dict[Hashable, Tensor] = field(default_factory=dict)
    queued_at: float | None = field(default_factory=time.perf_counter)  # None once a pass has taken it up.

    def answer(self) -> None:
        settle(self.future, lambda: self.finish([self.vectors[key] for key in self.result_keys]))


@dataclass
class StartedPass:
    """A pass that the runner has been given, and whose outputs have not been collected."""

    scheduled: ScheduledPass[SubmittedJob]
    cached_tokens: int
    started_at: float
    wait_for_sums: Callable[[], Tensor]  # [outputs, width]: each output's sum of hidden states.


class TorchEngine:
    """An `Engine`. `interface.py` describes the public methods."""

    def __init__(self, runner: Runner, budget: Budget, max_batch_tokens: int, max_queue: int) -> None:
        self.runner = runner
        self.backbone = backbone = runner.backbone
        self.width: int = backbone.decoder.config.hidden_size
        self.max_positions = backbone.max_positions
        self.output_rows = backbone.output_rows
        self.facts = {
            "engine": "torch",
            "device": str(backbone.device),
            "dtype": str(backbone.dtype).removeprefix("torch."),
            "kernels": runner.description,
            "cache": f"{budget.total_bytes / GIB:.1f} GiB of cache",
        }
        self._results = ResultCache(budget.result_bytes)
        self._counters = Counters()
        self._admissions = Admissions(max_queue)

        self._changed = threading.Condition()  # Guards the two fields below.
        self._arrived: list[SubmittedJob] = []
        self._closed = False

        # Only the engine's thread changes these.
        cache = PrefixCache(budget.pages, budget.states, backbone.recurrent)
        self._scheduler = Scheduler[SubmittedJob](cache, max_batch_tokens)
        self._failing = False  # Whether even a pass of one token fails, as after an error that CUDA cannot clear.
        self._variant_to_probe: Variant | None = None  # Set from a job's failure until a pass succeeds.
        self._watchdog = watchdog = Watchdog(PATIENCE_S)
        self._hooks = [
            layer.register_forward_pre_hook(lambda *_: watchdog.note_progress()) for layer in backbone.layers
        ]
        self._thread = threading.Thread(target=self._serve, name="turnout-engine", daemon=True)
        self._thread.start()

    def submit(self, variant: Variant, segments: Sequence[Segment], finish: Callable[[list[Tensor]], T]) -> Future[T]:
        keys = [result_key(variant, segment) for segment in segments]
        job = SubmittedJob(variant, deque(), result_keys=keys, finish=finish)
        salt = blake2b(repr(variant).encode(), digest_size=16).digest()
        known_blocks: dict[bytes, Block] = {}
        distinct_segments = dict(zip(keys, segments, strict=True))
        for key, segment in distinct_segments.items():
            if (cached := self._results.get(key)) is not None:
                job.vectors[key] = cached
            else:
                job.pending.append(PendingSegment.of(segment, last_block(segment, known_blocks, salt)))
        with self._changed:
            self._admissions.admit(job.future)
            self._arrived.append(job)
            self._changed.notify()
        return job.future

    def check_accepting(self) -> None:
        self._admissions.check()

    def health(self) -> Health:
        if self._closed or not self._thread.is_alive():
            return Health.STOPPED
        if self._failing:
            return Health.FAILING
        return Health.STUCK if self._watchdog.stuck else Health.OK

    def statistics(self) -> Statistics:
        return self._counters.snapshot(unanswered=self._admissions.unanswered, cached_results=self._results.hits)

    def close(self) -> None:
        """Stop after the current pass, and fail what still waits. A pass that is stuck is left behind."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            while self._thread.is_alive() and not self._watchdog.stuck:
                self._thread.join(POLL_S)
        self._admissions.close(CLOSED)

    @torch.inference_mode()
    def _serve(self) -> None:
        reason = CLOSED
        try:
            use_device(self.backbone.device)
            current: StartedPass | None = None
            while self._take_arrivals(may_sleep=current is None):
                # Where the runner allows it, the next pass is queued before this one's answers are worked out.
                following = self._start_pass() if current is None or self.runner.overlaps else None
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
            for hook in self._hooks:
                hook.remove()

    def _take_arrivals(self, may_sleep: bool) -> bool:
        """Move new jobs to the scheduler, after sleeping until one comes if there is no work. False once closed."""
        with self._changed:
            if may_sleep and not self._scheduler.queue:
                self._watchdog.note_idle()
                self._changed.wait_for(lambda: self._arrived or self._closed, POLL_S if self._failing else None)
                self._watchdog.note_work()
            if self._closed:
                return False
            arrived, self._arrived = self._arrived, []
        self._scheduler.admit([job for job in arrived if job.pending])
        for job in arrived:
            if not job.pending:  # All of it was cached.
                job.answer()
        return True

    def _start_pass(self) -> StartedPass | None:
        scheduled = self._scheduler.schedule()
        if scheduled is None:
            return None
        batch = scheduled.plan.build()
        now = time.perf_counter()
        queue_s = [now - job.queued_at for job in scheduled.jobs if job.queued_at is not None]
        self._counters.record_batch(tokens=scheduled.plan.tokens, jobs=len(scheduled.jobs), queue_s=queue_s)
        for job in scheduled.jobs:
            job.queued_at = None
        try:
            return StartedPass(scheduled, len(batch.context_slots), now, self.runner.start(scheduled.variant, batch))
        except Exception as error:
            self._handle_failure(scheduled, error)
            return None

    def _finish_pass(self, started: StartedPass) -> None:
        scheduled, reads = started.scheduled, started.scheduled.plan.reads
        try:
            # Each span's mean, or for a span that takes several passes, this one's share of it.
            means = started.wait_for_sums() / _span_lengths(reads)
            if not means.isfinite().all():
                raise NotFinite(NOT_FINITE)
        except Exception as error:
            self._handle_failure(scheduled, error)
            return
        self._variant_to_probe, self._failing = None, False
        self._counters.record_computed(
            passes=1,
            tokens=scheduled.plan.tokens,
            cached_tokens=started.cached_tokens,
            model_s=time.perf_counter() - started.started_at,
        )
        shares = means.split([len(read.spans) for read in reads])
        for job, read, share in zip(scheduled.readers, reads, shares, strict=True):
            self._collect(job, read, share)
        self._scheduler.complete(scheduled)
        for job in scheduled.jobs:
            if job.status is Status.FINISHED:
                job.answer()

    def _collect(self, job: SubmittedJob, read: PlannedRead, share: Tensor) -> None:
        """Add one pass's share to a segment's vectors, and cache them once they are complete."""
        segment = read.pending.segment
        key = result_key(job.variant, segment)
        if key not in job.vectors and read.is_final:
            job.vectors[key] = share.clone()  # A view would keep the whole pass's output alive in the cache.
        else:
            if key not in job.vectors:
                job.vectors[key] = torch.zeros(len(segment.reads), share.shape[1], dtype=share.dtype)
            job.vectors[key][read.outputs] += share
        if read.is_final:
            self._results.put(key, job.vectors[key])

    def _handle_failure(self, scheduled: ScheduledPass[SubmittedJob], error: Exception) -> None:
        """A failed pass fails a job only if that job was alone in it. Otherwise the scheduler runs each again."""
        self._scheduler.abandon(scheduled)
        if len(scheduled.jobs) > 1:
            return
        (job,) = scheduled.jobs
        self._variant_to_probe = job.variant
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            # A new exception, since the old one's traceback keeps the pass's tensors alive.
            fail(job.future, OutOfMemory("This request does not fit in the device's memory. Send a shorter one."))
        else:
            if not isinstance(error, TurnoutError):
                log.error("A pass failed", exc_info=error)
            fail(job.future, error.with_traceback(None))

    def _probe_device(self, variant: Variant) -> None:
        """Run one token, to find out whether a failure was the job's own, or would be any job's."""
        one_token = whole_pass([Segment([0], None, [(0, 1)])], self.backbone.recurrent)
        try:
            wait_for_sums = self.runner.start(variant, one_token)
            works = bool(wait_for_sums().isfinite().all())
        except Exception:
            works = False
        if not works and not self._failing:
            log.error("The model fails even on one token. /health reports a failure until that works again.")
        self._failing = not works
        self._variant_to_probe = None if works else variant


def _span_lengths(reads: Sequence[PlannedRead]) -> Tensor:
    """[outputs, 1]"""
    lengths = [stop - start for read in reads for start, stop in read.spans]
    return torch.from_numpy(np.array(lengths, dtype=np.float32)[:, None])

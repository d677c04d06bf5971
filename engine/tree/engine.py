"""The torch engine: one thread that owns the device and turns segments into vectors."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, TypeVar

import torch
from torch import Tensor

from turnout.engine.batching.cache import Block, PrefixCache, last_block
from turnout.engine.batching.plan import Plan, Target, whole_pass
from turnout.engine.batching.progress import Progress
from turnout.engine.batching.scheduler import Job, Scheduler
from turnout.engine.interface import CLOSED, NOT_FINITE, Admissions, Counters, Variant, fail, settle
from turnout.engine.models.weights import use_device
from turnout.engine.results import ResultCache, result_key
from turnout.engine.tree.backbone import span_lengths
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
class Work(Job):
    keys: list[Hashable]  # One for each segment that was submitted.
    vectors: dict[Hashable, Tensor]  # Complete for finished targets, and a running sum for a cut one.
    finish: Callable[[list[Tensor]], Any]
    queued_at: float | None = field(default_factory=time.perf_counter)  # None once a pass has taken it up.


@dataclass
class Flight:
    """A pass that was started."""

    plan: Plan
    owners: list[Work]
    started: float
    wait: Callable[[], Tensor]


class TorchEngine:
    def __init__(
        self, runner: Runner, budget: Budget, max_batch_tokens: int, max_queue: int, counters: Counters | None = None
    ) -> None:
        self.runner = runner
        self.backbone = backbone = runner.backbone
        self.results = ResultCache(budget.result_bytes)
        self.counters = counters or Counters()
        self.admissions = Admissions(max_queue)
        self.max_positions, self.output_rows = backbone.max_positions, backbone.output_rows
        self.facts = {
            "engine": "torch",
            "device": str(backbone.device),
            "dtype": str(backbone.dtype).removeprefix("torch."),
            "kernels": runner.description,
            "cache": f"{budget.total_bytes / GIB:.1f} GiB of cache",
        }
        self._scheduler = Scheduler[Work](
            PrefixCache(budget.pages, budget.states, backbone.recurrent), max_batch_tokens
        )
        self._changed = threading.Condition()  # Guards the two fields below.
        self._arrived: list[Work] = []
        self._closed = False
        self._failing = False  # Whether even a pass of one token fails, as after an error that CUDA cannot clear.
        self._suspect: Variant | None = None  # Set from a job's failure until a pass succeeds.
        self._progress = progress = Progress(PATIENCE_S)
        self._hooks = [layer.register_forward_pre_hook(lambda *_: progress.step()) for layer in backbone.layers]
        self._thread = threading.Thread(target=self._serve, name="turnout-engine", daemon=True)
        self._thread.start()

    def submit(self, variant: Variant, segments: Sequence[Segment], finish: Callable[[list[Tensor]], T]) -> Future[T]:
        keys: list[Hashable] = [result_key(variant, segment) for segment in segments]
        work = Work(variant, deque(), keys=keys, vectors={}, finish=finish)
        salt, known = blake2b(repr(variant).encode(), digest_size=16).digest(), dict[bytes, Block]()
        for key, segment in dict(zip(keys, segments, strict=True)).items():
            if (cached := self.results.get(key)) is not None:
                work.vectors[key] = cached
                self.counters.cached_results += 1
            else:
                work.targets.append(Target.of(segment, last_block(segment, known, salt)))
        with self._changed:
            self.admissions.admit(work.future)
            self._arrived.append(work)
            self._changed.notify()
        return work.future

    def close(self) -> None:
        """Stop after the current pass, and fail what still waits. A pass that is stuck is left behind."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            while self._thread.is_alive() and not self._progress.stalled:
                self._thread.join(POLL_S)
        self.admissions.close(CLOSED)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and not (self._closed or self._failing or self._progress.stalled)

    @torch.inference_mode()
    def _serve(self) -> None:
        reason = CLOSED
        try:
            use_device(self.backbone.device)
            flight: Flight | None = None
            while self._take_arrivals(wait=flight is None):
                # The next pass is queued on the device before this one's answers are worked out.
                following = self._launch(flight) if flight is None or self.runner.overlaps else None
                if flight:
                    self._land(flight)
                    self._progress.step()
                flight = following
                if self._suspect and flight is None:
                    self._try_device(self._suspect)
        except BaseException:
            log.exception("The engine has stopped")
            reason = "The engine has stopped. The log says why."
        finally:
            self._closed = True
            self.admissions.close(reason)
            for hook in self._hooks:
                hook.remove()

    def _take_arrivals(self, wait: bool) -> bool:
        """Returns false once the engine is closed."""
        with self._changed:
            if wait and not self._scheduler.queue:
                self._progress.rest()
                self._changed.wait_for(lambda: self._arrived or self._closed, POLL_S if self._failing else None)
                self._progress.begin()
            if self._closed:
                return False
            arrived, self._arrived = self._arrived, []
        self._scheduler.admit([work for work in arrived if work.targets])
        for work in arrived:
            if not work.targets:  # All of it was cached.
                _answer(work)
        return True

    def _launch(self, running: Flight | None) -> Flight | None:
        plan, owners = self._scheduler.next_pass((running.plan, running.owners) if running else None)
        if not owners:
            return None
        batch, started = plan.build(), time.perf_counter()
        self._count(plan, list(dict.fromkeys(owners)), len(batch.context_slots), started)
        try:
            return Flight(plan, owners, started, self.runner.start(owners[0].variant, batch))
        except Exception as error:
            self._isolate(plan, owners, error)
            return None

    def _land(self, flight: Flight) -> None:
        plan, owners = flight.plan, flight.owners
        segments = [target.segment for target, _ in plan.reads]
        try:
            # Each read's mean, or for a span that takes several passes, this one's share of it.
            vectors = flight.wait() / span_lengths(segments)
            if not vectors.isfinite().all():
                raise NotFinite(NOT_FINITE)
        except Exception as error:
            self._isolate(plan, owners, error)
            return
        self._suspect, self._failing = None, False
        self.counters.model_s += time.perf_counter() - flight.started
        self.counters.passes += 1
        self.counters.tokens += plan.tokens
        parts = vectors.split([len(segment.reads) for segment in segments])
        for work, (target, reached), part in zip(owners, plan.reads, parts, strict=True):
            key = result_key(work.variant, target.segment)
            # Either way a new tensor, so that a cached part does not keep the whole pass's output alive.
            work.vectors[key] = work.vectors[key] + part if key in work.vectors else part.clone()
            if reached is target.block:
                self.results.put(key, work.vectors[key])
        self._scheduler.advance(plan, owners)
        for work in dict.fromkeys(owners):
            if not work.targets:
                _answer(work)

    def _count(self, plan: Plan, jobs: list[Work], cached_tokens: int, started: float) -> None:
        self.counters.cached_tokens += cached_tokens
        self.counters.observe("batch_tokens", plan.tokens)
        self.counters.observe("batch_requests", len(jobs))
        for work in jobs:
            if work.queued_at is not None:
                self.counters.observe("queue_s", started - work.queued_at)
                work.queued_at = None

    def _isolate(self, plan: Plan, owners: list[Work], error: Exception) -> None:
        """A failed pass fails a job only if that job was alone in it."""
        plan.abandon()
        if len(jobs := list(dict.fromkeys(owners))) > 1:
            for work in jobs:
                work.alone = True
            return
        self._suspect = jobs[0].variant
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            # A new exception, since the old one's traceback keeps the pass's tensors alive.
            fail(jobs[0].future, OutOfMemory("This request does not fit in the device's memory. Send a shorter one."))
        else:
            if not isinstance(error, TurnoutError):
                log.error("A pass failed", exc_info=error)
            fail(jobs[0].future, error.with_traceback(None))

    def _try_device(self, variant: Variant) -> None:
        """Finds out whether a failure was the job's own, or would be any job's."""
        one_token = whole_pass([Segment([0], None, [(0, 1)])], self.backbone.recurrent)
        try:
            works = bool(self.runner.start(variant, one_token)().isfinite().all())
        except Exception:
            works = False
        if not works and not self._failing:
            log.error("Even a pass of one token fails, so the engine is unhealthy until one succeeds.")
        self._suspect, self._failing = None if works else variant, not works


def _answer(work: Work) -> None:
    settle(work.future, lambda: work.finish([work.vectors[key] for key in work.keys]))

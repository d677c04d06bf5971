"""The torch engine for causal models, which computes each block of a tree of tokens once.

`pass_loop.py` has its thread. Here, the scheduler fills each pass, and the runner starts it.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from turnout.engine.batching.cache import Block, PrefixCache, last_block
from turnout.engine.batching.plan import Plan, no_view_cost, whole_pass
from turnout.engine.batching.reads import PendingSegment, PlannedRead
from turnout.engine.batching.scheduler import Job, ScheduledPass, Scheduler, Status
from turnout.engine.bookkeeping import Submission
from turnout.engine.interface import NOT_FINITE, Variant
from turnout.engine.pass_loop import PassLoop
from turnout.engine.results import result_key
from turnout.engine.tree.budget import GIB, Budget
from turnout.engine.tree.runner import Runner
from turnout.heads.errors import NotFinite
from turnout.heads.segments import Segment, View

JOBS_LOOKED_AHEAD = 8  # For images to resize while a pass runs.


@dataclass(eq=False, kw_only=True)
class SubmittedJob(Job):
    submission: Submission  # Its `vectors` hold a running sum for a segment that is computed in parts.

    @classmethod
    def of(cls, submission: Submission) -> "SubmittedJob":
        salt = blake2b(repr(submission.variant).encode(), digest_size=16).digest()
        known_blocks: dict[bytes, Block] = {}
        pending = deque(
            PendingSegment.of(segment, last_block(segment, known_blocks, salt))
            for segment in submission.uncached.values()
        )
        return cls(submission.variant, pending, submission.future, submission=submission)


@dataclass
class StartedPass:
    """A pass that the runner has been given, and whose outputs have not been collected."""

    scheduled: ScheduledPass[SubmittedJob]
    cached_tokens: int
    started_at: float
    wait_for_sums: Callable[[], Tensor]  # [outputs, width]: each output's sum of hidden states.


class TorchEngine(PassLoop[StartedPass]):
    """An `Engine`. `interface.py` describes the public methods."""

    def __init__(self, runner: Runner, budget: Budget, max_batch_tokens: int, max_queue: int) -> None:
        super().__init__(runner.backbone.device, result_bytes=budget.result_bytes, max_queue=max_queue)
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
        cache = PrefixCache(budget.pages, budget.states, backbone.recurrent)
        self._images = images = backbone.images
        self._scheduler = Scheduler[SubmittedJob](cache, max_batch_tokens, images.cost if images else no_view_cost)
        layers = [*backbone.layers]
        if images:
            images.keep_up_to(budget.image_bytes)
            layers += images.tower.layers
        watchdog = self._watchdog
        self._hooks = [layer.register_forward_pre_hook(lambda *_: watchdog.note_progress()) for layer in layers]
        self._thread.start()

    def _serve(self) -> None:
        try:
            super()._serve()
        finally:
            for hook in self._hooks:
                hook.remove()

    def _admit(self, submissions: list[Submission]) -> None:
        self._scheduler.admit([SubmittedJob.of(submission) for submission in submissions])

    def _has_queue(self) -> bool:
        return bool(self._scheduler.queue)

    def _overlaps(self) -> bool:
        return self.runner.overlaps

    def _start_pass(self) -> StartedPass | None:
        scheduled = self._scheduler.schedule()
        if scheduled is None:
            return None
        batch = scheduled.plan.build()
        if self._images:
            self._images.resize_ahead(chain(scheduled.plan.views.values(), self._views_of_next_jobs()))
        now = self._record_start([job.submission for job in scheduled.jobs], scheduled.plan.tokens)
        try:
            return StartedPass(scheduled, len(batch.context_slots), now, self.runner.start(scheduled.variant, batch))
        except Exception as error:
            self._handle_failure(scheduled, error)
            return None

    def _views_of_next_jobs(self) -> Iterator[View]:
        """Those that the jobs at the front of the queue will start with, unless the prefix cache has them."""
        nothing_planned = Plan(self._scheduler.cache)
        for job in self._scheduler.waiting[:JOBS_LOOKED_AHEAD]:
            if job.pending[0].segment.sees_images:
                yield from (part.view for block in nothing_planned.missing(job.pending[0]) for part in block.view_parts)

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
        self._record_success(
            started_at=started.started_at, tokens=scheduled.plan.tokens, cached_tokens=started.cached_tokens
        )
        shares = means.split([len(read.spans) for read in reads])
        for job, read, share in zip(scheduled.readers, reads, shares, strict=True):
            self._collect(job, read, share)
        self._scheduler.complete(scheduled)
        for job in scheduled.jobs:
            if job.status is Status.FINISHED:
                job.submission.answer()

    def _collect(self, job: SubmittedJob, read: PlannedRead, share: Tensor) -> None:
        """Add one pass's share to a segment's vectors, and cache them once they are complete."""
        segment, vectors = read.pending.segment, job.submission.vectors
        key = result_key(job.variant, segment)
        if key not in vectors and read.is_final:
            vectors[key] = share.clone()  # A view would keep the whole pass's output alive in the cache.
        else:
            if key not in vectors:
                vectors[key] = torch.zeros(len(segment.reads), share.shape[1], dtype=share.dtype)
            vectors[key][read.outputs] += share
        if read.is_final:
            self._results.put(key, vectors[key])

    def _handle_failure(self, scheduled: ScheduledPass[SubmittedJob], error: Exception) -> None:
        self._scheduler.abandon(scheduled)
        if self._images:
            self._images.forget(scheduled.plan.views.values())
        self._fail_if_alone([job.submission for job in scheduled.jobs], error)

    def _run_one_token(self, variant: Variant) -> Tensor:
        one_token = whole_pass([Segment([0], None, [(0, 1)])], self.backbone.recurrent)
        wait_for_sums = self.runner.start(variant, one_token)
        return wait_for_sums()


def _span_lengths(reads: Sequence[PlannedRead]) -> Tensor:
    """[outputs, 1]"""
    lengths = [stop - start for read in reads for start, stop in read.spans]
    return torch.from_numpy(np.array(lengths, dtype=np.float32)[:, None])

"""The engine for encoders. `pass_loop.py` has its thread."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from turnout.engine.bookkeeping import Submission
from turnout.engine.encoder.backbone import AnyStack, EncoderBackbone
from turnout.engine.encoder.scheduler import ScheduledPass, Scheduler
from turnout.engine.interface import NOT_FINITE, Variant
from turnout.engine.pass_loop import PassLoop
from turnout.engine.tree.budget import GIB
from turnout.heads.errors import LoadError, NotFinite
from turnout.heads.segments import Segment

T = TypeVar("T")


@dataclass
class StartedPass:
    scheduled: ScheduledPass
    started_at: float
    means: Tensor  # [reads, width] on the device, which may still be computing it.


class EncoderEngine(PassLoop[StartedPass]):
    """An `Engine`. `interface.py` describes the public methods. `stacks` is by `Variant.adapter`."""

    def __init__(
        self,
        backbone: EncoderBackbone,
        stacks: Mapping[str | None, AnyStack],
        *,
        result_bytes: int,
        max_batch_tokens: int,
        max_queue: int,
    ) -> None:
        super().__init__(backbone.device, result_bytes=result_bytes, max_queue=max_queue)
        self.backbone = backbone
        self.stacks = stacks
        self.width = backbone.width
        self.max_positions = backbone.window
        self.facts = {
            "engine": "encoder",
            "device": str(backbone.device),
            "dtype": str(backbone.dtype).removeprefix("torch."),
            "kernels": " and ".join(sorted({stack.description for stack in stacks.values()})),
            "cache": f"{result_bytes / GIB:.3g} GiB of cache",
        }
        self._scheduler = Scheduler(self._results, max_batch_tokens)
        self._thread.start()

    def submit(self, variant: Variant, segments: Sequence[Segment], finish: Callable[[list[Tensor]], T]) -> Future[T]:
        self.backbone.check(segments)
        return super().submit(variant, segments, finish)

    def output_rows(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        raise LoadError("An encoder predicts no next token, so this head cannot be served on one.")

    def _admit(self, submissions: list[Submission]) -> None:
        self._scheduler.admit(submissions)

    def _has_queue(self) -> bool:
        return self._scheduler.has_work

    def _overlaps(self) -> bool:
        # A CPU has computed a pass once it is started. On a GPU, the next pass's launches would hold up this one's
        # answers for about as long as a small encoder's pass takes.
        return False

    def _start_pass(self) -> StartedPass | None:
        scheduled = self._scheduler.schedule()
        if scheduled is None:
            return None
        if not scheduled.segments:
            self._answer_finished_jobs(scheduled)
            return None
        now = self._record_start(scheduled.submissions, scheduled.tokens)
        try:
            return StartedPass(scheduled, now, self._run(scheduled.variant, list(scheduled.segments.values())))
        except Exception as error:
            self._handle_failure(scheduled, error)
            return None

    def _finish_pass(self, started: StartedPass) -> None:
        scheduled = started.scheduled
        try:
            means = started.means.cpu().numpy()  # This is what waits for the device.
            if not np.isfinite(means).all():
                raise NotFinite(NOT_FINITE)
        except Exception as error:
            self._handle_failure(scheduled, error)
            return
        self._record_success(started_at=started.started_at, tokens=scheduled.tokens, cached_tokens=0)
        vectors, start = {}, 0
        for key, segment in scheduled.segments.items():
            # A copy, since a view would keep the whole pass's output alive in the cache.
            vectors[key] = torch.from_numpy(means[start : start + len(segment.reads)].copy())
            self._results.put(key, vectors[key])
            start += len(segment.reads)
        for job, keys in scheduled.keys_by_job.items():
            job.submission.vectors.update((key, vectors[key]) for key in keys)
        self._answer_finished_jobs(scheduled)

    def _answer_finished_jobs(self, scheduled: ScheduledPass) -> None:
        for submission in self._scheduler.complete(scheduled):
            submission.answer()

    def _handle_failure(self, scheduled: ScheduledPass, error: Exception) -> None:
        self._scheduler.abandon(scheduled)
        self._fail_if_alone(scheduled.submissions, error)

    def _run_one_token(self, variant: Variant) -> Tensor:
        return self._run(variant, [Segment([0], None, [(0, 1)])])

    def _run(self, variant: Variant, segments: Sequence[Segment]) -> Tensor:
        depth = variant.depth or self.backbone.layer_count
        (means,) = self.backbone.run_pass(self.stacks[variant.adapter], segments, [depth], self._watchdog.note_progress)
        return means

"""The torch engine for a vision tower alone. `pass_loop.py` has its thread."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from turnout.engine.bookkeeping import Submission
from turnout.engine.interface import NOT_FINITE, Variant
from turnout.engine.machine.memory import tune_memory
from turnout.engine.models import weights
from turnout.engine.pass_loop import PassLoop
from turnout.engine.patches.tower import PatchTower
from turnout.engine.settings import Settings
from turnout.engine.tree.budget import GIB
from turnout.heads.checkpoint.recognise import Checkpoint
from turnout.heads.errors import LoadError, NotFinite
from turnout.heads.formats.format import MAX_QUESTION_TOKENS
from turnout.heads.formats.patches import SquareImages

DEFAULT_CACHE_GIB = 0.25  # About 80 images of the usual size, in the host's memory.


@dataclass
class StartedPass:
    jobs: list[Submission]
    started_at: float


class PatchesEngine(PassLoop[StartedPass]):
    """An `Engine` whose segments are one view each, with a token for each patch. A pass takes whole jobs, in order."""

    def __init__(self, tower: PatchTower, *, result_bytes: int, max_queue: int) -> None:
        super().__init__(tower.tower.device, result_bytes=result_bytes, max_queue=max_queue)
        self.tower = tower
        self.width = tower.width
        self.max_positions = MAX_QUESTION_TOKENS
        self.facts = {
            "engine": "vision tower",
            "device": str(tower.tower.device),
            "dtype": str(tower.tower.dtype).removeprefix("torch."),
            "cache": f"{result_bytes / GIB:.3g} GiB of cache",
        }
        self._queue: deque[Submission] = deque()
        self._to_run_alone: deque[Submission] = deque()  # Those of a pass that failed.
        self._thread.start()

    def output_rows(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        raise LoadError("A vision tower predicts no next token, so this head cannot be served on one.")

    def _admit(self, submissions: list[Submission]) -> None:
        self._queue += submissions

    def _has_queue(self) -> bool:
        return bool(self._queue or self._to_run_alone)

    def _overlaps(self) -> bool:
        return False

    def _start_pass(self) -> StartedPass | None:
        jobs = [self._to_run_alone.popleft()] if self._to_run_alone else self._next_in_queue()
        jobs = [job for job in jobs if not job.future.cancelled()]
        tokens = sum(len(segment.tokens) for job in jobs for segment in job.uncached.values())
        return StartedPass(jobs, self._record_start(jobs, tokens)) if jobs else None

    def _next_in_queue(self) -> list[Submission]:
        jobs: list[Submission] = []
        while self._queue and sum(len(job.uncached) for job in jobs) < self.tower.views_at_once:
            jobs.append(self._queue.popleft())
        return jobs

    def _finish_pass(self, started: StartedPass) -> None:
        wanted = {key: segment for job in started.jobs for key, segment in job.uncached.items()}
        # An earlier pass may have had the same image while these jobs waited.
        vectors: dict[Hashable, Tensor] = {key: hit for key in wanted if (hit := self._results.get(key)) is not None}
        missing = {key: segment for key, segment in wanted.items() if key not in vectors}
        try:
            computed = self.tower.vectors(list(missing.values()))
            if not all(each.isfinite().all() for each in computed):
                raise NotFinite(NOT_FINITE)
        except Exception as error:
            if len(started.jobs) > 1:
                self._to_run_alone += started.jobs
            self._fail_if_alone(started.jobs, error)
            return
        self._record_success(started_at=started.started_at, tokens=sum(map(len, computed)), cached_tokens=0)
        for key, own in zip(missing, computed, strict=True):
            vectors[key] = own
            self._results.put(key, own)
        for job in started.jobs:
            job.vectors |= {key: vectors[key] for key in job.uncached}
            job.answer()

    def _run_one_token(self, variant: Variant) -> Tensor:
        side = SquareImages(self.tower.tower.layout).size
        return self.tower.tower.patches(torch.zeros(1, side, side, 3, dtype=torch.uint8, device=self._device))


def start_patches(checkpoints: Sequence[Checkpoint], settings: Settings) -> PatchesEngine:
    """`checkpoints` are all that will be served, of which at least one has a `patches` head."""
    first = next(each for each in checkpoints if each.head == "patches")
    subject = f"{first.source.name} runs only a vision tower"
    if any((each.head, each.depth) != (first.head, first.depth) for each in checkpoints):
        raise LoadError(f"{subject}, so it shares an engine only with deciders like it. Serve it as the model.")
    unusable = {
        "--engine vllm": settings.engine == "vllm",
        "--tensor-parallel": settings.tensor_parallel > 1,
        "--quantize": settings.quantisation != "none",
        "--vision off": settings.vision == "off",
    }
    for option, is_given in unusable.items():
        if is_given:
            raise LoadError(f"{subject}, which cannot go with {option}. Leave that out.")
    device = weights.choose_device(settings.device)
    if device.type == "cpu":
        tune_memory()
    tower = PatchTower(first.base, device, weights.choose_dtype(settings.dtype, device), first.depth)
    cache_gib = DEFAULT_CACHE_GIB if settings.cache_gib is None else settings.cache_gib
    return PatchesEngine(tower, result_bytes=int(cache_gib * GIB), max_queue=settings.max_queue)

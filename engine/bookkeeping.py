"""What every engine keeps beside its model: unanswered jobs, finished vectors, counters, and signs of its health."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch import Tensor

from turnout.engine.admissions import Admissions
from turnout.engine.batching.watchdog import Watchdog
from turnout.engine.counters import Counters, Statistics
from turnout.engine.futures import settle
from turnout.engine.interface import Health, Variant
from turnout.engine.results import ResultCache, result_key
from turnout.heads.segments import Segment


@dataclass(eq=False, kw_only=True)
class Submission:
    """One call of `submit`, with what is needed to answer it."""

    variant: Variant
    result_keys: list[Hashable]  # One for each segment that was submitted, in order.
    finish: Callable[[list[Tensor]], Any]
    # These two are by result key. Equal segments are in them once.
    vectors: dict[Hashable, Tensor] = field(default_factory=dict)  # At first, those that were in the result cache.
    uncached: dict[Hashable, Segment] = field(default_factory=dict)  # The segments that were not.
    future: Future[Any] = field(default_factory=Future)
    queued_at: float | None = field(default_factory=perf_counter)  # None once a pass has taken it up.

    def answer(self) -> None:
        settle(self.future, lambda: self.finish([self.vectors[key] for key in self.result_keys]))


class Bookkeeping(ABC):
    """The methods of `Engine` that are the same for all. `interface.py` describes them."""

    def __init__(self, *, result_bytes: int, max_queue: int, patience_s: float) -> None:
        self._results = ResultCache(result_bytes)
        self._counters = Counters()
        self._admissions = Admissions(max_queue)
        self._watchdog = Watchdog(patience_s)
        self._closed = False
        self._failing = False  # Whether even an input of one token fails, as after an error that CUDA cannot clear.

    def check_accepting(self) -> None:
        self._admissions.check()

    def health(self) -> Health:
        if self._closed or self._has_crashed():
            return Health.STOPPED
        if self._failing:
            return Health.FAILING
        return Health.STUCK if self._watchdog.stuck else Health.OK

    def statistics(self) -> Statistics:
        return self._counters.snapshot(unanswered=self._admissions.unanswered, cached_results=self._results.hits)

    @abstractmethod
    def _has_crashed(self) -> bool:
        """Whether whatever runs the model is gone."""

    def _look_up(
        self, variant: Variant, segments: Sequence[Segment], finish: Callable[[list[Tensor]], Any]
    ) -> Submission:
        """Take what the result cache has of these segments, and note the others."""
        keys = [result_key(variant, segment) for segment in segments]
        submission = Submission(variant=variant, result_keys=keys, finish=finish)
        for key, segment in dict(zip(keys, segments, strict=True)).items():
            if (cached := self._results.get(key)) is not None:
                submission.vectors[key] = cached
            else:
                submission.uncached[key] = segment
        return submission

"""What an engine counts about its own work: `Counters` inside it, and a `Statistics` snapshot for everyone else."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, fields

# The upper bounds of the histograms' buckets.
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
TOKENS = tuple(2**power for power in range(4, 16))
JOBS = tuple(2**power for power in range(9))


@dataclass(frozen=True)
class Histogram:
    bounds: tuple[float, ...]
    counts: tuple[int, ...]  # Of the values in each bucket. One more than the bounds: the last bucket has none.
    total: float = 0.0  # The sum of the values.

    @classmethod
    def empty(cls, bounds: tuple[float, ...]) -> Histogram:
        return cls(bounds, (0,) * (len(bounds) + 1))

    def with_values(self, values: Sequence[float]) -> Histogram:
        counts = list(self.counts)
        for value in values:
            counts[bisect_left(self.bounds, value)] += 1
        return Histogram(self.bounds, tuple(counts), self.total + sum(values))

    def __add__(self, other: Histogram) -> Histogram:
        counts = tuple(ours + theirs for ours, theirs in zip(self.counts, other.counts, strict=True))
        return Histogram(self.bounds, counts, self.total + other.total)

    def __sub__(self, earlier: Histogram) -> Histogram:
        counts = tuple(now - then for now, then in zip(self.counts, earlier.counts, strict=True))
        return Histogram(self.bounds, counts, self.total - earlier.total)


NO_SECONDS = Histogram.empty(SECONDS)
NO_TOKENS = Histogram.empty(TOKENS)
NO_JOBS = Histogram.empty(JOBS)


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """Totals since the start, but for `unanswered`. vLLM does not show its passes, so what counts them stays 0."""

    unanswered: int = 0  # Jobs that are waiting or running now.
    passes: int = 0
    tokens: int = 0  # Computed, so not those that were shared or cached.
    cached_tokens: int = 0  # Taken from the prefix cache.
    cached_results: int = 0  # Segments, and a `Decider`'s option lists, that needed no pass at all.
    model_s: float = 0.0
    queue_s: Histogram = NO_SECONDS  # From a job's submission to its first pass.
    pass_tokens: Histogram = NO_TOKENS
    pass_jobs: Histogram = NO_JOBS

    def __add__(self, other: Statistics) -> Statistics:
        names = [field.name for field in fields(self)]
        return Statistics(**{name: getattr(self, name) + getattr(other, name) for name in names})


class Counters:
    """The engine's thread records, and any thread may take a snapshot."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._passes = 0
        self._tokens = 0
        self._cached_tokens = 0
        self._model_s = 0.0
        self._queue_s = NO_SECONDS
        self._pass_tokens = NO_TOKENS
        self._pass_jobs = NO_JOBS

    def record_batch(self, *, tokens: int, jobs: int, queue_s: Sequence[float]) -> None:
        """A pass was put together. `queue_s` has a time for each job whose first pass it is."""
        with self._lock:
            self._pass_tokens = self._pass_tokens.with_values([tokens])
            self._pass_jobs = self._pass_jobs.with_values([jobs])
            self._queue_s = self._queue_s.with_values(queue_s)

    def record_computed(self, *, passes: int, tokens: int, cached_tokens: int, model_s: float) -> None:
        """The model has finished some work."""
        with self._lock:
            self._passes += passes
            self._tokens += tokens
            self._cached_tokens += cached_tokens
            self._model_s += model_s

    def snapshot(self, *, unanswered: int, cached_results: int) -> Statistics:
        """The two arguments are counted where they happen: by the engine's admissions, and by its result cache."""
        with self._lock:
            return Statistics(
                unanswered=unanswered,
                passes=self._passes,
                tokens=self._tokens,
                cached_tokens=self._cached_tokens,
                cached_results=cached_results,
                model_s=self._model_s,
                queue_s=self._queue_s,
                pass_tokens=self._pass_tokens,
                pass_jobs=self._pass_jobs,
            )

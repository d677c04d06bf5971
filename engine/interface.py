"""What an engine is: it turns segments into vectors, and knows nothing of questions."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol, TypeVar

from torch import Tensor

from turnout.engine.counters import Statistics
from turnout.heads.segments import Segment

T = TypeVar("T")
NOT_FINITE = "The model produced NaN or infinity for this request. Try --dtype float32."


@dataclass(frozen=True)
class Variant:
    """Which weights a pass runs: an adapter or none, and how many layers (None for all)."""

    adapter: str | None = None
    depth: int | None = None


class Health(Enum):
    OK = auto()  # It is idle, or its passes are finishing.
    STUCK = auto()  # It has work, and has made no progress on it for too long. It may recover.
    FAILING = auto()  # Even an input of one token fails. It keeps trying one, and may recover.
    STOPPED = auto()  # It was closed, or it crashed. It will not recover.

    @property
    def ok(self) -> bool:
        return self is Health.OK


class Engine(Protocol):
    """Any thread may call any method. Its caches and counters are its own."""

    @property
    def width(self) -> int:
        """The length of each vector that it returns."""

    @property
    def max_positions(self) -> int:
        """The most tokens that the model takes in one sequence: a segment and its ancestors."""

    @property
    def facts(self) -> dict[str, str]:
        """For the start-up text and /health, with at least `engine` and `dtype`."""

    def submit(self, variant: Variant, segments: Sequence[Segment], finish: Callable[[list[Tensor]], T]) -> Future[T]:
        """Start a job. The future resolves to `finish(vectors)`, which runs on the engine's thread.

        `vectors` has one tensor for each segment, as fp32 [reads, width] on the host. The engine's cache may hold the
        same tensors, so `finish` must not change them. Cancelling the future drops whatever has not run yet.
        """

    def check_accepting(self) -> None:
        """Raise what `submit` would raise now for a full queue or a stopped engine, before a job is prepared."""

    def output_rows(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The vocabulary matrix's weight and bias for `ids`, as fp32 on the host, with the model's own scaling.

        An encoder has none, and raises `LoadError`.
        """

    def health(self) -> Health:
        """Whether it would answer now, judged by its own passes. It never waits for one."""

    def statistics(self) -> Statistics:
        """A snapshot of its totals since it started."""

    def close(self) -> None:
        """Stop, and fail the jobs that are still unanswered."""

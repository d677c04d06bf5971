"""What an engine is: it turns segments into vectors, and knows nothing of questions."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from torch import Tensor

from turnout.engine.results import ResultCache
from turnout.heads.errors import Overloaded
from turnout.heads.format import OutputRows
from turnout.heads.segments import Segment

T = TypeVar("T")
NOT_FINITE = "The model produced NaN or infinity for this request. Try --dtype float32."


@dataclass(frozen=True)
class Variant:
    """Which weights a pass runs: an adapter or none, and how many layers (None for all)."""

    adapter: str | None = None
    depth: int | None = None


@dataclass
class Counters:
    """Totals since the start. `observe` gets each single value of `queue_s`, `batch_tokens` and `batch_requests`."""

    passes: int = 0
    tokens: int = 0  # Computed, so not those that were shared or cached.
    cached_tokens: int = 0  # Taken from the prefix cache.
    cached_results: int = 0  # Segments and option lists that needed no pass at all.
    model_s: float = 0.0
    observe: Callable[[str, float], None] = lambda name, value: None


class Admissions:
    """Counts unanswered jobs, and refuses those past the limit."""

    def __init__(self, limit: int) -> None:
        self.limit, self.waiting = limit, 0
        self._lock = threading.Lock()

    def check(self) -> None:
        if self.waiting >= self.limit:
            raise Overloaded(f"The queue is full: {self.limit} requests are waiting. Retry shortly.")

    def admit(self, future: Future[Any]) -> None:
        with self._lock:
            self.check()
            self.waiting += 1
        future.add_done_callback(self._leave)

    def _leave(self, _: Future[Any]) -> None:
        with self._lock:
            self.waiting -= 1


class Engine(Protocol):
    results: ResultCache
    counters: Counters
    admissions: Admissions
    facts: dict[str, str]  # For the start-up text and /health, with at least `engine` and `dtype`.
    max_positions: int

    @property
    def alive(self) -> bool: ...

    @property
    def output_rows(self) -> OutputRows:
        """As fp32 on the host, with the model's own scaling."""

    def submit(self, variant: Variant, segments: Sequence[Segment], finish: Callable[[list[Tensor]], T]) -> Future[T]:
        """Resolves to `finish` of each segment's reads, as fp32 [reads, width] on the host.

        Cancelling the future drops whatever of the job has not run yet.
        """

    def close(self) -> None:
        """Stop, and fail what still waits."""


def settle(future: Future[T], work: Callable[[], T]) -> None:
    """Give `future` the result of `work`, or its exception, unless it was cancelled."""
    if not future.done() and future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


def fail(future: Future[Any], error: BaseException) -> None:
    if not future.done() and future.set_running_or_notify_cancel():
        future.set_exception(error)

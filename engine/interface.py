"""What an engine is: it turns segments into vectors, and knows nothing of questions."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from torch import Tensor

from turnout.engine.results import ResultCache
from turnout.heads.errors import Overloaded, TurnoutError
from turnout.heads.formats.format import OutputRows
from turnout.heads.segments import Segment

T = TypeVar("T")
NOT_FINITE = "The model produced NaN or infinity for this request. Try --dtype float32."
CLOSED = "This decider is closed."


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
    """Holds every unanswered job's future, so that none is left waiting when the engine stops."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lock = threading.Lock()  # Guards the two fields below.
        self._unanswered: set[Future[Any]] = set()
        self._closed_because: str | None = None

    @property
    def waiting(self) -> int:
        return len(self._unanswered)

    def check(self) -> None:
        if self._closed_because:
            raise TurnoutError(self._closed_because)
        if self.waiting >= self.limit:
            raise Overloaded(f"The queue is full: {self.limit} requests are waiting. Retry shortly.")

    def admit(self, future: Future[Any]) -> None:
        with self._lock:
            self.check()
            self._unanswered.add(future)
        future.add_done_callback(self._leave)

    def close(self, reason: str) -> None:
        """Fail all that wait, and refuse later jobs with the first `reason` that was given."""
        with self._lock:
            self._closed_because = self._closed_because or reason
            unanswered = list(self._unanswered)
        for future in unanswered:
            fail(future, TurnoutError("The engine stopped before it answered."))

    def _leave(self, future: Future[Any]) -> None:
        with self._lock:
            self._unanswered.remove(future)


class Engine(Protocol):
    results: ResultCache
    counters: Counters
    admissions: Admissions
    facts: dict[str, str]  # For the start-up text and /health, with at least `engine` and `dtype`.
    max_positions: int

    @property
    def alive(self) -> bool:
        """Whether passes are finishing: false once it has stopped, while it is stuck, and while every pass fails."""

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
    """Give `future` the result of `work`, or its exception, unless it is cancelled or has failed by then."""
    if future.done():
        return
    try:
        result = work()
    except Exception as error:
        fail(future, error)
    else:
        with suppress(InvalidStateError):
            future.set_result(result)


def fail(future: Future[Any], error: BaseException) -> None:
    """Any thread may call it, whatever state `future` is in. The first outcome stands."""
    with suppress(InvalidStateError):
        future.set_exception(error)

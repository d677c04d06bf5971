"""The limit on an engine's unanswered jobs."""

import threading
from concurrent.futures import Future
from typing import Any

from turnout.engine.futures import fail
from turnout.heads.errors import Overloaded, TurnoutError

# Why an engine takes no more jobs.
CLOSED = "This decider is closed."
CRASHED = "The engine has stopped. The log says why."


class Admissions:
    """Holds every unanswered job's future, so that none is left waiting when the engine stops."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()  # Guards the two fields below.
        self._unanswered: set[Future[Any]] = set()
        self._closed_because: str | None = None

    @property
    def unanswered(self) -> int:
        return len(self._unanswered)

    def check(self) -> None:
        """Raise if a job would be refused now."""
        if self._closed_because:
            raise TurnoutError(self._closed_because)
        if self.unanswered >= self._limit:
            raise Overloaded(f"The queue is full: {self._limit} requests are waiting. Retry shortly.")

    def admit(self, future: Future[Any]) -> None:
        """Count a job until its future is done, or refuse it."""
        with self._lock:
            self.check()
            self._unanswered.add(future)
        future.add_done_callback(self._leave)

    def close(self, reason: str) -> None:
        """Fail all unanswered jobs, and refuse later ones with the first `reason` that was given."""
        with self._lock:
            self._closed_because = self._closed_because or reason
            unanswered = list(self._unanswered)
        for future in unanswered:
            fail(future, TurnoutError("The engine stopped before it answered."))

    def _leave(self, future: Future[Any]) -> None:
        with self._lock:
            self._unanswered.remove(future)

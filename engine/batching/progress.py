"""Telling an engine that is busy from one that is stuck."""

import time


class Progress:
    """The engine's own thread reports to it, and any thread may ask."""

    def __init__(self, patience_s: float) -> None:
        self.patience_s = patience_s
        self._last_step: float | None = None  # None while there is nothing to do.

    def step(self) -> None:
        """Some work has just ended, and more may follow."""
        self._last_step = time.monotonic()

    def begin(self) -> None:
        """There is work to do. More work is not progress, so a clock that is running goes on."""
        if self._last_step is None:
            self.step()

    def rest(self) -> None:
        self._last_step = None

    @property
    def stalled(self) -> bool:
        last_step = self._last_step
        return last_step is not None and time.monotonic() - last_step > self.patience_s

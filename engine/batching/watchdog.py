"""Telling an engine that is busy from one that is stuck."""

import time


class Watchdog:
    """A clock that runs while there is work, and restarts whenever some of it is done.

    The engine's own thread reports to it, and any thread may ask whether it is `stuck`.
    """

    def __init__(self, patience_s: float) -> None:
        self.patience_s = patience_s
        self._last_progress: float | None = None  # None while there is nothing to do.

    def note_work(self) -> None:
        """There is work to do. More work is not progress, so a clock that is running goes on."""
        if self._last_progress is None:
            self.note_progress()

    def note_progress(self) -> None:
        """Some work has just ended, and more may follow."""
        self._last_progress = time.monotonic()

    def note_idle(self) -> None:
        self._last_progress = None

    @property
    def stuck(self) -> bool:
        last_progress = self._last_progress
        return last_progress is not None and time.monotonic() - last_progress > self.patience_s

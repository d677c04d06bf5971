"""A thread that works on a recording every so often, on a connection of its own."""

import logging
import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from turnout.server.recording.database import open_to_write

log = logging.getLogger(__name__)

LOCK_TIMEOUT_S = 2.0
RETRY_S = 2.0


class PeriodicWork:
    """`step` returns the seconds until its next turn. It gets a last turn when this is closed.

    `if_it_fails` says what the operator loses meanwhile. A step that fails is tried again.
    """

    def __init__(self, path: Path, step: Callable[[sqlite3.Connection], float], name: str, if_it_fails: str) -> None:
        self._path, self._step, self._if_it_fails = path, step, if_it_fails
        self._woken = threading.Event()
        self._closing = False
        self._is_failing = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        self._closing = True
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        with closing(open_to_write(self._path, LOCK_TIMEOUT_S)) as database:
            while not self._closing:
                self._woken.wait(self._take_turn(database))
                self._woken.clear()
            self._take_turn(database)

    def _take_turn(self, database: sqlite3.Connection) -> float:
        try:
            pause_s = self._step(database)
        except Exception as error:
            if not self._is_failing:
                log.warning("%s: %s", self._if_it_fails, error, exc_info=not isinstance(error, sqlite3.Error))
            self._is_failing = True
            return RETRY_S
        self._is_failing = False
        return pause_s

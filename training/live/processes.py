"""The parent's handle on one worker process, which holds one instance of the user's task."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from turnout.heads.errors import TurnoutError
from turnout.training.live.supervisor import KILLED_BY_SIGNAL

MIN_START_TIMEOUT_S = 120  # A task may be dear to make, however quick its steps are.
CLOSE_TIMEOUT_S = 5


class TaskBroke(TurnoutError):
    """The task raised, hung, exited or broke its contract. That ends one episode, and not the run."""


class TaskProcess:
    """One thread makes the calls. Any thread may kill it."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._killing = threading.Lock()
        self.is_alive = True
        self._connection: Connection
        self._connection, theirs = Pipe()
        their_lifeline, self._lifeline = os.pipe()
        descriptors = (theirs.fileno(), their_lifeline)
        self._process = subprocess.Popen(
            # -P keeps the current folder from hiding Python's own modules, and -u shows prints before a kill.
            [sys.executable, "-P", "-u", "-m", "turnout.training.live.supervisor", *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=2,  # What the task prints goes to stderr, and stays out of the report.
            pass_fds=descriptors,
            start_new_session=True,
        )
        theirs.close()
        os.close(their_lifeline)

    def start(self, reference: str) -> dict[str, Any]:
        """Make the task. Returns its optional attributes."""
        try:
            return self._call("start", reference, "Making the task", max(self._timeout_s, MIN_START_TIMEOUT_S))
        except TaskBroke:
            self.kill()
            raise

    def call(self, method: str, argument: Any = None) -> dict[str, Any]:
        return self._call(method, argument, f"{method}()", self._timeout_s)

    def close(self) -> None:
        """Let the task tidy up, and then end the process."""
        if self.is_alive:
            with suppress(TaskBroke):
                self._call("close", None, "close()", CLOSE_TIMEOUT_S)
        self.kill()
        self._connection.close()

    def kill(self) -> None:
        """With every process that the task has started."""
        with self._killing:
            if not self.is_alive:
                return
            self.is_alive = False
            with suppress(BrokenPipeError):  # Closing is not enough if a fork of this process holds the pipe too.
                os.write(self._lifeline, b".")
            os.close(self._lifeline)
            self._process.wait()

    def _call(self, method: str, argument: Any, what: str, timeout_s: float) -> Any:
        try:
            self._connection.send_bytes(json.dumps([method, argument]).encode())
            if not self._connection.poll(timeout_s):
                self.kill()
                raise TaskBroke(f"{what} did not return in {timeout_s:g} s, so its process was killed. See --timeout.")
            reply = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self.kill()
            status = self._process.returncode
            how = (
                f"got signal {status - KILLED_BY_SIGNAL}"
                if status > KILLED_BY_SIGNAL
                else f"exited with status {status}"
            )
            raise TaskBroke(f"{what} did not return: its process {how}.") from None
        if "error" in reply:
            raise TaskBroke(reply["error"])
        return reply["value"]

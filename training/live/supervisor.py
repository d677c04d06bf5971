"""A worker's parent process, whose one job is to end the worker and all that it has started.

It does so when the run writes to its *lifeline*, a pipe, or when that pipe closes because the run was killed. It is a
process and not a thread, since no thread of the worker could run while a task hangs in C code.
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress

from turnout.training.live.worker import serve_calls

PR_SET_CHILD_SUBREAPER = 36
KILLED_BY_SIGNAL = 128  # As in a shell, the exit status is then this plus the signal's number.


def _end_family(worker: int) -> int:
    """Returns the worker's exit status."""
    import psutil  # After the fork, so that the worker does not wait for it.

    descendants = psutil.Process().children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(worker, signal.SIGKILL)
    for descendant in descendants:  # Some may have left the worker's process group.
        with suppress(psutil.Error):
            descendant.kill()
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    psutil.wait_procs(descendants, timeout=1)
    return status if status >= 0 else KILLED_BY_SIGNAL - status


def main() -> None:
    calls, lifeline = map(int, sys.argv[1:])
    del sys.argv[1:]  # A task may read its arguments.
    if sys.platform == "linux":  # What a dead worker leaves behind then becomes this process's child, and is found.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    worker = os.fork()
    if worker == 0:
        os.setpgid(0, 0)
        os.close(lifeline)
        os.set_inheritable(calls, False)  # Or a task's subprocess would hide the worker's death from the run.
        serve_calls(calls)
        return
    os.close(calls)
    os.read(lifeline, 1)
    os._exit(_end_family(worker))


if __name__ == "__main__":
    main()

"""How many threads torch uses on a CPU. This is the only module that sets that number.

torch has no way to give one operation or one model a thread count. It has `torch.set_num_threads`, which does two
things: it sets the count of the thread that calls it, and the count that any other thread will take when it first
uses torch. So every call reaches the whole process. Turnout makes it for two reasons: to stay within a container's
share of the cores, and to give each of two passes that run side by side half of them.
"""

import os
import platform
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

import torch

from turnout.engine.machine.container import cpu_quota

T = TypeVar("T")
BACKGROUND_NICENESS = 10


def use_threads(count: int) -> None:
    """Sets the count for the calling thread's torch operations.

    A thread that needs a certain count must call this. The count that it would inherit is whichever was set last.
    """
    # Asking also counts as this thread's first use of torch, which would otherwise undo the next line.
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


@contextmanager
def threads_restored_to(count: int) -> Iterator[None]:
    """For code in which threads set counts of their own. Afterwards, this thread and any new one get `count`."""
    try:
        yield
    finally:
        torch.set_num_threads(count)  # Even if this thread has that count: another may have set the inherited one.


def keep_within_cpu_quota() -> None:
    """torch starts a thread for each of the host's cores, however few of them a container may use."""
    if "OMP_NUM_THREADS" not in os.environ and (quota := cpu_quota()):
        use_threads(min(quota, torch.get_num_threads()))


def in_passing_thread(work: Callable[[], T], background: bool = False) -> T:
    """Runs torch code in a thread that then ends, and takes its OpenMP workers with it. Waits for the result.

    Every thread that has run torch keeps a set of workers. With more of them than cores, OpenMP puts them to sleep
    between operations, and the engine's passes take half as long again. `background` lowers the work's priority.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            # Only on Linux does this apply to just this thread, and those that it starts.
            if background and platform.system() == "Linux":
                os.nice(BACKGROUND_NICENESS)
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # A daemon, so that Ctrl-C need not wait for a download.
    return outcome.result()

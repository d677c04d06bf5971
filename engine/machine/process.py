"""Care for the whole process's threads and memory."""

import ctypes
import os
import platform
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

from turnout.engine.machine.container import cpu_quota

T = TypeVar("T")
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def in_passing_thread(work: Callable[[], T], background: bool = False) -> T:
    """Run torch code in a thread that then ends, and takes its OpenMP workers with it.

    Every thread that has run torch keeps a set of workers. With more of them than cores, OpenMP puts
    them to sleep between operations, and the engine's passes take half as long again.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            if background and platform.system() == "Linux":  # There it holds for this thread, and those that it starts.
                os.nice(10)
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # A daemon, so that Ctrl-C need not wait for a download.
    return outcome.result()


def use_threads(count: int) -> None:
    """For the calling thread's torch operations.

    torch also hands the last count that any thread set to each thread that first uses it afterwards. So a thread
    that needs a certain count must set it, and cannot rely on the one that it finds.
    """
    if torch.get_num_threads() != count:  # Asking is also that first use, which would otherwise undo the next line.
        torch.set_num_threads(count)


def keep_within_cpu_quota() -> None:
    """torch starts a thread for each of the host's cores, however few of them a container may use."""
    if "OMP_NUM_THREADS" not in os.environ and (quota := cpu_quota()):
        use_threads(min(quota, torch.get_num_threads()))


def tune_memory() -> None:
    """Settings for the whole process. Call it before the first pass."""
    # oneDNN and torch each keep 1,024 compiled kernels by default. As shapes vary, those grow past a gigabyte.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "160")
    # By default each large activation is handed back to the kernel, and faulted in again by the next layer.
    if GLIBC:
        for option, megabytes in ((M_MMAP_THRESHOLD, 32), (M_TRIM_THRESHOLD, 128), (M_TOP_PAD, 64)):
            GLIBC.mallopt(option, megabytes << 20)


def release_freed_memory() -> None:
    """As shapes vary, small lasting allocations cut the heap into holes, which would otherwise stay resident."""
    if GLIBC:
        GLIBC.malloc_trim(0)

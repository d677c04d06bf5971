"""How this process holds on to host memory. These settings reach the whole process, since none has a smaller scope."""

import ctypes
import os
import platform

MIB = 1 << 20
KEPT_KERNELS = 160
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# The options of glibc's `mallopt`, as malloc.h numbers them.
M_TRIM_THRESHOLD = -1
M_TOP_PAD = -2
M_MMAP_THRESHOLD = -3


def tune_memory() -> None:
    """Call it before the first pass on a CPU."""
    # oneDNN and torch each keep 1,024 compiled kernels by default. As shapes vary, those grow past a gigabyte.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(KEPT_KERNELS))
    # By default each large activation is handed back to the operating system, and faulted in again by the next layer.
    if GLIBC:
        GLIBC.mallopt(M_MMAP_THRESHOLD, 32 * MIB)
        GLIBC.mallopt(M_TRIM_THRESHOLD, 128 * MIB)
        GLIBC.mallopt(M_TOP_PAD, 64 * MIB)


def release_freed_memory() -> None:
    """As shapes vary, small lasting allocations cut the heap into holes, which would otherwise stay resident."""
    if GLIBC:
        GLIBC.malloc_trim(0)

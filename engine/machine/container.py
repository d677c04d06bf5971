"""What a container's control groups leave this process. torch and psutil see the whole host's cores and memory."""

import math
from pathlib import Path, PurePosixPath
from typing import NamedTuple

ROOT = Path("/")


class MemoryFiles(NamedTuple):
    limit: str
    usage: str
    statistic_prefix: str  # How the keys in memory.stat begin.


MEMORY_FILES = (
    MemoryFiles("memory.max", "memory.current", ""),  # Version 2 of control groups.
    MemoryFiles("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),  # Version 1.
)


def cpu_quota() -> int | None:
    """In whole cores, or None if there is none. Rounded down, since a throttled thread holds up all the others."""
    quotas = []
    for group in _groups("cpu"):
        # Version 2 has the allowed time and its period in one file, and version 1 in two.
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if _is_a_limit(words):
            allowed_us, period_us = map(int, words)
            quotas.append(max(1, allowed_us // period_us))
    return min(quotas, default=None)


def free_memory_bytes() -> float:
    """Infinite if there is no limit."""
    free = math.inf
    for group in _groups("memory"):
        for files in MEMORY_FILES:
            limit = _words(group / files.limit)
            if _is_a_limit(limit):
                free = min(free, max(0, int(limit[0]) - _used_bytes(group, files)))
    return free


def _used_bytes(group: Path, files: MemoryFiles) -> int:
    """Cached files count as free, since the kernel drops them before it kills."""
    words = _words(group / "memory.stat")  # Each line is a key and a number.
    statistics = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    cached = sum(statistics.get(files.statistic_prefix + key, 0) for key in ("active_file", "inactive_file"))
    return sum(map(int, _words(group / files.usage))) - cached


def _is_a_limit(words: list[str]) -> bool:
    """A missing file, "max" and "-1" all mean that there is none."""
    return bool(words) and words[0].isdecimal()


def _groups(controller: str) -> list[Path]:
    """The folders of this process's group and of those above it, any of which may set a limit.

    Some may not exist: a container is often told its group's path on the host, but has that group mounted as the top.
    """
    folders = []
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        top = ROOT / "sys/fs/cgroup" / (controller if controllers else "")  # Version 2 has one tree for all.
        group = PurePosixPath(path.lstrip("/"))
        folders += [top / each for each in (group, *group.parents)]
    return folders


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

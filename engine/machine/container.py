"""What a container's control groups leave this process. torch and psutil see the whole host's cores and memory."""

import math
from pathlib import Path, PurePosixPath

ROOT = Path("/")
# For versions 2 and 1 of cgroups: the file with the limit, the one with the usage, and how memory.stat's keys begin.
MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def cpu_quota() -> int | None:
    """In whole cores, or None if there is none. Rounded down, since a throttled thread holds up all the others."""
    quotas = []
    for group in _groups("cpu"):
        stated = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if stated and stated[0].isdecimal():  # "max" and "-1" mean no limit.
            quotas.append(max(1, int(stated[0]) // int(stated[1])))
    return min(quotas, default=None)


def free_memory_bytes() -> float:
    """Infinite if there is no limit. Cached files count as free, since the kernel drops them before it kills."""
    free = math.inf
    for group in _groups("memory"):
        for limit_file, usage_file, prefix in MEMORY_FILES:
            limit = _words(group / limit_file)
            if not limit or not limit[0].isdecimal():
                continue
            words = _words(group / "memory.stat")
            statistics = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            cached = sum(statistics.get(prefix + key, 0) for key in ("active_file", "inactive_file"))
            used = sum(map(int, _words(group / usage_file))) - cached
            free = min(free, max(0, int(limit[0]) - used))
    return free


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

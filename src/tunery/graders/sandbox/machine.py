"""Measures the room that this machine has for more sandboxes. In a container, that is the room within its limits."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from tunery.schemas.attempts import CORES_VARIABLE

CGROUP = Path("/sys/fs/cgroup")
# For cgroups v2 and v1: the files with the limit, the use and the statistics, and the statistic for reclaimable cache.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_inactive_file"),
)
# Likewise, the files that together have the CPU's quota and its period.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def usable_cores(cgroup: Path = CGROUP) -> float:
    """Return how many cores this process and its children can count on.

    A pod sees all its node's cores, but on a busy node it gets only those that it requested.
    """
    cores: float = len(os.sched_getaffinity(0)) if psutil.LINUX else os.cpu_count() or 1
    cores = min(cores, float(os.environ.get(CORES_VARIABLE, cores)))
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # no limit is written as "max" or as -1
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            cores = min(cores, quota / period) if quota > 0 else cores
    return cores


def free_memory_bytes(cgroup: Path = CGROUP) -> int:
    """Return how much more memory this process and its children can take."""
    free: int = psutil.virtual_memory().available
    for *names, cache in _MEMORY_FILES:
        with suppress(OSError, ValueError):
            limit, used, statistics = ((cgroup / name).read_text() for name in names)
            reclaimable = dict(line.split() for line in statistics.splitlines()).get(cache, "0")
            free = min(free, int(limit) - int(used) + int(reclaimable))
    return free


def running_threads(pid: int) -> int:
    """Count a process's threads that are running, or that wait only for a core or a disk."""
    with suppress(OSError, psutil.Error):
        if not psutil.LINUX:
            return int(psutil.Process(pid).status() == psutil.STATUS_RUNNING)
        stats = [(task / "stat").read_bytes() for task in Path(f"/proc/{pid}/task").iterdir()]
        return sum(stat.rpartition(b") ")[2].startswith((b"R", b"D")) for stat in stats)
    return 1  # it has only just ended, or one of its threads has

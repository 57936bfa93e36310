"""How much memory this process may use: the host's, or its container's if that is less."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from tfbridge.host.cgroups import group_directories, read_kernel_file

_MEMINFO_UNIT_BYTES = 1024


class _GroupMemory(NamedTuple):
    """The limit of a control group and its use, in bytes. The page cache is not counted as used."""

    limit: int
    used: int


def total_memory() -> int:
    """Return the bytes of the host's memory, or of the lowest cgroup limit if that is less."""
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    group_limits = [group.limit for group in _limited_groups()]
    return min([host_bytes, *group_limits])


def free_memory() -> int:
    """Return the bytes that could still be allocated, counting the page cache as free."""
    available = _read_counters(Path("/proc/meminfo")).get("MemAvailable:")
    free_in_groups = [group.limit - group.used for group in _limited_groups()]
    if available is None:
        return min([total_memory(), *free_in_groups])
    return min([available * _MEMINFO_UNIT_BYTES, *free_in_groups])


def _limited_groups() -> list[_GroupMemory]:
    """Return the control groups above this process that have a limit, as Docker and Slurm set."""
    groups = []
    for directory in group_directories("memory"):
        text = read_kernel_file(directory / "memory.max") or read_kernel_file(
            directory / "memory.limit_in_bytes"
        )
        if not text.isdigit():
            continue
        counters = _read_counters(directory / "memory.stat")
        limit = int(text)
        # Version 1 also reports the limit of the groups above a container, which it cannot see.
        limit = min(limit, counters.get("hierarchical_memory_limit", limit))
        if "total_rss" in counters:  # Version 1.
            used = counters["total_rss"] + counters.get("total_shmem", 0)
        else:
            used = counters.get("anon", 0) + counters.get("shmem", 0)
        groups.append(_GroupMemory(limit, used))
    return groups


def _read_counters(path: Path) -> dict[str, int]:
    """Read a file in which each line starts with a name and a number."""
    counters = {}
    for line in read_kernel_file(path).splitlines():
        name, value, *_ = line.split()
        counters[name] = int(value)
    return counters

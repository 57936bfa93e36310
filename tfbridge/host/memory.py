"""How much memory this process may use: the host's, or its container's if that is less."""

from __future__ import annotations

import os
from pathlib import Path

from tfbridge.host.cgroups import groups_of, text_of


def total_memory() -> int:
    """The bytes of the host's memory, or of the lowest cgroup limit."""
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([host, *(limit for limit, _ in _cgroups())])


def free_memory() -> int:
    """The bytes that could still be taken, counting the page cache as free."""
    host = _table(Path("/proc/meminfo")).get("MemAvailable:")
    spare = [limit - used for limit, used in _cgroups()]
    return min([total_memory() if host is None else host * 1024, *spare])


def _cgroups() -> list[tuple[int, int]]:
    """The limit and use of each control group above this process, as Docker and Slurm set them."""
    found = []
    for group in groups_of("memory"):
        limit = text_of(group / "memory.max") or text_of(group / "memory.limit_in_bytes")
        if limit.isdigit():
            stat = _table(group / "memory.stat")
            # Version 1 also tells of the groups above a container, which cannot be seen from it.
            lowest = min(int(limit), stat.get("hierarchical_memory_limit", int(limit)))
            names = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
            found.append((lowest, sum(stat.get(name, 0) for name in names)))
    return found


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, text_of(path).splitlines())}

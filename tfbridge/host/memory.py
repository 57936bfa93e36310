"""How much memory this process may use: the host's, or its container's if that is less."""

from __future__ import annotations

import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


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
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        for part in Path(group.lstrip("/")), *Path(group.lstrip("/")).parents:
            directory = _CGROUP / controllers / part
            limit = _text(directory / ("memory.limit_in_bytes" if controllers else "memory.max"))
            if limit.strip().isdigit():
                use = _table(directory / "memory.stat")
                names = ("total_rss", "total_shmem") if controllers else ("anon", "shmem")
                found.append((int(limit), sum(use.get(name, 0) for name in names)))
    return found


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _text(path).splitlines())}


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

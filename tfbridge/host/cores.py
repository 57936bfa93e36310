"""How many cores this process may use, given its CPU affinity and its control groups' limits."""

from __future__ import annotations

import functools
import math
import os
import re
from pathlib import Path

from tfbridge.host.cgroups import group_directories, read_kernel_file


def allowed_cores() -> int:
    """Return the number of cores that this process may run on, or its CPU quota if that is less."""
    return share_of_cores(1)


def share_of_cores(ranks: int) -> int:
    """Return the number of cores for one of the `ranks` processes on this host.

    Only what the ranks have together is divided. This process's affinity just caps its share,
    because a launcher may have divided the cores already.
    """
    affinity = _affinity()
    limits = [len(affinity), _count_shared_cores(affinity, ranks) / ranks]
    groups = group_directories("cpu")
    shared_groups = _shared_groups(groups, ranks)
    for group in groups:
        quota = _read_quota(group)
        if group in shared_groups:
            quota /= ranks
        limits.append(quota)
    return math.ceil(min(limits))


def _affinity() -> set[int]:
    """Return the cores that this process is bound to."""
    if hasattr(os, "sched_getaffinity"):
        return set(os.sched_getaffinity(0))
    return set(range(os.cpu_count() or 1))


def _count_shared_cores(affinity: set[int], ranks: int) -> int:
    """Return how many cores the container or the job has, or failing that the host."""
    if ranks > 1:
        for group in _shared_groups(group_directories("cpuset"), ranks):
            cores = _read_cpuset(group)
            if cores >= affinity:
                return len(cores)
    return max(os.cpu_count() or 1, len(affinity))


def _read_cpuset(group: Path) -> set[int]:
    """Return the cores of a group, which it lists as in "0-3,8"."""
    text = read_kernel_file(group / "cpuset.cpus.effective") or read_kernel_file(
        group / "cpuset.cpus"
    )
    cores: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        cores.update(range(int(first), int(last or first) + 1))
    return cores


def _read_quota(group: Path) -> float:
    """Return how many cores' worth of time a group may use. It is infinite if there is no limit."""
    fields = read_kernel_file(group / "cpu.max").split()
    if not fields:  # Version 1 has a file for each.
        fields = [
            read_kernel_file(group / "cpu.cfs_quota_us"),
            read_kernel_file(group / "cpu.cfs_period_us"),
        ]
    try:
        quota, period = map(int, fields)
    except ValueError:  # There is none, or it is "max".
        return math.inf
    if quota > 0 and period > 0:
        return quota / period
    return math.inf


@functools.lru_cache(maxsize=16)  # Workers that start later must not change the answer.
def _shared_groups(groups: tuple[Path, ...], ranks: int) -> tuple[Path, ...]:
    """Return the groups that contain all the ranks.

    That is all of them, unless the innermost has too few processes.
    """
    if not groups:
        return groups
    num_processes = len(read_kernel_file(groups[0] / "cgroup.procs").split())
    if 0 < num_processes < ranks:
        return groups[1:]
    return groups

"""How many cores this process may use."""

from __future__ import annotations

import functools
import math
import os
import re
from pathlib import Path

from tfbridge.host.cgroups import groups_of, text_of


def allowed_cores() -> int:
    """The number of cores that this process may run on, or its CPU quota if that is less."""
    return share_of_cores(1)


def share_of_cores(ranks: int) -> int:
    """The cores of one of this host's `ranks`.

    What is divided is what the ranks have together. The cores that this process is bound to only
    cap its share, because a launcher may have divided them already.
    """
    bound = _bound_cores()
    shares = [len(bound), _common_cores(bound, ranks) / ranks]
    groups = groups_of("cpu")
    common = _common(groups, ranks)
    shares += (_quota(group) / (ranks if group in common else 1) for group in groups)
    return math.ceil(min(shares))


def _bound_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return set(os.sched_getaffinity(0))
    return set(range(os.cpu_count() or 1))


def _common_cores(bound: set[int], ranks: int) -> int:
    """How many cores the container or the job has, or failing that the host."""
    for group in _common(groups_of("cpuset"), ranks) if ranks > 1 else ():
        listed = text_of(group / "cpuset.cpus.effective") or text_of(group / "cpuset.cpus")
        spans = re.findall(r"(\d+)(?:-(\d+))?", listed)
        cores = {
            core for first, last in spans for core in range(int(first), int(last or first) + 1)
        }
        if cores >= bound:
            return len(cores)
    return max(os.cpu_count() or 1, len(bound))


def _quota(group: Path) -> float:
    """The cores' worth of time that a group may take."""
    words = text_of(group / "cpu.max").split() or [
        text_of(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    try:
        quota, period = map(int, words)
    except ValueError:  # There is none, or it is "max".
        return math.inf
    return quota / period if quota > 0 and period > 0 else math.inf


@functools.lru_cache(maxsize=16)  # Workers that start later must not change the answer.
def _common(groups: tuple[Path, ...], ranks: int) -> tuple[Path, ...]:
    """The groups that hold all the ranks: all but an innermost that has too few processes."""
    processes = text_of(groups[0] / "cgroup.procs").split() if groups else []
    return groups[1:] if 0 < len(processes) < ranks else groups

"""How many cores this process may use."""

from __future__ import annotations

import math
import os
from pathlib import Path


def allowed_cores() -> int:
    """The number of cores that the scheduler may run this process on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_of_cores(neighbours: int, may_be_bound: bool) -> int:
    """The cores of one of a host's `neighbours` processes.

    Where a launcher may have bound it to cores of its own, those are not divided again.
    """
    pool = os.cpu_count() or 1 if may_be_bound else allowed_cores()
    return max(min(allowed_cores(), math.ceil(min(pool, _container_quota()) / neighbours)), 1)


def _container_quota() -> float:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join(Path("/sys/fs/cgroup", n).read_text() for n in names).split()
            return int(quota) / int(period) if int(quota) > 0 else math.inf
        except (OSError, ValueError):  # Another cgroup version, or "max".
            continue
    return math.inf

"""What every tool needs: progress, threads, and equal parts."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm import tqdm

from tfbridge.loading.prefetch import Job, run_ahead

Report = dict[str, Any]

_MAX_THREADS = 8


def progress(action: str, total: int | None, unit: str) -> Any:
    """A bar on a terminal, and nothing elsewhere."""
    return tqdm(desc=action, total=total, unit=unit, unit_scale=True, leave=False, disable=None)


def in_order(tasks: Iterable[Callable[[], Any]]) -> Iterator[Any]:
    """Run a few tasks ahead on threads."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    jobs = (Job([task], lambda results: results[0]) for task in tasks)
    return run_ahead(jobs, min(cores or 1, _MAX_THREADS))

"""The machine's cores, temporary space, and Linux's counters for this process."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def count_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder, in which tfbridge also keeps its indexes."""
    with tempfile.TemporaryDirectory(prefix="tfbridge-benchmark-") as name:
        os.environ["TFBRIDGE_CACHE"] = f"{name}/cache"
        yield Path(name)


@contextlib.contextmanager
def inside_scratch_folder() -> Iterator[None]:
    """Make a `scratch_folder` the working directory."""
    previous = os.getcwd()
    with scratch_folder() as scratch:
        os.chdir(scratch)
        try:
            yield
        finally:
            os.chdir(previous)


def read_counter(file: str, name: str) -> int:
    """Read a number from /proc/self, such as "VmHWM" in "status"."""
    text = Path("/proc/self", file).read_text()
    return int(text.partition(f"{name}:")[2].split()[0])


def resident_mb() -> float:
    return read_counter("status", "VmRSS") * 1024 / 1e6


def peak_resident_mb() -> float:
    return read_counter("status", "VmHWM") * 1024 / 1e6


def proportional_bytes() -> int:
    """Return this process's share of the host's memory. A shared page counts once in all."""
    private_kb = read_counter("smaps_rollup", "Pss_Anon")
    shared_kb = read_counter("smaps_rollup", "Pss_Shmem")
    return 1024 * (private_kb + shared_kb)


def scaled(count: int, scale: float, multiple: int = 1) -> int:
    """Apply --scale to an amount of data. The result is a positive multiple of `multiple`."""
    return max(round(count * scale / multiple), 1) * multiple

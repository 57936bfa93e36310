"""Measure the start of ImageNet training, from before tfbridge is imported but after torch is.

So this module must not import tfbridge at its top. Each function needs a process of its own.
"""

from __future__ import annotations

import time
from typing import NamedTuple

from torch.utils.data import DataLoader

from measuring.machine import peak_resident_mb, resident_mb

BATCH_SIZE = 64


class FirstRun(NamedTuple):
    first_batch_seconds: float
    compiled_seconds: float
    images_per_second: float  # Until the kernels are compiled.


def _open_loader(files: list[str]) -> DataLoader:
    from tfbridge import ImageNet, TFRecordShards

    recipe = ImageNet(train=True)
    dataset = TFRecordShards(files, transform=recipe, batch_size=BATCH_SIZE, shuffle=True)
    return DataLoader(dataset, batch_size=None)


def time_first_batch(files: list[str]) -> float:
    started = time.perf_counter()
    next(iter(_open_loader(files)))
    return time.perf_counter() - started


def time_first_run(files: list[str]) -> FirstRun:
    """Load until the kernels have been compiled in the background. Numba's cache must be empty."""
    started = time.perf_counter()
    from tfbridge.backends import compiling

    loader = _open_loader(files)
    arrivals = []
    while not arrivals or compiling.is_waiting():
        for _ in loader:
            arrivals.append(time.perf_counter() - started)
            if not compiling.is_waiting():
                break
    return FirstRun(arrivals[0], arrivals[-1], BATCH_SIZE * len(arrivals) / arrivals[-1])


def measure_peaks(files: list[str], epochs: int) -> tuple[float, list[float]]:
    """Return the most MB that loading adds, and the most that was seen in each epoch."""
    before = resident_mb()
    loader = _open_loader(files)
    next(iter(loader))
    by_epoch = []
    for epoch in range(1, 1 + epochs):
        loader.dataset.set_epoch(epoch)
        by_epoch.append(max(resident_mb() for _ in loader) - before)
    return peak_resident_mb() - before, by_epoch

"""Running a `Loader`'s pass in worker processes."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import threading
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from tfbridge.batches.packing import pack
from tfbridge.distributed.worker_link import without_links
from tfbridge.host import upstream
from tfbridge.host.counters import Counters
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.runner import Items, run_pass
from tfbridge.plan.schedule import EpochPlan


def run_in_workers(
    pipeline: Pipeline, plan: EpochPlan, cores: int, num_workers: int, counters: Counters
) -> Items:
    """Yield the batches of all workers in order. The workers end when the generator does."""
    loader = DataLoader(
        _WorkerShares(pipeline, plan, cores),
        batch_size=None,
        num_workers=num_workers,
        collate_fn=_unchanged,
        worker_init_fn=_exit_with_owner,
        generator=torch.Generator(),  # Or it would draw from the training loop's generator.
    )
    with without_links():
        deliveries = iter(loader)
    try:
        for batch, new_seconds in deliveries:
            for (stage, num_threads), seconds in new_seconds.items():
                counters.add(stage, num_threads * num_workers, seconds)
            yield batch
    finally:
        upstream.end_workers(deliveries)


class _WorkerShares(IterableDataset[Any]):
    """Gives each of a worker's batches, with what its counters have gained since the one before."""

    def __init__(self, pipeline: Pipeline, plan: EpochPlan, cores: int) -> None:
        self._pipeline = pipeline
        self._plan = plan
        self._cores = cores

    def __iter__(self) -> Items:
        counters = Counters()
        reported = counters.totals()
        batches = run_pass(self._pipeline, self._plan, self._cores, counters=counters)
        with contextlib.closing(batches):
            for batch in batches:
                totals = counters.totals()
                yield pack(batch), {key: totals[key] - reported.get(key, 0) for key in totals}
                reported = totals


def _exit_with_owner(worker_id: int) -> None:
    """Make a worker exit when the process that started it does.

    PyTorch's workers end with their parent, but a fork server outlives a job that is killed.
    """
    owner = multiprocessing.parent_process()
    if owner is None or owner.pid == os.getppid():
        return

    def wait_and_exit() -> None:
        owner.join()
        os._exit(1)

    threading.Thread(target=wait_and_exit, name="tfbridge-owner", daemon=True).start()


def _unchanged(batch: object) -> object:
    return batch

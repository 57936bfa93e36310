"""One pass of a `Loader`: through workers, to a device, and with nothing left when it closes."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from tfbridge.distributed.topology import Topology
from tfbridge.distributed.worker_link import without_links
from tfbridge.host import upstream
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.runner import run_pass
from tfbridge.pipeline.stages import run_on_device
from tfbridge.plan.schedule import ReshardHistory


class Pass(IterableDataset[Any]):
    """A rank's batches from the position `start` of an epoch on."""

    def __init__(
        self,
        pipeline: Pipeline,
        epoch: int,
        topology: Topology,
        start: int,
        divisions: ReshardHistory,
    ) -> None:
        self._pipeline = pipeline
        self._cores = topology.cores
        self.schedule = pipeline.schedule(topology, start)
        self._plan = pipeline.order.plan(self.schedule, epoch, divisions)
        self.divisions = self._plan.divisions

    def __iter__(self) -> Generator[Any, None, None]:
        """Yield the share of this process, which may be a worker."""
        return run_pass(self._pipeline, self._plan, self._cores)

    def batches(
        self, num_workers: int, device: torch.device | None
    ) -> Generator[object, None, None]:
        """Yield the batches of all workers in order, on the device if there is one."""
        stages = self._pipeline.device_stages
        with self._host_batches(num_workers) as batches:
            if device is not None or stages:
                is_masked = self._pipeline.batching.is_masked
                batches = run_on_device(stages, batches, device or torch.device("cpu"), is_masked)
            yield from batches

    @contextlib.contextmanager
    def _host_batches(self, num_workers: int) -> Iterator[Iterator[object]]:
        if num_workers == 0:
            with contextlib.closing(iter(self)) as batches:
                yield batches
            return
        loader = DataLoader(
            self,
            batch_size=None,
            num_workers=num_workers,
            collate_fn=_unchanged,
            worker_init_fn=_exit_with_owner,
            generator=torch.Generator(),  # Or it would draw from the training loop's generator.
        )
        with without_links():
            worker_batches = iter(loader)
        try:
            yield worker_batches
        finally:
            upstream.end_workers(worker_batches)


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

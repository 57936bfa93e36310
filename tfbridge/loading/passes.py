"""One pass of a `Loader`: through workers, to a device, and with nothing left when it closes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import multiprocessing
import os
import threading
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from tfbridge.batches.devices import delivered
from tfbridge.distributed.topology import Topology
from tfbridge.distributed.worker_link import without_links
from tfbridge.errors import RowError
from tfbridge.host import upstream
from tfbridge.pipeline.parts import Nothing, located
from tfbridge.pipeline.pipeline import Pipeline
from tfbridge.plan.schedule import Divisions


class Pass(IterableDataset[Any]):
    """A rank's batches from position `start` of an epoch on."""

    def __init__(
        self, pipeline: Pipeline, epoch: int, topology: Topology, start: int, divisions: Divisions
    ) -> None:
        self._pipeline, self._topology = pipeline, topology
        self.schedule = pipeline.schedule(topology, start)
        self._plan = pipeline.order.plan(self.schedule, epoch, divisions)
        self.divisions = self._plan.divisions

    def __iter__(self) -> Generator[Any, None, None]:
        return self._pipeline.run(self._plan, self._topology.cores)

    def batches(self, num_workers: int, device: torch.device | None) -> Generator[Any, None, None]:
        with self._opened(num_workers) as batches:
            if device is not None or self._pipeline.device_step is not None:
                finish = functools.partial(self._finished, itertools.count())
                batches = delivered(batches, device or torch.device("cpu"), finish)
            yield from batches

    @contextlib.contextmanager
    def _opened(self, num_workers: int) -> Iterator[Iterator[Any]]:
        if num_workers == 0:
            with contextlib.closing(iter(self)) as own:
                yield own
            return
        loader = DataLoader(
            self,
            batch_size=None,
            num_workers=num_workers,
            collate_fn=_unchanged,
            worker_init_fn=_end_with_owner,
            generator=torch.Generator(),  # Or it would draw from the training loop's stream.
        )
        with without_links():
            batches: Any = iter(loader)
        try:
            yield batches
        finally:
            upstream.end_workers(batches)

    def _finished(self, steps: Iterator[int], batch: Any) -> Any:
        step = next(steps)
        if self._pipeline.device_step is None or type(batch) is Nothing:
            return batch
        slots = self._plan.slots(range(step, step + 1))
        try:
            return self._pipeline.device_step(batch, slots)
        except RowError as failure:
            with contextlib.closing(self._pipeline.source.open(False)) as reader:
                raise located(failure, reader, slots) from None


def _end_with_owner(_: int) -> None:
    """Make a worker exit when the process that started it does.

    PyTorch's workers end with their parent, but a fork server outlives a job that is killed.
    """
    owner = multiprocessing.parent_process()
    if owner is None or owner.pid == os.getppid():
        return

    def watch() -> None:
        owner.join()
        os._exit(1)

    threading.Thread(target=watch, name="tfbridge-owner", daemon=True).start()


def _unchanged(batch: Any) -> Any:
    return batch

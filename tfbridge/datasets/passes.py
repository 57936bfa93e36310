"""One pass of a `Loader`: through workers, to a device, and with nothing left when it closes."""

from __future__ import annotations

import contextlib
import logging

import torch

from tfbridge.batches.devices import with_index
from tfbridge.batches.pinning import PinnedMemory
from tfbridge.datasets.workers import run_in_workers
from tfbridge.distributed.topology import Topology
from tfbridge.host.buffers import PAGEABLE, HostMemory
from tfbridge.host.counters import Counters
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.device_maps import NeedsHost, map_on_device, try_on_device
from tfbridge.pipeline.runner import Items, run_pass
from tfbridge.pipeline.stages import RunsOn, run_on_device
from tfbridge.plan.schedule import ReshardHistory

_log = logging.getLogger("tfbridge")


class Pass:
    """A rank's batches from the position `start` of an epoch on.

    `maps_on_host` keeps the user's functions of a batch off the GPU. It becomes true if one of them
    turns out to need that.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        epoch: int,
        topology: Topology,
        start: int,
        divisions: ReshardHistory,
        counters: Counters,
        maps_on_host: bool,
    ) -> None:
        self._pipeline = pipeline
        self._cores = topology.cores
        self._counters = counters
        self.maps_on_host = maps_on_host
        self.schedule = pipeline.schedule(topology, start)
        self._plan = pipeline.order.plan(self.schedule, epoch, divisions)
        self.divisions = self._plan.divisions

    def batches(self, num_workers: int, device: torch.device | None) -> Items:
        """Yield the batches of all workers in order, on the device if there is one."""
        pipeline = self._pipeline
        if device is None and not pipeline.device_stages:
            yield from self._on_host(pipeline, num_workers)
            return
        device = with_index(device or torch.device("cpu"))
        if pipeline.device_stages:
            batches = self._on_device(pipeline, num_workers, device)
            yield from map_on_device(pipeline, batches, self._plan, device, self._counters)
            return
        num_done = 0
        if device.type == "cuda" and (quicker := self._finishing_on_gpu(num_workers)):
            batches = self._on_device(quicker, num_workers, device)
            try:
                yield from try_on_device(quicker, batches, self._plan, device, self._counters)
                return
            except NeedsHost as failure:
                _log.info("tfbridge: map_batches runs on the CPU, as on the GPU %s", failure.reason)
                self.maps_on_host = True
                num_done = failure.step
        yield from self._on_device(pipeline, num_workers, device, num_done)

    def _finishing_on_gpu(self, num_workers: int) -> Pipeline | None:
        """Return a pipeline that sends the same batches in fewer bytes, or None."""
        stages = self._pipeline.batch_stages
        # The user has asked for these to run ahead of the loop, which they could not on the GPU.
        runs_ahead = num_workers > 0 or any(stage.runs_on is RunsOn.POOL for stage in stages)
        if stages and (runs_ahead or self.maps_on_host):
            return None
        return self._pipeline.finishing_on_device()

    def _on_device(
        self, pipeline: Pipeline, num_workers: int, device: torch.device, num_done: int = 0
    ) -> Items:
        """Yield the batches on the device, after the pipeline's `device_stages`."""
        batching = pipeline.batching
        # Arrays that the user's code gets may be kept, or never be sent.
        runs_user_code = pipeline.host_stages or pipeline.sample_stages or batching.collate_fn
        memory = PinnedMemory(device) if device.type == "cuda" and not runs_user_code else PAGEABLE
        batches = self._on_host(pipeline, num_workers, num_done, memory)
        with contextlib.closing(batches):
            stages = pipeline.device_stages
            yield from run_on_device(stages, batches, device, batching.is_masked, self._counters)

    def _on_host(
        self, pipeline: Pipeline, num_workers: int, num_done: int = 0, memory: HostMemory = PAGEABLE
    ) -> Items:
        if num_workers == 0:
            return run_pass(pipeline, self._plan, self._cores, num_done, self._counters, memory)
        assert num_done == 0, "with workers, the user's functions are never tried on the GPU"
        return run_in_workers(pipeline, self._plan, self._cores, num_workers, self._counters)

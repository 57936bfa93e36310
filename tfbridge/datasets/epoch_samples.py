"""One epoch of an iterable dataset by index, so that it can be written out on several processes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Subset

from tfbridge.arrays import Ints
from tfbridge.datasets.base import PlannedDataset, epochs_of, pipeline_of
from tfbridge.datasets.indexed import IndexedShards, pipeline_of_indexed
from tfbridge.datasets.loader import Loader
from tfbridge.distributed.epoch_state import EpochState
from tfbridge.distributed.topology import Placement, Topology
from tfbridge.errors import ArgumentError
from tfbridge.pipeline.batching import Batching
from tfbridge.pipeline.definition import Pipeline
from tfbridge.plan.schedule import EpochPlan


class EpochSamples(IndexedShards):
    """The samples of a dataset's next epoch, in its order, unbatched and with no filler.

    They are all the samples, unless the dataset was given a rank or a group. One that is skipped as
    damaged is a `SkippedStep`. The dataset itself does not move to another epoch.
    """

    _plan: EpochPlan

    def __init__(self, dataset: PlannedDataset) -> None:
        pipeline = pipeline_of(dataset)
        pipeline.refuse_device_stages()
        if pipeline.batch_stages:
            raise ArgumentError(
                "this dataset has map_batches(), and is written one sample at a time. Give the "
                "dataset from before that, or loop over it with ShardedWriter.write_batch."
            )
        epochs = epochs_of(dataset)
        topology = Topology(rank=0, world_size=1, cores=1)
        if not epochs.state.placement.is_detected:
            topology = epochs.state.topology()
        self._pipeline = replace(pipeline, batching=Batching(remainder="uneven"))
        schedule = self._pipeline.schedule(topology)
        self._plan = pipeline.order.plan(schedule, epochs.start().next.epoch)
        self._size = schedule.num_steps
        self._state = EpochState(Placement(0, 1, None))
        self._fetchers = {}

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Read the samples at `indices`, which must be consecutive."""
        first = self._sample(indices[0])
        return self._fetcher()(self._plan.indices(range(first, first + len(indices))))

    def _records(self, indices: Sequence[int]) -> Ints:
        steps = [range(index, index + 1) for index in indices]
        return np.concatenate([self._plan.indices(step).records for step in steps])


def as_samples(source: object) -> IndexedShards | None:
    """Return one of our datasets as a map-style dataset, or None for any other source."""
    if isinstance(source, IndexedShards):
        return source
    # A user's subclass may yield something else than its pipeline does.
    if isinstance(source, PlannedDataset) and type(source).__iter__ is PlannedDataset.__iter__:
        return EpochSamples(source)
    return None


def pipelines_in(source: object) -> list[Pipeline]:
    """Return the parts of each of our datasets that `source` is, or that PyTorch's classes wrap."""
    if isinstance(source, PlannedDataset):
        return [pipeline_of(source)]
    if isinstance(source, IndexedShards):
        return [pipeline_of_indexed(source)]
    if isinstance(source, (Subset, DataLoader, Loader)):
        return pipelines_in(source.dataset)
    if isinstance(source, (ConcatDataset, ChainDataset)):
        return [pipeline for dataset in source.datasets for pipeline in pipelines_in(dataset)]
    return []

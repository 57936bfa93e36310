"""The base classes of the iterable datasets."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from tfbridge.datasets.iterator import ShardsIterator, refuse_sharding_again
from tfbridge.datasets.old_pickles import upgrade_dataset_state
from tfbridge.distributed.epoch_counter import EpochCounter
from tfbridge.distributed.epoch_state import EpochState
from tfbridge.distributed.topology import Placement, RankInfo
from tfbridge.errors import ArgumentError, require_int
from tfbridge.fixed_arguments import FixedArguments
from tfbridge.host.upstream import is_called_by_accelerate
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.stages import RunsOn, Stage
from tfbridge.pipeline.wrappers.skip_log import SkipLog

Self = TypeVar("Self", bound="PlannedDataset")


class ShardedDataset(FixedArguments, IterableDataset[Any]):
    """A dataset that knows its epoch and its rank, in workers too, and so shards itself."""

    def __init__(self, placement: Placement) -> None:
        self._state = EpochState(placement)
        self._epochs = EpochCounter(self._state)

    def set_epoch(self, epoch: int) -> None:
        """Choose the `epoch`, and so the order and augmentations, of the next pass.

        Without it, each pass is the epoch after the last. Use the same number on every rank.
        """
        # This is the one call of accelerate that reaches the main process of every rank.
        if is_called_by_accelerate():
            refuse_sharding_again(self._state.topology().world_size)
        self._epochs.set_epoch(require_int("epoch", epoch, 0))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_dataset_state(state))


class PlannedDataset(ShardedDataset):
    """A dataset that runs a `Pipeline`. Its subclasses differ in the parts that they assemble."""

    def __init__(self, placement: Placement, pipeline: Pipeline) -> None:
        super().__init__(placement)
        self._pipeline = pipeline

    @property
    def num_records(self) -> int:
        """The number of records in an epoch, over all ranks."""
        return self._pipeline.order.size

    @property
    def cached_bytes(self) -> int:
        """How much of the cache this host's processes have filled."""
        return sum(cache.used_bytes for cache in self._pipeline.caches)

    @property
    def num_skipped(self) -> int:
        """The damaged records that this rank and its workers have met in the latest epoch."""
        skip_log = self._pipeline.skip_log
        return len(skip_log.records(self._state.topology().rank)) if skip_log else 0

    @property
    def rank_info(self) -> RankInfo:
        """The `rank` and `world_size` that a pass started now would use, and their `source`.

        Its `threads` are those of a pass in this process. Workers divide the rank's cores.
        """
        rank, world_size, cores, source = self._state.topology()
        return RankInfo(rank, world_size, source, self._pipeline.num_threads(cores))

    def map_batches(self: Self, fn: Callable[[Any], Any], on_threads: bool = False) -> Self:
        """Return a dataset that yields `fn(batch)` for each batch. It needs `batch_size`.

        Args:
            fn: a function of one batch, such as MixUp. The generators of torch, NumPy and `random`
                are seeded for each step and rank, and then restored. Under `remainder="mask"` it
                gets the batch without `valid`.
            on_threads: run it ahead of the loop, on threads. It must then draw nothing from those
                generators.

        In a `Loader` on a GPU, `fn` gets the batches of `Images` on that GPU. If it fails there, it
        is called again on the CPU.
        """
        pipeline = self._pipeline
        if not callable(fn):
            raise ArgumentError(f"map_batches needs a function of one batch, not {fn!r}")
        stage = Stage("map_batches", fn, RunsOn.POOL if on_threads else RunsOn.CONSUMER)
        return self._with_pipeline(dataclasses.replace(pipeline, stages=(*pipeline.stages, stage)))

    def __len__(self) -> int:
        """The number of items, batches or examples, that this rank yields in an epoch."""
        return self._pipeline.schedule(self._state.topology()).num_steps

    def __iter__(self) -> Iterator[Any]:
        return ShardsIterator(self, self._pipeline, self._epochs)

    def _with_pipeline(self: Self, pipeline: Pipeline) -> Self:
        """Return a copy that runs this pipeline. It counts its own epochs and skipped records."""
        other = copy.copy(self)
        other._epochs = self._epochs.copy_for_new_dataset()
        other._state = other._epochs.state
        skip_log = SkipLog(pipeline.skip_log.max_skipped) if pipeline.skip_log else None
        other._pipeline = dataclasses.replace(pipeline, skip_log=skip_log)
        return other


def pipeline_of(dataset: PlannedDataset) -> Pipeline:
    """Return a dataset's parts. As a method, this would be part of the public interface."""
    return dataset._pipeline


def epochs_of(dataset: PlannedDataset) -> EpochCounter:
    """Return what keeps a dataset's epoch and rank."""
    return dataset._epochs


def with_pipeline(dataset: Self, pipeline: Pipeline) -> Self:
    """Return a copy of a dataset that runs these parts."""
    return dataset._with_pipeline(pipeline)

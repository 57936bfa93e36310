"""The bases of the iterable datasets: an epoch and a rank, and a pipeline to run for them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from tfbridge.errors import require_int
from tfbridge.host.upstream import is_called_by_accelerate
from tfbridge.loading.iterator import ShardsIterator, refuse_sharding_again
from tfbridge.pipeline.epoch_state import EpochState
from tfbridge.pipeline.pipeline import Pipeline
from tfbridge.pipeline.topology import Placement, RankInfo


class ShardedDataset(IterableDataset[Any]):
    """A dataset that knows its epoch and its rank, in workers too, and so shards itself."""

    def __init__(self, placement: Placement) -> None:
        self._state = EpochState(placement)

    def set_epoch(self, epoch: int) -> None:
        """Choose the `epoch`, and so the order and augmentations, of passes started from now on.

        Call it with the same number on every rank. The epoch never advances by itself: one peek
        at the data on one rank would leave the ranks disagreeing.
        """
        if is_called_by_accelerate():  # Its one call that reaches the main process of every rank.
            refuse_sharding_again(self._state.topology().world_size)
        self._state.set_epoch(require_int("epoch", epoch, 0))


class PlannedDataset(ShardedDataset):
    """A dataset that runs a `Pipeline`. Its subclasses differ in the parts that they assemble."""

    _warns_of_replays = True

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
        skips = self._pipeline.skips
        return len(skips.records(self._state.topology().rank)) if skips else 0

    @property
    def rank_info(self) -> RankInfo:
        """The `rank` and `world_size` that a pass started now would use, and their `source`."""
        topology = self._state.topology()
        return RankInfo(topology.rank, topology.world_size, topology.source)

    def __len__(self) -> int:
        """The number of items, batches or examples, that this rank yields in an epoch."""
        return self._pipeline.schedule(self._state.topology()).num_steps

    def __iter__(self) -> Iterator[Any]:
        return ShardsIterator(self, self._pipeline, self._state, self._warns_of_replays)


def pipeline_of(dataset: PlannedDataset) -> Pipeline:
    """A dataset's parts, for what builds on it. As a member, it would be public."""
    return dataset._pipeline


def epochs_of(dataset: PlannedDataset) -> EpochState:
    """A dataset's epoch and rank, for what builds on it."""
    return dataset._state

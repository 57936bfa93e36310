"""`TFRecordShards`: joins a pipeline to an epoch and a rank."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from tfbridge.errors import require_int
from tfbridge.host.upstream import is_called_by_accelerate
from tfbridge.loading.construction import build_pipeline
from tfbridge.loading.iterator import ShardsIterator
from tfbridge.loading.misuse import refuse_sharding_again
from tfbridge.pipeline.epoch_state import EpochState
from tfbridge.pipeline.topology import Placement, RankInfo, Topology
from tfbridge.recipes.recipe import Recipe
from tfbridge.storage.discovery import Paths


class TFRecordShards(IterableDataset[Any]):
    """TFRecord files as a dataset that shards itself, by record, over ranks and workers.

        dataset = TFRecordShards("train-*", transform=ImageNet(train=True), batch_size=64,
                                 shuffle=True)
        loader = DataLoader(dataset, batch_size=None)

    Args:
        paths: a file, directory, glob, "name@N" or fsspec URL, or a list of those.
        features: {key: FixedLen, VarLen or FeatureList}; None for every key as VarLen; "raw" for
            payloads. Specs of tf.io and descriptions of the tfrecord package work too.
        transform: a recipe, or a function of one example, which is seeded for each record.
        batch_size: None yields examples. A number yields this rank's batches, which is faster.
        collate_fn: with `batch_size`, makes a batch from a list of transformed examples.
        shuffle: permute all records, anew after each `set_epoch`. "stream" reads in
            sequence and permutes `shuffle_window` records at a time, for slow storage.
        remainder: "repeat", "drop", "mask" or "uneven": what to do when the records do not
            divide evenly. With "mask", each item is `(item, valid)`.
        rank, world_size: by default, detected when iteration starts.
        group: shard within this process group, or with "local" within this host.
        index_dir: where indexes are kept; by default the user's cache.
        cache: bytes of memory for decoded examples, which a host's ranks and workers share; or
            "auto", to cache them if they all fit in a quarter of the memory.
        num_threads: by default, this process's share of the usable cores.
        backend: "numba", "python", or "auto" for the first of those that works; or "tensorflow".
        on_error: "skip" fills a damaged record's slot with the next record.
        max_skipped: a count or a fraction of this rank's epoch; by default 10 or 1%, if more.
        storage_options: for fsspec, such as an endpoint or credentials.
        disk_cache, disk_cache_dir: bytes of downloads to keep for all ranks, and where.
    """

    def __init__(
        self,
        paths: Paths,
        features: Any = None,
        *,
        transform: Recipe | Callable[[Any], Any] | None = None,
        batch_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        shuffle: bool | str = False,
        seed: int = 0,
        remainder: str = "repeat",
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        index_dir: str | os.PathLike[str] | None = None,
        cache: int | str | None = None,
        num_threads: int | None = None,
        backend: str = "auto",
        on_error: str = "raise",
        max_skipped: float | None = None,
        shuffle_window: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        disk_cache: int | None = None,
        disk_cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._state = EpochState(Placement(rank, world_size, group))
        self._pipeline = build_pipeline(
            paths,
            features,
            transform,
            batch_size=batch_size,
            collate_fn=collate_fn,
            shuffle=shuffle,
            seed=seed,
            remainder=remainder,
            index_dir=index_dir,
            num_threads=num_threads,
            backend=backend,
            cache=cache,
            on_error=on_error,
            max_skipped=max_skipped,
            shuffle_window=shuffle_window,
            storage_options=storage_options,
            disk_cache=disk_cache,
            disk_cache_dir=disk_cache_dir,
        )

    @property
    def num_records(self) -> int:
        """The number of records in all files."""
        return self._pipeline.catalog.num_records

    @property
    def cached_bytes(self) -> int:
        """How much of the cache this host's processes have filled."""
        return self._pipeline.cache.used_bytes if self._pipeline.cache else 0

    @property
    def num_skipped(self) -> int:
        """The damaged records that this rank and its workers have met in the latest epoch."""
        skips = self._pipeline.skips
        return len(skips.records(self._topology().rank)) if skips else 0

    @property
    def rank_info(self) -> RankInfo:
        """The `rank` and `world_size` that a pass started now would use, and their `source`."""
        topology = self._topology()
        return RankInfo(topology.rank, topology.world_size, topology.source)

    def __len__(self) -> int:
        """The number of items, batches or examples, that this rank yields in an epoch."""
        return self._pipeline.schedule(self._topology()).num_steps

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and augmentations of passes started from now on, in workers too.

        Call it with the same number on every rank. The epoch never advances by itself: one peek
        at the data on one rank would leave the ranks disagreeing.
        """
        if is_called_by_accelerate():  # Its one call that reaches the main process of every rank.
            refuse_sharding_again(self._topology().world_size)
        self._state.set_epoch(require_int("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Any]:
        return ShardsIterator(self, self._pipeline, self._state)

    def _topology(self) -> Topology:
        return self._state.topology(self._state.now())

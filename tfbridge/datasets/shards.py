"""`TFRecordShards`: the dataset of whole records."""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tfbridge.datasets.construction import RecordFiles, build_record_parts
from tfbridge.datasets.options import ErrorOptions, OrderOptions, StorageOptions
from tfbridge.datasets.packing import pack
from tfbridge.datasets.sampling.columns import RecordColumns
from tfbridge.datasets.sampling.dataset import SelectableDataset
from tfbridge.distributed.topology import Placement
from tfbridge.host.prefetch import READ_AHEAD
from tfbridge.pickling import pickled_publicly
from tfbridge.pipeline.batching import Batching
from tfbridge.pipeline.definition import Resources
from tfbridge.pipeline.recipe import Recipe
from tfbridge.pipeline.wrappers.cache_budget import CacheBudget
from tfbridge.plan.orders import single_order
from tfbridge.storage.discovery import Path, Paths

Self = TypeVar("Self", bound="TFRecordShards")


@pickled_publicly
class TFRecordShards(
    SelectableDataset, ABC
):  # Mix registers here; torch 2.1 has no ABC of its own.
    """TFRecord files as a dataset that shards itself, by record, over ranks and workers.

        dataset = TFRecordShards("train-*", transform=ImageNet(train=True), batch_size=64,
                                 shuffle=True)
        loader = DataLoader(dataset, batch_size=None)

    Args:
        paths: a file, directory, glob, "name@N" or fsspec URL, or a list of those. A list is
            taken as meant. Anything else is checked for gaps, and for several sets or splits.
        features: {key: FixedLen, VarLen or FeatureList}; None for every key as VarLen; "raw" for
            payloads. Specs of tf.io and descriptions of the tfrecord package work too.
        transform: a recipe, or a function of one example, which is seeded for each record.
        batch_size: None yields examples. A number yields this rank's batches, which is faster.
        collate_fn: with `batch_size`, makes a batch from a list of transformed examples.
        shuffle: permute all records, anew in each pass. "stream" reads in sequence and
            permutes a window of records at a time, for slow storage.
        seed: with the epoch, decides the order and augmentations. The same on every rank.
        remainder: "repeat", "drop", "mask" or "uneven": what to do when the records do not
            divide evenly. With "mask", each item is `(item, valid)`.
        rank, world_size: by default, detected when iteration starts.
        group: shard within this process group or 1-D device mesh, or with "local" this host.
        index_dir: where indexes are kept; by default the user's cache.
        cache: bytes of memory for decoded examples, which a host's ranks and workers share; or
            "auto", to cache them if they all fit in a quarter of the memory.
        num_threads: by default, this process's share of the usable cores.
        backend: "numba", "python", or "auto" for the first of those that works; or "tensorflow".
        on_error: "skip" fills a damaged record's slot with the next record.
        max_skipped: a count or a fraction of this rank's epoch; by default 10 or 1%, if more.
        shuffle_window: the records in a window; by default about 128 MiB of them.
        storage_options: for fsspec, such as an endpoint or credentials.
        disk_cache, disk_cache_dir: bytes of downloads to keep for all ranks, and where.
        read_ahead: bytes that each process may hold in batches and windows ahead of the loop.
            Two batches are let in whatever their size.
    """

    _shuffle_window: int | None = None  # As it was given. Older pickles lack it.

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
        index_dir: Path | None = None,
        cache: int | str | None = None,
        num_threads: int | None = None,
        backend: str = "auto",
        on_error: str = "raise",
        max_skipped: float | None = None,
        shuffle_window: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        disk_cache: int | None = None,
        disk_cache_dir: Path | None = None,
        read_ahead: int = READ_AHEAD,
    ) -> None:
        placement = Placement(rank, world_size, group)
        ordering = OrderOptions(shuffle, seed, shuffle_window)
        batching = Batching(batch_size, collate_fn, remainder)
        resources = Resources(num_threads, read_ahead)
        errors = ErrorOptions(on_error, max_skipped)
        storage = StorageOptions(index_dir, storage_options, disk_cache, disk_cache_dir)
        skip_log = errors.create_skip_log()
        if isinstance(paths, RecordFiles):  # From `TFDSDataset`, which has found them already.
            files = paths
        else:
            files = RecordFiles(storage.lazy_catalog(paths, errors.skips, ordering.is_streamed))

        budget = CacheBudget.from_argument(cache)
        parts = build_record_parts(files, features, transform, backend, budget)
        catalog = files.open_catalog()
        info = parts.source.info
        window = ordering.window_for(catalog.num_records, info)
        order = single_order(catalog.num_records, ordering.seed, shuffle, window, info.shard_bounds)
        pipeline = parts.pipeline(order, batching, resources, skip_log)
        super().__init__(placement, pipeline, RecordColumns(catalog, backend))
        self._shuffle_window = ordering.window

    def packed(self: Self, split: bool = True) -> Self:
        """Return a dataset whose samples are full rows of `Tokens`, each from several records.

        The rows are planned once, from token counts that are kept beside the indexes. They are then
        shuffled, sharded, mixed and resumed as records are. See docs/language-models.md.

        Args:
            split: cut the documents, in stored order, into rows, and pad only the last. With
                False, each record stays whole, and goes into the row that it fits best.
        """
        settings = self._plain_order.settings()
        ordering = OrderOptions(settings["shuffle"], settings["seed"], self._shuffle_window)
        return pack(self, split, ordering)

"""`TFRecordShards`: checks its arguments, and joins a pipeline to an epoch and a rank."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from tfbridge.backends.recipe import Recipe
from tfbridge.backends.selection import resolve_backend
from tfbridge.errors import ArgumentError, require_choice, require_int
from tfbridge.example.specs import Spec, checked_specs
from tfbridge.loading.collation import refuse_batching_again
from tfbridge.loading.epoch_state import EpochState, Moment
from tfbridge.loading.pipeline import Pipeline
from tfbridge.loading.schema import Schema, sample_schema
from tfbridge.loading.topology import Placement
from tfbridge.plan.schedule import REMAINDERS
from tfbridge.records.catalog import Catalog
from tfbridge.records.discovery import Paths

_LARGE_SPOOL = 1 << 30


class TFRecordShards(IterableDataset[Any]):
    """TFRecord files as a dataset that shards itself, by record, over ranks and workers.

        dataset = TFRecordShards("train-*", transform=ImageNet(train=True), batch_size=64,
                                 shuffle=True)
        loader = DataLoader(dataset, batch_size=None)

    Args:
        paths: a file, directory, glob or "name@N", or a list of those.
        features: {key: FixedLen or VarLen}; None for every key as VarLen; "raw" for payloads.
        transform: a recipe, or a function of one example, which is seeded for each record.
        batch_size: None yields examples. A number yields this rank's batches, which is faster.
        collate_fn: with `batch_size`, makes a batch from a list of transformed examples.
        shuffle: permute all records, anew after each `set_epoch`.
        remainder: "repeat", "drop", "mask" or "uneven": what to do when the records do not
            divide evenly. With "mask", each item is `(item, valid)`.
        rank, world_size: by default, detected when iteration starts.
        group: shard within this process group, or with "local" within this host.
        index_dir: where indexes are kept; by default the user's cache.
        cache, on_error: only the defaults are supported.
        num_threads: by default, this process's share of the usable cores.
        backend: "numba", "python", or "auto" for the first that works.
    """

    def __init__(
        self,
        paths: Paths,
        features: Mapping[str, Spec] | str | None = None,
        *,
        transform: Recipe | Callable[[Any], Any] | None = None,
        batch_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        remainder: str = "repeat",
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        index_dir: str | os.PathLike[str] | None = None,
        cache: None = None,
        num_threads: int | None = None,
        backend: str = "auto",
        on_error: str = "raise",
    ) -> None:
        require_choice("shuffle", shuffle, (False, True))
        require_choice("remainder", remainder, REMAINDERS)
        require_choice("cache", cache, (None,))
        require_choice("on_error", on_error, ("raise",))
        seed = require_int("seed", seed)
        if batch_size is not None:
            batch_size = require_int("batch_size", batch_size, 1)
        if num_threads is not None:
            num_threads = require_int("num_threads", num_threads, 1)
        if collate_fn is not None and (batch_size is None or not callable(collate_fn)):
            raise ArgumentError(
                "collate_fn must be a function, and needs batch_size. Where the DataLoader does "
                "the batching, give collate_fn to it."
            )
        reads = _what_to_read(features, transform)
        backend = resolve_backend(backend)
        self._state = EpochState(Placement(rank, world_size, group))

        catalog = Catalog(paths, index_dir)
        if features is None and reads is None:
            reads = sample_schema(catalog)
        if shuffle and catalog.inflated_bytes > _LARGE_SPOOL:
            warnings.warn(
                f"to shuffle compressed shards, each process decompresses them every epoch: "
                f"{catalog.inflated_bytes / 2**30:.1f} GiB in {tempfile.gettempdir()}. "
                "Decompress them once instead, as with gunzip.",
                stacklevel=2,
            )
        self._pipeline = Pipeline(
            catalog=catalog,
            reads=reads,
            transform=None if isinstance(transform, Recipe) else transform,
            batch_size=batch_size,
            collate_fn=collate_fn,
            shuffle=bool(shuffle),
            seed=seed,
            remainder=remainder,
            num_threads=num_threads,
            backend=backend,
        )
        self._pipeline.decoder()  # Loads the kernels once, here, and not in every forked worker.

    @property
    def num_records(self) -> int:
        """The number of records in all files."""
        return self._pipeline.catalog.num_records

    def __len__(self) -> int:
        """The number of items, batches or examples, that this rank yields in an epoch."""
        return self._pipeline.schedule(self._state.topology(self._state.now())).num_steps

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and augmentations of passes started from now on, in workers too.

        Call it with the same number on every rank. The epoch never advances by itself: one peek
        at the data on one rank would leave the ranks disagreeing.
        """
        self._state.set_epoch(require_int("epoch", epoch, 0))

    def __iter__(self) -> Iterator[Any]:
        # Errors wait for the first item: one raised here kills a persistent worker silently.
        return self._items(self._state.begin_pass())

    def _items(self, moment: Moment) -> Iterator[Any]:
        if self._pipeline.batch_size is not None:
            refuse_batching_again(self)
        worker = get_worker_info()
        is_first_worker = worker is None or worker.id == 0
        if self._pipeline.shuffle and is_first_worker and self._state.is_replay(moment):
            warnings.warn(
                f"this pass repeats the order of epoch {moment.epoch}. Call "
                "dataset.set_epoch(epoch) before each epoch, on every rank.",
                stacklevel=2,
            )
        yield from self._pipeline.run(moment.epoch, self._state.topology(moment))


def _what_to_read(features: Any, transform: Any) -> Recipe | Schema | None:
    if isinstance(transform, Recipe):
        if features is not None:
            raise ArgumentError(
                f"{type(transform).__name__} brings its own features: leave `features` out, and "
                "give other key names to the recipe"
            )
        return transform
    is_recipe_class = isinstance(transform, type) and issubclass(transform, Recipe)
    if is_recipe_class or not (transform is None or callable(transform)):
        raise ArgumentError(
            f"transform must be a function of one example or a recipe such as ImageNet(), "
            f"not {transform!r}"
        )
    if features is None or (isinstance(features, str) and features == "raw"):
        return None
    return Schema(checked_specs(features))

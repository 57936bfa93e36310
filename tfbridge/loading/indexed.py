"""`IndexedShards`: the same records by number, for samplers, subsets and debugging."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from tfbridge.arrays import Ints
from tfbridge.backends import compiling
from tfbridge.distributed.epoch_state import EpochState, Moment
from tfbridge.distributed.topology import Placement
from tfbridge.errors import require_int
from tfbridge.fixed_arguments import FixedArguments
from tfbridge.host.prefetch import READ_AHEAD
from tfbridge.loading.construction import (
    build_decoding,
    checked_resources,
    checked_window,
    device_step,
    lazy_catalog,
)
from tfbridge.pipeline.parts import Context
from tfbridge.pipeline.pipeline import Pipeline
from tfbridge.pipeline.steps import Batching
from tfbridge.plan.hashing import AUGMENTATION, derive_key, keyed
from tfbridge.plan.orders import Shuffled
from tfbridge.plan.schedule import Slots
from tfbridge.plan.views import View
from tfbridge.recipes.recipe import Recipe
from tfbridge.storage.discovery import Path, Paths


class IndexedShards(FixedArguments, Dataset[Any]):
    """A map-style dataset: `dataset[i]` is record i, counting through the files in order.

    It shards nothing, so give the DataLoader a sampler. It has no passes, so the files that it
    opens stay open as long as it lives.

    Args:
        seed: None draws augmentations from PyTorch's generator, as map-style datasets do. With a
            number, they are those of `TFRecordShards` for that seed, and follow `set_epoch`.
        paths, features, transform, index_dir, storage_options, disk_cache, disk_cache_dir, cache,
        num_threads, backend: as for `TFRecordShards`.
    """

    _has_stand_ins = False  # Whether what is open was opened before its kernels were compiled.

    def __init__(
        self,
        paths: Paths,
        features: Any = None,
        *,
        transform: Recipe | Callable[[Any], Any] | None = None,
        seed: int | None = None,
        index_dir: Path | None = None,
        storage_options: Mapping[str, Any] | None = None,
        disk_cache: int | None = None,
        disk_cache_dir: Path | None = None,
        cache: int | str | None = None,
        num_threads: int | None = None,
        backend: str = "auto",
    ) -> None:
        seed = None if seed is None else require_int("seed", seed)
        catalog = lazy_catalog(paths, index_dir, storage_options, disk_cache, disk_cache_dir)
        last = device_step(transform, Batching(), None)
        resources = checked_resources(num_threads, READ_AHEAD)
        source, decoder, _ = build_decoding(catalog, features, transform, backend, cache)
        order = Shuffled(catalog().num_records, 0)
        pipeline = Pipeline(order, source, decoder, Batching(), *resources, device_step=last)
        self._assemble(pipeline, View(order.size), seed, is_seeded=seed is not None)

    def _assemble(self, pipeline: Pipeline, view: View, seed: int | None, is_seeded: bool) -> None:
        """Take a pipeline's source and decoder. Unless it `is_seeded`, `set_epoch` makes it so."""
        pipeline.refuse_device_step()
        order = Shuffled(view.num_stored, 0)  # Samplers may ask in any order.
        checked_window(True, None, order.size, pipeline.source.contents)
        self._pipeline = replace(pipeline, order=order, batching=Batching(), skips=None, maps=())
        self._selection, self._size = view.selection, view.num_samples
        self._seed, self._is_seeded = seed, is_seeded
        self._state = EpochState(Placement(0, 1, None))
        self._opened: dict[int, Callable[[Slots], list[Any]]] = {}  # By process.

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """The examples at `indices`, read at once. A DataLoader calls this for each batch."""
        records = self._records(indices)
        if not len(records):
            return []
        slots = Slots(records, np.ones(len(records), bool), self._seeds(records), records)
        return self._fetcher()(slots)

    def set_epoch(self, epoch: int) -> None:
        """With a `seed`, choose the `epoch` of the augmentations, in persistent workers too."""
        self._state.set_epoch(require_int("epoch", epoch, 0))

    def describe(self, index: int) -> str:
        """Where record `index` is: its file, its number there, and its byte offset."""
        with contextlib.closing(self._pipeline.source.open(True)) as reader:
            return reader.describe(int(self._records([index])[0]))

    def _records(self, indices: Sequence[int]) -> Ints:
        samples = np.array([self._sample(index) for index in indices], np.int64)
        return self._selection.stored(samples) if self._selection else samples

    def _sample(self, index: int) -> int:
        try:
            number = operator.index(index)
        except TypeError:
            raise TypeError(
                f"an index must be an integer, not {index!r}. For several records, use Subset."
            ) from None
        if not -len(self) <= number < len(self):
            raise IndexError(f"record {number} is outside a dataset of {len(self)} records")
        return number % len(self)

    def _seeds(self, records: Any) -> Any:
        (epoch, revision, _), traits = self._state.begin_pass(), self._pipeline.decoder.traits
        is_seeded = self._is_seeded or (revision and self._seed is not None)
        if is_seeded or not (traits.runs_user_code or traits.is_random):
            # Nothing is drawn needlessly: a loop that reads ahead would then resume differently.
            return keyed(derive_key(AUGMENTATION, self._seed or 0, epoch), records)
        # Ranks may share one torch seed, and a sampler may repeat a record within a batch.
        key = derive_key(int(torch.randint(2**62, (), device="cpu")))
        return keyed(key, records) ^ keyed(~key, np.arange(len(records)))

    def _fetcher(self) -> Callable[[Slots], list[Any]]:
        if self._has_stand_ins and not compiling.is_waiting():
            self._opened.pop(os.getpid(), None)
        if os.getpid() not in self._opened:
            pipeline, refusals = self._pipeline, compiling.num_refusals
            threads = pipeline.threads(self._state.topology().cores)
            decode = pipeline.decoder.open(Context(None, threads, threads))
            reader = pipeline.source.open(True)
            fetch = self._opened[os.getpid()] = functools.partial(
                pipeline.fetch, reader, decode, pipeline.batch_steps(), threads
            )
            weakref.finalize(fetch, reader.close)
            self._has_stand_ins = compiling.num_refusals > refusals
        return self._opened[os.getpid()]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}}


def by_number(pipeline: Pipeline, view: View, seed: int, moment: Moment) -> IndexedShards:
    """An iterable dataset's samples as a map-style one, which takes over an epoch that was set."""
    indexed = IndexedShards.__new__(IndexedShards)
    indexed._assemble(pipeline, view, seed, is_seeded=False)
    if moment.revision:
        indexed.set_epoch(moment.epoch)
    return indexed

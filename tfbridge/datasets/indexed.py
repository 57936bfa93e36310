"""`IndexedShards`: the same records by number, for samplers, subsets and debugging."""

from __future__ import annotations

import contextlib
import copy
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

from tfbridge.arrays import Ints, UInts
from tfbridge.backends import compiling
from tfbridge.datasets.construction import RecordFiles, build_record_parts
from tfbridge.datasets.old_pickles import upgrade_dataset_state
from tfbridge.datasets.options import StorageOptions, warn_of_slow_shuffle
from tfbridge.distributed.epoch_state import EpochSnapshot, EpochState
from tfbridge.distributed.topology import Placement
from tfbridge.errors import require_int
from tfbridge.fixed_arguments import FixedArguments
from tfbridge.pickling import pickled_publicly
from tfbridge.pipeline.batching import Batching
from tfbridge.pipeline.definition import Pipeline, Resources
from tfbridge.pipeline.outputs import Randomness
from tfbridge.pipeline.protocols import Decoder, PassContext
from tfbridge.pipeline.recipe import Recipe
from tfbridge.pipeline.runner import OpenPipeline
from tfbridge.pipeline.wrappers.cache_budget import CacheBudget
from tfbridge.plan.hashing import AUGMENTATION, derive_key, hash_with_key
from tfbridge.plan.orders import Shuffled
from tfbridge.plan.sampling import Sampling
from tfbridge.plan.schedule import BatchIndices, EpochPlan
from tfbridge.storage.discovery import Path, Paths

Fetch = Callable[[BatchIndices], list[Any]]


@pickled_publicly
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

    _uses_fallbacks = False  # Whether the pipeline was opened before its kernels were compiled.
    _plan: EpochPlan | None = None  # Only a subclass follows one.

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
        if seed is not None:
            seed = require_int("seed", seed)
        resources = Resources(num_threads)
        storage = StorageOptions(index_dir, storage_options, disk_cache, disk_cache_dir)
        files = RecordFiles(storage.lazy_catalog(paths))
        budget = CacheBudget.from_argument(cache)
        parts = build_record_parts(files, features, transform, backend, budget)
        order = Shuffled(files.open_catalog().num_records, 0)
        pipeline = parts.pipeline(order, Batching(), resources, skip_log=None)
        self._assemble(pipeline, Sampling(order.size), seed, is_seeded=seed is not None)

    def _assemble(
        self, pipeline: Pipeline, sampling: Sampling, seed: int | None, is_seeded: bool
    ) -> None:
        """Take over a pipeline's parts. Unless it `is_seeded`, `set_epoch` makes it so."""
        pipeline.refuse_device_stages()
        warn_of_slow_shuffle(pipeline.source.info)
        self._pipeline = replace(
            pipeline,
            order=Shuffled(sampling.num_stored, 0),  # Samplers may ask in any order.
            stages=pipeline.sample_stages,
            batching=Batching(),
            skip_log=None,
        )
        self._selection = sampling.selection
        self._size = sampling.num_samples
        self._seed = seed
        self._is_seeded = is_seeded
        self._state = EpochState(Placement(0, 1, None))
        self._fetchers: dict[int, Fetch] = {}  # By process.

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Read the examples at `indices` at once. A DataLoader calls this for each batch."""
        records = self._records(indices)
        if not len(records):
            return []
        batch = BatchIndices.of(records, self._seeds(records))
        return self._fetcher()(batch)

    def set_epoch(self, epoch: int) -> None:
        """With a `seed`, choose the `epoch` of the augmentations, in persistent workers too."""
        self._state.set_epoch(require_int("epoch", epoch, 0))

    def describe(self, index: int) -> str:
        """Say where record `index` is: its file, its number there, and its byte offset."""
        with contextlib.closing(self._pipeline.source.open(shuffle=True)) as reader:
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

    def _seeds(self, records: Ints) -> UInts:
        epoch, revision, _ = self._state.begin_pass()
        is_seeded = self._is_seeded or (revision and self._seed is not None)
        if is_seeded or not self._is_random:
            # Nothing is drawn needlessly: a loop that reads ahead would then resume differently.
            return hash_with_key(derive_key(AUGMENTATION, self._seed or 0, epoch), records)
        # Ranks may share one torch seed, and a sampler may repeat a record within a batch.
        key = derive_key(int(torch.randint(2**62, (), device="cpu")))
        return hash_with_key(key, records) ^ hash_with_key(~key, np.arange(len(records)))

    @functools.cached_property
    def _is_random(self) -> bool:
        output = self._pipeline.decoder_with_sample_stages().output
        return output.randomness is not Randomness.NONE

    def _fetcher(self) -> Fetch:
        """Return the function that reads samples in this process. The first call opens files."""
        process = os.getpid()
        if self._uses_fallbacks and not compiling.is_waiting():
            self._fetchers.pop(process, None)
        if process not in self._fetchers:
            fallbacks_before = compiling.num_fallbacks
            num_threads = self._pipeline.num_threads(self._state.topology().cores)
            context = PassContext(self._plan, num_threads, tasks_per_job=num_threads)
            opened = OpenPipeline(self._pipeline, context)
            fetch = functools.partial(OpenPipeline.fetch, opened)
            weakref.finalize(fetch, opened.close)  # Another thread may still be using the old one.
            self._fetchers[process] = fetch
            self._uses_fallbacks = compiling.num_fallbacks > fallbacks_before
        return self._fetchers[process]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fetchers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_dataset_state(state))


def as_indexed(
    pipeline: Pipeline, sampling: Sampling, seed: int, snapshot: EpochSnapshot
) -> IndexedShards:
    """Return an iterable dataset's samples as a map-style dataset. An epoch that was set holds."""
    indexed = IndexedShards.__new__(IndexedShards)
    indexed._assemble(pipeline, sampling, seed, is_seeded=False)
    if snapshot.revision:
        indexed.set_epoch(snapshot.epoch)
    return indexed


def pipeline_of_indexed(dataset: IndexedShards) -> Pipeline:
    """Return a map-style dataset's parts."""
    return dataset._pipeline


def indexed_with_decoder(dataset: IndexedShards, decoder: Decoder[Any]) -> IndexedShards:
    """Return a copy of a map-style dataset that decodes its records in another way."""
    other = copy.copy(dataset)
    other._pipeline = replace(dataset._pipeline, decoder=decoder)
    return other

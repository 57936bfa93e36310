"""One pass of one process: plan, decode ahead on threads, transform, hand over."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.utils.data import default_collate, get_worker_info

from tfbridge.backends.cache import Cache
from tfbridge.backends.recipe import Recipe
from tfbridge.errors import ArgumentError, TFBridgeError
from tfbridge.loading.collation import OpenExample
from tfbridge.loading.decoders import (
    AllKeysDecoder,
    Decoded,
    Decoder,
    RecipeDecoder,
    Source,
    TreeDecoder,
)
from tfbridge.loading.feature_trees import Reading
from tfbridge.loading.prefetch import run_ahead, run_now
from tfbridge.loading.schema import Schema
from tfbridge.loading.seeding import generators_restored, seed_generators
from tfbridge.loading.topology import Topology
from tfbridge.plan.schedule import EpochPlan, Schedule, Slots
from tfbridge.records.catalog import Catalog

_RECORDS_PLANNED_AT_ONCE = 8192
# Single examples are still read in groups, limited in number and in size.
_MAX_GROUP, _MAX_IMAGE_GROUP, _MAX_GROUP_BYTES = 256, 32, 8 << 20
_IMAGE_INFLATION = 8
# Beyond these, more threads mostly hold more batches in memory.
_MAX_THREADS, _MAX_IMAGE_THREADS = 8, 32


@dataclass(frozen=True)
class Pipeline:
    """Everything that decides a pass, except the epoch and the rank. It holds no file open."""

    catalog: Catalog
    reads: Recipe | Reading | Schema | None  # None: raw payloads.
    transform: Callable[[Any], Any] | None
    batch_size: int | None
    collate_fn: Callable[[list[Any]], Any] | None
    shuffle: bool
    seed: int
    remainder: str
    num_threads: int | None
    backend: str
    cache: Cache | None = None
    warns_of_replays: bool = True

    @property
    def device_recipe(self) -> Recipe | None:
        """The recipe, if it leaves part of its work to a `Loader`."""
        is_split = isinstance(self.reads, Recipe) and self.reads._finishes_on_device
        return cast(Recipe, self.reads) if is_split else None

    def refuse_device_recipe(self) -> None:
        if self.device_recipe is not None:
            raise ArgumentError(
                "a recipe with on_device is finished by tfbridge.Loader, and gives unfinished "
                "images anywhere else. Use Loader(TFRecordShards(...), device=...), or drop "
                "on_device."
            )

    def schedule(self, topology: Topology, start: int = 0) -> Schedule:
        return Schedule(
            self.catalog.num_records,
            self.batch_size or 1,
            self.remainder,
            topology.rank,
            topology.world_size,
            start,
        )

    def plan(self, schedule: Schedule, epoch: int) -> EpochPlan:
        return EpochPlan(schedule, self.shuffle, self.seed, epoch)

    def run(self, plan: EpochPlan, cores: int, done: int = 0) -> Generator[Any, None, None]:
        """Yield this process's items after its first `done`, without reading those.

        Worker w of W has the rank's items w, w + W, ... A DataLoader takes from its workers in
        turn, so the order is the same for every W.
        """
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        steps = range(first, plan.schedule.num_steps, stride)[done:]
        to_decode, to_yield = itertools.tee(self._groups(plan, steps))
        decoder, num_threads = self.decoder(), self._threads(cores // stride)
        jobs = (decoder.job(slots, num_threads) for slots in to_decode)
        with contextlib.closing(run_ahead(jobs, num_threads)) as results:
            for slots in to_yield:
                if self.batch_size is None:
                    yield from self._examples(next(results), slots)
                else:
                    yield self._batch(next(results), slots)

    def fetch(self, decoder: Decoder, cores: int, slots: Slots) -> list[Any]:
        """The examples of any slots, now."""
        num_threads = self._threads(cores)
        return list(self._examples(run_now(decoder.job(slots, num_threads), num_threads), slots))

    def decoder(self) -> Decoder:
        source = Source(self.catalog, self.backend, not self.shuffle, self.cache)
        if isinstance(self.reads, Recipe):
            return RecipeDecoder(source, self.reads)
        if isinstance(self.reads, Reading):
            return TreeDecoder(source, self.reads)
        return Decoder(source) if self.reads is None else AllKeysDecoder(source, self.reads)

    @property
    def _decodes_images(self) -> bool:
        if isinstance(self.reads, Reading):
            return self.reads.decodes_images
        return isinstance(self.reads, Recipe) and self.reads._decodes_images

    def _threads(self, cores: int) -> int:
        limit = _MAX_IMAGE_THREADS if self._decodes_images else _MAX_THREADS
        return self.num_threads or max(min(cores, limit), 1)

    def _groups(self, plan: EpochPlan, steps: range) -> Iterator[Slots]:
        """Cut the steps' slots into batches, or into groups of single examples."""
        size = self.batch_size or self._examples_per_group()
        steps_at_once = max(_RECORDS_PLANNED_AT_ONCE // size, 1) * size // plan.schedule.batch_size
        for first in range(0, len(steps), steps_at_once):
            slots = plan.slots(steps[first : first + steps_at_once])
            for start in range(0, len(slots.records), size):
                rows = slice(start, start + size)
                yield Slots(slots.records[rows], slots.valid[rows], slots.seeds[rows])

    def _examples_per_group(self) -> int:
        limit, max_bytes = _MAX_GROUP, _MAX_GROUP_BYTES
        if isinstance(self.reads, Reading) and self._decodes_images:
            max_bytes //= _IMAGE_INFLATION
        elif self._decodes_images:
            limit = _MAX_IMAGE_GROUP
        mean_size = int(self.catalog.offsets[-1]) // self.catalog.num_records
        return max(min(max_bytes // mean_size, limit), 1)

    def _examples(self, decoded: Decoded, slots: Slots) -> Iterator[Any]:
        items: Iterable[Any] = decoded.examples()
        if self.transform is not None or isinstance(self.reads, Schema):
            items = (self._alone(example, slots, row) for row, example in enumerate(items))
        return zip(items, slots.valid.tolist()) if self.remainder == "mask" else iter(items)

    def _alone(self, example: Any, slots: Slots, row: int) -> Any:
        with generators_restored() if self.transform else contextlib.nullcontext():
            return self._transformed(example, slots, row)

    def _batch(self, decoded: Decoded, slots: Slots) -> Any:
        if self.transform is None and self.collate_fn is None:
            batch = decoded.batch()
        else:
            with generators_restored():
                batch = self._collated(decoded.examples(), slots)
        return (batch, torch.tensor(slots.valid)) if self.remainder == "mask" else batch

    def _collated(self, examples: Sequence[Any], slots: Slots) -> Any:
        items = [self._transformed(example, slots, row) for row, example in enumerate(examples)]
        # A collate_fn may be random too, as MixUp is. It gets a stream that no record uses.
        seed_generators(int(~slots.seeds[0]))
        return (self.collate_fn or default_collate)(items)

    def _transformed(self, example: Any, slots: Slots, row: int) -> Any:
        if self.transform is not None:
            seed_generators(int(slots.seeds[row]))
            try:
                example = self.transform(example)
            except Exception as error:
                _add_place(error, self.catalog.describe(int(slots.records[row])))
                raise
        # Marked last, because torchvision's transforms do not look inside a subclass of dict.
        is_open = isinstance(self.reads, Schema)
        return OpenExample(example) if is_open and type(example) is dict else example


def _add_place(error: Exception, place: str) -> None:
    """Name the record without changing the error's type, which the user may be catching."""
    if isinstance(error, TFBridgeError):
        error.args = (f"{place}: {error}",)
    elif hasattr(error, "add_note"):  # Python 3.11 and later.
        error.add_note(f"while transforming {place}")

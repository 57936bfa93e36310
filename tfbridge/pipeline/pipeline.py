"""One pass of one process: plan, decode ahead on threads, transform, hand over."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.utils.data import default_collate, get_worker_info

from tfbridge.arrays import Ints
from tfbridge.backends.selection import load_bulk_reads
from tfbridge.batches.collation import OpenExample
from tfbridge.batches.seeding import generators_restored, seed_generators
from tfbridge.errors import ArgumentError, CorruptRecordError, TFBridgeError
from tfbridge.features.cache import Cache
from tfbridge.features.feature_trees import Reading
from tfbridge.features.schema import Schema
from tfbridge.host.prefetch import Job, run_ahead, run_now
from tfbridge.limits import Carried
from tfbridge.pipeline.decoders import (
    AllKeysDecoder,
    Decoded,
    Decoder,
    RecipeDecoder,
    Source,
    TreeDecoder,
)
from tfbridge.pipeline.skipping import Nothing, Skips, mended, tolerant
from tfbridge.pipeline.streaming import Stream
from tfbridge.pipeline.topology import Topology
from tfbridge.plan.hashing import ORDER, derive_key
from tfbridge.plan.schedule import Divisions, EpochPlan, Order, Plan, Schedule, Slots
from tfbridge.plan.stream import StreamPlan
from tfbridge.plan.tape import Tape
from tfbridge.recipes.recipe import Recipe
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.fetch import Fetcher
from tfbridge.records.sources.held_windows import HeldWindows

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
    shuffle: bool | str
    seed: int
    remainder: str
    num_threads: int | None
    backend: str
    cache: Cache | None = None
    warns_of_replays: bool = True
    window: int | None = None  # Of a streaming shuffle.
    skips: Skips | None = None
    limits: Carried = Carried()  # noqa: RUF009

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

    def catalogs(self) -> list[Catalog]:
        return [self.catalog]

    def order(self, epoch: int) -> Order | None:
        """None where that is a permutation of all records, or file order."""
        return None

    def tapes(self, epoch: int) -> list[Tape]:
        shards = Tape.between(self.catalog.first_records)
        return [shards.shuffled(derive_key(ORDER, self.seed, epoch))]

    def plan(self, schedule: Schedule, epoch: int, divisions: Divisions = ()) -> Plan:
        if self.window is None:
            return EpochPlan(schedule, bool(self.shuffle), self.seed, epoch, self.order(epoch))
        return StreamPlan(schedule, self.tapes(epoch), self.window, self.seed, epoch, divisions)

    def run(self, plan: Plan, cores: int, done: int = 0) -> Generator[Any, None, None]:
        """Yield this process's items after its first `done`, without reading those.

        Worker w of W has the rank's items w, w + W, ... A DataLoader takes from its workers in
        turn, so the order is the same for every W.
        """
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        steps = range(first, plan.schedule.num_steps, stride)[done:]
        to_decode, to_yield = itertools.tee(self._groups(plan, steps))
        stream, num_threads = None, self._threads(cores // stride)
        if isinstance(plan, StreamPlan):
            bulk = load_bulk_reads(self.backend)
            stream = Stream(plan, self.catalogs(), stride, self.is_cached, bulk)
        decoder = self.decoder(stream.windows if stream else None)

        def job(slots: Slots) -> Job:
            # The threads have later batches to work on, and large tasks hold the GIL less.
            own = decoder.job(slots, 1)
            return tolerant(own) if self.skips else own

        def jobs() -> Iterator[Job]:
            for slots in to_decode:
                if stream:
                    stream.prepare(slots)
                yield job(slots)

        if self.skips:
            self.skips.begin(plan.epoch)
        with contextlib.ExitStack() as held:
            if stream:
                held.callback(stream.close)
            results = held.enter_context(contextlib.closing(run_ahead(jobs(), num_threads)))
            for slots in to_yield:
                if stream:
                    stream.release_before(slots)
                if self.skips:
                    yield from self._mended(plan, slots, next(results), job, num_threads)
                elif self.batch_size is None:
                    yield from self._examples(next(results), slots)
                else:
                    yield self._batch(next(results), slots)

    def fetch(self, decoder: Decoder, cores: int, slots: Slots) -> list[Any]:
        """The examples of any slots, now."""
        num_threads = self._threads(cores)
        return list(self._examples(run_now(decoder.job(slots, num_threads), num_threads), slots))

    def is_cached(self, records: Ints) -> bool:
        return self.cache is not None and self.cache.holds(records)

    def decoder(self, windows: HeldWindows | None = None, base: int = 0) -> Decoder:
        """`base` is the number that `windows` has for the first record."""
        fetch = Fetcher(self.catalog, not self.shuffle, load_bulk_reads(self.backend)).fetch
        own = fetch if windows is None else lambda records: windows.fetch(records + base)
        source = Source(self.catalog, self.backend, own, self.cache)
        if isinstance(self.reads, Recipe):
            return RecipeDecoder(source, self.reads)
        if isinstance(self.reads, Reading):
            return TreeDecoder(source, self.reads)
        return Decoder(source) if self.reads is None else AllKeysDecoder(source, self.reads)

    @property
    def decodes_images(self) -> bool:
        if isinstance(self.reads, Reading):
            return self.reads.decodes_images
        return isinstance(self.reads, Recipe) and self.reads._decodes_images

    def _threads(self, cores: int) -> int:
        limit = _MAX_IMAGE_THREADS if self.decodes_images else _MAX_THREADS
        is_waiting = self.catalog.is_remote and self.window is None  # Each thread makes requests.
        return self.num_threads or max(min(cores, limit), _MAX_THREADS if is_waiting else 1)

    def _groups(self, plan: Plan, steps: range) -> Iterator[Slots]:
        """Cut the steps' slots into batches, or into groups of single examples."""
        size = self.batch_size or self._examples_per_group()
        steps_at_once = max(_RECORDS_PLANNED_AT_ONCE // size, 1) * size // plan.schedule.batch_size
        for first in range(0, len(steps), steps_at_once):
            slots = plan.slots(steps[first : first + steps_at_once])
            for start in range(0, len(slots.records), size):
                yield slots.rows(slice(start, start + size))

    def _examples_per_group(self) -> int:
        limit, max_bytes = _MAX_GROUP, _MAX_GROUP_BYTES
        if isinstance(self.reads, Reading) and self.decodes_images:
            max_bytes //= _IMAGE_INFLATION
        elif self.decodes_images or (self.skips and self.transform):
            limit = _MAX_IMAGE_GROUP
        mean_size = max(self.catalog.num_bytes // self.catalog.num_records, 1)
        return max(min(max_bytes // mean_size, limit), 1)

    def _mended(
        self, plan: Plan, slots: Slots, decoded: Any, job: Callable[[Slots], Job], num_threads: int
    ) -> list[Any]:
        def make(decoded: Decoded, own: Slots) -> list[Any]:
            return (
                [self._batch(decoded, own)] if self.batch_size else [*self._examples(decoded, own)]
            )

        made, kept = mended(
            cast(Skips, self.skips),
            plan,
            slots,
            decoded,
            lambda s: run_now(job(s), num_threads),
            make,
        )
        items: list[Any] = [Nothing()] * (1 if self.batch_size else len(slots.records))
        for row, item in zip([0] if self.batch_size else kept.tolist(), made or ()):
            items[row] = item
        return items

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
        return self.transformed(example, int(slots.records[row]), int(slots.seeds[row]))

    def transformed(self, example: Any, record: int, seed: int) -> Any:
        if self.transform is not None:
            seed_generators(seed)
            try:
                example = self.transform(example)
            except Exception as error:
                _add_place(error, self.catalog.describe(record))
                if isinstance(error, CorruptRecordError):  # As from decode_image.
                    error._record = record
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

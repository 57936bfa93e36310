"""A pipeline's four parts together, and one process's pass over them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from tfbridge.distributed.topology import Topology
from tfbridge.errors import ArgumentError, RowError
from tfbridge.features.cache import Cache
from tfbridge.host.prefetch import READ_AHEAD, run_ahead, run_now
from tfbridge.limits import Carried
from tfbridge.pipeline.advising import advised
from tfbridge.pipeline.bundling import records_a_job, unbundled
from tfbridge.pipeline.mapping import BatchMap, mapped, reserved_for
from tfbridge.pipeline.parts import (
    BatchStep,
    Context,
    Decode,
    Decoded,
    Decoder,
    Nothing,
    Reader,
    Source,
    Traits,
    located,
)
from tfbridge.pipeline.skipping import Skipping, Skips
from tfbridge.pipeline.steps import Batching
from tfbridge.pipeline.streaming import Preloader
from tfbridge.pipeline.warming import warmed
from tfbridge.plan.orders import Order
from tfbridge.plan.schedule import EpochPlan, Schedule, Slots
from tfbridge.plan.views import is_bucketed
from tfbridge.recipes.reading.watch import TransformWatch

# Planning lets go of the GIL many times, so many steps are planned at once, within these records.
_STEPS_PLANNED, _MIN_PLANNED, _MAX_PLANNED = 32, 8192, 32768
# Beyond these, more threads mostly hold more batches in memory.
_MAX_THREADS, _MAX_IMAGE_THREADS = 8, 32

BatchSteps = tuple[BatchStep, ...]


@dataclass(frozen=True)
class Pipeline:
    """Everything that decides a pass, except the epoch and the rank. It holds no file open."""

    order: Order
    source: Source
    decoder: Decoder
    batching: Batching  # Gives the batch steps.
    num_threads: int | None = None
    read_ahead: int = READ_AHEAD
    skips: Skips | None = None  # Wraps the decoder in each pass. A mixture brings its own.
    caches: tuple[Cache, ...] = ()  # Those that the parts are wrapped in.
    device_step: BatchStep | None = None  # Left to a `Loader`.
    maps: tuple[BatchMap, ...] = ()  # The last batch steps.
    watches: tuple[TransformWatch, ...] = ()
    limits: Carried = Carried()  # noqa: RUF009

    def refuse_device_step(self) -> None:
        if self.device_step is not None:
            raise ArgumentError(
                "a recipe with on_device is finished by tfbridge.Loader, and gives unfinished "
                "images anywhere else. Use Loader(TFRecordShards(...), device=...), or drop "
                "on_device."
            )

    def schedule(self, topology: Topology, start: int = 0) -> Schedule:
        """A rank's places in an epoch, from position `start` on."""
        size, remainder = self.batching.size or 1, self.batching.remainder
        return Schedule(self.order.size, size, remainder, topology.rank, topology.world_size, start)

    def run(self, plan: EpochPlan, cores: int, done: int = 0) -> Generator[Any, None, None]:
        """Yield this process's items after its first `done`, without reading those.

        However the generator ends, its threads end and then its files close.
        """
        steps = steps_of_process(plan.schedule)[done:]
        if self.batching.size is None and (self.maps or is_bucketed(self.order)):
            raise ArgumentError(
                f"{'map_batches' if self.maps else 'bucketed'}() needs batches, and the dataset "
                "has no batch_size. Give it one, and use DataLoader(dataset, batch_size=None)."
            )
        for watch in self.watches:
            watch.require_unchanged()
        threads, reserved = self.threads(cores), reserved_for(self.maps, self.read_ahead)
        items = warmed(lambda left: self._unmapped(plan, left, threads, reserved), steps)
        stages = mapped(items, self.maps, plan, steps, threads, reserved)
        with contextlib.closing(items), stages as results:
            yield from results

    def batch_steps(self) -> BatchSteps:
        """Return the batch steps for one pass."""
        return self.batching.steps(self.decoder.traits)

    def fetch(
        self,
        reader: Reader,
        decode: Decode,
        batch_steps: BatchSteps,
        num_threads: int,
        slots: Slots,
    ) -> list[Any]:
        """The items of any slots, now."""
        slots = slots._replace(sizes=reader.sizes(slots.records))
        try:
            decoded = run_now(decode(reader, slots), num_threads)
            return list(self._items(decoded, slots, batch_steps))
        except RowError as failure:
            raise located(failure, reader, slots) from None

    def threads(self, cores: int) -> int:
        """The number of threads for this process, in a rank that has these cores."""
        if worker := get_worker_info():
            cores //= worker.num_workers
        limit = _MAX_IMAGE_THREADS if self.decoder.traits.decodes_images else _MAX_THREADS
        # Then each thread makes requests, and mostly waits.
        is_waiting = self.source.contents.is_remote and self.order.shuffle != "stream"
        return self.num_threads or max(min(cores, limit), _MAX_THREADS if is_waiting else 1)

    def _unmapped(
        self, plan: EpochPlan, steps: range, num_threads: int, reserved: int
    ) -> Generator[Any, None, None]:
        decoder = Skipping(self.decoder, self.skips) if self.skips else self.decoder
        decode = decoder.open(Context(plan, num_threads, 1, self.read_ahead - reserved))
        batch_steps = self.batch_steps()
        with contextlib.closing(self.source.open(self.order.shuffle, steps.step)) as reader:
            windows = Preloader(plan, reader, self.read_ahead, is_alone=steps.step == 1)
            groups = self._groups(plan, steps, reader, decoder.traits)
            is_preloaded = self.order.shuffle == "stream"
            to_decode, to_yield = itertools.tee(groups if is_preloaded else advised(groups, reader))
            jobs = (decode(reader, slots) for slots in windows.ahead_of(to_decode))
            results = run_ahead(jobs, num_threads, lambda: windows.room() - reserved)
            with contextlib.closing(results):
                for slots in to_yield:
                    windows.release_before(slots)
                    try:
                        if len(slots.records) <= (self.batching.size or len(slots.records)):
                            yield from self._items(next(results), slots, batch_steps)
                        else:
                            yield from self._bundle(results, slots, reader, decode, batch_steps)
                    except RowError as failure:
                        raise located(failure, reader, slots) from None

    def _bundle(
        self,
        results: Iterator[Any],
        slots: Slots,
        reader: Reader,
        decode: Decode,
        batch_steps: BatchSteps,
    ) -> Iterator[Any]:
        """The items of the next result, which holds several batches."""
        size: Any = self.batching.size

        def decode_alone(batch_slots: Slots) -> Any:
            return run_now(decode(reader, batch_slots), 1)

        for decoded in unbundled(results.__next__, slots, size, decode_alone):
            yield from self._items(decoded, decoded.slots, batch_steps)

    def _groups(
        self, plan: EpochPlan, steps: range, reader: Reader, traits: Traits
    ) -> Iterator[Slots]:
        """The steps' slots, cut into one batch or a few, or into groups of single examples."""
        size = self.batching.size
        planned = min(max(_STEPS_PLANNED * (size or 1), _MIN_PLANNED), _MAX_PLANNED)
        steps_at_once = max(planned // (size or 1), 1)
        for first in range(0, len(steps), steps_at_once):
            slots = plan.slots(steps[first : first + steps_at_once])
            slots = slots._replace(sizes=reader.sizes(slots.records))
            if size is not None:
                starts = list(range(0, len(slots.records), records_a_job(size, traits, slots)))
            else:
                least = traits.max_group_bytes // traits.max_group
                weights = np.maximum(slots.sizes, least)
                groups = (np.cumsum(weights) - weights) // traits.max_group_bytes
                starts = np.flatnonzero(np.diff(groups, prepend=-1)).tolist()
            for start, stop in zip(starts, [*starts[1:], None]):
                yield slots.rows(slice(start, stop))

    def _items(self, decoded: Decoded, planned: Slots, batch_steps: BatchSteps) -> Iterable[Any]:
        """An item for each planned step: `Nothing` where skipping has left no sample for it."""
        made: Any = decoded
        if not len(decoded.slots.records):
            return [Nothing()] * (1 if self.batching.size else len(planned.records))
        for step in batch_steps:
            made = step(made, decoded.slots)
        if self.batching.size:
            return [made]
        if len(decoded.slots.records) == len(planned.records):
            return made  # type: ignore[no-any-return]
        examples, kept = iter(made), set(decoded.slots.places.tolist())
        return (next(examples) if place in kept else Nothing() for place in planned.places.tolist())


def steps_of_process(schedule: Schedule) -> range:
    """Return the steps of a rank that fall to this process.

    Worker w of W has the steps w, w + W, ... A DataLoader takes from its workers in turn, so the
    order is the same for every W.
    """
    worker = get_worker_info()
    first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
    return range(first, schedule.num_steps, stride)

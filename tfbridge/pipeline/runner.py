"""Running a pipeline: one process's pass over an epoch, or random access to its samples."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from tfbridge.backends import compiling
from tfbridge.errors import ArgumentError, RowError
from tfbridge.host.buffers import PAGEABLE, HostMemory
from tfbridge.host.counters import Counters
from tfbridge.host.prefetch import run_ahead, run_now
from tfbridge.pipeline.advising import advise_readahead
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.grouping import plan_groups, split_bundle
from tfbridge.pipeline.outputs import DecodedBatch
from tfbridge.pipeline.preloading import Preloader
from tfbridge.pipeline.protocols import PassContext, add_sample_location
from tfbridge.pipeline.stages import SkippedStep, reserved_bytes, run_on_host
from tfbridge.pipeline.timing import PassTimer
from tfbridge.pipeline.wrappers.skipping import SkippingDecoder
from tfbridge.plan.sampling import is_bucketed
from tfbridge.plan.schedule import BatchIndices, EpochPlan, Schedule

Items = Generator[Any, None, None]
_Collate = Callable[[DecodedBatch], Any]


def run_pass(
    pipeline: Pipeline,
    plan: EpochPlan,
    cores: int,
    num_done: int = 0,
    counters: Counters | None = None,
    memory: HostMemory = PAGEABLE,
) -> Items:
    """Yield this process's items after its first `num_done`, which are not read.

    An item is a batch, or a sample if the dataset has no batch size. However the generator ends,
    its threads end and then its files close. `counters` get the time of each stage, and `memory`
    is what decoders fill.
    """
    _require_batches_if_needed(pipeline)
    for watch in pipeline.watches:
        watch.require_unchanged()
    steps = steps_of_process(plan.schedule)[num_done:]
    num_threads = pipeline.num_threads(cores)
    read_ahead = pipeline.resources.read_ahead
    reserved = reserved_bytes(pipeline.host_stages, read_ahead)
    context = PassContext(plan, num_threads, read_ahead=read_ahead - reserved, memory=memory)
    counters = counters or Counters()
    timer = PassTimer(pipeline, counters, num_threads)

    def collated_items(steps: range) -> Items:
        with contextlib.closing(OpenPipeline(pipeline, context, steps.step)) as opened:
            yield from opened.items(plan, steps, reserved, timer)

    items = _switch_to_kernels(collated_items, steps)
    staged = run_on_host(pipeline.host_stages, items, plan, steps, num_threads, reserved, counters)
    with contextlib.closing(items), staged as results:
        yield from results


def steps_of_process(schedule: Schedule) -> range:
    """Return the steps of a rank that fall to this process.

    Worker w of W has the steps w, w + W, ... A DataLoader takes from its workers in turn, so the
    order is the same for every W.
    """
    if worker := get_worker_info():
        return range(worker.id, schedule.num_steps, worker.num_workers)
    return range(schedule.num_steps)


class OpenPipeline:
    """A pipeline's source, decoder and collation, open in one of a rank's `num_workers`."""

    def __init__(self, pipeline: Pipeline, context: PassContext, num_workers: int = 1) -> None:
        decoder = pipeline.decoder_with_sample_stages()
        if pipeline.skip_log:
            decoder = SkippingDecoder(decoder, pipeline.skip_log)
        self._pipeline = pipeline
        self._batch_size = pipeline.batching.size
        self._num_threads = context.num_threads
        self._num_workers = num_workers
        self._job_limits = decoder.job_limits
        self._make_job = decoder.open(context)
        self._collate = pipeline.batching.collation(decoder.output).function
        self._reader = pipeline.source.open(pipeline.order.shuffle, num_workers)

    def close(self) -> None:
        self._reader.close()

    def fetch(self, indices: BatchIndices) -> list[Any]:
        """Read and decode any samples now, and return their items."""
        indices = indices._replace(sizes=self._reader.sizes(indices.records))
        try:
            decoded = run_now(self._make_job(self._reader, indices), self._num_threads)
            return list(self._collated(decoded, indices, self._collate))
        except RowError as failure:
            raise add_sample_location(failure, self._reader, indices) from None

    def items(self, plan: EpochPlan, steps: range, reserved: int, timer: PassTimer) -> Items:
        """Yield an item for each step. Threads decode ahead, and leave `reserved` bytes free."""
        reader = self._reader
        read_ahead = self._pipeline.resources.read_ahead
        preloader = Preloader(plan, reader, read_ahead, is_alone=self._num_workers == 1)
        groups = plan_groups(plan, steps, reader, self._batch_size, self._job_limits)
        if prefetcher := reader.prefetcher:
            if self._pipeline.order.shuffle == "stream":
                groups = preloader.load_ahead(groups, prefetcher)
            else:
                groups = advise_readahead(groups, prefetcher)
        to_decode, to_yield = itertools.tee(groups)
        jobs = (
            timer.timed_job(self._make_job(reader, group), group.num_rows) for group in to_decode
        )
        results = run_ahead(jobs, self._num_threads, lambda: preloader.bytes_left() - reserved)
        collate = functools.partial(timer.in_consumer, self._collate)
        with contextlib.closing(results):
            for group in to_yield:
                preloader.release_before(group)
                try:
                    yield from self._items_of_group(group, results, collate)
                except RowError as failure:
                    raise add_sample_location(failure, reader, group) from None

    def _items_of_group(
        self, group: BatchIndices, results: Iterator[DecodedBatch], collate: _Collate
    ) -> Iterable[object]:
        """Take the next result, which is that of `group`, and return its items."""
        if self._batch_size is None or group.num_rows <= self._batch_size:
            return self._collated(next(results), group, collate)
        batches = split_bundle(results.__next__, group, self._batch_size, self._decode_now)
        return map(collate, batches)

    def _decode_now(self, indices: BatchIndices) -> DecodedBatch:
        decoded: DecodedBatch = run_now(self._make_job(self._reader, indices), 1)
        return decoded

    def _collated(
        self, decoded: DecodedBatch, planned: BatchIndices, collate: _Collate
    ) -> Iterable[object]:
        """Return an item for each planned step, or `SkippedStep` where skipping has left none."""
        num_decoded = decoded.indices.num_rows
        if self._batch_size:
            return [collate(decoded) if num_decoded else SkippedStep()]
        samples: Iterable[Any] = collate(decoded)
        if num_decoded == planned.num_rows:
            return samples
        return _with_skipped_steps(iter(samples), decoded.indices, planned)


def _with_skipped_steps(
    samples: Iterator[object], kept: BatchIndices, planned: BatchIndices
) -> Iterator[object]:
    kept_places = set(kept.places.tolist())
    for place in planned.places.tolist():
        yield next(samples) if place in kept_places else SkippedStep()


def _switch_to_kernels(open_items: Callable[[range], Items], steps: range) -> Items:
    """Yield an item for each step, and reopen the pipeline once Numba's kernels are compiled.

    On a first run, the pipeline opens with slower reference code while another process compiles.
    """
    while True:
        fallbacks_before = compiling.num_fallbacks
        with contextlib.closing(open_items(steps)) as items:
            yield from itertools.islice(items, 1)  # The first item opens the pipeline.
            if compiling.num_fallbacks == fallbacks_before:
                yield from items
                return
            steps = steps[1:]
            while steps and compiling.is_waiting():
                yield next(items)
                steps = steps[1:]
        if not steps:
            return


def _require_batches_if_needed(pipeline: Pipeline) -> None:
    if pipeline.batching.size is None and (pipeline.host_stages or is_bucketed(pipeline.order)):
        method = "map_batches" if pipeline.host_stages else "bucketed"
        raise ArgumentError(
            f"{method}() needs batches, and the dataset has no batch_size. Give it one, and use "
            "DataLoader(dataset, batch_size=None)."
        )

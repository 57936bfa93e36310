"""One process's pass over a `TFRecordShards`, with the state that StatefulDataLoader asks for."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from torch.utils.data import ChainDataset, default_convert, get_worker_info

from tfbridge.batches.packing import pack
from tfbridge.distributed.counted_pass import CountedPass
from tfbridge.distributed.epoch_counter import EpochCounter, Resumed
from tfbridge.errors import ArgumentError
from tfbridge.host import upstream
from tfbridge.host.exiting import closed_at_exit
from tfbridge.pipeline.checkpoint import claim_of, make_state, read_state, require_same
from tfbridge.pipeline.definition import Pipeline
from tfbridge.pipeline.runner import run_pass, steps_of_process
from tfbridge.pipeline.stages import SkippedStep
from tfbridge.pipeline.waiting import LoopTimes, time_loop

_UNDER_TRAINER = (
    "Hugging Face's Trainer batches and shards its data itself, and this dataset already does. "
    "Give it dataset.indexed(). Create a Mix or a stream, which cannot be indexed, with rank=0, "
    "world_size=1 and no batch_size."
)


class ShardsIterator(Iterator[Any]):
    """The iterator of a `PlannedDataset`.

    Errors wait for the first item: one raised sooner kills a persistent worker silently.
    """

    def __init__(self, dataset: object, pipeline: Pipeline, epochs: EpochCounter) -> None:
        self._dataset = dataset
        self._pipeline = pipeline
        self._epochs = epochs
        self._pass = CountedPass(epochs)
        self._epoch: int | None = None  # `_find_start` sets it, and `_num_yielded`.
        self._num_yielded = 0
        self._items: Generator[Any, None, None] | None = None
        self._is_closed = False

    def __next__(self) -> Any:
        if self._items is None:
            self._items = closed_at_exit(self._start())
        for item in self._items:
            self._num_yielded += 1
            if type(item) is not SkippedStep:
                self._pass.count()
                return item
        if not self._is_closed:
            self._pass.end()
        raise StopIteration

    def close(self) -> None:
        """End the pass's threads and close its files, as dropping the iterator does."""
        if self._items is not None:
            self._items.close()
            self._is_closed = True

    def state_dict(self) -> dict[str, Any]:
        """Return this process's place. StatefulDataLoader calls it in each worker."""
        epoch = self._find_start()
        return make_state(self._pipeline, epoch, yielded=self._num_yielded, **self._layout())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a place that this worker saved."""
        epoch, yielded = read_state(self._pipeline, state, "yielded")
        advice = (
            "StatefulDataLoader resumes only as it was saved; tfbridge.Loader has no such limit."
        )
        require_same(state, self._layout(), advice)
        self._epoch = epoch
        self._num_yielded = yielded
        self._items = None
        steps = steps_of_process(self._pipeline.schedule(self._pass.topology))
        self._pass.resume(Resumed(dict(state), is_at_end=yielded >= len(steps)))

    def _find_start(self) -> int:
        """Return the pass's epoch, and take up any loaded position that only a peek has used."""
        if self._epoch is None:
            self._epoch = self._pass.start.next.epoch
            resumed = self._pass.resumed
            if resumed and self._layout().items() <= resumed.state.items():
                self._num_yielded = resumed.state["yielded"]
        return self._epoch

    def _layout(self) -> dict[str, Any]:
        """Return the settings that decide which records this process's count of items means."""
        worker = get_worker_info()
        return {
            "world_size": self._pass.topology.world_size,
            "batch_size": self._pipeline.batching.size,
            "num_workers": worker.num_workers if worker else 0,
        }

    def _start(self) -> Generator[object, None, None]:
        pipeline = self._pipeline
        epoch = self._find_start()
        topology = self._pass.topology
        refuse_sharding_again(topology.world_size)
        pipeline.refuse_device_stages()
        if pipeline.batching.size is not None:
            _refuse_batching_again(self._dataset)
        # `load_state_dict` cannot check this. A state from after a finished loop is loaded too,
        # and is harmless because nothing is drawn from it.
        start = self._pass.start
        if start.is_chosen and start.next.epoch != epoch:
            raise ArgumentError(
                f"the loaded state is from inside epoch {epoch}, but the dataset was set to "
                f"epoch {start.next.epoch}. Resume the loop at epoch {epoch}."
            )
        for watch in pipeline.watches:
            self._pass.check_in_parent(watch.check_for_parent())
        plan = pipeline.order.plan(pipeline.schedule(topology), epoch)
        self._pass.prepare(claim_of(pipeline, epoch) if topology.world_size > 1 else None)
        times = LoopTimes()
        items = run_pass(pipeline, plan, topology.cores, self._num_yielded, times.counters)
        if pipeline.batching.size is None:
            return items
        if get_worker_info() is None:
            return time_loop(items, times, owner=self._epochs)
        return _packed(items) if upstream.hands_items_straight_on(self._dataset) else items


def _packed(batches: Generator[object, None, None]) -> Generator[object, None, None]:
    """Yield a worker's batches as they travel best. They unpickle as the DataLoader's would."""
    with contextlib.closing(batches):
        for batch in batches:
            yield pack(default_convert(batch))  # type: ignore[no-untyped-call]


def _refuse_batching_again(dataset: object) -> None:
    """Raise if the caller is a DataLoader that is about to stack this dataset's batches.

    It inspects the call stack. Marking batches with a type of our own could not cover what a
    `collate_fn` returns, and would leak into user code.
    """
    for source, _ in upstream.datasets_being_batched():
        members = source.datasets if isinstance(source, ChainDataset) else [source]
        if any(member is dataset for member in members):
            _refuse_trainer()
            raise ArgumentError(
                "this TFRecordShards has batch_size set and yields whole batches, which the "
                "DataLoader would batch again. Use DataLoader(dataset, batch_size=None)."
            )


def refuse_sharding_again(world_size: int) -> None:
    """Raise if the caller is accelerate, which would divide this rank's share once more."""
    if world_size > 1 and upstream.is_called_by_accelerate():
        _refuse_trainer()
        raise ArgumentError(
            f"accelerate's prepare() would divide this rank's share among the {world_size} ranks "
            "again, and lose the rest of the data. In place of the DataLoader, use "
            "tfbridge.Loader(dataset, device=accelerator.device), with batch_size on the dataset."
        )


def _refuse_trainer() -> None:
    """Raise if the caller is Trainer, which takes neither a DataLoader nor a `Loader`."""
    if upstream.is_called_by_trainer():
        raise ArgumentError(_UNDER_TRAINER)

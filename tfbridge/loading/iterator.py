"""One process's pass over a `TFRecordShards`, with the state that StatefulDataLoader asks for."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from torch.utils.data import ChainDataset, get_worker_info

from tfbridge.errors import ArgumentError
from tfbridge.host import upstream
from tfbridge.pipeline.checkpoint import make_state, read_state, require_same
from tfbridge.pipeline.epoch_state import EpochState
from tfbridge.pipeline.parts import Nothing
from tfbridge.pipeline.pipeline import Pipeline

_UNDER_TRAINER = (
    "Hugging Face's Trainer batches and shards its data itself, and this dataset already does. "
    "Give it dataset.indexed(). Create a Mix or a stream, which cannot be indexed, with rank=0, "
    "world_size=1 and no batch_size."
)


class ShardsIterator(Iterator[Any]):
    """The iterator of a `PlannedDataset`.

    Errors wait for the first item: one raised sooner kills a persistent worker silently.
    """

    def __init__(
        self, dataset: object, pipeline: Pipeline, state: EpochState, warns_of_replays: bool
    ) -> None:
        self._dataset, self._pipeline, self._state = dataset, pipeline, state
        self._moment, self._warns_of_replays = state.begin_pass(), warns_of_replays
        self._epoch, self._yielded = self._moment.epoch, 0
        self._items: Generator[Any, None, None] | None = None

    def __next__(self) -> Any:
        if self._items is None:
            self._items = self._start()
        while True:
            item = next(self._items)
            self._yielded += 1
            if type(item) is not Nothing:
                return item

    def close(self) -> None:
        """End the pass's threads and close its files, as dropping the iterator does."""
        if self._items is not None:
            self._items.close()

    def state_dict(self) -> dict[str, Any]:
        return make_state(self._pipeline, self._epoch, yielded=self._yielded, **self._division())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        epoch, yielded = read_state(self._pipeline, state, "yielded")
        advice = (
            "StatefulDataLoader resumes only as it was saved; tfbridge.Loader has no such limit."
        )
        require_same(state, self._division(), advice)
        self._epoch, self._yielded, self._items = epoch, yielded, None

    def _division(self) -> dict[str, Any]:
        """What decides which records this process's count of items stands for."""
        worker = get_worker_info()
        return {
            "world_size": self._state.topology(self._moment).world_size,
            "batch_size": self._pipeline.batching.size,
            "num_workers": worker.num_workers if worker else 0,
        }

    def _start(self) -> Generator[Any, None, None]:
        pipeline, moment = self._pipeline, self._moment
        topology = self._state.topology(moment)
        refuse_sharding_again(topology.world_size)
        pipeline.refuse_device_step()
        if pipeline.batching.size is not None:
            _refuse_batching_again(self._dataset)
        # Not when loading: a state from after a loop is loaded too, but nothing is drawn from it.
        if moment.revision and moment.epoch != self._epoch:
            raise ArgumentError(
                f"the loaded state is from inside epoch {self._epoch}, but the dataset was set to "
                f"epoch {moment.epoch}. Resume the loop at epoch {self._epoch}."
            )
        worker = get_worker_info()
        is_first = worker is None or worker.id == 0
        is_shuffled = pipeline.order.settings()["shuffle"]
        if is_shuffled and self._warns_of_replays and is_first and self._is_replay():
            warnings.warn(
                f"this pass repeats the order of epoch {moment.epoch}. Call "
                "dataset.set_epoch(epoch) before each epoch, on every rank. Under Lightning, "
                "which does not, use tfbridge.Loader(dataset, device=trainer.strategy.root_device) "
                "in train_dataloader().",
                stacklevel=3,
            )
        plan = pipeline.order.plan(pipeline.schedule(topology), self._epoch)
        return pipeline.run(plan, topology.cores, self._yielded)

    def _is_replay(self) -> bool:
        return self._state.is_replay(self._moment) and self._yielded == 0


def _refuse_batching_again(dataset: object) -> None:
    """Raise if the caller is a DataLoader that is about to stack this dataset's batches.

    A marked batch type could not cover what a `collate_fn` returns, and would leak into user code.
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

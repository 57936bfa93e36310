"""A loader that keeps its own epoch, and the ImageNet input built on it."""

from __future__ import annotations

import copy
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from tfbridge.errors import ArgumentError, require_int
from tfbridge.loading.dataset import TFRecordShards
from tfbridge.loading.pipeline import Pipeline
from tfbridge.loading.ragged import Ragged
from tfbridge.loading.topology import Topology
from tfbridge.records.discovery import Paths
from tfbridge.vision.imagenet import ImageNet


class Loader:
    """Iterates a dataset that has `batch_size` set, and moves on an epoch after its last batch.

    Every `iter()` starts at step 0. It is no `DataLoader` subclass, so that frameworks which
    shard those a second time leave it alone.

    Args:
        num_workers: processes to read in. Recipes are fastest with 0, as they use threads.
        device: where to move the tensors of each batch, however they are nested.
    """

    def __init__(
        self,
        dataset: TFRecordShards,
        num_workers: int = 0,
        device: torch.device | str | int | None = None,
    ) -> None:
        if not isinstance(dataset, TFRecordShards) or dataset._pipeline.batch_size is None:
            raise ArgumentError("Loader needs a TFRecordShards that has batch_size set")
        self.dataset = dataset
        self._num_workers = require_int("num_workers", num_workers, 0)
        try:
            self._device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ArgumentError(f"device={device!r} is not a device: {error}") from None
        self._epoch, self._revision, _ = dataset._state.now()
        self._step = 0

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        self._follow_dataset()
        return self._epoch

    @property
    def step(self) -> int:
        """How many batches of this epoch the loop has been handed."""
        self._follow_dataset()
        return self._step

    def __len__(self) -> int:
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        if require_int("epoch", epoch, 0) != self.epoch:
            self._epoch, self._step = int(epoch), 0

    def __iter__(self) -> Iterator[Any]:
        epoch, state = self.epoch, self.dataset._state
        self._step = 0
        return self._batches(_Pass(self.dataset._pipeline, epoch, state.topology(state.now())))

    def _follow_dataset(self) -> None:
        """Scripts written for a DataLoader call `dataset.set_epoch`, which must not go unheard."""
        epoch, revision, _ = self.dataset._state.now()
        if revision != self._revision:
            self._revision = revision
            self.set_epoch(epoch)

    def _batches(self, source: _Pass) -> Iterator[Any]:
        num_steps = source.pipeline.schedule(source.topology).num_steps
        if num_steps == 0:
            self.set_epoch(source.epoch + 1)
        for step, batch in enumerate(self._through_workers(source), 1):
            if self._device is not None:
                batch = _moved(batch, self._device)
            if self.epoch == source.epoch:  # Otherwise the loop has chosen the next epoch itself.
                self._epoch, self._step = (
                    (source.epoch, step) if step < num_steps else (source.epoch + 1, 0)
                )
            yield batch

    def _through_workers(self, source: _Pass) -> Any:
        if self._num_workers == 0:
            return source
        return DataLoader(
            source,
            batch_size=None,
            num_workers=self._num_workers,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # Or it would draw from the training loop's stream.
        )


class _Pass(IterableDataset[Any]):
    def __init__(self, pipeline: Pipeline, epoch: int, topology: Topology) -> None:
        self.pipeline, self.epoch, self.topology = pipeline, epoch, topology

    def __iter__(self) -> Iterator[Any]:
        return self.pipeline.run(self.epoch, self.topology)


def _unchanged(batch: Any) -> Any:
    return batch


def _moved(item: Any, device: torch.device) -> Any:
    if isinstance(item, (torch.Tensor, Ragged)):
        return item.to(device)
    if isinstance(item, MutableMapping):
        moved = copy.copy(item)
        moved.update({key: _moved(value, device) for key, value in item.items()})
        return moved
    if isinstance(item, (list, tuple)):
        values = [_moved(value, device) for value in item]
        return type(item)(*values) if hasattr(item, "_fields") else type(item)(values)
    return item.to(device) if callable(getattr(item, "to", None)) else item


def create_dataset(
    data_dir: Paths,
    batch_size: int,
    preprocessing: str = "resnet",
    validation: bool = False,
    **options: Any,
) -> Loader:
    """The TensorFlow ImageNet input: full batches of float32 HWC images and one-hot labels.

    Training is shuffled and augmented. `options`, such as `seed`, go to `TFRecordShards`.
    """
    recipe = ImageNet(preprocessing, train=not validation, layout="HWC", one_hot=True)
    options = {"shuffle": not validation, "remainder": "drop", **options}
    return Loader(TFRecordShards(data_dir, transform=recipe, batch_size=batch_size, **options))

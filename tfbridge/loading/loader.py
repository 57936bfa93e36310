"""A loader that keeps its place in a run, and the ImageNet input built on it."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from tfbridge.batches.devices import checked_device
from tfbridge.errors import ArgumentError, require_int
from tfbridge.loading.dataset import TFRecordShards
from tfbridge.loading.passes import Pass
from tfbridge.loading.planned import PlannedDataset, epochs_of, pipeline_of
from tfbridge.pipeline.checkpoint import make_state, read_divisions, read_state
from tfbridge.pipeline.parts import Nothing
from tfbridge.pipeline.steps import Finishing
from tfbridge.plan.schedule import Divisions, Schedule
from tfbridge.plan.views import is_bucketed
from tfbridge.recipes.imagenet import ImageNet
from tfbridge.storage.discovery import Paths


class _Place(NamedTuple):
    epoch: int
    position: int = 0  # The records of the epoch's order that all ranks together were handed.
    divisions: Divisions = ()


class Loader:
    """A replacement for the DataLoader that keeps the epoch, and resumes on any number of ranks.

    It moves to the next epoch once it has handed out an epoch's last batch. Every `iter()` starts
    at step 0, except that a loaded position holds until a batch is drawn or another epoch is set.
    It is no `DataLoader` subclass, so that frameworks which shard those again leave it alone.

    Args:
        dataset: a `TFRecordShards`, `TFDSDataset`, `Frames` or `Mix` that has `batch_size` set.
        num_workers: processes to read in. Recipes are fastest with 0, as they use threads.
        device: where to move the tensors of each batch, however they are nested, a batch ahead.
    """

    def __init__(
        self,
        dataset: PlannedDataset,
        num_workers: int = 0,
        device: torch.device | str | int | None = None,
    ) -> None:
        if not isinstance(dataset, PlannedDataset) or pipeline_of(dataset).batching.size is None:
            raise ArgumentError("Loader needs a TFRecordShards that has batch_size set")
        self.dataset = dataset
        order = pipeline_of(dataset).order
        self._has_divisions = order.shuffle == "stream" or is_bucketed(order)
        self._num_workers = require_int("num_workers", num_workers, 0)
        self._device = None if device is None else checked_device(device)
        last = pipeline_of(dataset).device_step
        if self._device and isinstance(last, Finishing) and isinstance(last.recipe, ImageNet):
            last.recipe._require_device(self._device.type)
        epoch, self._revision, _ = epochs_of(dataset).now()
        self._place = _Place(epoch)
        self._is_place_loaded = False
        # Under "uneven", where the other ranks are while this one has no last step to take.
        self._others_place: _Place | None = None

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        self._follow_dataset()
        return self._place.epoch

    @property
    def step(self) -> int:
        """How many batches of this epoch the loop has been handed.

        After a resume at another global batch size, it is `len(self)` less the steps to come.
        """
        self._follow_dataset()
        return self._schedule().global_steps - self._schedule(self._place.position).global_steps

    @property
    def sampler(self) -> SimpleNamespace:
        """An object that has only `set_epoch`, for Lightning and for scripts that call it there."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def __len__(self) -> int:
        """The number of batches in a whole epoch on this rank."""
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of another `epoch`. Setting the current one keeps the position."""
        if require_int("epoch", epoch, 0) != self.epoch:
            self._go_to(_Place(int(epoch)))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the loop was handed: the same on every rank."""
        self._follow_dataset()
        epoch, position, divisions = self._others_place or self._place
        pipeline = pipeline_of(self.dataset)
        more = {"divisions": list(map(list, divisions))} if self._has_divisions else {}
        return make_state(pipeline, epoch, position=position, **more)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state`, under any world size, batch size and worker count."""
        place = _Place(*read_state(pipeline_of(self.dataset), state, "position"))
        if place.position >= max(self.dataset.num_records, 1):
            raise ArgumentError(
                f"the state is damaged: its position is {place.position}, in an epoch of "
                f"{self.dataset.num_records} records"
            )
        if self._has_divisions:
            place = place._replace(divisions=read_divisions(state, place.position))
        self._follow_dataset()
        self._go_to(place)
        self._is_place_loaded = True

    def __iter__(self) -> Iterator[Any]:
        if not self._is_place_loaded:
            self._go_to(_Place(self.epoch))
        return self._batches()

    def _batches(self) -> Generator[Any, None, None]:
        """Yield the rest of the epoch.

        The place is read at the first draw, because Lightning sets the epoch after `iter`.
        """
        yield from self._rest_of_epoch()
        while self._is_place_loaded:  # A state was loaded inside the loop, to roll back.
            yield from self._rest_of_epoch()

    def _rest_of_epoch(self) -> Generator[Any, None, None]:
        epoch = self.epoch
        _, start, divisions = self._place if self._is_place_loaded else _Place(epoch)
        source = Pass(
            pipeline_of(self.dataset), epoch, epochs_of(self.dataset).topology(), start, divisions
        )
        schedule = source.schedule
        num_steps, global_steps = schedule.num_steps, schedule.global_steps
        if num_steps == 0:
            self._go_to(_Place(epoch + 1))
            return
        with contextlib.closing(source.batches(self._num_workers, self._device)) as batches:
            handed = 0
            for step, batch in enumerate(batches, 1):
                handed += type(batch) is not Nothing
                # Other ranks cannot know of a batch that skipping left out here, so among several
                # it does not count. A resumed run then repeats a batch here, and loses none there.
                done = handed if schedule.world_size > 1 else step
                if self.epoch == epoch:  # Otherwise the loop has chosen another epoch itself.
                    reached = _Place(epoch, schedule.position_after(done), source.divisions)
                    self._go_to(reached if step < num_steps else _Place(epoch + 1))
                    if step == num_steps and done < global_steps:
                        self._others_place = reached
                if type(batch) is not Nothing:
                    yield batch
                if self._is_place_loaded:
                    return
        self._others_place = None

    def _go_to(self, place: _Place) -> None:
        self._place, self._is_place_loaded, self._others_place = place, False, None

    def _schedule(self, start: int = 0) -> Schedule:
        return pipeline_of(self.dataset).schedule(epochs_of(self.dataset).topology(), start)

    def _follow_dataset(self) -> None:
        """Take up any `dataset.set_epoch`, which scripts written for a DataLoader call."""
        epoch, revision, _ = epochs_of(self.dataset).now()
        if revision != self._revision:
            self._revision = revision
            self.set_epoch(epoch)


def create_dataset(
    data_dir: Paths,
    batch_size: int,
    preprocessing: str = "resnet",
    validation: bool = False,
    **options: Any,
) -> Loader:
    """The TensorFlow ImageNet input: full batches of float32 HWC images and one-hot labels.

    Args:
        data_dir: the shards, named in any of the ways of `TFRecordShards`.
        batch_size: records in each of this rank's batches.
        preprocessing: "resnet", "imagenet" or "darknet", as for `ImageNet`.
        validation: keep the order and take centre crops. Otherwise it shuffles and augments.
        options: further keywords of `TFRecordShards`, such as `seed`.
    """
    recipe = ImageNet(preprocessing, train=not validation, layout="HWC", one_hot=True)
    options = {"shuffle": not validation, "remainder": "drop", **options}
    return Loader(TFRecordShards(data_dir, transform=recipe, batch_size=batch_size, **options))

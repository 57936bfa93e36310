"""A loader that keeps its place in a run."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from tfbridge.batches.devices import checked_device
from tfbridge.datasets.base import PlannedDataset, epochs_of, pipeline_of
from tfbridge.datasets.old_pickles import upgrade_loader_state
from tfbridge.datasets.passes import Pass
from tfbridge.distributed.agreement import PeriodicCheck
from tfbridge.distributed.next_epoch import NextEpoch
from tfbridge.errors import ArgumentError, require_int
from tfbridge.fixed_arguments import FixedArguments
from tfbridge.host.exiting import closed_at_exit
from tfbridge.pickling import pickled_publicly
from tfbridge.pipeline.checkpoint import claim_of, make_state, read_divisions, read_state
from tfbridge.pipeline.stages import SkippedStep
from tfbridge.pipeline.waiting import LoopTimes, time_loop
from tfbridge.plan.sampling import is_bucketed
from tfbridge.plan.schedule import ReshardHistory, Schedule


class _Place(NamedTuple):
    """A place in a run."""

    epoch: int
    position: int = 0  # The records of the epoch's order that all ranks together were handed.
    divisions: ReshardHistory = ()


@pickled_publicly
class Loader(FixedArguments):
    """A replacement for the DataLoader that keeps the epoch, and resumes on any number of ranks.

    Each pass is a new epoch, unless `set_epoch` or `load_state_dict` has said where it starts. A
    peek, which is a pass that is left after one batch, does not count.

    It is no `DataLoader` subclass, so that frameworks which shard those again leave it alone.

    Args:
        dataset: a `TFRecordShards`, `TFDSDataset`, `Frames` or `Mix` that has `batch_size` set.
        num_workers: processes to read in. Recipes are fastest with 0, as they use threads.
        device: where to move the tensors of each batch, however they are nested, a batch ahead.
    """

    _times = LoopTimes()  # Of the latest pass. This one, before the first, stays empty.
    _maps_on_host = False  # Whether `map_batches` has turned out not to suit the GPU.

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
        # These orders depend on the number of ranks, so a state must say how that has changed.
        self._has_divisions = order.shuffle == "stream" or is_bucketed(order)
        self._num_workers = require_int("num_workers", num_workers, 0)
        self._device = None if device is None else checked_device(device)
        epochs = epochs_of(dataset)
        self._revision = epochs.state.now().revision  # Shows a later `dataset.set_epoch`.
        self._next = epochs.start().next  # The epoch of the next pass.
        self._place = _Place(self._next.epoch)  # After the last batch that was handed out.
        self._loaded: _Place | None = None  # A loaded start, until a pass that is no peek uses it.
        self._is_place_loaded = False  # Whether nothing has been drawn since the state was loaded.
        # A jump is a `set_epoch` or a load. A pass that began before one no longer moves the place.
        self._num_jumps = 0
        self._num_open_passes = 0
        # Under "uneven", where the other ranks are while this one has no last step to take.
        self._others_place: _Place | None = None

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. After a `break`, it moves on only at the next `iter()`."""
        self._follow_dataset()
        return self._next.epoch if self._has_just_peeked() else self._place.epoch

    @property
    def step(self) -> int:
        """How many batches of this epoch the loop has been handed.

        After a resume at another global batch size, it is `len(self)` less the steps to come.
        """
        self._follow_dataset()
        steps_to_come = self._schedule(self._place.position).global_steps
        return self._schedule().global_steps - steps_to_come

    @property
    def sampler(self) -> SimpleNamespace:
        """An object that has only `set_epoch`, for Lightning and for scripts that call it there."""
        return SimpleNamespace(set_epoch=self.set_epoch)

    def __len__(self) -> int:
        """The number of batches in a whole epoch on this rank."""
        return len(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        """Choose the `epoch` of the next pass. A loaded position in that epoch still holds."""
        epoch = require_int("epoch", epoch, 0)
        if epoch != self.epoch:
            self._jump_to(_Place(epoch))
        elif self._has_just_peeked():
            self._go_to(self._start())
        self._set_next(NextEpoch(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch that the loop got. It is the same on all ranks."""
        self._follow_dataset()
        epoch, position, divisions = self._others_place or self._place
        pipeline = pipeline_of(self.dataset)
        if not self._has_divisions:
            return make_state(pipeline, epoch, position=position)
        return make_state(pipeline, epoch, position=position, divisions=list(map(list, divisions)))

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
        self._jump_to(place)
        self._loaded = place
        self._is_place_loaded = True

    def stats(self) -> dict[str, Any]:
        """Return where the time of the current or the last pass has gone.

        Returns:
            A dict.

            `batches`: how many the loop has been handed.
            `seconds`: the loop's time, from when it asked for the first of them.
            `wait_share`: the part of that time, from 0 to 1, in which it waited for a batch.
            `stages`: the busy seconds of all threads and workers, in "read", "decode",
                "transform", "map_batches" and "copy".
            `bottleneck`: the stage that limits the loader's speed, or None before any has run.
        """
        return self._times.stats()

    def __iter__(self) -> Iterator[Any]:
        self._follow_dataset()
        if not (self._is_place_loaded or self._num_open_passes):
            self._go_to(self._start())
        return closed_at_exit(self._batches())

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_num_open_passes": 0}
        state.pop("_times", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_loader_state(state))

    def _batches(self) -> Generator[object, None, None]:
        """Yield the rest of the epoch.

        The place is read at the first draw, because Lightning sets the epoch after `iter`.
        """
        self._follow_dataset()
        place_before = self._place
        jumps_before = self._num_jumps
        self._num_open_passes += 1
        try:
            yield from self._rest_of_epoch()
            while self._is_place_loaded:  # A state was loaded inside the loop, to roll back.
                yield from self._rest_of_epoch()
        finally:
            self._num_open_passes -= 1
            is_inner_peek = self._next.follows_peek and self._num_open_passes > 0
            if is_inner_peek and self._num_jumps == jumps_before:
                self._place = place_before  # The outer loop may save its state next.

    def _rest_of_epoch(self) -> Generator[object, None, None]:
        """Yield batches until the epoch ends or a state is loaded, and keep the place current."""
        next_at_start = self._next
        jumps_at_start = self._num_jumps
        start = self._start()
        topology = epochs_of(self.dataset).state.topology()
        pipeline = pipeline_of(self.dataset)
        times = self._times = LoopTimes()
        this_pass = Pass(
            pipeline,
            start.epoch,
            topology,
            start.position,
            start.divisions,
            times.counters,
            self._maps_on_host,
        )
        rank_check = self._rank_check(start) if topology.world_size > 1 else PeriodicCheck()
        rank_check.at(0)
        if this_pass.schedule.num_steps == 0:
            self._go_to(_Place(start.epoch + 1))
            self._move_on(next_at_start, is_peek=False)
            return
        batches = this_pass.batches(self._num_workers, self._device)
        batches = time_loop(batches, times, owner=epochs_of(self.dataset))
        with contextlib.closing(batches):
            num_handed = 0
            for num_steps, batch in enumerate(batches, 1):
                self._maps_on_host = this_pass.maps_on_host
                rank_check.at(num_steps)
                is_skipped = type(batch) is SkippedStep
                if not is_skipped:
                    num_handed += 1
                self._follow_dataset()
                if self._num_jumps == jumps_at_start:
                    self._advance(this_pass, start.epoch, num_steps, num_handed)
                    self._move_on(next_at_start, is_peek=num_handed <= 1)
                if not is_skipped:
                    yield batch
                if self._is_place_loaded:
                    return
        self._others_place = None
        if self._num_jumps == jumps_at_start:
            self._move_on(next_at_start, is_peek=False)

    def _advance(self, this_pass: Pass, epoch: int, num_steps: int, num_handed: int) -> None:
        """Move the place past so many steps of a pass, of which `num_handed` had a batch."""
        schedule = this_pass.schedule
        # Other ranks cannot know of a batch that skipping left out here, so among several it does
        # not count. A resumed run then repeats a batch here, and loses none there.
        num_counted = num_handed if schedule.world_size > 1 else num_steps
        reached = _Place(epoch, schedule.position_after(num_counted), this_pass.divisions)
        if num_steps < schedule.num_steps:
            self._go_to(reached)
            return
        self._go_to(_Place(epoch + 1))
        if num_counted < schedule.global_steps:
            self._others_place = reached

    def _rank_check(self, start: _Place) -> PeriodicCheck:
        claim = claim_of(pipeline_of(self.dataset), start.epoch, start.position)
        return epochs_of(self.dataset).rank_check(claim)

    def _start(self) -> _Place:
        """Return where the next pass starts."""
        return self._loaded or _Place(self._next.epoch)

    def _has_just_peeked(self) -> bool:
        return self._next.follows_peek and not self._num_open_passes

    def _move_on(self, next_at_start: NextEpoch, is_peek: bool) -> None:
        """Choose the next epoch, now that a pass has handed out a batch or has ended."""
        self._set_next(self._next.after(next_at_start, is_peek))
        # The dataset moves on too, for programs that make a new Loader in each epoch.
        epochs_of(self.dataset).advance_epoch(next_at_start, is_peek)

    def _set_next(self, following: NextEpoch) -> None:
        self._next = following
        if self._loaded and self._loaded.epoch != following.epoch:
            self._loaded = None

    def _jump_to(self, place: _Place) -> None:
        self._go_to(place)
        self._next = NextEpoch(place.epoch)
        self._loaded = None
        self._num_jumps += 1

    def _go_to(self, place: _Place) -> None:
        self._place = place
        self._is_place_loaded = False
        self._others_place = None

    def _schedule(self, start: int = 0) -> Schedule:
        return pipeline_of(self.dataset).schedule(epochs_of(self.dataset).state.topology(), start)

    def _follow_dataset(self) -> None:
        """Take up any `dataset.set_epoch`, which scripts written for a DataLoader call."""
        epoch, revision, _ = epochs_of(self.dataset).state.now()
        if revision != self._revision:
            self._revision = revision
            self.set_epoch(epoch)

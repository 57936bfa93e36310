"""Which records make up each step of each rank.

An epoch lays all records out in one order. Step k takes the next `batch_size * world_size` of
them and gives each rank a consecutive part. What is left for the last step is divided as evenly
as possible, and `remainder` says how the parts are then filled. With 11 records, 4 ranks and
batches of 2, step 0 is (0 1) (2 3) (4 5) (6 7), and step 1 is, with filler in brackets:

    repeat   (8)      (9)       (10)      ([8])
    mask     (8 [9])  (9 [10])  (10 [8])  ([8] [9])
    uneven   (8)      (9)       (10)      no step
    drop     no step on any rank

A resumed epoch is scheduled the same way, over what is left of the order.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Ints, Mask, UInts
from tfbridge.errors import ArgumentError
from tfbridge.plan.hashing import AUGMENTATION, ORDER, REPEAT, derive_key, keyed
from tfbridge.plan.permutation import Permutation

REMAINDERS = ("repeat", "drop", "mask", "uneven")

RecordRun = tuple[int, Ints]  # A lane, and some records of one shard, in ascending order.
# Each position from which an epoch went on in some way: for a stream with so many ranks, and for
# buckets with so many samples a step.
ReshardHistory = tuple[tuple[int, int], ...]


def continued(divisions: ReshardHistory, start: int, way: int) -> ReshardHistory:
    """The divisions of an epoch that goes on from position `start` in this way."""
    earlier = tuple(own for own in divisions if own[0] < start)
    return earlier if earlier and earlier[-1][1] == way else (*earlier, (start, way))


@dataclass(frozen=True)
class Schedule:
    """One rank's places in the epoch's order."""

    num_records: int
    batch_size: int
    remainder: str
    rank: int
    world_size: int
    start: int = 0  # Places before this one were used up, perhaps by another number of ranks.

    def __post_init__(self) -> None:
        if self.num_records == 0:
            raise ArgumentError("the epoch would be empty: the files hold no records")
        if self.remainder == "drop" and self.num_records < self.global_batch:
            raise ArgumentError(
                f'the epoch would be empty: remainder="drop" needs {self.global_batch} records '
                f"for one step ({self.world_size} rank(s) x {self.batch_size}), and there are "
                f'{self.num_records}. Lower batch_size, or use remainder="repeat" or "mask".'
            )

    @property
    def num_steps(self) -> int:
        return self._full_steps + bool(len(self._last_step()[0]))

    @property
    def global_steps(self) -> int:
        """The steps that any rank takes: under "uneven", this rank may lack the last."""
        return self._full_steps + bool(self._left)

    def position_after(self, num_steps: int) -> int:
        return self.start + num_steps * self.global_batch

    def positions(self, steps: range) -> tuple[Ints, Mask]:
        """The places of the given steps, end to end, and which of them are not filler."""
        ends_short = bool(steps) and steps[-1] == self._full_steps
        full = steps[:-1] if ends_short else steps
        firsts = self.start + np.arange(full.start, full.stop, full.step) * self.global_batch
        places = (
            firsts[:, None] + self.rank * self.batch_size + np.arange(self.batch_size)
        ).ravel()
        num_valid = len(places)
        if ends_short:
            last_places, last_valid = self._last_step()
            places = np.concatenate([places, last_places])
            num_valid += last_valid
        return places, np.arange(len(places)) < num_valid

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def _full_steps(self) -> int:
        return (self.num_records - self.start) // self.global_batch

    @property
    def _left(self) -> int:
        """The records for a last step that is not full."""
        if self.remainder == "drop":
            return 0
        return (self.num_records - self.start) % self.global_batch

    def _last_step(self) -> tuple[Ints, int]:
        left = self._left
        if left == 0:
            return np.empty(0, np.int64), 0
        share, longer_ranks = divmod(left, self.world_size)
        count = share + (self.rank < longer_ranks)
        first = self.rank * share + min(self.rank, longer_ranks)
        size = {"repeat": share + bool(longer_ranks), "mask": self.batch_size, "uneven": count}
        places = first + np.arange(size[self.remainder])
        if self.remainder == "repeat":
            places[count:] = self.rank - longer_ranks  # Each short rank repeats another record.
        return self.num_records - left + places % left, count


class BatchIndices(NamedTuple):
    """Some `places` of an epoch, with the record and seed of each, and which are not filler."""

    records: Ints
    valid: Mask
    seeds: UInts
    places: Ints
    sizes: Any = None  # About how many bytes each record has. A pipeline adds that for decoders.

    @classmethod
    def of(cls, records: Ints, seeds: UInts | None = None) -> BatchIndices:
        """Return the indices of records that are read outside any epoch."""
        if seeds is None:
            seeds = np.zeros(len(records), np.uint64)
        return cls(records, np.ones(len(records), bool), seeds, places=records)

    @property
    def num_rows(self) -> int:
        return len(self.records)

    @property
    def num_bytes(self) -> int:
        """The total of `sizes`. Summing lets go of the GIL, which small records cannot afford."""
        is_uniform = self.sizes.strides == (0,)
        return int(self.sizes[0] * len(self.sizes) if is_uniform else self.sizes.sum())

    def rows(self, index: Any) -> BatchIndices:
        records, valid, seeds, places, sizes = self
        sizes = None if sizes is None else sizes[index]
        return BatchIndices(records[index], valid[index], seeds[index], places[index], sizes)


class Window(NamedTuple):
    """Consecutive places of a streaming shuffle, whose records are read together as `runs`."""

    start: int
    runs: list[RecordRun]
    records: Ints
    seeds: UInts = np.empty(0, np.uint64)  # Only for the plan that drew the window.

    @property
    def stop(self) -> int:
        return self.start + len(self.records)


class EpochPlan:
    """One rank's schedule, together with one epoch's order and seeds.

    It holds all records, in file order or in one permutation. Other orders' plans extend it.
    """

    divisions: ReshardHistory = ()  # The order is the same for any number of ranks.

    def __init__(self, schedule: Schedule, shuffle: bool, seed: int, epoch: int) -> None:
        self.schedule, self.epoch, self.seed = schedule, epoch, seed
        self._order: Callable[[Ints], Ints] = np.asarray
        if shuffle:
            self._order = Permutation(schedule.num_records, derive_key(ORDER, seed, epoch))
        self._augmentation_key = derive_key(AUGMENTATION, seed, epoch)

    def indices(self, steps: range) -> BatchIndices:
        """The slots of the given steps, end to end."""
        places, valid = self.schedule.positions(steps)
        return self.at(places)._replace(valid=valid)

    def at(self, places: Ints) -> BatchIndices:
        """The slots of any places, which are in ascending order."""
        records = self._order(places)
        seeds = keyed(self._augmentation_key, records)
        return BatchIndices(records, np.ones(len(places), bool), seeds, places)

    def replacement_places(self, place: int) -> Iterator[int]:
        """Every other place, in the order in which its record may stand in for this one's."""
        return itertools.chain(range(place + 1, self.schedule.num_records), range(place))

    def windows_ahead(self, places: Ints) -> list[Window]:
        """The windows that hold these places, and the rank's next one. Most orders have none."""
        return []

    def _draw_anew(self, seeds: UInts, places: Ints, is_repeat: Mask) -> None:
        """Give records that have come before in this epoch the seeds of their places instead."""
        seeds[is_repeat] = keyed(derive_key(REPEAT, self.seed, self.epoch), places[is_repeat])

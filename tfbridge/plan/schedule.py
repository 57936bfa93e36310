"""Which records make up each step of each rank.

An epoch lays all records out in one order, and a *place* is a position in that order. Step k takes
the next `batch_size * world_size` places and gives each rank a consecutive part. What is left for
the last step is divided as evenly as possible, and `remainder` says how the parts are then padded
with repeated records, the *filler*. With 11 records, 4 ranks and batches of 2, step 0 is
(0 1) (2 3) (4 5) (6 7), and step 1 is, with filler in brackets:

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
from tfbridge.plan.hashing import AUGMENTATION, ORDER, REPEAT, derive_key, hash_with_key
from tfbridge.plan.permutation import Permutation

REMAINDERS = ("repeat", "drop", "mask", "uneven")

# The number of the stream that reads them, and some records of one shard in ascending order.
RecordRun = tuple[int, Ints]
# How an epoch has been divided, as pairs of a place and the divisor in force from there on. The
# divisor is the number of ranks for a streaming shuffle, and the samples in a step for buckets.
ReshardHistory = tuple[tuple[int, int], ...]


def extend_history(history: ReshardHistory, start: int, divisor: int) -> ReshardHistory:
    """Return the history of an epoch that goes on from the place `start` with this divisor."""
    earlier = tuple((place, earlier_divisor) for place, earlier_divisor in history if place < start)
    if earlier:
        _, last_divisor = earlier[-1]
        if last_divisor == divisor:
            return earlier
    return (*earlier, (start, divisor))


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
    def global_batch(self) -> int:
        """The number of records in a full step, over all ranks."""
        return self.batch_size * self.world_size

    @property
    def num_steps(self) -> int:
        """The number of steps that this rank takes."""
        last_places, _ = self._partial_step()
        if len(last_places):
            return self._num_full_steps + 1
        return self._num_full_steps

    @property
    def global_steps(self) -> int:
        """The most steps that any rank takes. Under "uneven", this rank may lack the last."""
        if self._num_left_over:
            return self._num_full_steps + 1
        return self._num_full_steps

    def position_after(self, num_steps: int) -> int:
        """Return the first place that is unused once all ranks have taken so many steps."""
        return self.start + num_steps * self.global_batch

    def positions(self, steps: range) -> tuple[Ints, Mask]:
        """Return the places of the given steps, end to end, and which of them are not filler."""
        has_partial_step = bool(steps) and steps[-1] == self._num_full_steps
        if has_partial_step:
            steps = steps[:-1]
        step_numbers = np.arange(steps.start, steps.stop, steps.step)
        step_starts = self.start + step_numbers * self.global_batch
        batch_starts = step_starts[:, None] + self.rank * self.batch_size
        places = (batch_starts + np.arange(self.batch_size)).ravel()
        num_valid = len(places)
        if has_partial_step:
            last_places, num_last_valid = self._partial_step()
            places = np.concatenate([places, last_places])
            num_valid += num_last_valid
        return places, np.arange(len(places)) < num_valid

    @property
    def _num_full_steps(self) -> int:
        return (self.num_records - self.start) // self.global_batch

    @property
    def _num_left_over(self) -> int:
        """The number of records, over all ranks, in a last step that is not full."""
        if self.remainder == "drop":
            return 0
        return (self.num_records - self.start) % self.global_batch

    def _partial_step(self) -> tuple[Ints, int]:
        """Return this rank's places in a last step that is not full, and how many are valid."""
        num_left = self._num_left_over
        if num_left == 0:
            return np.empty(0, np.int64), 0
        share, num_longer_ranks = divmod(num_left, self.world_size)
        num_valid = share
        if self.rank < num_longer_ranks:
            num_valid += 1
        longest_share = -(-num_left // self.world_size)
        batch_sizes = {"repeat": longest_share, "mask": self.batch_size, "uneven": num_valid}
        first = self.rank * share + min(self.rank, num_longer_ranks)
        offsets = first + np.arange(batch_sizes[self.remainder])
        if self.remainder == "repeat":
            # Each short rank repeats another record.
            offsets[num_valid:] = self.rank - num_longer_ranks
        return self.num_records - num_left + offsets % num_left, num_valid


class BatchIndices(NamedTuple):
    """Some `places` of an epoch, with the record and seed of each, and which are not filler."""

    records: Ints
    valid: Mask
    seeds: UInts
    places: Ints
    # About how many bytes each record has. It is None until a pipeline adds it for the decoders,
    # and is untyped so that they need not check that again.
    sizes: Any = None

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
        """The total of `sizes`."""
        # Summing lets go of the GIL, which small records cannot afford. They have one size.
        is_broadcast = self.sizes.strides == (0,)
        if is_broadcast:
            return int(self.sizes[0] * len(self.sizes))
        return int(self.sizes.sum())

    def rows(self, index: slice | Ints | Mask | list[int]) -> BatchIndices:
        """Return the indices of some rows only."""
        records, valid, seeds, places, sizes = self
        if sizes is not None:
            sizes = sizes[index]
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

    Its order has all records, as they are stored or in one permutation. The plans of other orders
    are subclasses.
    """

    divisions: ReshardHistory = ()  # Empty where the order is the same for any number of ranks.

    def __init__(self, schedule: Schedule, shuffle: bool, seed: int, epoch: int) -> None:
        self.schedule = schedule
        self.epoch = epoch
        self.seed = seed
        self._order: Callable[[Ints], Ints] = np.asarray
        if shuffle:
            self._order = Permutation(schedule.num_records, derive_key(ORDER, seed, epoch))
        self._augmentation_key = derive_key(AUGMENTATION, seed, epoch)

    def indices(self, steps: range) -> BatchIndices:
        """Return the indices of the given steps, end to end."""
        places, valid = self.schedule.positions(steps)
        return self.at(places)._replace(valid=valid)

    def at(self, places: Ints) -> BatchIndices:
        """Return the indices of any places, which must be in ascending order."""
        records = self._order(places)
        return BatchIndices(records, np.ones(len(places), bool), self._seeds_of(records), places)

    def replacement_places(self, place: int) -> Iterator[int]:
        """Yield every other place, in the order in which to try them if this record is damaged."""
        return itertools.chain(range(place + 1, self.schedule.num_records), range(place))

    def windows_ahead(self, places: Ints) -> list[Window]:
        """Return the windows that hold these places, and the rank's next. Most orders have none."""
        return []

    def _seeds_of(self, records: Ints) -> UInts:
        """Return the seed that each record has the first time that it comes in this epoch."""
        return hash_with_key(self._augmentation_key, records)

    def _reseed_repeats(self, seeds: UInts, places: Ints, is_repeat: Mask) -> None:
        """Give records that have come before in this epoch the seeds of their places instead."""
        seeds[is_repeat] = hash_with_key(
            derive_key(REPEAT, self.seed, self.epoch), places[is_repeat]
        )

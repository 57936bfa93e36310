"""The orders in which an epoch can hold its samples. A new order goes here.

An order does no I/O. It gives a plan for any epoch and rank, and says what a saved state must
record to mean the same samples again. Users' pickles name these classes and their fields.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from tfbridge.arrays import Ints
from tfbridge.plan.hashing import ORDER, derive_key
from tfbridge.plan.mixture import MixedOrder, MixedPlan
from tfbridge.plan.range_sequence import RangeSequence
from tfbridge.plan.schedule import EpochPlan, ReshardHistory, Schedule
from tfbridge.plan.stream import StreamPlan


class Order(Protocol):
    """The first part of a pipeline: it maps positions in an epoch to sample numbers and seeds."""

    @property
    def size(self) -> int:
        """The number of samples in an epoch, over all ranks."""

    @property
    def shuffle(self) -> bool | str:
        """How it reaches its samples: False in sequence, True at random, "stream" by windows."""

    def settings(self) -> dict[str, Any]:
        """Return what a saved state records of the order."""

    def plan(self, schedule: Schedule, epoch: int, divisions: ReshardHistory = ()) -> EpochPlan:
        """Return one rank's share of one epoch. `divisions` is the history in a resumed state."""


@dataclass(frozen=True)
class FileOrder:
    """All samples, as they are stored."""

    size: int
    seed: int
    shuffle: ClassVar[bool | str] = False

    def settings(self) -> dict[str, Any]:
        return {"seed": self.seed, "shuffle": self.shuffle, "num_records": self.size}

    def plan(self, schedule: Schedule, epoch: int, divisions: ReshardHistory = ()) -> EpochPlan:
        return EpochPlan(schedule, bool(self.shuffle), self.seed, epoch)


class Shuffled(FileOrder):
    """All samples, in a new permutation each epoch."""

    shuffle = True


@dataclass(frozen=True)
class Streamed(FileOrder):
    """All samples, shard by shard, permuted `window` at a time."""

    window: int
    # The first sample of each shard, and the end. A subclass has one such array for each source.
    shard_bounds: Any
    shuffle = "stream"

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "shuffle_window": self.window}

    def plan(self, schedule: Schedule, epoch: int, divisions: ReshardHistory = ()) -> EpochPlan:
        shards = RangeSequence.between(self.shard_bounds)
        sequence = shards.shuffled(derive_key(ORDER, self.seed, epoch))
        return StreamPlan(schedule, [sequence], self.window, self.seed, epoch, divisions)


@dataclass(frozen=True)
class Mixture(Shuffled):
    """`counts[s]` samples of each source s, in one permutation."""

    shard_bounds: Sequence[Ints]  # For each source.
    counts: Sequence[int]

    def plan(self, schedule: Schedule, epoch: int, divisions: ReshardHistory = ()) -> EpochPlan:
        return MixedPlan(schedule, MixedOrder(self.shard_bounds, self.counts, self.seed, epoch))


@dataclass(frozen=True)
class StreamedMixture(Streamed):
    """`counts[s]` samples of each source s, streamed. It has `shard_bounds` for each."""

    counts: Sequence[int]

    def plan(self, schedule: Schedule, epoch: int, divisions: ReshardHistory = ()) -> EpochPlan:
        order = MixedOrder(self.shard_bounds, self.counts, self.seed, epoch)
        return StreamPlan(
            schedule,
            order.record_sequences(),
            self.window,
            self.seed,
            epoch,
            divisions,
            order.has_repeats,
        )


@dataclass(frozen=True)
class Recorded:
    """Another order, with more settings to save: whatever else decides what its samples are."""

    order: Order
    facts: dict[str, Any]  # The added settings.

    @property
    def size(self) -> int:
        return self.order.size

    @property
    def shuffle(self) -> bool | str:
        return self.order.shuffle

    def settings(self) -> dict[str, Any]:
        return {**self.order.settings(), **self.facts}

    def plan(self, schedule: Schedule, epoch: int, divisions: ReshardHistory = ()) -> EpochPlan:
        return self.order.plan(schedule, epoch, divisions)


def single_order(
    size: int, seed: int, shuffle: bool | str, window: int, shard_bounds: Ints
) -> Order:
    """Return the order of one source. `window` is 0 unless it is streamed."""
    if window:
        return Streamed(size, seed, window, shard_bounds)
    if shuffle:
        return Shuffled(size, seed)
    return FileOrder(size, seed)

"""The orders in which an epoch can hold its samples. A new order goes here.

An order is integers only. It gives a plan for any epoch and rank, and says what a saved state
must record to mean the same samples again.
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
    """The first part of a pipeline: from places in an epoch to sample numbers and seeds."""

    @property
    def size(self) -> int:
        """The number of samples in an epoch, over all ranks."""

    @property
    def shuffle(self) -> bool | str:
        """How it reaches its samples: False in sequence, True at random, "stream" by windows."""

    def settings(self) -> dict[str, Any]:
        """What a saved state records of it."""

    def plan(self, schedule: Schedule, epoch: int, divisions: ReshardHistory = ()) -> EpochPlan:
        """One rank's share of one epoch. `divisions` are those of a resumed state."""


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
    shard_bounds: Any  # The first sample of each shard, and the end.
    shuffle = "stream"

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "shuffle_window": self.window}

    def plan(self, schedule: Schedule, epoch: int, divisions: ReshardHistory = ()) -> EpochPlan:
        tape = RangeSequence.between(self.shard_bounds).shuffled(
            derive_key(ORDER, self.seed, epoch)
        )
        return StreamPlan(schedule, [tape], self.window, self.seed, epoch, divisions)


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
        tapes, may_repeat = order.tapes(), order.has_repeats
        return StreamPlan(schedule, tapes, self.window, self.seed, epoch, divisions, may_repeat)


@dataclass(frozen=True)
class Recorded:
    """Another order, whose saved states also record what else decides its samples."""

    order: Order
    facts: dict[str, Any]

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
    """The order of one source. `window` is 0 unless it is streamed."""
    if window:
        return Streamed(size, seed, window, shard_bounds)
    return (Shuffled if shuffle else FileOrder)(size, seed)

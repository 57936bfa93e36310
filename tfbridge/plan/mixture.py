"""Which records of several sources make up an epoch. They are numbered source after source.

Each source is gone through in a fixed random order, without end, and an epoch takes its next
`counts[s]` records. If that is more than it has, some come several times: a record's first visit
has its usual seed, and each later one a seed of its own.

Saved states refer to these orders: never change them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tfbridge.arrays import Ints, Mask
from tfbridge.plan.hashing import ORDER, SOURCE, derive_key
from tfbridge.plan.permutation import Permutation
from tfbridge.plan.range_sequence import RangeSequence
from tfbridge.plan.schedule import BatchIndices, EpochPlan, Schedule

_MAX_TWINS = 1 << 18


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers in proportion, with the odd ones going to the largest remainders."""
    exact = [total * Fraction(weight) / sum(map(Fraction, weights)) for weight in weights]
    counts = list(map(int, exact))
    by_remainder = sorted(range(len(exact)), key=lambda source: counts[source] - exact[source])
    for source in by_remainder[: total - sum(counts)]:
        counts[source] += 1
    return counts


@dataclass(frozen=True)
class MixedOrder:
    """One epoch of a mixture: called with places, it gives their records."""

    shard_bounds: Sequence[Ints]  # For each source, the first record of each shard, and the end.
    counts: Sequence[int]
    seed: int
    epoch: int

    def __call__(self, places: Ints) -> Ints:
        draws = self._draws()(places)
        records, start = np.empty_like(draws), 0
        for source, (bounds, count) in enumerate(zip(self.shard_bounds, self.counts)):
            rows, size = (start <= draws) & (draws < start + count), int(bounds[-1] - bounds[0])
            own = (draws[rows] - start + self.epoch * count % size) % size
            records[rows] = bounds[0] + Permutation(size, derive_key(SOURCE, self.seed, source))(
                own
            )
            start += count
        return records

    @property
    def has_repeats(self) -> bool:
        return any(count > own[-1] - own[0] for own, count in zip(self.shard_bounds, self.counts))

    def repeats(self, places: Ints) -> Mask:
        """Whether each place's record is at an earlier place too."""
        order, is_repeat = self._draws(), np.zeros(len(places), bool)
        draws, ends = order(places), np.cumsum(self.counts).tolist()
        for own, count, end in zip(self.shard_bounds, self.counts, ends):
            size, start, lap, laps = int(own[-1] - own[0]), end - count, 0, 2
            rows = np.flatnonzero((start <= draws) & (draws < end) & (count > size))
            # Draws a whole lap apart are of one record. Most rows meet an earlier one in a few.
            while len(rows) and lap * size < count:
                own_draws = draws[rows, None]
                twins = start + (own_draws - start) % size + size * np.arange(lap, lap + laps)
                twins = np.where(twins < end, twins, own_draws)
                earliest = order.inverse(twins.ravel()).reshape(twins.shape).min(axis=1)
                is_repeat[rows] = earliest < places[rows]
                lap, laps = lap + laps, min(2 * laps, _MAX_TWINS // len(rows) + 1)
                rows = rows[~is_repeat[rows]]
        return is_repeat

    def _draws(self) -> Permutation:
        return Permutation(sum(self.counts), derive_key(ORDER, self.seed, self.epoch))

    def tapes(self) -> list[RangeSequence]:
        """Each source's records for streaming, where the fixed order is one of shards."""
        return [
            RangeSequence.between(bounds)
            .shuffled(derive_key(SOURCE, self.seed, source))
            .looped(self.epoch * count, (self.epoch + 1) * count)
            .shuffled(derive_key(ORDER, self.seed, self.epoch, source))
            for source, (bounds, count) in enumerate(zip(self.shard_bounds, self.counts))
        ]


class MixedPlan(EpochPlan):
    """The plan of a mixture that is read at random."""

    def __init__(self, schedule: Schedule, order: MixedOrder) -> None:
        super().__init__(schedule, False, order.seed, order.epoch)
        self._order = self._mixture = order

    def at(self, places: Ints) -> BatchIndices:
        slots = super().at(places)
        if self._mixture.has_repeats:
            self._draw_anew(slots.seeds, places, self._mixture.repeats(places))
        return slots

"""Which records of several sources make up an epoch. They are numbered source after source.

Each source is gone through in a fixed random order, lap after lap, and an epoch takes its next
`counts[s]` records. These are the epoch's *draws*, also numbered source after source. One
permutation gives each draw its *place* in the epoch.

If a count is more than the source has, some records come several times. A record's first visit has
its usual seed, and each later one a seed of its own.

Saved states refer to these orders: never change them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints, Mask
from tfbridge.plan.hashing import ORDER, SOURCE, derive_key
from tfbridge.plan.permutation import Permutation
from tfbridge.plan.range_sequence import RangeSequence
from tfbridge.plan.schedule import BatchIndices, EpochPlan, Schedule

_MAX_DRAWS_AT_ONCE = 1 << 18  # In the search for a record's other visits.


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Split `total` into whole numbers in proportion to the weights, by largest remainder."""
    total_weight = sum(map(Fraction, weights))
    exact = [total * Fraction(weight) / total_weight for weight in weights]
    counts = [int(share) for share in exact]
    by_remainder = sorted(range(len(exact)), key=lambda source: counts[source] - exact[source])
    for source in by_remainder[: total - sum(counts)]:
        counts[source] += 1
    return counts


class _Source(NamedTuple):
    first_record: int
    num_records: int
    first_draw: int
    num_draws: int

    def has_draws(self, draws: Ints) -> Mask:
        return (self.first_draw <= draws) & (draws < self.first_draw + self.num_draws)


@dataclass(frozen=True)
class MixedOrder:
    """One epoch of a mixture. Call it with places to get their records."""

    shard_bounds: Sequence[Ints]  # For each source, the first record of each shard, and the end.
    counts: Sequence[int]
    seed: int
    epoch: int

    def __call__(self, places: Ints) -> Ints:
        draws = self._draw_order()(places)
        records = np.empty_like(draws)
        for number, source in enumerate(self._sources()):
            rows = source.has_draws(draws)
            size = source.num_records
            epoch_start = self.epoch * source.num_draws % size
            positions = (draws[rows] - source.first_draw + epoch_start) % size
            record_order = Permutation(size, derive_key(SOURCE, self.seed, number))
            records[rows] = source.first_record + record_order(positions)
        return records

    @property
    def has_repeats(self) -> bool:
        """Whether some record comes more than once in an epoch."""
        return any(source.num_draws > source.num_records for source in self._sources())

    def is_repeat(self, places: Ints) -> Mask:
        """Return whether each place's record is at an earlier place too."""
        draw_order = self._draw_order()
        draws = draw_order(places)
        is_repeat = np.zeros(len(places), bool)
        for source in self._sources():
            if source.num_draws > source.num_records:
                rows = np.flatnonzero(source.has_draws(draws))
                is_repeat[rows] = _has_earlier_visit(source, draw_order, draws[rows], places[rows])
        return is_repeat

    def record_sequences(self) -> list[RangeSequence]:
        """Return each source's records for streaming, where the fixed order is one of shards."""
        sequences = []
        for number, (bounds, count) in enumerate(zip(self.shard_bounds, self.counts)):
            lap = RangeSequence.between(bounds).shuffled(derive_key(SOURCE, self.seed, number))
            records = lap.cut_cyclic(self.epoch * count, (self.epoch + 1) * count)
            sequences.append(records.shuffled(derive_key(ORDER, self.seed, self.epoch, number)))
        return sequences

    def _sources(self) -> Iterator[_Source]:
        first_draw = 0
        for bounds, count in zip(self.shard_bounds, self.counts):
            yield _Source(bounds[0], int(bounds[-1] - bounds[0]), first_draw, count)
            first_draw += count

    def _draw_order(self) -> Permutation:
        """Return the permutation from places to draws."""
        return Permutation(sum(self.counts), derive_key(ORDER, self.seed, self.epoch))


def _has_earlier_visit(source: _Source, draw_order: Permutation, draws: Ints, places: Ints) -> Mask:
    """Return whether each of a source's draws has the record of a draw at an earlier place.

    Draws a whole lap apart are of one record. Most meet an earlier visit within a few laps, so the
    search takes more laps at a time as fewer rows are left.
    """
    _, lap_size, first_draw, num_draws = source
    is_found = np.zeros(len(draws), bool)
    rows = np.arange(len(draws))
    lap = 0
    num_laps = 2
    while len(rows) and lap * lap_size < num_draws:
        row_draws = draws[rows, None]
        in_first_lap = first_draw + (row_draws - first_draw) % lap_size
        visits = in_first_lap + lap_size * np.arange(lap, lap + num_laps)
        visits = np.where(visits < first_draw + num_draws, visits, row_draws)
        visit_places = draw_order.inverse(visits.ravel()).reshape(visits.shape)
        is_found[rows] = visit_places.min(axis=1) < places[rows]
        lap += num_laps
        num_laps = min(2 * num_laps, _MAX_DRAWS_AT_ONCE // len(rows) + 1)
        rows = rows[~is_found[rows]]
    return is_found


class MixedPlan(EpochPlan):
    """The plan of a mixture that is read at random."""

    def __init__(self, schedule: Schedule, order: MixedOrder) -> None:
        super().__init__(schedule, False, order.seed, order.epoch)
        self._order = order
        self._mixture = order

    def at(self, places: Ints) -> BatchIndices:
        indices = super().at(places)
        if self._mixture.has_repeats:
            self._reseed_repeats(indices.seeds, places, self._mixture.is_repeat(places))
        return indices

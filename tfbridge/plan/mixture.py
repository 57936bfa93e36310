"""Which records of several sources make up an epoch. They are numbered source after source.

Each source is gone through in a fixed random order, without end, and an epoch takes its next
`counts[s]` records. So none comes twice before all have come once.

Saved states refer to these orders: never change them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.plan.hashing import ORDER, SOURCE, derive_key
from tfbridge.plan.permutation import Permutation
from tfbridge.plan.tape import Tape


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
    shard_bounds: Sequence[Ints]  # For each source, the first record of each shard, and the end.
    counts: Sequence[int]
    seed: int
    epoch: int

    def __call__(self, places: Ints) -> Ints:
        draws = Permutation(sum(self.counts), derive_key(ORDER, self.seed, self.epoch))(places)
        records, start = np.empty_like(draws), 0
        for source, (bounds, count) in enumerate(zip(self.shard_bounds, self.counts)):
            rows, size = (start <= draws) & (draws < start + count), int(bounds[-1] - bounds[0])
            own = (draws[rows] - start + self.epoch * count % size) % size
            records[rows] = bounds[0] + Permutation(size, derive_key(SOURCE, self.seed, source))(
                own
            )
            start += count
        return records

    def tapes(self) -> list[Tape]:
        """For streaming, where the fixed order is one of shards."""
        return [
            Tape.between(bounds)
            .shuffled(derive_key(SOURCE, self.seed, source))
            .looped(self.epoch * count, (self.epoch + 1) * count)
            .shuffled(derive_key(ORDER, self.seed, self.epoch, source))
            for source, (bounds, count) in enumerate(zip(self.shard_bounds, self.counts))
        ]

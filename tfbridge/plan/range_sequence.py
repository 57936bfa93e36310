"""A long sequence of integers, stored as ranges of consecutive ones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfbridge.arrays import Ints, Mask, run_bounds, run_index
from tfbridge.plan.permutation import Permutation


class RangeSequence:
    """Ranges laid end to end, where range i has `lengths[i]` numbers from `firsts[i]` on.

    Call it with positions in the sequence to get the numbers there. Empty ranges are dropped.
    """

    def __init__(self, firsts: Ints, lengths: Ints) -> None:
        is_filled = lengths > 0
        self.firsts = firsts[is_filled]
        self.lengths = lengths[is_filled]
        self.bounds = run_bounds(self.lengths)  # The position of each range, and then the end.
        self.size = int(self.bounds[-1])

    @classmethod
    def between(cls, bounds: Ints) -> RangeSequence:
        """Return the sequence of the ranges from each bound to the next."""
        return cls(bounds[:-1], np.diff(bounds))

    @classmethod
    def concatenate(cls, sequences: Sequence[RangeSequence]) -> RangeSequence:
        firsts = np.concatenate([sequence.firsts for sequence in sequences])
        lengths = np.concatenate([sequence.lengths for sequence in sequences])
        return cls(firsts, lengths)

    def __call__(self, positions: Ints) -> Ints:
        ranges: Ints = run_index(self.bounds, positions)
        return self.firsts[ranges] + positions - self.bounds[ranges]

    def contains(self, numbers: Ints) -> Mask:
        """Return whether each number is anywhere in the sequence."""
        order = np.argsort(self.firsts)
        ends = (self.firsts + self.lengths)[order]
        furthest_ends = np.maximum.accumulate([0, *ends])  # Ranges may overlap.
        num_begun = np.searchsorted(self.firsts[order], numbers, "right")
        is_inside: Mask = numbers < furthest_ends[num_begun]
        return is_inside

    def cut(self, start: int, stop: int) -> RangeSequence:
        """Return the part from position `start` up to `stop`."""
        first, last = run_index(self.bounds, [start, stop])
        bounds = self.bounds[first : last + 2]
        clipped = bounds.clip(start, max(start, stop))
        num_skipped = (clipped - bounds)[:-1]
        return RangeSequence(self.firsts[first : last + 1] + num_skipped, np.diff(clipped))

    def cut_cyclic(self, start: int, stop: int) -> RangeSequence:
        """Return the part from `start` up to `stop` of this sequence repeated without end."""
        length = stop - start
        start %= self.size
        stop = start + length
        laps = -(-stop // self.size)
        repeated = RangeSequence(np.tile(self.firsts, laps), np.tile(self.lengths, laps))
        return repeated.cut(start, stop)

    def shuffled(self, key: np.uint64) -> RangeSequence:
        """Return the same ranges in a random order."""
        num_ranges = len(self.firsts)
        order = Permutation(num_ranges, key)(np.arange(num_ranges))
        return RangeSequence(self.firsts[order], self.lengths[order])

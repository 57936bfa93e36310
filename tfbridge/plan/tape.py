"""A long sequence of numbers, held as runs of consecutive ones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.plan.permutation import Permutation


class Tape:
    def __init__(self, firsts: Ints, lengths: Ints) -> None:
        self.firsts, self.lengths = firsts[lengths > 0], lengths[lengths > 0]
        self.bounds = np.concatenate([[0], np.cumsum(self.lengths)]).astype(np.int64)
        self.size = int(self.bounds[-1])

    @classmethod
    def between(cls, bounds: Ints) -> Tape:
        return cls(bounds[:-1], np.diff(bounds))

    @classmethod
    def joined(cls, tapes: Sequence[Tape]) -> Tape:
        firsts, lengths = zip(*((tape.firsts, tape.lengths) for tape in tapes))
        return cls(np.concatenate(firsts), np.concatenate(lengths))

    def __call__(self, places: Ints) -> Ints:
        runs = np.searchsorted(self.bounds, places, "right") - 1
        return self.firsts[runs] + places - self.bounds[runs]

    def cut(self, start: int, stop: int) -> Tape:
        first, last = np.searchsorted(self.bounds, [start, stop], "right") - 1
        bounds = self.bounds[first : last + 2]
        kept = bounds.clip(start, max(start, stop))
        return Tape(self.firsts[first : last + 1] + (kept - bounds)[:-1], np.diff(kept))

    def looped(self, start: int, stop: int) -> Tape:
        """A cut of this tape repeated without end."""
        start, stop = start % self.size, stop - start + start % self.size
        laps = -(-stop // self.size)
        return Tape(np.tile(self.firsts, laps), np.tile(self.lengths, laps)).cut(start, stop)

    def shuffled(self, key: np.uint64) -> Tape:
        """The same runs, in another order."""
        order = Permutation(len(self.firsts), key)(np.arange(len(self.firsts)))
        return Tape(self.firsts[order], self.lengths[order])

"""A long sequence of numbers, held as runs of consecutive ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfbridge import arrays
from tfbridge.arrays import Ints
from tfbridge.plan.permutation import Permutation


class RangeSequence:
    """Runs of `lengths` numbers from `firsts` on. Called with places, it gives their numbers."""

    def __init__(self, firsts: Ints, lengths: Ints) -> None:
        self.firsts, self.lengths = firsts[lengths > 0], lengths[lengths > 0]
        self.bounds = arrays.run_bounds(self.lengths)
        self.size = int(self.bounds[-1])

    @classmethod
    def between(cls, bounds: Ints) -> RangeSequence:
        return cls(bounds[:-1], np.diff(bounds))

    @classmethod
    def joined(cls, tapes: Sequence[RangeSequence]) -> RangeSequence:
        firsts, lengths = zip(*((tape.firsts, tape.lengths) for tape in tapes))
        return cls(np.concatenate(firsts), np.concatenate(lengths))

    def __call__(self, places: Ints) -> Ints:
        runs: Ints = arrays.run_index(self.bounds, places)
        return self.firsts[runs] + places - self.bounds[runs]

    def holds(self, numbers: Ints) -> Any:
        """Whether each number is anywhere on the tape."""
        order = np.argsort(self.firsts)
        reach = np.maximum.accumulate([0, *(self.firsts + self.lengths)[order]])
        return numbers < reach[np.searchsorted(self.firsts[order], numbers, "right")]

    def cut(self, start: int, stop: int) -> RangeSequence:
        first, last = arrays.run_index(self.bounds, [start, stop])
        bounds = self.bounds[first : last + 2]
        kept = bounds.clip(start, max(start, stop))
        return RangeSequence(self.firsts[first : last + 1] + (kept - bounds)[:-1], np.diff(kept))

    def looped(self, start: int, stop: int) -> RangeSequence:
        """A cut of this tape repeated without end."""
        start, stop = start % self.size, stop - start + start % self.size
        laps = -(-stop // self.size)
        return RangeSequence(np.tile(self.firsts, laps), np.tile(self.lengths, laps)).cut(
            start, stop
        )

    def shuffled(self, key: np.uint64) -> RangeSequence:
        """The same runs, in another order."""
        order = Permutation(len(self.firsts), key)(np.arange(len(self.firsts)))
        return RangeSequence(self.firsts[order], self.lengths[order])

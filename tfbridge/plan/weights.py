"""Drawing samples in proportion to their weights, with every count within one of its due.

The samples lie along a line in a fixed random order, each as long as its weight. An epoch's draws
are evenly spaced along it, from a start that moves on by the golden ratio, so that the following
epochs reach the samples that this one misses.

Saved states refer to these draws: never change them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Hold, Ints, Mask, chunks, digest_of, narrowest, run_index
from tfbridge.plan.hashing import LINE, PHASE, derive_key
from tfbridge.plan.permutation import Permutation

_LINE_BITS = 62  # Lengths are integers, which add up alike on every host.
_GOLDEN_STEP = 0x9E3779B97F4A7C15
_STRIDES = 4, 2, 1


class Weights:
    """The line of these `weights`, which are finite, not negative, and not all 0."""

    def __init__(self, weights: Array, hold: Hold) -> None:
        size, largest = len(weights), float(weights.max())
        # In sequence: `sum` adds in an order that depends on the processor.
        total = sum(int(np.cumsum(own.astype("f8") / largest)[-1]) + 1 for own in chunks(weights))

        def lengths(own: Array) -> Any:
            return np.ceil(own.astype("f8") / largest * (2**_LINE_BITS / total)).astype(np.int64)

        def ends() -> Iterator[Ints]:
            yield (reached := np.zeros(1, np.int64))
            for samples in chunks(self._samples.values):
                yield (reached := np.cumsum(lengths(weights[samples])) + reached[-1])

        self.digest, index = digest_of(map(lengths, chunks(weights))), narrowest(size)
        order = Permutation(size, derive_key(LINE))
        places = (np.arange(own.start, own.stop) for own in chunks(range(size)))
        self._samples = hold(f"line {size}", size, (order(own).astype(index) for own in places))
        self._bounds = hold(f"bounds {self.digest}", size, ends())
        # A mark for every few samples says who is there. A search of the whole line would miss
        # the processor's cache at each step.
        bounds = self._bounds.values
        self._shift = max(int(bounds[-1]).bit_length() - max(size.bit_length() - 2, 0), 0)
        marks = range((int(bounds[-1]) >> self._shift) + 1)
        points = (np.arange(own.start, own.stop) << self._shift for own in chunks(marks))
        found = (run_index(bounds, own).astype(index) for own in points)
        self._marks = hold(f"marks {self.digest}", len(marks), found)

    def of(self, samples: Ints) -> Ints:
        """Numbers in proportion to the weights of these samples."""
        lengths = np.empty(len(self._samples.values), np.int64)
        lengths[self._samples.values] = np.diff(self._bounds.values)
        return lengths[samples]

    def drawn(self, draws: Ints, count: int, key: np.uint64, epoch: int) -> tuple[Ints, Mask]:
        """The sample of each of an epoch's `count` draws, and whether the draw before has it."""
        bounds = self._bounds.values
        phase = (int(derive_key(PHASE, int(key))) + epoch * _GOLDEN_STEP) % 2**64 / 2**64
        spacing = int(bounds[-1]) / count
        points = np.minimum(((draws + phase) * spacing).astype(np.int64), bounds[-1] - 1)
        marks = self._marks.values.take(points >> self._shift)
        at = marks.astype(np.int64)
        for stride in _STRIDES:
            at += stride * (bounds.take(at + stride, mode="clip") <= points)
        far = np.flatnonzero(at - marks == sum(_STRIDES))
        at[far] = run_index(bounds, points[far])
        before = ((draws - 1 + phase) * spacing).astype(np.int64)
        is_repeat = (before >= bounds.take(at)) & (draws > 0)
        return self._samples.values.take(at).astype(np.int64), is_repeat

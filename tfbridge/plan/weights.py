"""Drawing samples in proportion to their weights, by systematic sampling.

The samples lie along a *line* in a fixed random order, each as long as its weight. An epoch's
draws are evenly spaced along it, so every sample is drawn within one of its expected count. The
first draw moves on by the golden ratio each epoch, so that the following epochs reach the samples
that this one misses.

Saved states refer to these draws: never change them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from tfbridge.arrays import (
    Array,
    ArrayFactory,
    Ints,
    Mask,
    chunks,
    digest_of,
    index_dtype_for,
    run_index,
)
from tfbridge.plan.hashing import LINE, PHASE, derive_key
from tfbridge.plan.permutation import Permutation

_LINE_BITS = 62  # Lengths are integers, which add up alike on every host.
_GOLDEN_STEP = 0x9E3779B97F4A7C15
_SEARCH_STRIDES = 4, 2, 1  # A binary search of the few samples after a mark.


class Weights:
    """The line of these `weights`, which are finite, not negative, and not all 0.

    `hold` decides where the arrays are kept, such as in memory that processes share.
    """

    def __init__(self, weights: Array, hold: ArrayFactory) -> None:
        size = len(weights)
        index_dtype = index_dtype_for(size)
        to_lengths = _length_function(weights)
        self.digest = digest_of(map(to_lengths, chunks(weights)))

        def bound_chunks() -> Iterator[Ints]:
            ends = np.zeros(1, np.int64)
            yield ends
            for samples in chunks(self._samples.values):
                ends = np.cumsum(to_lengths(weights[samples])) + ends[-1]
                yield ends

        # The samples in the line's order, and where on the line each starts.
        order = Permutation(size, derive_key(LINE))
        sample_chunks = (order(chunk).astype(index_dtype) for chunk in _arange_in_chunks(size))
        self._samples = hold(f"line {size}", size, sample_chunks)
        self._bounds = hold(f"bounds {self.digest}", size, bound_chunks())

        # Mark k says which sample covers the point `k << shift`, and there is one for every few
        # samples. A search of the whole line would miss the processor's cache at each step.
        bounds = self._bounds.values
        line_length = int(bounds[-1])
        mark_bits = max(size.bit_length() - 2, 0)
        self._shift = max(line_length.bit_length() - mark_bits, 0)
        num_marks = (line_length >> self._shift) + 1
        point_chunks = (chunk << self._shift for chunk in _arange_in_chunks(num_marks))
        mark_chunks = (run_index(bounds, points).astype(index_dtype) for points in point_chunks)
        self._marks = hold(f"marks {self.digest}", num_marks, mark_chunks)

    def of(self, samples: Ints) -> Ints:
        """Return integers in proportion to the weights of these samples."""
        lengths = np.empty(len(self._samples.values), np.int64)
        lengths[self._samples.values] = np.diff(self._bounds.values)
        return lengths[samples]

    def drawn(self, draws: Ints, count: int, key: np.uint64, epoch: int) -> tuple[Ints, Mask]:
        """Return the sample of each draw, and whether the draw before it hit the same sample.

        The `draws` are numbers below `count`, which is how many the epoch has.
        """
        bounds = self._bounds.values
        phase = (int(derive_key(PHASE, int(key))) + epoch * _GOLDEN_STEP) % 2**64 / 2**64
        spacing = int(bounds[-1]) / count
        points = np.minimum(((draws + phase) * spacing).astype(np.int64), bounds[-1] - 1)
        positions = self._find_positions(bounds, points)
        previous_points = ((draws - 1 + phase) * spacing).astype(np.int64)
        is_repeat = (previous_points >= bounds.take(positions)) & (draws > 0)
        return self._samples.values.take(positions).astype(np.int64), is_repeat

    def _find_positions(self, bounds: Ints, points: Ints) -> Ints:
        """Return the position, in the line's order, of the sample that covers each point."""
        marks = self._marks.values.take(points >> self._shift)
        positions: Ints = marks.astype(np.int64)
        for stride in _SEARCH_STRIDES:
            # Multiplying by the mask takes the step in one pass, where it does not overshoot.
            positions += stride * (bounds.take(positions + stride, mode="clip") <= points)
        unfinished = np.flatnonzero(positions - marks == sum(_SEARCH_STRIDES))
        positions[unfinished] = run_index(bounds, points[unfinished])
        return positions


def _length_function(weights: Array) -> Callable[[Array], Ints]:
    """Return a function that scales some of these weights to their lengths on the line."""
    largest = float(weights.max())
    total = 0
    for chunk in chunks(weights):
        # `cumsum` adds in sequence, and `sum` in an order that depends on the processor.
        total += int(np.cumsum(chunk.astype("f8") / largest)[-1]) + 1
    scale = 2**_LINE_BITS / total

    def to_lengths(chunk: Array) -> Ints:
        lengths: Ints = np.ceil(chunk.astype("f8") / largest * scale).astype(np.int64)
        return lengths

    return to_lengths


def _arange_in_chunks(stop: int) -> Iterator[Ints]:
    for chunk in chunks(range(stop)):
        yield np.arange(chunk.start, chunk.stop)

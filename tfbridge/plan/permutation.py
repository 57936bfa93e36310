"""A random permutation that can be looked up at any position, in constant memory."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tfbridge.arrays import Ints, UInts
from tfbridge.plan.hashing import hash_with_key, mix

_ROUND_PAIRS = 6
_HALF_WORD = np.uint64(32)
# A smaller grid has too few round functions to make all orders equally likely.
_MIN_GRID_SIDE = 4


class Permutation:
    """A keyed bijection of range(size). Call it with positions to get their values.

    It is a Feistel network on a near-square grid of at least `size` cells. A result beyond
    `size` goes through the network again until it lands inside, which keeps it a bijection.
    That is known as cycle walking.
    """

    def __init__(self, size: int, key: np.uint64) -> None:
        rows = max(math.isqrt(size), _MIN_GRID_SIDE)
        columns = max(-(-size // rows), _MIN_GRID_SIDE)
        self._size = np.uint64(size)
        self._rows = np.uint64(rows)
        self._columns = np.uint64(columns)
        self._round_keys = hash_with_key(key, np.arange(2 * _ROUND_PAIRS)).reshape(-1, 2)

    def __call__(self, positions: Ints) -> Ints:
        return self._walk_cycles(self._scramble, positions)

    def inverse(self, values: Ints) -> Ints:
        """Return the positions that give these values."""
        return self._walk_cycles(self._unscramble, values)

    def _walk_cycles(self, network: Callable[[UInts], UInts], numbers: Ints) -> Ints:
        cells = network(numbers.astype(np.uint64))
        outside = np.flatnonzero(cells >= self._size)
        while outside.size:
            cells[outside] = network(cells[outside])
            outside = outside[cells[outside] >= self._size]
        return cells.astype(np.int64)

    def _scramble(self, cells: UInts) -> UInts:
        row, column = np.divmod(cells, self._columns)
        for row_key, column_key in self._round_keys:
            row = _remainder(row + (mix(column ^ row_key) >> _HALF_WORD), self._rows)
            column = _remainder(column + (mix(row ^ column_key) >> _HALF_WORD), self._columns)
        scrambled: UInts = row * self._columns + column
        return scrambled

    def _unscramble(self, cells: UInts) -> UInts:
        rows = self._rows
        columns = self._columns
        row, column = np.divmod(cells, columns)
        for row_key, column_key in self._round_keys[::-1]:
            column_shift = (mix(row ^ column_key) >> _HALF_WORD) % columns
            column = (column + columns - column_shift) % columns
            row_shift = (mix(column ^ row_key) >> _HALF_WORD) % rows
            row = (row + rows - row_shift) % rows
        unscrambled: UInts = row * columns + column
        return unscrambled


def _remainder(numbers: UInts, divisor: np.uint64) -> UInts:
    """Return `numbers % divisor`, faster.

    NumPy turns a division by one number into a multiplication, but not a remainder.
    """
    remainders: UInts = numbers - numbers // divisor * divisor
    return remainders

"""A random permutation that can be looked up at any position, in constant memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfbridge.arrays import Ints, UInts
from tfbridge.plan.hashing import keyed, mix

_ROUND_PAIRS = 6
_HALF_WORD = np.uint64(32)


class Permutation:
    """A keyed bijection of range(size).

    It is a Feistel network on a near-square grid of at least `size` cells. A result beyond
    `size` goes through the network again until it lands inside, which keeps it a bijection.
    """

    def __init__(self, size: int, key: np.uint64) -> None:
        # A grid of under 4 by 4 has too few round functions to make all orders equally likely.
        rows = max(math.isqrt(size), 4)
        self._size = np.uint64(size)
        self._rows = np.uint64(rows)
        self._columns = np.uint64(max(-(-size // rows), 4))
        self._round_keys = keyed(key, np.arange(2 * _ROUND_PAIRS)).reshape(-1, 2)

    def __call__(self, positions: Ints) -> Ints:
        return self._inside(self._scramble, positions)

    def inverse(self, values: Ints) -> Ints:
        """The positions that give these values."""
        return self._inside(self._unscramble, values)

    def _inside(self, network: Callable[[Any], UInts], numbers: Ints) -> Ints:
        cells = network(numbers.astype(np.uint64))
        outside = np.flatnonzero(cells >= self._size)
        while outside.size:
            cells[outside] = network(cells[outside])
            outside = outside[cells[outside] >= self._size]
        return cells.astype(np.int64)

    def _unscramble(self, cells: UInts) -> Any:
        (row, column), rows, columns = np.divmod(cells, self._columns), self._rows, self._columns
        for row_key, column_key in self._round_keys[::-1]:
            column = (column + columns - (mix(row ^ column_key) >> _HALF_WORD) % columns) % columns
            row = (row + rows - (mix(column ^ row_key) >> _HALF_WORD) % rows) % rows
        return row * columns + column

    def _scramble(self, cells: UInts) -> UInts:
        row, column = np.divmod(cells, self._columns)
        for row_key, column_key in self._round_keys:
            row = _remainder(row + (mix(column ^ row_key) >> _HALF_WORD), self._rows)
            column = _remainder(column + (mix(row ^ column_key) >> _HALF_WORD), self._columns)
        scrambled: UInts = row * self._columns + column
        return scrambled


def _remainder(numbers: UInts, divisor: np.uint64) -> Any:
    """The same as `%`. NumPy multiplies to divide by one number, but not for a remainder."""
    return numbers - numbers // divisor * divisor

"""The kernel that numbers the tokens of packed documents."""

from __future__ import annotations

from numpy import uint64 as u64

from tfbridge.arrays import Ints
from tfbridge.backends.numba.jit import kernel


@kernel("(int64[::1], int64[::1], int64, int64, int64[::1], int64[::1])")
def number(ids: Ints, lengths: Ints, eos: int, ignored: int, positions: Ints, labels: Ints) -> None:
    first = 0
    for length in lengths:
        if not 0 <= length <= min(len(ids), len(positions), len(labels)) - first:
            raise IndexError("a row is outside the tokens")
        position = 0
        for token in range(u64(first), u64(first + length)):
            positions[token] = position
            if position == 0:
                labels[token] = ignored
            position = 0 if ids[token] == eos else position + 1
        first += length

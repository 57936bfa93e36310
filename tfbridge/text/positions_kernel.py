"""The kernel that numbers the tokens of packed documents."""

from __future__ import annotations

from numpy import uint64 as u64

from tfbridge.arrays import Ints
from tfbridge.backends.numba.jit import kernel


@kernel("(int64[::1], int64[::1], int64, int64, int64[::1], int64[::1])")
def write_positions(
    ids: Ints, lengths: Ints, eos: int, ignored_label: int, positions: Ints, labels: Ints
) -> None:
    """Write each token's position in its document, and `ignored_label` as each first label.

    The arrays hold rows of these `lengths`, end to end. A document ends with its row or an `eos`.
    """
    row_start = 0
    for length in lengths:
        if not 0 <= length <= min(len(ids), len(positions), len(labels)) - row_start:
            raise IndexError("a row is outside the tokens")
        position = 0
        # Unsigned indices spare Numba's handling of negative ones.
        for token in range(u64(row_start), u64(row_start + length)):
            positions[token] = position
            if position == 0:
                labels[token] = ignored_label
            position = 0 if ids[token] == eos else position + 1
        row_start += length

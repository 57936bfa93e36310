"""The fast way to find frames in a buffer."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import kernel


@kernel("int64[::1](uint8[::1])", boundscheck=True)
def frame_ends(buffer: Bytes) -> Ints:
    ends = np.empty(len(buffer) // 16, np.int64)
    count = position = 0
    while position + 16 <= len(buffer):
        length = 0
        for i in range(8):
            length |= np.int64(buffer[position + i]) << 8 * i  # type: ignore[assignment]
        if not 0 <= length <= len(buffer) - position - 16:
            break
        position += length + 16
        ends[count] = position
        count += 1
    return ends[:count].copy()

"""The kernel that finds TFRecord frames in a buffer."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import kernel
from tfbridge.records.format.framing import OVERHEAD

_LENGTH_BYTES = 8  # A frame starts with its payload's length, little-endian.


@kernel("int64[::1](uint8[::1])", boundscheck=True)
def frame_ends(buffer: Bytes) -> Ints:
    """Return where each frame ends, from the buffer's start to the last one that is whole."""
    ends = np.empty(len(buffer) // OVERHEAD, np.int64)
    count = position = 0
    while position + OVERHEAD <= len(buffer):
        length = 0
        for i in range(_LENGTH_BYTES):
            length |= np.int64(buffer[position + i]) << (8 * i)  # type: ignore[assignment]
        if not 0 <= length <= len(buffer) - position - OVERHEAD:
            break
        position += length + OVERHEAD
        ends[count] = position
        count += 1
    return ends[:count].copy()

"""Reusing the memory of a `BufferPool` in a kernel, which learns the size only as it runs."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Bytes
from tfbridge.backends.numba.jit import helper
from tfbridge.host.buffers import MIN_POOLED_BYTES


@helper(allocates=True)
def spare_or_new(spare: Bytes, size: int) -> Bytes:
    """Return `spare` if it has `size` bytes and not far more, or else a new buffer that has."""
    if size <= len(spare) <= 2 * size:
        return spare
    room_to_grow = size // 8 if size >= MIN_POOLED_BYTES else 0
    return np.empty(size + room_to_grow, np.uint8)

"""The kernel that joins bytes values. It is apart so that only those who need it compile it."""

from __future__ import annotations

import numpy as np
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import kernel
from tfbridge.backends.numba.primitives.calls import address_of, memcpy

_MEMCPY = address_of("memcpy", None)
_SHORT = 8


def join(data: Bytes, spans: Ints, counts: Ints) -> tuple[Bytes, Ints]:
    return _join(_MEMCPY, data, np.ascontiguousarray(spans), np.ascontiguousarray(counts))


@kernel("(uint64, uint8[::1], int64[:, ::1], int64[::1])", uses=["backends/numba/primitives/calls"])
def _join(address: int, data: Bytes, spans: Ints, counts: Ints) -> tuple[Bytes, Ints]:
    sizes, first, total = np.empty(len(counts), np.int64), 0, 0
    for row in range(len(counts)):
        if not 0 <= counts[row] <= len(spans) - first:
            raise IndexError("a row is outside the spans")
        size, is_inside = 0, True
        for span in range(u64(first), u64(first + counts[row])):
            start, end = spans[span, 0], spans[span, 1]
            is_inside &= (start >= 0) & (start <= end) & (end <= len(data))
            size += end - start
        if not is_inside:
            raise IndexError("a span is outside the data")
        sizes[row], first, total = size, first + counts[row], total + size
    joined, at = np.empty(total, np.uint8), 0
    source, target = data.ctypes.data, joined.ctypes.data
    for span in range(first):
        start, size = spans[span, 0], spans[span, 1] - spans[span, 0]
        if size == 1:
            joined[u64(at)] = data[u64(start)]
        elif size > _SHORT and address:
            memcpy(address, (target + u64(at), source + u64(start), size))
        else:
            for offset in range(size):
                joined[u64(at + offset)] = data[u64(start + offset)]
        at += size
    return joined, sizes

"""The kernel that joins spans of a buffer end to end.

It has a module to itself, so that only programs that need it compile it. Indices are cast to
unsigned, which spares Numba's handling of negative ones.
"""

from __future__ import annotations

import numpy as np
from numpy import uint64 as u64

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import kernel
from tfbridge.backends.numba.primitives.calls import address_of, memcpy

_MEMCPY = address_of("memcpy", None)
_MAX_LOOP_BYTES = 8  # Up to here, a loop is quicker than a call to memcpy.


def join(data: Bytes, spans: Ints, counts: Ints) -> tuple[Bytes, Ints]:
    """Return the spans' bytes end to end, and the size of each row, which has `counts` spans."""
    return _join(_MEMCPY, data, np.ascontiguousarray(spans), np.ascontiguousarray(counts))


@kernel("(uint64, uint8[::1], int64[:, ::1], int64[::1])", uses=["backends/numba/primitives/calls"])
def _join(memcpy_address: int, data: Bytes, spans: Ints, counts: Ints) -> tuple[Bytes, Ints]:
    # Measure the rows, and check every span, because the copying is unchecked.
    row_sizes = np.empty(len(counts), np.int64)
    num_spans = 0
    total = 0
    for row in range(len(counts)):
        if not 0 <= counts[row] <= len(spans) - num_spans:
            raise IndexError("a row is outside the spans")
        size = 0
        is_inside = True
        for span in range(u64(num_spans), u64(num_spans + counts[row])):
            start = spans[span, 0]
            end = spans[span, 1]
            is_inside &= (start >= 0) & (start <= end) & (end <= len(data))
            size += end - start
        if not is_inside:
            raise IndexError("a span is outside the data")
        num_spans += counts[row]
        total += size
        row_sizes[row] = size

    joined = np.empty(total, np.uint8)
    position = 0
    source = data.ctypes.data
    target = joined.ctypes.data
    for span in range(num_spans):
        start = spans[span, 0]
        size = spans[span, 1] - start
        if size == 1:
            joined[u64(position)] = data[u64(start)]
        elif size > _MAX_LOOP_BYTES and memcpy_address:
            memcpy(memcpy_address, (target + u64(position), source + u64(start), size))
        else:
            for offset in range(size):
                joined[u64(position + offset)] = data[u64(start + offset)]
        position += size
    return joined, row_sizes

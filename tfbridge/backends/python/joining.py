"""Joining spans of a buffer end to end, in NumPy."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Bytes, Ints, run_items, run_sums

# Indexing with an array pays for each byte. Slicing pays for each span, and for a copy of the whole
# buffer. So slicing is quicker when the spans are long, and are a fair share of the buffer.
_LONG_SPAN_BYTES = 64
_MAX_COPY_RATIO = 64


def join(data: Bytes, spans: Ints, counts: Ints) -> tuple[Bytes, Ints]:
    """Return the spans' bytes end to end, and the size of each row, which has `counts` spans."""
    sizes = spans[:, 1] - spans[:, 0]
    return concatenate_spans(data, spans[:, 0], sizes), run_sums(sizes, counts)


def concatenate_spans(data: Bytes, starts: Ints, sizes: Ints) -> Bytes:
    """Copy the spans with these starts and sizes into a new array, end to end."""
    if sizes.sum() > max(_LONG_SPAN_BYTES * len(sizes), len(data) // _MAX_COPY_RATIO):
        whole = data.tobytes()
        spans = zip(starts.tolist(), (starts + sizes).tolist())
        return np.frombuffer(bytearray().join([whole[start:end] for start, end in spans]), np.uint8)
    joined: Bytes = data[run_items(starts, sizes)]
    return joined

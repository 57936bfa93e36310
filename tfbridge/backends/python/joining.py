"""Joining spans of a buffer, in NumPy."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Bytes, Ints, run_bounds, run_sums


def join(data: Bytes, spans: Ints, counts: Ints) -> tuple[Bytes, Ints]:
    sizes = spans[:, 1] - spans[:, 0]
    return joined(data, spans[:, 0], sizes), run_sums(sizes, counts)


def joined(data: Bytes, starts: Ints, sizes: Ints) -> Bytes:
    """The spans of these sizes, end to end in memory of their own."""
    if sizes.sum() > max(64 * len(sizes), len(data) // 64):
        whole, spans = data.tobytes(), zip(starts.tolist(), (starts + sizes).tolist())
        return np.frombuffer(bytearray().join([whole[start:end] for start, end in spans]), np.uint8)
    cuts = run_bounds(sizes)
    result: Bytes = data[np.arange(cuts[-1]) + np.repeat(starts - cuts[:-1], sizes)]
    return result

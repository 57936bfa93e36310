"""The reference for finding and making frames."""

from __future__ import annotations

import contextlib
import io

import numpy as np

from tfbridge.arrays import Bytes, Ints, bounds
from tfbridge.errors import CorruptRecordError
from tfbridge.records.format.walking import frame_size, walk
from tfbridge.records.format.writer import framed


def frame_ends(buffer: Bytes) -> Ints:
    sizes: list[int] = []
    with contextlib.suppress(CorruptRecordError):  # The caller looks at whatever is left.
        sizes.extend(walk("", io.BytesIO(buffer.data), frame_size))
    return bounds(sizes)[1:]


def integer_frames(key: str, rows: Ints, lengths: Ints) -> Bytes:
    frames = (framed({key: row[:length]}) for row, length in zip(rows, lengths))
    return np.frombuffer(b"".join(frames), np.uint8)

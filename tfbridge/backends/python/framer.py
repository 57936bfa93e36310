"""The reference for finding and making frames."""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Bytes, Ints
from tfbridge.records.format.framing import HEADER, OVERHEAD
from tfbridge.records.format.writer import framed


def frame_ends(buffer: Bytes) -> Ints:
    data, ends, position = buffer.data, [], 0
    while position + OVERHEAD <= len(data):
        position += HEADER.unpack_from(data, position)[0] + OVERHEAD
        if position <= len(data):
            ends.append(position)
    return np.array(ends, np.int64)


def integer_frames(key: str, rows: Ints, lengths: Ints) -> Bytes:
    frames = (framed({key: row[:length]}) for row, length in zip(rows, lengths))
    return np.frombuffer(b"".join(frames), np.uint8)

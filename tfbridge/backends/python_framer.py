"""The reference for finding and making frames."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tfbridge.records.framing import HEADER, OVERHEAD
from tfbridge.records.writer import framed


def frame_ends(buffer: NDArray[np.uint8]) -> NDArray[np.int64]:
    data, ends, position = buffer.data, [], 0
    while position + OVERHEAD <= len(data):
        position += HEADER.unpack_from(data, position)[0] + OVERHEAD
        if position <= len(data):
            ends.append(position)
    return np.array(ends, np.int64)


def integer_frames(
    key: str, rows: NDArray[np.int64], lengths: NDArray[np.int64]
) -> NDArray[np.uint8]:
    frames = (framed({key: row[:length]}) for row, length in zip(rows, lengths))
    return np.frombuffer(b"".join(frames), np.uint8)

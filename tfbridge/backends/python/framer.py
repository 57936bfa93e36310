"""The reference for finding TFRecord frames in a buffer."""

from __future__ import annotations

import contextlib
import io

from tfbridge.arrays import Bytes, Ints, run_bounds
from tfbridge.errors import CorruptRecordError
from tfbridge.records.format.walking import frame_size, walk


def frame_ends(buffer: Bytes) -> Ints:
    """Return where each frame ends, from the buffer's start to the last one that is whole."""
    sizes: list[int] = []
    with contextlib.suppress(CorruptRecordError):  # The caller looks at whatever is left.
        sizes.extend(walk("", io.BytesIO(buffer.data), frame_size))
    return run_bounds(sizes)[1:]

"""Each thread's memory for images. Fresh memory would pay a page fault every thousand pixels."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Bytes

_SCRATCH_BYTES = 16 << 20
_per_thread = threading.local()


class Scratch(NamedTuple):
    """One thread's memory: for libjpeg's pixels, for resized frames, and for operations."""

    pixels: Bytes
    frames: Bytes
    work: Bytes


def scratch() -> Scratch:
    if not hasattr(_per_thread, "scratch"):
        pixels, frames, work = np.empty((3, _SCRATCH_BYTES), np.uint8)
        # Misaligned on purpose. libjpeg-turbo writes aligned rows past the processor's cache, and
        # we read them straight back.
        _per_thread.scratch = Scratch(pixels[4:], frames, work[-work.ctypes.data % 64 :][:-64])
    return _per_thread.scratch  # type: ignore[no-any-return]

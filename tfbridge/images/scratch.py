"""Each thread's reusable memory for images.

Fresh memory would pay for a page fault every thousand pixels.
"""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Bytes

_SCRATCH_BYTES = 16 << 20
_CACHE_LINE_BYTES = 64
_per_thread = threading.local()


class Scratch(NamedTuple):
    """One thread's buffers."""

    pixels: Bytes  # For what libjpeg-turbo decodes.
    frames: Bytes  # For the resized frames of episodes.
    work: Bytes  # For augmentation's operations. It starts on a cache line.


def scratch() -> Scratch:
    """Return this thread's buffers, allocating them on the first call."""
    if not hasattr(_per_thread, "scratch"):
        pixels, frames, work = np.empty((3, _SCRATCH_BYTES), np.uint8)
        # Misaligned on purpose. libjpeg-turbo writes aligned rows past the processor's cache, and
        # we read them straight back.
        misaligned_pixels = pixels[4:]
        bytes_to_align = -work.ctypes.data % _CACHE_LINE_BYTES
        aligned_work = work[bytes_to_align:][:-_CACHE_LINE_BYTES]
        _per_thread.scratch = Scratch(misaligned_pixels, frames, aligned_work)
    buffers: Scratch = _per_thread.scratch
    return buffers

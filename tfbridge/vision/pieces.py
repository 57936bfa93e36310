"""Cutting the needed pieces out of a batch's ordinary JPEGs, and each thread's memory for it."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.jpeg_layout import END, HEIGHT, WIDTH
from tfbridge.vision.jpeg_header import MAX_SAMPLES

# Working in fresh memory would pay for a page fault every thousand pixels.
_SCRATCH_BYTES = 16 << 20
_per_thread = threading.local()


class Scratch(NamedTuple):
    """One thread's memory: for decoded pixels, for pieces, and for operations on pixels."""

    pixels: Bytes
    pieces: Bytes
    work: Bytes


def scratch() -> Scratch:
    if not hasattr(_per_thread, "scratch"):
        pixels, pieces, work = np.empty((3, _SCRATCH_BYTES), np.uint8)
        # Misaligned on purpose. libjpeg-turbo writes aligned rows past the processor's cache, and
        # we read them straight back.
        _per_thread.scratch = Scratch(pixels[4:], pieces, work[-work.ctypes.data % 64 :][:-64])
    return _per_thread.scratch  # type: ignore[no-any-return]


class Jpegs:
    """The images in some spans of `data`, as a backend's `cutter` sees them.

    `sizes` has each one's height and width, or 0 unless there is a cutter that can cut it.
    """

    def __init__(self, data: memoryview, spans: Ints, cutter: Any) -> None:
        self._buffer, self._cutter = np.frombuffer(data, np.uint8), cutter
        if cutter is None:
            self._layouts = np.zeros((len(spans), END + 1), np.int64)
        else:
            max_pixels = min(limits.current["image_pixels"], (MAX_SAMPLES - 1) // 3)
            self._layouts = cutter.read_layouts(self._buffer, spans, max_pixels)
        self.sizes = self._layouts[:, HEIGHT : WIDTH + 1].copy()

    def cut(self, areas: Ints) -> tuple[memoryview, Ints]:
        """Return the memory that holds the pieces, and their rows as `cut_pieces` gives them."""
        out, pieces = scratch().pieces, np.zeros((len(areas), 6), np.int64)
        if self._cutter is not None:
            out = out if len(self._buffer) <= len(out) else np.empty_like(self._buffer)
            self._cutter.cut_pieces(self._buffer, self._layouts, areas, out, pieces)
        return out.data, pieces  # A memoryview is quicker to slice and to lend than an array.

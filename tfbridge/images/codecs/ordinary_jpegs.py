"""Giving a batch's ordinary JPEGs to a backend's decoder, which can decode just an area of each.

An ordinary JPEG has a single baseline scan of 8-bit grey or YCbCr. An area is the top, left, bottom
and right of some pixels. The decoder declines other images, and the caller decodes those whole.
"""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Array, Bytes, Ints
from tfbridge.images.codecs.jpeg_header import MAX_SAMPLES


class JpegDecoder(Protocol):
    """A backend's module that decodes just an area of an ordinary JPEG. Only Numba has one."""

    def read_sizes(self, data: Bytes, spans: Ints, max_pixels: int) -> Ints:
        """Return the height and width of the JPEG in each span, or 0 and 0 where it declines."""

    def memory(self) -> Any:
        """Return this thread's memory for decoding, which only the decoder looks into."""

    def decode_area(self, data: Bytes, area: Ints, is_fast: bool, memory: object) -> Array:
        """Return int32 memory that starts with the area's pixels, or is empty if it declines."""


class OrdinaryJpegs:
    """The images in some spans of `data`, with a decoder for the ordinary JPEGs among them.

    `sizes` has each one's height and width, or 0 and 0 where there is no decoder or it declines.
    """

    def __init__(self, data: memoryview, spans: Ints, decoder: JpegDecoder | None) -> None:
        self.data = np.frombuffer(data, np.uint8)
        self.spans = spans
        self._decoder = decoder
        if decoder is None:
            self.sizes = np.zeros((len(spans), 2), np.int64)
        else:
            max_pixels = min(limits.current["image_pixels"], (MAX_SAMPLES - 1) // 3)
            self.sizes = decoder.read_sizes(self.data, spans, max_pixels)

    def decode(self, row: int, area: Ints, is_fast: bool) -> Array | None:
        """Return int32 memory that starts with the RGBA pixels of an area of one image.

        Return None if the decoder declines, or if the area has a bottom of 0, which marks it empty.
        """
        bottom = area[2]
        if self._decoder is None or not bottom:
            return None
        start, end = self.spans[row]
        memory = self._decoder.memory()
        pixels = self._decoder.decode_area(self.data[start:end], area, is_fast, memory)
        if len(pixels) == 0:
            return None
        return pixels

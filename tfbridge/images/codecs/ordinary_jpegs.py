"""The images of a batch that a backend's own JPEG decoder may take."""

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
        """Return this thread's memory for decoding."""

    def decode_area(self, data: Bytes, area: Ints, is_fast: bool, memory: Any) -> Array:
        """Return int32 memory that starts with the area's pixels, or is empty if it declines."""


class OrdinaryJpegs:
    """The images in some spans of `data`, as `decoder` sees them.

    `sizes` has each one's height and width, or 0 and 0 where there is no decoder or it declines.
    """

    def __init__(self, data: memoryview, spans: Ints, decoder: JpegDecoder | None) -> None:
        self.data, self.spans, self._decoder = np.frombuffer(data, np.uint8), spans, decoder
        if decoder is None:
            self.sizes = np.zeros((len(spans), 2), np.int64)
        else:
            max_pixels = min(limits.current["image_pixels"], (MAX_SAMPLES - 1) // 3)
            self.sizes = decoder.read_sizes(self.data, spans, max_pixels)

    def decode(self, row: int, area: Ints, is_fast: bool) -> Array | None:
        """What `decode_area` gives for one image, or None if it declines or the area is empty."""
        if self._decoder is None or not area[2]:
            return None
        own = self.data[slice(*self.spans[row])]
        words = self._decoder.decode_area(own, area, is_fast, self._decoder.memory())
        return words if len(words) else None

"""Decoding a mask: an image whose samples are classes or ids, and so must stay as they are stored.

A mask's PNG is nearly all long runs, which zlib-ng inflates about ten times as fast as zlib. So
the usual kinds are decoded here, and all others by Pillow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from zlib_ng import zlib_ng

from tfbridge.arrays import Array, Bytes
from tfbridge.backends.selection import Backend
from tfbridge.errors import InvalidSample
from tfbridge.images.codecs import pillow_values, png
from tfbridge.images.codecs.jpeg_header import undecodable_error
from tfbridge.images.codecs.loading import PNG_KERNELS

# Takes a PNG's filtered rows and the bytes in a pixel. Returns the rows, or none if it cannot.
_Unfilter = Callable[[Bytes, int], Bytes]


def load_mask_decoder(backend: Backend | None) -> Callable[[bytes], Array]:
    """Return the function that decodes a mask's file to [H, W] of uint8, int32 or float32."""
    kernels = backend.load(PNG_KERNELS) if backend else None
    return functools.partial(_decode, kernels.unfilter if kernels else None)


def _decode(unfilter: _Unfilter | None, data: bytes) -> Array:
    file = png.parse(data, allows_palette=True)
    if file is None or file.channels > 1 or file.interlace:
        return _decode_with_pillow(data)
    # Pillow scales grey samples of 2 and 4 bits.
    depths = (1, 2, 4, 8, 16) if file.has_palette else (1, 8, 16)
    if file.depth not in depths:
        return _decode_with_pillow(data)
    filtered = _inflate(file.stream, file.height, 1 + (file.width * file.depth + 7) // 8)
    if unfilter is None:  # Only now, so that the checksum has been checked.
        return _decode_with_pillow(data)
    rows = unfilter(filtered, max(file.depth // 8, 1))
    if len(rows) == 0:
        return _decode_with_pillow(data)  # It reports any unknown filter.
    if file.depth == 16:
        return rows.view(">u2").astype(np.int32)
    if file.depth == 8:
        return rows
    return _samples_of_each_byte(file.depth)[rows].view(np.uint8)[:, : file.width]


def _inflate(stream: bytes, height: int, row_bytes: int) -> Bytes:
    """Return a PNG's filtered rows. Unlike Pillow, it always checks the stream's checksum."""
    inflater = zlib_ng.decompressobj()
    try:
        inflated = inflater.decompress(stream, height * row_bytes + 1)
    except zlib_ng.error:  # type: ignore[misc]  # Its stub is wrong.
        inflated = b""
    if not inflater.eof or len(inflated) != height * row_bytes:
        raise undecodable_error("a truncated or damaged one")
    return np.frombuffer(inflated, np.uint8).reshape(-1, row_bytes)


@functools.cache
def _samples_of_each_byte(depth: int) -> Array:
    """Return, for each value of a byte, one wide integer whose bytes are the samples in it."""
    shifts = np.arange(8 - depth, -1, -depth)
    samples = (np.arange(256)[:, None] >> shifts) & ((1 << depth) - 1)
    return samples.astype(np.uint8).view(f"u{len(shifts)}")[:, 0]


def _decode_with_pillow(data: bytes) -> Array:
    samples = pillow_values.decode_stored(data)
    mask: Array = samples[..., 0]
    colours = samples[..., :3] if samples.shape[2] > 2 else samples[..., :1]
    if (colours != mask[..., None]).any():
        raise InvalidSample(
            "expected a mask with a palette or grey levels, found one with colours. Replace each "
            "colour by the number of its class, and write that as a PNG."
        )
    if samples.shape[2] in (2, 4) and mask.min() == mask.max() and np.ptp(samples[..., -1]):
        raise InvalidSample(
            "expected a mask with a palette or grey levels, found one that is only in the alpha "
            "channel. Write that channel as a PNG of its own."
        )
    if mask.dtype == bool:
        return mask.view(np.uint8).clip(max=1)  # Pillow's true is 255.
    return mask if mask.dtype in (np.uint8, np.float32) else mask.astype(np.int32)

"""Decoding an image: recognising its format from its bytes, and choosing a decoder for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Optional

import numpy as np

from tfbridge.arrays import Array, Bytes
from tfbridge.example.decode import as_buffer
from tfbridge.example.encoded import EncodedImage
from tfbridge.example.wire import Buffer
from tfbridge.images.codecs import pillow_formats, pillow_values, png
from tfbridge.images.codecs.jpeg import decode_accurately, decode_jpeg
from tfbridge.images.codecs.jpeg_header import MAGIC, CachingJpegReader, read_jpeg
from tfbridge.images.codecs.ordinary_jpegs import JpegDecoder

IMAGE_INFLATION = 16  # About how much larger a photograph's RGBA pixels are than its JPEG.

# Another library's decoder, whose pixels are used in place of ours. It takes the data, the channels
# and the dtype, and returns None if it cannot decode them.
PreferredDecoder = Callable[[memoryview, int, str], Optional[Array]]


def decode_image(
    data: bytes, channels: int = 3, *, dtype: str = "uint8", like: str = "tensorflow"
) -> Array:
    """Decode a JPEG, PNG, GIF, BMP or WebP to an array [H, W, C].

    EXIF rotation is ignored. An animation gives its first frame.

    Args:
        data: the bytes of the image file.
        channels: 1, 3, 4, or 0 for what the file has.
        dtype: like TensorFlow, "uint8", "uint16" or "float32", to whose range the values are
            scaled. Like Pillow, any real dtype that holds them as they are.
        like: "tensorflow" or "pillow", for that library's values. Like Pillow, `channels=0` gives
            a palette's indexes and all 16 bits, as a mask needs, and TIFF is read too.
    """
    return decode_as(as_buffer(data), EncodedImage(channels, dtype, like))


def decode_as(data: Buffer, spec: EncodedImage, preferred: PreferredDecoder | None = None) -> Array:
    """Decode to a contiguous image with the spec's channels and dtype.

    `preferred` is as for `decode_with`.
    """
    if spec.like == "pillow":
        return pillow_values.decode(data, spec)
    if spec.dtype != "uint8" and data[: len(png.MAGIC)] == png.MAGIC:  # Only PNG has 16 bits.
        image = decode_with(data, spec.channels, "uint16", preferred)
    else:
        image = decode_with(data, spec.channels, "uint8", preferred)
    if spec.dtype == "float32":
        image = image * np.float32(1 / np.iinfo(image.dtype).max)
    elif image.dtype != spec.dtype:
        image = image.astype(np.uint16) << 8
    return np.ascontiguousarray(image)


def decode_with(
    data: Buffer, channels: int, dtype: str, preferred: PreferredDecoder | None = None
) -> Array:
    """Decode an image to [H, W, C], with the `preferred` decoder if that can.

    `dtype` is "uint8" or, for PNG, "uint16".
    """
    # Ours runs in any case, because TensorFlow turns some damaged JPEGs into noise with no error.
    image = _decode(data, channels, dtype)
    if preferred is None:
        return image
    preferred_image = preferred(memoryview(data), channels, dtype)
    if preferred_image is not None and preferred_image.shape == image.shape:
        return preferred_image
    return image


def decode_rgba(
    data: Buffer, scratch: Bytes, headers: CachingJpegReader, decoder: JpegDecoder | None
) -> Bytes:
    """Decode to a contiguous [H, W, 4] with TensorFlow's colours.

    The result may be in `scratch`, or in the memory of `decoder`.
    """
    if data[:3] != MAGIC:
        return np.ascontiguousarray(_decode(data, 4, "uint8"))
    jpeg = headers(data)
    if decoder is not None:
        stored = np.frombuffer(data, np.uint8)
        whole_area = np.array([0, 0, jpeg.height, jpeg.width])
        pixels = decoder.decode_area(stored, whole_area, True, decoder.memory())  # The fast DCT.
        if len(pixels):
            return as_rgba(pixels, jpeg.height, jpeg.width)
    return decode_jpeg(jpeg, 4, scratch)


def as_rgba(pixels: Array, height: int, width: int) -> Bytes:
    """Return a view of the start of some int32 memory as an image [H, W, 4]."""
    return np.ndarray((height, width, 4), np.uint8, pixels)


def decode_like_pillow(data: Buffer, scratch: Bytes | None = None) -> Bytes:
    """Decode to [H, W, 4] with the colours of `Image.open(...).convert("RGB")`.

    The result may be in `scratch`.
    """
    if data[:3] == MAGIC:
        return decode_accurately(read_jpeg(data), scratch)
    if (image := png.decode_plain(data)) is not None:
        return pillow_formats.with_channels(image, 4)
    return pillow_formats.decode(data, pillow_formats.ALL_FORMATS, pillow_formats.as_rgba)


def _decode(data: Buffer, channels: int, dtype: str) -> Array:
    """Decode an image to TensorFlow's values, without TensorFlow."""
    if dtype == "uint16":
        return png.decode_uint16(data, channels)
    if data[:3] == MAGIC:
        jpeg = read_jpeg(data)
        if channels == 0:
            channels = 1 if jpeg.components == 1 else 3
        return decode_jpeg(jpeg, channels)
    image = png.decode_plain(data)
    if image is None:
        image = pillow_formats.decode(data)
    return pillow_formats.with_channels(image, channels)

"""The 8-bit pixels of an image file that is to be stored as a JPEG, and their orientation."""

from __future__ import annotations

import io

import numpy as np
from PIL import ExifTags, Image

from tfbridge.arrays import Array, Bytes
from tfbridge.errors import InputError
from tfbridge.images.codecs import pillow_formats, png
from tfbridge.images.codecs.decode import decode_image
from tfbridge.images.codecs.jpeg_header import MAGIC, read_jpeg

# How to make an image upright, by its EXIF orientation.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_ORIENTATION_MARKS = b"Exif", b"eXIf", b"EXIF", b"exif", b"tiff:Orientation", b"irot", b"imir"
_MOST_SCANNER_BITS = 14


def read_pixels(data: bytes, bit_depth: int | None) -> Bytes:
    """Return an image's pixels. `bit_depth` is how many bits are used in 16-bit samples.

    Pillow reads TIFF, AVIF and PPM, and `decode_image` the rest.
    """
    if png.is_deep(data):
        return _to_8_bits(png.decode_deep(data, 3), bit_depth)
    try:
        image = Image.open(io.BytesIO(data), formats=_known("TIFF", "AVIF", "PPM"))
    except (OSError, ValueError, Image.DecompressionBombError):
        return decode_image(data)
    stored_bits = _stored_bits(image)
    try:
        if pillow_formats.is_16_bit(image):
            return _to_8_bits(np.array(image), stored_bits if 8 < stored_bits < 16 else bit_depth)
        if image.mode in ("I", "F"):
            raise OSError("it has 32-bit samples, whose range is unknown")
        pixels = np.array(image.convert("RGB"))
    except (ValueError, SyntaxError, RuntimeError) as error:
        raise OSError(str(error)) from None
    # Of colour, Pillow gives only the high bytes, which is too little to brighten.
    if stored_bits == 16 and (bit_depth < 16 if bit_depth else _is_dark(int(pixels.max()) << 8)):
        raise InputError(
            "it has 16-bit colour, of which only the high 8 bits can be read in this format, so it "
            "would be stored nearly black. Save it as PNG, or pass --bit-depth 16 if it is meant "
            "to be dark."
        )
    return pixels


def orientation_of(data: bytes) -> int | None:
    """Return a file's key in `UPRIGHT`, or None if it decodes upright, as a TIFF always does."""
    header = data[: read_jpeg(data).scan_at] if data.startswith(MAGIC) else data
    if not any(mark in header for mark in _ORIENTATION_MARKS):  # Far quicker than opening it.
        return None
    try:
        image = Image.open(io.BytesIO(data), formats=_known("JPEG", "PNG", "WEBP", "AVIF"))
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return None
    return orientation if orientation in UPRIGHT else None


def _known(*formats: str) -> list[str]:
    Image.init()
    return [name for name in formats if name in Image.OPEN]


def _stored_bits(image: Image.Image) -> int:
    """Return the bits of a TIFF's samples, or 16 for such a PPM, before it is loaded."""
    if image.format == "TIFF":
        return int(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 8)))
    arguments = image.tile[0][3] if image.format == "PPM" else None  # type: ignore[attr-defined]
    return 16 if isinstance(arguments, tuple) and arguments[-1] == 0xFFFF else 8


def _is_dark(brightest: int) -> bool:
    """Return whether a 16-bit image uses no more bits than scanners and sensors give."""
    return 0 < brightest < 1 << _MOST_SCANNER_BITS


def _to_8_bits(samples: Array, bit_depth: int | None) -> Bytes:
    """Return the highest 8 of the bits that are used. One scale must serve all images."""
    most = int(samples.max())
    if bit_depth is None and _is_dark(most):
        usual = max(most.bit_length() + most.bit_length() % 2, 12)
        raise InputError(
            f"its 16-bit samples reach only {most}, so it would be stored nearly black. Say how "
            f"many bits the images use, as with --bit-depth {usual}, or with --bit-depth 16 if it "
            "is meant to be dark. To keep every bit, give the images to write_records."
        )
    bit_depth = bit_depth or 16
    if most >> bit_depth:
        raise InputError(
            f"its samples reach {most}, which {bit_depth} bits cannot hold. Pass --bit-depth "
            f"{most.bit_length()} or more."
        )
    return (samples >> bit_depth - 8).astype(np.uint8)

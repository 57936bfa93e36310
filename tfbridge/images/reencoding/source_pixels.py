"""Reading the 8-bit pixels and the orientation of an image file that is to be stored as a JPEG."""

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
UPRIGHT_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A file that states an orientation holds one of these.
_ORIENTATION_TAGS = (b"Exif", b"eXIf", b"EXIF", b"exif", b"tiff:Orientation", b"irot", b"imir")
# Scanners and sensors often fill only this many of a sample's 16 bits.
_MIN_SENSOR_BITS = 12
_MAX_SENSOR_BITS = 14


def read_pixels(data: bytes, bit_depth: int | None) -> Bytes:
    """Return an image's pixels. `bit_depth` is how many bits are used in 16-bit samples.

    Pillow reads TIFF, AVIF and PPM, and `decode_image` the rest.
    """
    if png.is_16_bit(data):
        return _reduce_to_8_bits(png.decode_uint16(data, 3), bit_depth)
    try:
        image = Image.open(io.BytesIO(data), formats=_available_formats("TIFF", "AVIF", "PPM"))
    except (OSError, ValueError, Image.DecompressionBombError):
        return decode_image(data)

    stored_bits = _stored_bits(image)
    try:
        if pillow_formats.is_16_bit(image):
            if 8 < stored_bits < 16:  # The file itself says how many are used.
                bit_depth = stored_bits
            return _reduce_to_8_bits(np.array(image), bit_depth)
        if image.mode in ("I", "F"):
            raise OSError("it has 32-bit samples, whose range is unknown")
        pixels = np.array(image.convert("RGB"))
    except (ValueError, SyntaxError, RuntimeError) as error:
        raise OSError(str(error)) from None
    if stored_bits == 16:
        _check_high_bytes_suffice(pixels, bit_depth)
    return pixels


def _check_high_bytes_suffice(high_bytes: Bytes, bit_depth: int | None) -> None:
    """Refuse 16-bit colour that needs brightening, as Pillow gives only its high bytes."""
    if bit_depth:
        needs_brightening = bit_depth < 16
    else:
        brightest = int(high_bytes.max()) << 8
        needs_brightening = _is_dark(brightest)
    if needs_brightening:
        raise InputError(
            "it has 16-bit colour, of which only the high 8 bits can be read in this format, so it "
            "would be stored nearly black. Save it as PNG, or pass --bit-depth 16 if it is meant "
            "to be dark."
        )


def read_orientation(data: bytes) -> int | None:
    """Return a file's EXIF orientation, or None if it decodes upright, as a TIFF always does."""
    metadata = data
    if data.startswith(MAGIC):
        metadata = data[: read_jpeg(data).scan_offset]
    if not any(tag in metadata for tag in _ORIENTATION_TAGS):  # Far quicker than opening it.
        return None
    try:
        formats = _available_formats("JPEG", "PNG", "WEBP", "AVIF")
        image = Image.open(io.BytesIO(data), formats=formats)
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return None
    return orientation if orientation in UPRIGHT_TRANSPOSES else None


def _available_formats(*formats: str) -> list[str]:
    """Return those of the formats that the installed Pillow can open."""
    Image.init()
    return [name for name in formats if name in Image.OPEN]


def _stored_bits(image: Image.Image) -> int:
    """Return the bits of each sample in the file. Call it before the pixels are loaded."""
    if image.format == "TIFF":
        return int(np.max(image.getexif().get(ExifTags.Base.BitsPerSample, 8)))
    if image.format == "PPM":
        _, _, _, decoder_arguments = image.tile[0]  # type: ignore[attr-defined]
        # The last argument is the largest value that a sample may have.
        if isinstance(decoder_arguments, tuple) and decoder_arguments[-1] == 0xFFFF:
            return 16
    return 8


def _is_dark(brightest: int) -> bool:
    """Return whether a 16-bit image uses no more bits than scanners and sensors give."""
    return 0 < brightest < (1 << _MAX_SENSOR_BITS)


def _reduce_to_8_bits(samples: Array, bit_depth: int | None) -> Bytes:
    """Return the highest 8 of the `bit_depth` bits that are used.

    The depth is never guessed from one image, because one scale must serve them all.
    """
    brightest = int(samples.max())
    used_bits = brightest.bit_length()
    if bit_depth is None and _is_dark(brightest):
        likely_depth = max(used_bits + used_bits % 2, _MIN_SENSOR_BITS)  # Depths are even.
        raise InputError(
            f"its 16-bit samples reach only {brightest}, so it would be stored nearly black. Say "
            f"how many bits the images use, as with --bit-depth {likely_depth}, or with "
            "--bit-depth 16 if it is meant to be dark. To keep every bit, give the images to "
            "write_records."
        )
    bit_depth = bit_depth or 16
    if brightest >> bit_depth:
        raise InputError(
            f"its samples reach {brightest}, which {bit_depth} bits cannot hold. Pass --bit-depth "
            f"{used_bits} or more."
        )
    return (samples >> (bit_depth - 8)).astype(np.uint8)

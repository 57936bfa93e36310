"""Decoding whole JPEGs with libjpeg-turbo, through simplejpeg, with the GIL released.

Its fast DCT gives TensorFlow's pixels, and its accurate one gives Pillow's. Where a function takes
`scratch`, it decodes into that if it is large enough.
"""

from __future__ import annotations

import re
import struct
import warnings

import numpy as np
import simplejpeg
from PIL import Image

from tfbridge.arrays import Bytes
from tfbridge.images.codecs import pillow_formats
from tfbridge.images.codecs.jpeg_header import Jpeg, undecodable_error, with_noise_at_end

_COLORSPACE_OF_CHANNELS = {1: "GRAY", 3: "RGB", 4: "RGBA"}
# simplejpeg raises ValueError for everything, with no code, so only libjpeg's wording tells which.
_EXTRA_BYTES_MESSAGE = re.compile(r"extraneous bytes before marker 0x(..)")
_UNKNOWN_SAMPLING_MESSAGE = "subsampling level"
_END_MARKER_HEX = "d9"
_GREY = 128  # What libjpeg fills an image with where the data runs out.
_DCT_TOLERANCE = 4  # In levels, between the fast and the accurate DCT.


def decode_jpeg(jpeg: Jpeg, channels: int, scratch: Bytes | None = None) -> Bytes:
    """Decode a JPEG to [H, W, `channels`], with TensorFlow's colours."""
    if not jpeg.is_cmyk:
        return _decode_to(jpeg, _COLORSPACE_OF_CHANNELS[channels], channels, scratch)
    # libjpeg-turbo's conversion to RGB rounds differently from TensorFlow's.
    cmyk = _decode_to(jpeg, "CMYK", 4, scratch).astype(np.uint16)
    if not jpeg.has_adobe_marker:
        cmyk = 255 - cmyk
    rgb = (cmyk[..., :3] * cmyk[..., 3:] // 255).astype(np.uint8)
    return pillow_formats.with_channels(rgb, channels)


def decode_accurately(jpeg: Jpeg, scratch: Bytes | None) -> Bytes:
    """Decode a JPEG to RGBA, with the colours of Pillow's `convert("RGB")`."""
    if not jpeg.is_cmyk:
        return _decode_to(jpeg, "RGBA", 4, scratch, is_fast=False)
    cmyk = _decode_to(jpeg, "CMYK", 4, scratch, is_fast=False).tobytes()
    image = Image.frombytes("CMYK", (jpeg.width, jpeg.height), cmyk, "raw", "CMYK;I")
    return pillow_formats.as_rgba(image)


def salvage_rows(jpeg: Jpeg, num_rows: int, is_fast: bool) -> Bytes:
    """Decode a damaged JPEG as RGBA if its first `num_rows` are intact, with black below them.

    The kernels never read below a crop, so they accept such a file. This makes every other path
    accept it too.
    """
    height = num_rows + 1  # A spare row keeps the chroma of the last needed one exact.
    # Skipping the rest of one of several scans raises a warning, which would hide truncation.
    if jpeg.is_single_scan and height < jpeg.height:
        data = bytearray(jpeg.data)
        struct.pack_into(">H", data, jpeg.height_offset, height)  # The decoder then stops there.
        top = jpeg._replace(data=memoryview(data), height=height)
    else:
        top = jpeg
    rgba = decode_jpeg(top, 4) if is_fast else decode_accurately(top, None)
    return np.pad(rgba, ((0, jpeg.height - top.height), (0, 0), (0, 0)))


def _decode_to(
    jpeg: Jpeg, colorspace: str, channels: int, scratch: Bytes | None, is_fast: bool = True
) -> Bytes:
    """Decode to one of simplejpeg's colour spaces. Raise if any of the image's data is missing."""
    size = jpeg.height * jpeg.width * channels
    if scratch is not None and size <= len(scratch):
        buffer = scratch[:size]
    else:
        buffer = np.empty(size, np.uint8)
    image = buffer.reshape(jpeg.height, jpeg.width, channels)
    # If the decoder stops short, this pixel stays grey, so that old pixels cannot pass for new.
    image[-1, -1] = _GREY
    try:
        # Strict decoding runs to the end, and then raises the first warning that it met.
        simplejpeg.decode_jpeg(jpeg.data, colorspace, fastdct=is_fast, buffer=buffer, strict=True)
    except ValueError as error:
        if _UNKNOWN_SAMPLING_MESSAGE in str(error):
            return _decode_unusual_sampling(jpeg, colorspace, channels, is_fast)
        extra_bytes = _EXTRA_BYTES_MESSAGE.search(str(error))
        if extra_bytes is None:
            raise undecodable_error(f"a truncated or damaged JPEG ({error})") from None
        # Extra bytes are harmless, but before any marker but the last, their warning may hide one
        # about truncation. That leaves the end grey, so Pillow checks an image that ends so.
        may_be_truncated = extra_bytes[1] != _END_MARKER_HEX and _ends_grey(image, 0)
        if may_be_truncated and not _ends_grey(_decode_with_pillow(jpeg), _DCT_TOLERANCE):
            raise undecodable_error("a truncated or damaged JPEG") from None
    return image


def _decode_unusual_sampling(jpeg: Jpeg, colorspace: str, channels: int, is_fast: bool) -> Bytes:
    """Decode a JPEG whose chroma subsampling simplejpeg refuses."""
    image = _decode_with_pillow(jpeg)
    if is_fast:
        warnings.warn(
            "a JPEG has unusual chroma subsampling, so Pillow decodes it: its pixels are close to "
            "TensorFlow's, not equal",
            stacklevel=1,
        )
    if colorspace == "CMYK":
        return image
    return pillow_formats.with_channels(image, channels)


def _decode_with_pillow(jpeg: Jpeg) -> Bytes:
    """Decode to the channels that the file has, or raise if it is truncated.

    Pillow does not say if a scan ends early, so this decodes it again with noise after the scan.
    """
    image = pillow_formats.decode(jpeg.data, ("JPEG",))
    noisy = with_noise_at_end(jpeg)
    if noisy and not np.array_equal(image, pillow_formats.decode(noisy, ("JPEG",))):
        raise undecodable_error("a truncated JPEG")
    if jpeg.is_cmyk:
        return 255 - image  # Pillow inverts the inks.
    return image


def _ends_grey(image: Bytes, tolerance: int) -> bool:
    """Return whether an image's last pixel is grey, to within `tolerance` levels."""
    return all(abs(level - _GREY) <= tolerance for level in image[-1, -1, :3].tolist())

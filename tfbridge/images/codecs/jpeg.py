"""Decoding JPEG with libjpeg-turbo, with the GIL released.

Its fast DCT gives TensorFlow's pixels, and its accurate one gives Pillow's.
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
from tfbridge.images.codecs.jpeg_header import Jpeg, undecodable, with_noise_at_end

_COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}
_SURPLUS = re.compile(r"extraneous bytes before marker 0x(..)")
_UNKNOWN_SAMPLING = "subsampling level"
_DCT_DIFFERENCE = 4  # In levels, between the fast and the accurate one.


def decode_jpeg(jpeg: Jpeg, channels: int, scratch: Bytes | None = None) -> Bytes:
    """Decode all of the image, into `scratch` if that is large enough."""
    if jpeg.components != 4:
        return _samples(jpeg, _COLORSPACES[channels], channels, scratch)
    # libjpeg-turbo's own conversion rounds differently from TensorFlow's.
    inks = _samples(jpeg, "CMYK", 4, scratch).astype(np.uint16)
    if not jpeg.has_adobe_marker:
        inks = 255 - inks
    rgb = (inks[..., :3] * inks[..., 3:] // 255).astype(np.uint8)
    return pillow_formats.with_channels(rgb, channels)


def decode_accurately(jpeg: Jpeg, scratch: Bytes | None) -> Bytes:
    """Decode all of the image as RGBA, with the colours of Pillow's `convert("RGB")`."""
    if jpeg.components != 4:
        return _samples(jpeg, "RGBA", 4, scratch, False)
    inks = _samples(jpeg, "CMYK", 4, scratch, False).tobytes()
    image = Image.frombytes("CMYK", (jpeg.width, jpeg.height), inks, "raw", "CMYK;I")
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
        struct.pack_into(">H", data, jpeg.height_at, height)  # The decoder then stops there.
        top = jpeg._replace(data=memoryview(data), height=height)
    else:
        top = jpeg
    rgba = decode_jpeg(top, 4) if is_fast else decode_accurately(top, None)
    return np.pad(rgba, ((0, jpeg.height - top.height), (0, 0), (0, 0)))


def _samples(
    jpeg: Jpeg, colorspace: str, channels: int, scratch: Bytes | None, is_fast: bool = True
) -> Bytes:
    size = jpeg.height * jpeg.width * channels
    buffer = (
        scratch[:size] if scratch is not None and size <= len(scratch) else np.empty(size, np.uint8)
    )
    image = buffer.reshape(jpeg.height, jpeg.width, channels)
    # Were the decoder to stop short, this pixel would stay grey, and old pixels not get through.
    image[-1, -1] = 128
    try:
        # Strict decoding runs to the end, and then raises the first warning that it met.
        simplejpeg.decode_jpeg(jpeg.data, colorspace, fastdct=is_fast, buffer=buffer, strict=True)
    except ValueError as error:
        if _UNKNOWN_SAMPLING in str(error):
            return _with_pillow(jpeg, colorspace, channels, is_fast)
        surplus = _SURPLUS.search(str(error))
        if surplus is None:
            raise undecodable(f"a truncated or damaged JPEG ({error})") from None
        # Bytes left over are harmless, but before any marker but the last they may hide more.
        # Where data runs out, libjpeg fills the rest with 128.
        is_suspect = surplus[1] != "d9" and _ends_grey(image, 0)
        if is_suspect and not _ends_grey(_whole_by_pillow(jpeg), _DCT_DIFFERENCE):
            raise undecodable("a truncated or damaged JPEG") from None
    return image


def _with_pillow(jpeg: Jpeg, colorspace: str, channels: int, is_fast: bool) -> Bytes:
    image = _whole_by_pillow(jpeg)
    if is_fast:
        warnings.warn(
            "a JPEG has unusual chroma subsampling, so Pillow decodes it: its pixels are close to "
            "TensorFlow's, not equal",
            stacklevel=1,
        )
    return image if colorspace == "CMYK" else pillow_formats.with_channels(image, channels)


def _whole_by_pillow(jpeg: Jpeg) -> Bytes:
    """The stored samples. Pillow does not say if a scan ends early, so it decodes them twice."""
    image = pillow_formats.decode(jpeg.data, ("JPEG",))
    longer = with_noise_at_end(jpeg)
    if longer and not np.array_equal(image, pillow_formats.decode(longer, ("JPEG",))):
        raise undecodable("a truncated JPEG")
    return 255 - image if jpeg.components == 4 else image  # Pillow inverts inks.


def _ends_grey(image: Bytes, tolerance: int) -> bool:
    return all(abs(level - 128) <= tolerance for level in image[-1, -1, :3].tolist())

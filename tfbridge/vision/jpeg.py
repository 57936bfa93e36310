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
from tfbridge.errors import CorruptRecordError
from tfbridge.vision import pillow_formats
from tfbridge.vision.jpeg_header import Jpeg, undecodable, with_noise_at_end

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


def decode_top(jpeg: Jpeg, rows: int, scratch: Bytes | None, is_fast: bool = True) -> Bytes:
    """Decode at least the first `rows` rows as RGBA. `jpeg.data` must be writable.

    This decides, for every backend, whether a JPEG that was cut short serves a crop.

    A lower height in the header makes the decoder stop there. One spare row keeps the chroma of
    the last needed row exact. Files of several scans are decoded whole: skipping the rest of one
    scan raises a warning, and only the first warning is reported, so it would hide truncation.
    """

    def decode(part: Jpeg) -> Bytes:
        return decode_jpeg(part, 4, scratch) if is_fast else decode_accurately(part, scratch)

    if jpeg.is_single_scan and rows + 1 < jpeg.height:
        struct.pack_into(">H", jpeg.data, jpeg.height_at, rows + 1)
        try:
            return decode(jpeg._replace(height=rows + 1))
        except CorruptRecordError:
            pass  # The whole image tells truncation from rows that are really grey.
        finally:
            struct.pack_into(">H", jpeg.data, jpeg.height_at, jpeg.height)
    return decode(jpeg)


def with_all_rows(top: Bytes, jpeg: Jpeg) -> Bytes:
    """Return what `decode_top` gave at the image's whole height, with black rows below."""
    return np.pad(top, ((0, jpeg.height - len(top)), (0, 0), (0, 0)))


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

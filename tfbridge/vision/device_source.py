"""What the host sends when a device does the decoding."""

from __future__ import annotations

from dataclasses import dataclass

from tfbridge.arrays import Bytes
from tfbridge.errors import ArgumentError
from tfbridge.vision.decode import decode_image
from tfbridge.vision.jpeg_header import MAGIC, read_jpeg


@dataclass
class SentImage:
    """A JPEG, or [H, W, 3] pixels where the image is of a kind that nvJPEG cannot turn to RGB."""

    content: bytearray | Bytes
    height: int
    width: int


def for_device(encoded: memoryview) -> SentImage:
    """Return an image as it is sent: still encoded if it is a JPEG not in CMYK, else decoded."""
    if encoded[:3] == MAGIC and (jpeg := read_jpeg(encoded)).components != 4:
        return SentImage(bytearray(jpeg.data), jpeg.height, jpeg.width)
    pixels = decode_image(bytes(encoded))
    return SentImage(pixels, pixels.shape[0], pixels.shape[1])


def require_device_decoder() -> None:
    """Raise `ArgumentError` unless torchvision's JPEG decoder can be imported."""
    try:
        from torchvision.io import decode_jpeg  # noqa: F401
    except ImportError as error:
        raise ArgumentError(
            f'on_device="decode" needs torchvision\'s JPEG decoder ({error}). '
            "Run `pip install torchvision`."
        ) from None

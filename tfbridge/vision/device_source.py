"""What the host sends when a device does the decoding."""

from __future__ import annotations

from dataclasses import dataclass

from tfbridge.arrays import Bytes
from tfbridge.errors import ArgumentError
from tfbridge.vision.decode import decode_image
from tfbridge.vision.jpeg_header import MAGIC, read_jpeg

_SIGNS_OF_NO_DECODER = "not compiled with", "load the image extension", "No such operator"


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


def require_device_decoder(device_type: str = "cpu") -> None:
    """Raise `ArgumentError` unless torchvision has a JPEG decoder for this kind of device.

    It does not start CUDA, so the process can still fork, or choose its GPU.
    """
    try:
        import torchvision
    except ImportError as error:
        raise ArgumentError(
            f'on_device="decode" needs torchvision ({error}). Run `pip install torchvision`, or '
            'use on_device="normalize", which does without it.'
        ) from None
    if problem := _lack_of_decoder(device_type):
        raise ArgumentError(
            f'on_device="decode" needs a decode_jpeg for {device_type}, and torchvision '
            f'{torchvision.__version__} has none ({problem}). Use on_device="normalize", which '
            "decodes on the host and needs no torchvision."
        )


def _lack_of_decoder(device_type: str) -> str | None:
    """The error that shows the decoder to be missing, if it is.

    A decoder that is there refuses empty data before it touches the device.
    """
    import torch

    try:
        from torchvision.io import ImageReadMode, decode_jpeg

        decode_jpeg(torch.empty(0, dtype=torch.uint8, device="cpu"), ImageReadMode.RGB, device_type)
    except (ImportError, AttributeError) as error:
        return str(error)
    except (RuntimeError, ValueError) as error:
        if any(sign in str(error) for sign in _SIGNS_OF_NO_DECODER):
            return str(error)
    return None

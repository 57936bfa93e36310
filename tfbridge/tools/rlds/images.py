"""Storing a column of images: arrays are encoded on threads, and files are kept byte for byte."""

from __future__ import annotations

import functools
import io
import os
import pathlib
from concurrent.futures import Executor
from typing import Any

import numpy as np
from PIL import Image

from tfbridge.errors import CorruptRecordError, InputError
from tfbridge.images.codecs import png
from tfbridge.images.codecs.formats import image_format
from tfbridge.images.codecs.jpeg_header import read_jpeg
from tfbridge.tfds.features import Item
from tfbridge.tools.convert.encoded_values import as_image, encode_png
from tfbridge.tools.rlds.columns import Stored, to_array

_JPEG_MODES = "L", "RGB"
_MODES_OF_NUMBERS = "L", "I", "I;16", "F"  # Converting them to colour would clip them.
_RGB_CHANNELS = 3
_RGBA_CHANNELS = 4


def store_images(images: Any, jpeg_quality: int | None, pool: Executor) -> Stored:
    """Return a column of images as it is stored. All must have one shape and dtype."""
    if not isinstance(images, (list, tuple)):
        images = to_array(images)
    results = pool.map(functools.partial(_to_file, jpeg_quality), images)
    items = []
    files = []
    try:
        for item, file in results:
            items.append(item)
            if item != items[0]:
                raise InputError(
                    f"it is {item.dtype} of the shape {item.shape}, and the first is "
                    f"{items[0].dtype} of the shape {items[0].shape}. Make them alike."
                )
            files.append(file)
    except (InputError, CorruptRecordError) as error:
        raise InputError(f"image {len(files)}: {error}") from None
    return Stored(items[0], files)


def _to_file(jpeg_quality: int | None, image: Any) -> tuple[Item, bytes]:
    """Return an image as a JPEG or a PNG, after the declaration of its pixels."""
    if isinstance(image, os.PathLike):
        image = pathlib.Path(image).read_bytes()
    if isinstance(image, (bytes, bytearray, memoryview)):
        file = bytes(image)
        return _describe_file(file), file
    if isinstance(image, Image.Image) and image.mode not in _MODES_OF_NUMBERS:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = to_array(image)
    if pixels.ndim == 1 and pixels.dtype == np.uint8:  # As HDF5 holds a file.
        return _to_file(jpeg_quality, pixels.tobytes())
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    pillow_image = as_image(pixels)
    if pillow_image is None:
        found = f"{pixels.dtype} of the shape {pixels.shape}" if pixels.ndim else f"{image!r:.40}"
        raise InputError(
            "expected uint8 [H, W, C] with 1, 3 or 4 channels, uint16 [H, W, 1], or a file's bytes "
            f"or pathlib.Path, found {found}. Convert it, or leave the key out of images."
        )
    item = Item(pixels.dtype.name, pixels.shape, "image")
    if jpeg_quality is None or pillow_image.mode not in _JPEG_MODES:
        return item, encode_png(pillow_image)
    jpeg = io.BytesIO()
    pillow_image.save(jpeg, "JPEG", quality=jpeg_quality)
    return item, jpeg.getvalue()


def _describe_file(file: bytes) -> Item:
    """Return the declaration under which a file decodes with nothing lost, from its header."""
    if image_format(file) == "JPEG":
        jpeg = read_jpeg(file)
        return Item(
            "uint8", (jpeg.height, jpeg.width, min(jpeg.components, _RGB_CHANNELS)), "image"
        )
    header = png.parse(file, allows_palette=True)
    if header is None:
        found = image_format(file) or f"{len(file)} bytes that start with {file[:8]!r}"
        raise InputError(
            f"expected a whole JPEG or PNG, found {found}. Give its pixels, and black ones for a "
            "missing camera."
        )
    channels = _RGB_CHANNELS if header.has_palette else header.channels
    if header.transparent_colour is not None or channels == 2:
        channels = _RGBA_CHANNELS
    dtype = "uint16" if header.depth == 16 else "uint8"
    return Item(dtype, (header.height, header.width, channels), "image")

"""Storing a column of images: arrays are encoded on threads, and files are kept byte for byte."""

from __future__ import annotations

import functools
import os
import pathlib
from concurrent.futures import Executor
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from tfbridge.arrays import Array, part_sizes, split_runs
from tfbridge.errors import CorruptRecordError, InputError
from tfbridge.images.codecs import png
from tfbridge.images.codecs.formats import image_format
from tfbridge.images.codecs.jpeg_header import CachingJpegReader
from tfbridge.tfds.features import Item
from tfbridge.tools.convert.encoded_values import as_image, encode_png, fits_png
from tfbridge.tools.rlds.columns import Stored, to_array

_MODES_OF_NUMBERS = "L", "I", "I;16", "F"  # Converting them to colour would clip them.
_RGB_CHANNELS = 3
_RGBA_CHANNELS = 4


class ImageEncoder:
    """Stores columns of images, on a pool of `num_threads`. With no `jpeg_quality`, it uses PNG."""

    def __init__(self, jpeg_quality: int | None, pool: Executor, num_threads: int) -> None:
        self._jpeg_quality = jpeg_quality
        self._pool = pool
        self._num_threads = num_threads
        self._read_jpeg = CachingJpegReader()

    def store(self, images: Any) -> Stored:
        """Return a column of images as it is stored. All must have one shape and dtype."""
        if not isinstance(images, (list, tuple)):
            images = to_array(images)
        numbers = range(len(images))
        to_files = functools.partial(self._to_files, images)
        if isinstance(images[0], bytes):  # Reading headers holds the GIL, so threads do not help.
            results = to_files(numbers)
        else:
            parts = split_runs(numbers, part_sizes(len(numbers), self._num_threads))
            results = [result for part in self._pool.map(to_files, parts) for result in part]
        first_item, _ = results[0]
        for number, (item, _) in enumerate(results):
            if item != first_item:
                raise InputError(
                    f"image {number}: it is {item.dtype} of the shape {item.shape}, and the first "
                    f"is {first_item.dtype} of the shape {first_item.shape}. Make them alike."
                )
        return Stored(first_item, [file for _, file in results])

    def _to_files(self, images: Any, numbers: range) -> list[tuple[Item, bytes]]:
        results = []
        for number in numbers:
            try:
                results.append(self._to_file(images[number]))
            except (InputError, CorruptRecordError) as error:
                raise InputError(f"image {number}: {error}") from None
        return results

    def _to_file(self, image: Any) -> tuple[Item, bytes]:
        """Return an image as a JPEG or a PNG, after the declaration of its pixels."""
        if isinstance(image, os.PathLike):
            image = pathlib.Path(image).read_bytes()
        elif getattr(image, "ndim", None) == 1:  # A file as HDF5 holds it.
            image = to_array(image).tobytes()
        if isinstance(image, (bytes, bytearray, memoryview)):
            file = bytes(image)
            return self._describe_file(file), file
        pixels = _to_pixels(image)
        item = Item(pixels.dtype.name, pixels.shape, "image")
        fits_jpeg = pixels.dtype == np.uint8 and pixels.shape[2] != _RGBA_CHANNELS
        if self._jpeg_quality is not None and fits_jpeg:
            return item, _encode_jpeg(pixels, self._jpeg_quality)
        return item, encode_png(as_image(pixels))

    def _describe_file(self, file: bytes) -> Item:
        """Return the declaration under which a file decodes with nothing lost, from its header."""
        if image_format(file) != "JPEG":
            return _describe_png(file)
        jpeg = self._read_jpeg(file)
        channels = min(jpeg.components, _RGB_CHANNELS)
        return Item("uint8", (jpeg.height, jpeg.width, channels), "image")


def _to_pixels(image: object) -> Array:
    """Return an array or Pillow's image as [H, W, C], or raise if no image file can hold it."""
    if isinstance(image, Image.Image) and image.mode not in _MODES_OF_NUMBERS:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels = to_array(image)
    if pixels.ndim == 2:
        pixels = pixels[:, :, None]
    if not fits_png(pixels):
        found = f"{pixels.dtype} of the shape {pixels.shape}" if pixels.ndim else f"{image!r:.40}"
        raise InputError(
            "expected uint8 [H, W, C] with 1, 3 or 4 channels, uint16 [H, W, 1], or a file's bytes "
            f"or pathlib.Path, found {found}. Convert it, or leave the key out of images."
        )
    return pixels


def _encode_jpeg(pixels: Array, quality: int) -> bytes:
    """Encode grey or RGB pixels as TFDS does. Unlike Pillow, simplejpeg lets go of the GIL."""
    colours, subsampling = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "420")
    contiguous = np.ascontiguousarray(pixels)
    return bytes(simplejpeg.encode_jpeg(contiguous, quality, colours, subsampling))


def _describe_png(file: bytes) -> Item:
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

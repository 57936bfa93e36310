"""Turning one image file into the features of an ImageNet-style record."""

from __future__ import annotations

import io
import os
import pathlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from tfbridge.arrays import Array, Bytes
from tfbridge.errors import (
    ArgumentError,
    CorruptRecordError,
    InputError,
    UndecodableImage,
    require_choice,
    require_int,
)
from tfbridge.images.codecs.jpeg_header import MAGIC
from tfbridge.images.reencoding.shrinking import Shrinker, open_jpeg
from tfbridge.images.reencoding.source_pixels import (
    UPRIGHT_TRANSPOSES,
    read_orientation,
    read_pixels,
)
from tfbridge.images.targets.names import SIDES
from tfbridge.tools.images.annotations import Box, normalize_name

IMAGE_KEY = "image/encoded"
_MAX_JPEG_SIDE = 65500


class ImageRecord(NamedTuple):
    """A file's JPEG and its other features, with what was found and done to its image."""

    jpeg: bytes
    metadata: dict[str, object]
    was_converted: bool
    was_resized: bool
    is_rotated: bool


class Unreadable(NamedTuple):
    """Why a file gives no record."""

    reason: str


@dataclass(frozen=True)
class ImageReader:
    """Reads the image files under `root`, by the options of `write_images`."""

    root: str
    box_units: str
    has_boxes: bool
    exif: str | None
    bit_depth: int | None
    shrinker: Shrinker | None

    def __post_init__(self) -> None:
        require_choice("box_units", self.box_units, ("fractions", "pixels"))
        require_choice("exif", self.exif, (None, "apply", "ignore"))
        if self.bit_depth is not None and require_int("bit_depth", self.bit_depth, 8) > 16:
            raise ArgumentError(f"bit_depth must be at most 16, not {self.bit_depth}")

    def read(self, name: str, labels: dict[str, int], boxes: list[Box]) -> ImageRecord | Unreadable:
        """Return the record for the file that has this path within `root`.

        It raises `InputError` where the user must choose how such files are to be read.
        """
        if os.sep not in name:
            return Unreadable("it is in no class folder")
        path = pathlib.Path(self.root, name)
        try:
            data = path.read_bytes()
            pixels = read_pixels(data, self.bit_depth)
        except OSError as error:
            return Unreadable(str(error.strerror or error))
        except UndecodableImage as error:
            return Unreadable(error.problem.removesuffix("."))
        except CorruptRecordError as error:
            return Unreadable(str(error))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

        orientation = read_orientation(data)
        if orientation and self.has_boxes and self.exif is None:
            raise InputError(
                f"{path} has an EXIF rotation, so boxes can be read in two ways. Pass --exif apply "
                "if they were drawn on the upright photographs, as viewers show them, or --exif "
                "ignore if on the stored pixels."
            )
        image = None  # It stays None for a JPEG whose pixels are used as they are.
        height, width = pixels.shape[:2]
        if orientation and self.exif == "apply":
            image = _turn_upright(data, pixels, orientation)
            width, height = image.size
        if max(height, width) > _MAX_JPEG_SIDE:
            return Unreadable(f"{width} x {height} pixels is too large for JPEG")
        corners = self._boxes_as_fractions(boxes, height, width)
        if corners is None:
            return Unreadable(f"a box lies outside its {width} x {height} pixels")

        is_jpeg = data.startswith(MAGIC)
        if image is None and not is_jpeg:
            image = Image.fromarray(pixels)
        was_resized = False
        if self.shrinker is not None and min(height, width) > self.shrinker.short_side:
            was_resized = True
            if image is None:
                shrunk = self.shrinker.shrink_jpeg(data)
            else:
                shrunk = self.shrinker.shrink_image(image)
            data = shrunk.data
            height, width = shrunk.after or (height, width)
        elif image is not None:
            data = _encode_jpeg(image)
        return ImageRecord(
            jpeg=data,
            metadata=_make_metadata(name, labels, height, width, corners),
            was_converted=not is_jpeg,
            was_resized=was_resized,
            is_rotated=orientation is not None,
        )

    def _boxes_as_fractions(self, boxes: list[Box], height: int, width: int) -> Array | None:
        """Return a row of fractions for each box, or None if a box lies outside the image."""
        corners = np.array(boxes, np.float64).reshape(-1, len(SIDES))
        if self.box_units != "pixels":
            return corners
        extents = np.array([width, height, width, height])
        # Annotations that count from 1 reach one pixel past the edge.
        if (corners > extents + 1).any():
            return None
        fractions: Array = np.minimum(corners / extents, 1)
        return fractions


def _make_metadata(
    name: str, labels: dict[str, int], height: int, width: int, corners: Array
) -> dict[str, object]:
    folder = normalize_name(name.partition(os.sep)[0])
    metadata = {
        "image/format": "JPEG",
        "image/height": height,
        "image/width": width,
        "image/filename": os.fsencode(name),
        "image/class/label": labels[folder],
        "image/class/text": folder.encode(errors="surrogateescape"),
    }
    for side, values in zip(SIDES, corners.T):
        metadata[f"image/object/bbox/{side}"] = values.astype(np.float32)
    return metadata


def _turn_upright(data: bytes, pixels: Bytes, orientation: int) -> Image.Image:
    image = open_jpeg(data) if data.startswith(MAGIC) else Image.fromarray(pixels)
    return image.transpose(UPRIGHT_TRANSPOSES[orientation])


def _encode_jpeg(image: Image.Image) -> bytes:
    """Return an image as JPEG, the only format that TensorFlow's training pipeline decodes."""
    file = io.BytesIO()
    image.save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()

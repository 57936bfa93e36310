"""One image file as an ImageNet-style record."""

from __future__ import annotations

import io
import os
import pathlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tfbridge.arrays import Bytes
from tfbridge.errors import (
    ArgumentError,
    CorruptRecordError,
    InputError,
    UndecodableImage,
    require_choice,
    require_int,
)
from tfbridge.images.codecs.jpeg_header import MAGIC
from tfbridge.images.reencoding.shrinking import Shrinker, jpeg_image
from tfbridge.images.reencoding.source_pixels import UPRIGHT, orientation_of, read_pixels
from tfbridge.tools.images.annotations import SIDES, Box, canonical

IMAGE_KEY = "image/encoded"
_MAX_JPEG_SIDE = 65500


class Outcome(NamedTuple):
    """A file's features, or why there are none, and what was found and done to its image."""

    record: dict[str, Any] | str
    was_converted: bool = False
    was_resized: bool = False
    is_rotated: bool = False


@dataclass(frozen=True)
class ImageReader:
    """The options of `write_images` that decide what an image file's record holds."""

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

    def read(self, name: str, labels: dict[str, int], boxes: list[Box]) -> Outcome:
        """Return the outcome for the file that has this path within `root`."""
        if os.sep not in name:
            return Outcome("it is in no class folder")
        path = pathlib.Path(self.root, name)
        try:
            data = path.read_bytes()
            pixels = read_pixels(data, self.bit_depth)
        except OSError as error:
            return Outcome(str(error.strerror or error))
        except UndecodableImage as error:
            return Outcome(error.problem.removesuffix("."))
        except CorruptRecordError as error:
            return Outcome(str(error))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        orientation = orientation_of(data)
        if orientation and self.has_boxes and self.exif is None:
            raise InputError(
                f"{path} has an EXIF rotation, so boxes can be read in two ways. Pass --exif apply "
                "if they were drawn on the upright photographs, as viewers show them, or --exif "
                "ignore if on the stored pixels."
            )
        upright = self._upright(data, pixels, orientation) if self.exif == "apply" else None
        width, height = upright.size if upright else pixels.shape[1::-1]
        if max(height, width) > _MAX_JPEG_SIDE:
            return Outcome(f"{width} x {height} pixels is too large for JPEG")
        corners = np.array(boxes, np.float64).reshape(-1, 4)
        if self.box_units == "pixels":
            # Annotations that count from 1 reach one pixel past the edge.
            if (corners > np.array([width, height] * 2) + 1).any():
                return Outcome(f"a box lies outside its {width} x {height} pixels")
            corners = np.minimum(corners / ([width, height] * 2), 1)
        is_jpeg = data.startswith(MAGIC)
        image = upright or (None if is_jpeg else Image.fromarray(pixels))
        is_resized = self.shrinker is not None and min(height, width) > self.shrinker.short_side
        if self.shrinker and is_resized:
            small = self.shrinker.from_pixels(image) if image else self.shrinker.from_jpeg(data)
            data = small.data
            height, width = small.after or (height, width)
        elif image:
            data = _as_jpeg(image)
        folder = canonical(name.partition(os.sep)[0])
        features = {
            IMAGE_KEY: data,
            "image/format": "JPEG",
            "image/height": height,
            "image/width": width,
            "image/filename": os.fsencode(name),
            "image/class/label": labels[folder],
            "image/class/text": folder.encode(errors="surrogateescape"),
        }
        for side, values in zip(SIDES, corners.T):
            features[f"image/object/bbox/{side}"] = values.astype(np.float32)
        return Outcome(features, not is_jpeg, is_resized, orientation is not None)

    @staticmethod
    def _upright(data: bytes, pixels: Bytes, orientation: int | None) -> Image.Image | None:
        """Return the image turned upright, or None if it is so already."""
        if orientation is None:
            return None
        image = jpeg_image(data) if data.startswith(MAGIC) else Image.fromarray(pixels)
        return image.transpose(UPRIGHT[orientation])


def _as_jpeg(image: Image.Image) -> bytes:
    """Return an image as JPEG, the only format that TensorFlow's training pipeline decodes."""
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=95, subsampling=0)
    return encoded.getvalue()

"""Making JPEGs smaller, with loss, and with restart markers that let the loader decode a crop."""

from __future__ import annotations

import io
from typing import NamedTuple

from PIL import ExifTags, Image

from tfbridge.errors import ArgumentError, CorruptRecordError, require_int
from tfbridge.images.augment.drawing.sampling import size_for_short_side
from tfbridge.images.codecs.decode import decode_like_pillow
from tfbridge.images.codecs.jpeg_header import read_jpeg
from tfbridge.images.reencoding.restart_markers import DAMAGED, restart_intervals
from tfbridge.images.reencoding.source_pixels import read_orientation

# What can become of an image, as reports name it.
RESIZED = "resized"
ALREADY_SMALL = "already_small"
OUTCOMES = (RESIZED, ALREADY_SMALL, DAMAGED)

_DEFAULT_QUALITY = 90
# Colour is stored at half the resolution, which doubles the width of a JPEG's coded units.
_GREY_MCU_WIDTH = 8
_COLOUR_MCU_WIDTH = 16
# Pillow's codes for 4:4:4 and 4:2:0.
_NO_SUBSAMPLING = 0
_HALF_SUBSAMPLING = 2

Size = tuple[int, int]  # Height and width.


class ShrinkResult(NamedTuple):
    """An image to store, with its size before and after if it was resized."""

    data: bytes
    outcome: str
    before: Size | None = None
    after: Size | None = None


class Shrinker(NamedTuple):
    """Resizes images to a short side, and encodes them as JPEGs of a quality."""

    short_side: int
    quality: int

    def shrink_jpeg(self, data: bytes) -> ShrinkResult:
        """Return a JPEG resized, or as it is if it is small enough or does not decode."""
        try:
            image = open_jpeg(data)
        except CorruptRecordError:
            return ShrinkResult(data, DAMAGED)
        if min(image.size) <= self.short_side:
            return ShrinkResult(data, ALREADY_SMALL)
        return self.shrink_image(image, _orientation_exif(data))

    def shrink_image(self, image: Image.Image, exif: bytes = b"") -> ShrinkResult:
        """Return a grey or RGB image whose short side is too long as a smaller JPEG."""
        # The size that `Resize(short_side)` gives, so that such a step has nothing left to do.
        height, width = size_for_short_side(image.height, image.width, self.short_side, 0)
        if image.mode == "L":
            mcu_width = _GREY_MCU_WIDTH
            subsampling = _NO_SUBSAMPLING
        else:
            mcu_width = _COLOUR_MCU_WIDTH
            subsampling = _HALF_SUBSAMPLING
        best_interval = restart_intervals(width, mcu_width)[0]

        resized = image.resize((width, height), Image.Resampling.BICUBIC)
        resized.info.clear()
        file = io.BytesIO()
        resized.save(
            file,
            "JPEG",
            subsampling=subsampling,
            exif=exif,
            quality=self.quality,
            optimize=True,
            restart_marker_blocks=best_interval,
        )
        return ShrinkResult(file.getvalue(), RESIZED, (image.height, image.width), (height, width))


def open_jpeg(data: bytes) -> Image.Image:
    """Decode a JPEG as a grey or RGB image. Unlike Pillow, it refuses a damaged one."""
    jpeg = read_jpeg(data)
    size = (jpeg.width, jpeg.height)
    image = Image.frombuffer("RGBX", size, decode_like_pillow(data), "raw", "RGBX", 0, 1)
    return image.convert("L" if jpeg.components == 1 else "RGB")


def make_shrinker(short_side: int | None, quality: int | None) -> Shrinker | None:
    """Check a tool's two arguments. Return their `Shrinker`, or None if nothing is resized."""
    if short_side is None:
        if quality is not None:
            raise ArgumentError("--quality is that of resized images, so it needs --short-side")
        return None
    if quality is None:
        quality = _DEFAULT_QUALITY
    quality = require_int("quality", quality, 1)
    if quality > 100:
        raise ArgumentError(f"quality must be at most 100, not {quality}")
    return Shrinker(require_int("short_side", short_side, 1), quality)


def _orientation_exif(jpeg: bytes) -> bytes:
    """Return EXIF data with only the JPEG's orientation. The rest can outweigh a small image."""
    orientation = read_orientation(jpeg)
    if orientation is None:
        return b""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()

"""Making JPEGs smaller, with loss, and with restart markers that let the loader decode a crop."""

from __future__ import annotations

import io
from typing import NamedTuple

from PIL import ExifTags, Image

from tfbridge.errors import ArgumentError, CorruptRecordError, require_int
from tfbridge.images.augment.drawing.sampling import by_short_side
from tfbridge.images.codecs.decode import decode_like_pillow
from tfbridge.images.codecs.jpeg_header import read_jpeg
from tfbridge.images.reencoding.restart_markers import DAMAGED, restart_intervals
from tfbridge.images.reencoding.source_pixels import orientation_of

OUTCOMES = RESIZED, SMALL, _ = "resized", "already_small", DAMAGED

_USUAL_QUALITY = 90
_GREY_UNIT, _COLOUR_UNIT = 8, 16  # Colour is stored at half the resolution.

Size = tuple[int, int]


class Shrunk(NamedTuple):
    """An image to store, with its height and width before and after if it was resized."""

    data: bytes
    outcome: str
    before: Size | None = None
    after: Size | None = None


class Shrinker(NamedTuple):
    """The short side and the JPEG quality that images get."""

    short_side: int
    quality: int

    def from_jpeg(self, data: bytes) -> Shrunk:
        """Return a JPEG resized, or as it is if it is small enough or does not decode."""
        try:
            image = jpeg_image(data)
        except CorruptRecordError:
            return Shrunk(data, DAMAGED)
        if min(image.size) <= self.short_side:
            return Shrunk(data, SMALL)
        return self.from_pixels(image, _turn(data))

    def from_pixels(self, image: Image.Image, exif: bytes = b"") -> Shrunk:
        """Return a grey or RGB image whose short side is too long as a smaller JPEG."""
        # The size that `Resize(short_side)` gives, so that this step finds nothing to do later.
        height, width = by_short_side(image.height, image.width, self.short_side, 0)
        interval = restart_intervals(width, _GREY_UNIT if image.mode == "L" else _COLOUR_UNIT)[0]
        smaller, file = image.resize((width, height), Image.Resampling.BICUBIC), io.BytesIO()
        smaller.info.clear()
        options = {"quality": self.quality, "optimize": True, "restart_marker_blocks": interval}
        smaller.save(file, "JPEG", subsampling=0 if image.mode == "L" else 2, exif=exif, **options)
        return Shrunk(file.getvalue(), RESIZED, (image.height, image.width), (height, width))


def jpeg_image(data: bytes) -> Image.Image:
    """Return a JPEG as a grey or RGB image. Unlike Pillow, it refuses a damaged one."""
    jpeg = read_jpeg(data)
    size = jpeg.width, jpeg.height
    image = Image.frombuffer("RGBX", size, decode_like_pillow(data), "raw", "RGBX", 0, 1)
    return image.convert("L" if jpeg.components == 1 else "RGB")


def shrinker_for(short_side: int | None, quality: int | None) -> Shrinker | None:
    """Return the `Shrinker` for a tool's two arguments, or None if it is to keep every pixel."""
    if short_side is None:
        if quality is not None:
            raise ArgumentError("--quality is that of resized images, so it needs --short-side")
        return None
    quality = _USUAL_QUALITY if quality is None else require_int("quality", quality, 1)
    if quality > 100:
        raise ArgumentError(f"quality must be at most 100, not {quality}")
    return Shrinker(require_int("short_side", short_side, 1), quality)


def _turn(jpeg: bytes) -> bytes:
    """Return EXIF data with only the JPEG's orientation. The rest can outweigh a small image."""
    if (orientation := orientation_of(jpeg)) is None:
        return b""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()

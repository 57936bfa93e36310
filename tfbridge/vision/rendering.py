"""Rendering views of encoded images, decoding as little of each as its format allows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tfbridge.arrays import Array, Bytes, Ints
from tfbridge.backends.interface import PixelFormat, Pixels, View
from tfbridge.errors import CorruptRecordError, RowError
from tfbridge.vision.decode import decode_with
from tfbridge.vision.jpeg import decode_piece, decode_top
from tfbridge.vision.jpeg_header import MAGIC, read_jpeg
from tfbridge.vision.pieces import Jpegs, scratch
from tfbridge.vision.views import areas_needed, cropped

ViewsOf = Callable[[slice, Ints], Ints]  # Of some rows, and their images' heights and widths.


def render_encoded(
    data: memoryview,
    spans: Ints,
    views_of: ViewsOf,
    form: PixelFormat,
    pixels: Pixels,
    images: Array,
) -> None:
    """Decode the image in each span of `data`, and render its view into that row of `images`.

    Ordinary JPEGs are planned together, so that each holds the GIL only for its two calls. A
    damaged image raises `RowError`.
    """
    jpegs, target = Jpegs(data, spans, pixels.cutter), scratch().pixels.data
    views = np.zeros((len(spans), len(View._fields)), np.int64)
    areas = views[:, :4]
    if pixels.cutter is not None:
        views = views_of(slice(None), np.where(jpegs.sizes, jpegs.sizes, form.side))
        areas = areas_needed(views, form.side)
    source, pieces = jpegs.cut(areas)
    views[:, :2] -= pieces[:, 2:4]
    for row, (start, end, _, _, height, width) in enumerate(pieces.tolist()):
        rgba = decode_piece(source[start:end], height, width, target) if end else None
        if rgba is None:
            try:
                rgba, views[row] = _carefully(data[slice(*spans[row])], row, views_of, form, pixels)
            except CorruptRecordError as error:
                raise RowError(row, error) from None
        pixels.render(rgba, views[row], form, images[row])


def require_whole(data: memoryview, spans: Ints, pixels: Pixels) -> None:
    """Raise `RowError` for an image whose data ends early, by rendering its last pixel."""

    def last_pixel(_: slice, sizes: Ints) -> Ints:
        return cropped(np.hstack([sizes - 1, np.ones_like(sizes)]), np.zeros(len(sizes), bool), 1)

    form = PixelFormat(1, False, "uint8", np.zeros(3, "f4"), np.ones(3, "f4"))
    render_encoded(data, spans, last_pixel, form, pixels, np.empty((len(spans), 1, 1, 3), "u1"))


def _carefully(
    encoded: memoryview, row: int, views_of: ViewsOf, form: PixelFormat, pixels: Pixels
) -> tuple[Bytes, Ints]:
    """Return the RGBA pixels and the view of an image of any format.

    This path has the last word on whether an image is damaged.
    """
    if encoded[:3] != MAGIC or pixels.decode is not None:
        rgba = decode_with(encoded, 4, "uint8", pixels)
        return rgba, views_of(slice(row, row + 1), np.array([rgba.shape[:2]]))[0]
    jpeg = read_jpeg(encoded)
    views = views_of(slice(row, row + 1), np.array([[jpeg.height, jpeg.width]]))
    return decode_top(jpeg, int(areas_needed(views, form.side)[0, 2]), scratch().pixels), views[0]

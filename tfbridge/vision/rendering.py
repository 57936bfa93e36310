"""Rendering views of encoded images, decoding as little of each as its format allows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

import numpy as np

from tfbridge.arrays import Array, Bytes, Ints
from tfbridge.backends.interface import PixelFormat, Pixels, View
from tfbridge.errors import CorruptRecordError, RowError
from tfbridge.vision.decode import as_rgba, decode_with
from tfbridge.vision.jpeg import decode_top, with_all_rows
from tfbridge.vision.jpeg_header import MAGIC, read_jpeg
from tfbridge.vision.ordinary_jpegs import OrdinaryJpegs
from tfbridge.vision.scratch import scratch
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

    Ordinary JPEGs are done together, in one call without the GIL. A damaged image raises
    `RowError`.
    """
    jpegs, is_done = OrdinaryJpegs(data, spans, pixels.jpegs), np.zeros(len(spans), bool)
    views, areas = (
        np.zeros((len(spans), len(View._fields)), np.int64),
        np.zeros((len(spans), 4), int),
    )
    if jpegs.sizes.any():
        views = views_of(slice(None), np.where(jpegs.sizes, jpegs.sizes, form.side))
        areas = areas_needed(views, form.side) * (jpegs.sizes[:, :1] > 0)
        views[:, :2] -= areas[:, :2]
        if pixels.render_jpegs is not None:
            is_done = pixels.render_jpegs(jpegs.data, spans, areas, views, form, images)
    for row in np.flatnonzero(~is_done).tolist():
        if (words := jpegs.decode(row, areas[row], True)) is not None:
            rgba, view = as_rgba(words, *areas[row, 2:] - areas[row, :2]), views[row]
        else:
            try:
                rgba, view = _carefully(data[slice(*spans[row])], row, views_of, form, pixels)
            except CorruptRecordError as error:
                raise RowError(row, error) from None
        pixels.render(rgba, view, form, images[row])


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
    is_jpeg = encoded[:3] == MAGIC
    if not is_jpeg or pixels.decode is not None:
        # A JPEG that was cut short may still hold all of its crop.
        with contextlib.suppress(CorruptRecordError) if is_jpeg else contextlib.nullcontext():
            rgba = decode_with(encoded, 4, "uint8", pixels)
            return rgba, views_of(slice(row, row + 1), np.array([rgba.shape[:2]]))[0]
    jpeg = read_jpeg(encoded)
    views = views_of(slice(row, row + 1), np.array([[jpeg.height, jpeg.width]]))
    rgba = decode_top(jpeg, int(areas_needed(views, form.side)[0, 2]), scratch().pixels)
    if pixels.decode is not None:  # TensorFlow resizes the whole crop, even rows that it skips.
        rgba = with_all_rows(rgba, jpeg)
    return rgba, views[0]

"""Rendering views of encoded images, decoding as little of each as its format allows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tfbridge.arrays import Array, Bytes, Ints
from tfbridge.errors import CorruptRecordError, RowError
from tfbridge.images.codecs.decode import as_rgba, decode_with
from tfbridge.images.codecs.jpeg import decode_jpeg, salvage_rows
from tfbridge.images.codecs.jpeg_header import MAGIC, read_jpeg
from tfbridge.images.codecs.ordinary_jpegs import OrdinaryJpegs
from tfbridge.images.imagenet.crops import areas_needed
from tfbridge.images.imagenet.protocols import CropSpec, ImageNetKernels, PixelFormat
from tfbridge.images.scratch import scratch

ChooseCrops = Callable[[slice, Ints], Ints]  # Of some rows, and their images' heights and widths.


def render_encoded(
    data: memoryview,
    spans: Ints,
    choose_crops: ChooseCrops,
    form: PixelFormat,
    pixels: ImageNetKernels,
    images: Array,
) -> None:
    """Decode the image in each span of `data`, and render its view into that row of `images`.

    Ordinary JPEGs are done together, in one call without the GIL. A damaged image raises
    `RowError`.
    """
    jpegs, is_done = OrdinaryJpegs(data, spans, pixels.jpegs), np.zeros(len(spans), bool)
    views, areas = (
        np.zeros((len(spans), len(CropSpec._fields)), np.int64),
        np.zeros((len(spans), 4), int),
    )
    if jpegs.sizes.any():
        views = choose_crops(slice(None), np.where(jpegs.sizes, jpegs.sizes, form.side))
        areas = areas_needed(views, form.side) * (jpegs.sizes[:, :1] > 0)
        views[:, :2] -= areas[:, :2]
        if pixels.render_jpegs is not None:
            is_done = pixels.render_jpegs(jpegs.data, spans, areas, views, form, images)
    for row in np.flatnonzero(~is_done).tolist():
        if (words := jpegs.decode(row, areas[row], True)) is not None:
            rgba, view = as_rgba(words, *areas[row, 2:] - areas[row, :2]), views[row]
        else:
            try:
                rgba, view = _decode_whole(
                    data[slice(*spans[row])], row, choose_crops, form.side, pixels
                )
            except CorruptRecordError as error:
                raise RowError(row, error) from None
        pixels.render(rgba, view, form, images[row])


def _decode_whole(
    encoded: memoryview, row: int, choose_crops: ChooseCrops, side: int, kernels: ImageNetKernels
) -> tuple[Bytes, Ints]:
    """Return the RGBA pixels and the crop of an image of any format.

    This path has the last word on whether an image is damaged.
    """
    is_jpeg = encoded[:3] == MAGIC
    try:
        if is_jpeg and kernels.decode is None:
            rgba = decode_jpeg(read_jpeg(encoded), 4, scratch().pixels)
        else:
            rgba = decode_with(encoded, 4, "uint8", kernels.decode)
        return rgba, choose_crops(slice(row, row + 1), np.array([rgba.shape[:2]]))[0]
    except CorruptRecordError:
        if not is_jpeg:
            raise
    jpeg = read_jpeg(encoded)  # It may have been cut short below its crop.
    crops = choose_crops(slice(row, row + 1), np.array([[jpeg.height, jpeg.width]]))
    bottom = int(areas_needed(crops, side)[0, 2])
    return salvage_rows(jpeg, bottom, is_fast=True), crops[0]

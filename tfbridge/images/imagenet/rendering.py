"""Decoding and cropping a batch of images for ImageNet, decoding as little of each as possible.

Of an ordinary JPEG, only the area that its crop needs is decoded, if the backend can do that. An
area is a top, left, bottom and right. A crop spec is a row of `CropSpec` fields.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tfbridge.arrays import Array, Bytes, Ints
from tfbridge.errors import CorruptRecordError, RowError
from tfbridge.host.counters import TRANSFORM, timed
from tfbridge.images.codecs.decode import as_rgba, decode_with
from tfbridge.images.codecs.jpeg import decode_jpeg, salvage_rows
from tfbridge.images.codecs.jpeg_header import MAGIC, read_jpeg
from tfbridge.images.codecs.ordinary_jpegs import OrdinaryJpegs
from tfbridge.images.imagenet.crops import CORNER, areas_needed, empty_specs
from tfbridge.images.imagenet.protocols import ImageNetKernels, PixelFormat
from tfbridge.images.scratch import scratch

# Takes some rows of the batch, and their images' heights and widths. Returns their crop specs.
ChooseCrops = Callable[[slice, Ints], Ints]


def render_encoded(
    data: memoryview,
    spans: Ints,
    choose_crops: ChooseCrops,
    pixel_format: PixelFormat,
    kernels: ImageNetKernels,
    images: Array,
) -> None:
    """Decode the image in each span of `data`, and render its crop into that row of `images`.

    Ordinary JPEGs are done together, in one call without the GIL. A damaged image raises
    `RowError`.
    """
    side = pixel_format.side
    jpegs = OrdinaryJpegs(data, spans, kernels.jpegs)
    is_done = np.zeros(len(spans), bool)
    specs = empty_specs(len(spans))
    areas = np.zeros((len(spans), 4), int)
    if jpegs.sizes.any():
        # The other images get a placeholder size here, and an empty area.
        specs = choose_crops(slice(None), np.where(jpegs.sizes, jpegs.sizes, side))
        is_ordinary = jpegs.sizes[:, :1] > 0
        areas = np.where(is_ordinary, areas_needed(specs, side), 0)
        specs[:, CORNER] -= areas[:, :2]  # Each crop is taken from its decoded area.
        if kernels.render_jpegs is not None:
            is_done = kernels.render_jpegs(jpegs.data, spans, areas, specs, pixel_format, images)

    for row in np.flatnonzero(~is_done).tolist():
        pixels = jpegs.decode(row, areas[row], is_fast=True)
        if pixels is not None:
            top, left, bottom, right = areas[row]
            rgba = as_rgba(pixels, bottom - top, right - left)
            spec = specs[row]
        else:
            start, end = spans[row]
            try:
                rgba, spec = _decode_whole(data[start:end], row, choose_crops, side, kernels)
            except CorruptRecordError as error:
                raise RowError(row, error) from None
        with timed(TRANSFORM):
            kernels.render(rgba, spec, pixel_format, images[row])


def _decode_whole(
    encoded: memoryview, row: int, choose_crops: ChooseCrops, side: int, kernels: ImageNetKernels
) -> tuple[Bytes, Ints]:
    """Return the RGBA pixels and the crop spec of an image of any format.

    Only this path reports an image as damaged. The others decline it.
    """
    is_jpeg = encoded[:3] == MAGIC
    rows = slice(row, row + 1)
    try:
        if is_jpeg and kernels.decode is None:
            rgba = decode_jpeg(read_jpeg(encoded), 4, scratch().pixels)
        else:
            rgba = decode_with(encoded, 4, "uint8", kernels.decode)
        specs = choose_crops(rows, np.array([rgba.shape[:2]]))
        return rgba, specs[0]
    except CorruptRecordError:
        if not is_jpeg:
            raise
    jpeg = read_jpeg(encoded)  # The damage may be below its crop.
    specs = choose_crops(rows, np.array([[jpeg.height, jpeg.width]]))
    _, _, bottom, _ = areas_needed(specs, side)[0].tolist()
    return salvage_rows(jpeg, bottom, is_fast=True), specs[0]

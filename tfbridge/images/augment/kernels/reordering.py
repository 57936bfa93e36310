"""The operations that only reorder: rows with columns, or the channels of each pixel."""

from __future__ import annotations

import numpy as np

from tfbridge.backends.numba.primitives.vectors import LANES, load, store
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import Image, result_size

_STRIP_ROWS = 16  # A cache line of the source's pixels.


def transpose(image: Image, row: Rows, out: Image) -> bool:
    """Exchange the rows and the columns."""
    height, width = result_size(row)
    for top in range(0, height, _STRIP_ROWS):
        for x in range(width):
            for y in range(top, min(top + _STRIP_ROWS, height)):
                out[np.uint64(y * width + x)] = image[np.uint64(x * height + y)]
    return True


def permute(image: Image, row: Rows, out: Image) -> bool:
    """Give each channel the levels of the one that its byte of the amount names."""
    height, width = result_size(row)
    sources = int(row[op.AMOUNT])
    red_shift = 8 * (sources & 0xFF)
    green_shift = 8 * ((sources >> 8) & 0xFF)
    blue_shift = 8 * (sources >> 16)
    for i in range(0, height * width, LANES):
        pixels = load(image, i)
        red = (pixels >> red_shift) & 0xFF
        green = (pixels >> green_shift) & 0xFF
        blue = (pixels >> blue_shift) & 0xFF
        store(out, i, red | (green << 8) | (blue << 16))
    return True

"""The operations that replace pixels or add them: padding and covering."""

from __future__ import annotations

import numpy as np

from tfbridge.backends.numba.jit import helper
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import Image, padding_source, result_size


@helper()
def _pad_with_colour(image: Image, row: Rows, out: Image) -> None:
    height, width = result_size(row)
    colour = np.int32(row[op.COLOUR])
    top = int(row[op.RECT_START])
    left = int(row[op.RECT_START + 1])
    source_width = int(row[op.RECT_SIZE + 1])
    filled = 0
    for y in range(int(row[op.RECT_SIZE])):
        start = (top + y) * width + left
        _fill(out[filled:start], colour)
        source = image[y * source_width :]
        target = out[start:]
        for x in range(source_width):
            target[x] = source[x]
        filled = start + source_width
    _fill(out[filled : height * width], colour)


@helper(inline=True)
def _fill(pixels: Image, colour: np.int32) -> None:
    for i in range(len(pixels)):
        pixels[i] = colour


def pad(image: Image, row: Rows, out: Image) -> bool:
    """Surround the image with a colour, or with copies of its own pixels."""
    mode = int(row[op.PAD_MODE])
    if mode == op.CONSTANT:
        _pad_with_colour(image, row, out)
        return True
    height, width = result_size(row)
    top = int(row[op.RECT_START])
    left = int(row[op.RECT_START + 1])
    source_height = int(row[op.RECT_SIZE])
    source_width = int(row[op.RECT_SIZE + 1])
    source_columns = np.empty(width, np.int64)
    for x in range(width):
        source_columns[x] = padding_source(x - left, source_width, mode)
    for y in range(height):
        row_start = padding_source(y - top, source_height, mode) * source_width
        for x in range(width):
            out[y * width + x] = image[row_start + source_columns[x]]
    return True


def cover(image: Image, row: Rows, out: Image) -> bool:
    """Fill a rectangle with one colour."""
    height, width = result_size(row)
    top = int(row[op.RECT_START])
    left = int(row[op.RECT_START + 1])
    for i in range(height * width):
        out[i] = image[i]
    for y in range(top, top + int(row[op.RECT_SIZE])):
        for x in range(left, left + int(row[op.RECT_SIZE + 1])):
            out[y * width + x] = int(row[op.COLOUR])
    return True

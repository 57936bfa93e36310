"""The operations that replace pixels or add them: padding and covering."""

from __future__ import annotations

import numpy as np

from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import Image, padding_source, result_size


def pad(image: Image, row: Rows, out: Image) -> bool:
    """Surround the image with a colour, or with copies of its own pixels."""
    height, width = result_size(row)
    mode = int(row[op.PAD_MODE])
    colour = int(row[op.COLOUR])
    top = int(row[op.RECT_START])
    left = int(row[op.RECT_START + 1])
    source_height = int(row[op.RECT_SIZE])
    source_width = int(row[op.RECT_SIZE + 1])
    source_columns = np.empty(width, np.int64)  # Negative where the colour goes.
    for x in range(width):
        if mode == op.CONSTANT and not 0 <= x - left < source_width:
            source_columns[x] = -1
        else:
            source_columns[x] = padding_source(x - left, source_width, mode)
    for y in range(height):
        is_colour_row = mode == op.CONSTANT and not 0 <= y - top < source_height
        row_start = padding_source(y - top, source_height, mode) * source_width
        for x in range(width):
            if is_colour_row or source_columns[x] < 0:
                pixel = colour
            else:
                pixel = image[row_start + source_columns[x]]
            out[y * width + x] = pixel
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

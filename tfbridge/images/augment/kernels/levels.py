"""The operations that map each level of a channel, from 0 to 255, to a new one."""

from __future__ import annotations

import numpy as np
from numpy import float32 as f32

from tfbridge.arrays import Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.vectors import LANES, load, store, where
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import Image, join, result_size, split

_ALL_BITS = -1
_EVERY_CHANNEL = 0x010101  # A byte times this is that byte in red, green and blue.


def threshold(image: Image, row: Rows, out: Image) -> bool:
    """Posterize, solarize, or add to the darker half of the levels.

    One loop does all three. It masks each level, adds to those below a limit, and may invert the
    others.
    """
    height, width = result_size(row)
    kind = row[op.KIND]
    amount = int(np.ceil(row[op.AMOUNT]))
    mask = _ALL_BITS
    if kind == op.POSTERIZE:
        num_bits = min(max(amount, 0), 8)
        mask = ((0xFF00 >> num_bits) & 0xFF) * _EVERY_CHANNEL
    added = 0
    if kind == op.SOLARIZE_ADD:
        added = amount
    if kind == op.SOLARIZE:
        limit = amount
        sign = -1
        offset = 255
    else:
        limit = 128
        sign = 1
        offset = 0
    for i in range(0, height * width, LANES):
        red, green, blue = split(load(image, i) & mask)
        red = where(red < limit, red + added, red * sign + offset)
        green = where(green < limit, green + added, green * sign + offset)
        blue = where(blue < limit, blue + added, blue * sign + offset)
        store(out, i, join(red, green, blue))
    return True


@helper()
def _fill_table(histogram: Ints, equalize: bool, on_tensor: bool, table: Image) -> None:
    """Write the new value of each level of one channel. With nothing to spread, it is unchanged."""
    lowest = 255
    highest = 0
    total = 0
    for level in range(256):
        total += histogram[level]
        table[level] = level
        if histogram[level]:
            lowest = min(lowest, level)
            highest = level
    pixels_per_level = (total - histogram[highest]) // 255
    if highest <= lowest or (equalize and not pixels_per_level):
        return
    scale = 255.0 / (highest - lowest)
    num_darker = 0
    for level in range(256):
        if equalize:
            new_level = (num_darker + pixels_per_level // 2) // pixels_per_level
            num_darker += histogram[level]
        elif on_tensor:
            new_level = int(f32(level - lowest) / (f32(highest - lowest) * f32(1 / 255)))
        else:
            new_level = int(level * scale + -lowest * scale)
        table[level] = min(max(new_level, 0), 255)


def spread_histogram(image: Image, row: Rows, out: Image) -> bool:
    """Spread each channel over all levels: evenly for `EQUALIZE`, linearly for `AUTOCONTRAST`."""
    height, width = result_size(row)
    histograms = np.zeros((3, 256), np.int64)
    tables = np.empty((3, 256), np.int32)
    for i in range(height * width):
        for channel in range(3):
            histograms[channel, (image[i] >> (8 * channel)) & 0xFF] += 1
    for channel in range(3):
        equalize = row[op.KIND] == op.EQUALIZE
        on_tensor = row[op.ON_TENSOR] > 0
        _fill_table(histograms[channel], equalize, on_tensor, tables[channel])
    for i in range(height * width):
        red = image[i] & 0xFF
        green = (image[i] >> 8) & 0xFF
        blue = (image[i] >> 16) & 0xFF
        out[i] = tables[0, red] | (tables[1, green] << 8) | (tables[2, blue] << 16)
    return True

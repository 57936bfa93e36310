"""The operations that give each level of a channel a new one."""

from __future__ import annotations

import numpy as np
from numpy import float32 as f32

from tfbridge.arrays import Ints
from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.vectors import LANES, load, store, where
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import Image, joined, size_of, split


def threshold(image: Image, row: Rows, out: Image) -> bool:
    """Posterize, solarize, or add to the darker half of the levels."""
    (height, width), kind, amount = size_of(row), row[op.KIND], int(np.ceil(row[op.AMOUNT]))
    kept = (0xFF00 >> min(max(amount, 0), 8) & 0xFF) * 0x010101 if kind == op.POSTERIZE else -1
    limit = amount if kind == op.SOLARIZE else 128
    added = amount if kind == op.SOLARIZE_ADD else 0
    sign, offset = (-1, 255) if kind == op.SOLARIZE else (1, 0)
    for at in range(0, height * width, LANES):
        red, green, blue = split(load(image, at) & kept)
        red = where(red < limit, red + added, red * sign + offset)
        green = where(green < limit, green + added, green * sign + offset)
        store(out, at, joined(red, green, where(blue < limit, blue + added, blue * sign + offset)))
    return True


@helper()
def _stretch(counts: Ints, is_equalizing: bool, on_tensor: bool, table: Image) -> None:
    low, high, total = 255, 0, 0
    for level in range(256):
        table[level], total = level, total + counts[level]
        if counts[level]:
            low, high = min(low, level), level
    step, below = (total - counts[high]) // 255, 0
    if high <= low or (is_equalizing and not step):
        return
    scale = 255.0 / (high - low)
    for level in range(256):
        if is_equalizing:
            new, below = (below + step // 2) // step, below + counts[level]
        elif on_tensor:
            new = int(f32(level - low) / (f32(high - low) * f32(1 / 255)))
        else:
            new = int(level * scale + -low * scale)
        table[level] = min(max(new, 0), 255)


def stretch(image: Image, row: Rows, out: Image) -> bool:
    """Spread each channel over all levels: evenly to equalize, or else in proportion."""
    height, width = size_of(row)
    counts, tables = np.zeros((3, 256), np.int64), np.empty((3, 256), np.int32)
    for at in range(height * width):
        for channel in range(3):
            counts[channel, image[at] >> 8 * channel & 0xFF] += 1
    for channel in range(3):
        is_equalizing, on_tensor = row[op.KIND] == op.EQUALIZE, row[op.ON_TENSOR] > 0
        _stretch(counts[channel], is_equalizing, on_tensor, tables[channel])
    for at in range(height * width):
        red, green, blue = image[at] & 0xFF, image[at] >> 8 & 0xFF, image[at] >> 16 & 0xFF
        out[at] = tables[0, red] | tables[1, green] << 8 | tables[2, blue] << 16
    return True

"""TensorFlow's `stateless_sample_distorted_bounding_box`, seed for seed, with ImageNet's settings.

The same source runs as plain Python and under Numba. Every cast is deliberate: TensorFlow rounds
to float32 after each operation, and NumPy 1, NumPy 2 and Numba promote mixed types differently.
"""

from __future__ import annotations

import numpy as np
from numpy import float32 as f32
from numpy import uint64 as u64
from numpy.typing import NDArray

from tfbridge.arrays import Floats, Ints, UInts
from tfbridge.images.philox import HALF, LOW, words

_MIN_COVERED = f32(0.1)
_MIN_RATIO, _MAX_RATIO = f32(0.75), f32(1.33)  # Not 4/3.
_MIN_AREA = f32(0.05)
_ATTEMPTS = 100
_EPSILON = float(f32(1e-7))

# A stream is an array: the key, the counter's upper half, the words drawn, the current block.
Philox = UInts
_DRAWN, _BLOCK = 4, 5


def _word(stream: Philox) -> int:
    drawn = int(stream[_DRAWN])
    if drawn % 4 == 0:
        block = words(u64(drawn // 4), u64(0), stream[2], stream[3], stream[0], stream[1])
        for i in range(4):
            stream[_BLOCK + i] = block[i]
    stream[_DRAWN] = drawn + 1
    return int(np.int64(stream[_BLOCK + drawn % 4]))


def _below(stream: Philox, limit: int) -> int:
    word = _word(stream)
    if limit & (limit - 1):
        while word < 0xFFFFFFFF % limit + 1:
            word = _word(stream)
    return word % limit


def _width_for(height: int, ratio: f32) -> int:
    return int(np.rint(f32(height) * ratio))


def _attempt(stream: Philox, height: int, width: int) -> tuple[int, int, int, int]:
    """Return a random crop's top, left, height and width, which are all 0 on failure."""
    ratio = f32(_word(stream) & 0x7FFFFF) / f32(1 << 23) * (_MAX_RATIO - _MIN_RATIO) + _MIN_RATIO
    min_area, max_area = _MIN_AREA * f32(width) * f32(height), f32(width) * f32(height)
    h = int(np.rint(np.sqrt(min_area / ratio)))
    max_h = int(np.rint(np.sqrt(max_area / ratio)))
    if _width_for(max_h, ratio) > width:
        max_h = int((width + 0.5 - _EPSILON) / np.float64(ratio))  # TensorFlow's one double.
        if _width_for(max_h, ratio) > width:
            max_h -= 1
    max_h = min(max_h, height)
    h = min(h, max_h)
    if h < max_h:
        h += _below(stream, max_h - h + 1)
    if f32(_width_for(h, ratio) * h) < min_area:
        h += 1
    if f32(_width_for(h, ratio) * h) > max_area:
        h -= 1
    w = _width_for(h, ratio)
    if not (min_area <= f32(w * h) <= max_area and 0 < w <= width and 0 < h <= height):
        return 0, 0, 0, 0
    # One short of the full range, as in TensorFlow: a smaller crop never has the last row.
    top = _below(stream, height - h) if h < height else 0
    left = _below(stream, width - w) if w < width else 0
    return top, left, h, w


def _covers(crop: tuple[int, int, int, int], y0: int, x0: int, y1: int, x1: int) -> bool:
    top, left, h, w = crop
    area = (y1 - y0) * (x1 - x0)
    shared = max(min(top + h, y1) - max(top, y0), 0) * max(min(left + w, x1) - max(left, x0), 0)
    return area >= 1 and bool(f32(shared) / f32(area) >= _MIN_COVERED)


def _sample_crop(
    height: int, width: int, boxes: Floats, seeds: NDArray[u64], stream: Philox
) -> tuple[int, int, int, int]:
    """Return the top, left, height and width of a crop that covers a tenth of some box.

    `boxes` has rows of (ymin, xmin, ymax, xmax) in [0, 1]; with none, the image is the box.
    `seeds` is TensorFlow's pair. If every attempt fails, the crop is the whole image.
    """
    stream[_DRAWN] = 0
    s0, s1 = seeds[0], seeds[1]
    scrambled = words(s0 & LOW, s0 >> HALF, s1 & LOW, s1 >> HALF, u64(0x3EC8F720), u64(0x2461E29))
    for i in range(4):
        stream[i] = scrambled[i]
    rows, columns = f32(height), f32(width)
    for _ in range(_ATTEMPTS):
        crop = _attempt(stream, height, width)
        if crop[2] == 0:
            continue
        if len(boxes) == 0 and _covers(crop, 0, 0, height, width):
            return crop
        for i in range(len(boxes)):
            y0, y1 = int(boxes[i, 0] * rows), int(boxes[i, 2] * rows)
            x0, x1 = int(boxes[i, 1] * columns), int(boxes[i, 3] * columns)
            if _covers(crop, y0, x0, y1, x1):
                return crop
    return 0, 0, height, width


def sample_crops(sizes: Ints, boxes: Floats, cuts: Ints, seeds: NDArray[u64]) -> Ints:
    """Return a random crop (top, left, height, width) for each height and width in `sizes`.

    Row i has the boxes from `cuts[i]` to `cuts[i + 1]`, and the pair of seeds `seeds[i]`.
    """
    crops, stream = np.empty((len(sizes), 4), np.int64), np.empty(_BLOCK + 4, u64)
    for row in range(len(sizes)):
        own = boxes[cuts[row] : cuts[row + 1]]
        crop = _sample_crop(int(sizes[row, 0]), int(sizes[row, 1]), own, seeds[row], stream)
        crops[row, 0], crops[row, 1], crops[row, 2], crops[row, 3] = crop
    return crops

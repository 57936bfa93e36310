"""TensorFlow's `stateless_sample_distorted_bounding_box`, seed for seed, with ImageNet's settings.

The same source runs as plain Python and under Numba. Every cast is deliberate: TensorFlow rounds
to float32 after each operation, and NumPy 1, NumPy 2 and Numba promote mixed types differently.
"""

from __future__ import annotations

import numpy as np
from numpy import float32 as f32
from numpy import uint64 as u64

from tfbridge.arrays import Floats, Ints, UInts
from tfbridge.images.philox import LOW_MASK, WORD_BITS, random_words

_MIN_COVERED = f32(0.1)
_MIN_RATIO = f32(0.75)
_MAX_RATIO = f32(1.33)  # Not 4/3.
_MIN_AREA = f32(0.05)
_MAX_ATTEMPTS = 100
_EPSILON = float(f32(1e-7))
_FRACTION_BITS = 23  # Those of a float32.
_FRACTION_MASK = (1 << _FRACTION_BITS) - 1

# The Philox key with which TensorFlow turns a pair of seeds into a generator's key and counter.
_SEEDING_KEY_0 = u64(0x3EC8F720)
_SEEDING_KEY_1 = u64(0x2461E29)
# A generator is an array: the Philox key, the counter's upper half, the number of words drawn, and
# the current block of four words.
_KEY_0, _KEY_1, _COUNTER_2, _COUNTER_3, _NUM_DRAWN, _BLOCK = range(6)
_GENERATOR_SIZE = _BLOCK + 4

_YMIN, _XMIN, _YMAX, _XMAX = range(4)  # The columns of a box.
_Crop = tuple[int, int, int, int]  # The top, left, height and width.


def _draw_word(generator: UInts) -> int:
    """Return the generator's next 32 random bits."""
    num_drawn = int(generator[_NUM_DRAWN])
    if num_drawn % 4 == 0:
        block = random_words(
            u64(num_drawn // 4),
            u64(0),
            generator[_COUNTER_2],
            generator[_COUNTER_3],
            generator[_KEY_0],
            generator[_KEY_1],
        )
        for i in range(4):
            generator[_BLOCK + i] = block[i]
    generator[_NUM_DRAWN] = num_drawn + 1
    return int(np.int64(generator[_BLOCK + num_drawn % 4]))


def _draw_below(generator: UInts, limit: int) -> int:
    """Return a uniform integer from 0 to `limit` - 1."""
    word = _draw_word(generator)
    if limit & (limit - 1):  # Unless it is a power of two, reject the words that would bias it.
        while word < 0xFFFFFFFF % limit + 1:
            word = _draw_word(generator)
    return word % limit


def _width_for(height: int, ratio: f32) -> int:
    return int(np.rint(f32(height) * ratio))


def _draw_crop(generator: UInts, image_height: int, image_width: int) -> _Crop:
    """Return a crop with a random aspect ratio, size and position, or zeros if none fits."""
    fraction = f32(_draw_word(generator) & _FRACTION_MASK) / f32(1 << _FRACTION_BITS)
    ratio = fraction * (_MAX_RATIO - _MIN_RATIO) + _MIN_RATIO
    min_area = _MIN_AREA * f32(image_width) * f32(image_height)
    max_area = f32(image_width) * f32(image_height)

    # Draw the height from those that give an allowed area, and fit in the image.
    height = int(np.rint(np.sqrt(min_area / ratio)))
    max_height = int(np.rint(np.sqrt(max_area / ratio)))
    if _width_for(max_height, ratio) > image_width:
        # This is the one step that TensorFlow computes in float64.
        max_height = int((image_width + 0.5 - _EPSILON) / np.float64(ratio))
        if _width_for(max_height, ratio) > image_width:
            max_height -= 1
    max_height = min(max_height, image_height)
    height = min(height, max_height)
    if height < max_height:
        height += _draw_below(generator, max_height - height + 1)

    # Rounding may have taken the area just out of range.
    if f32(_width_for(height, ratio) * height) < min_area:
        height += 1
    if f32(_width_for(height, ratio) * height) > max_area:
        height -= 1
    width = _width_for(height, ratio)
    if not (
        min_area <= f32(width * height) <= max_area
        and 0 < width <= image_width
        and 0 < height <= image_height
    ):
        return 0, 0, 0, 0
    # One short of the full range, as in TensorFlow: a smaller crop never has the last row.
    top = _draw_below(generator, image_height - height) if height < image_height else 0
    left = _draw_below(generator, image_width - width) if width < image_width else 0
    return top, left, height, width


def _covers_box(crop: _Crop, ymin: int, xmin: int, ymax: int, xmax: int) -> bool:
    """Return whether a crop covers enough of a box, which is given in pixels."""
    top, left, height, width = crop
    box_area = (ymax - ymin) * (xmax - xmin)
    shared_height = max(min(top + height, ymax) - max(top, ymin), 0)
    shared_width = max(min(left + width, xmax) - max(left, xmin), 0)
    shared_area = shared_height * shared_width
    return box_area >= 1 and bool(f32(shared_area) / f32(box_area) >= _MIN_COVERED)


def _sample_crop(height: int, width: int, boxes: Floats, seeds: UInts, generator: UInts) -> _Crop:
    """Return a crop that covers a tenth of some box, or the whole image if every attempt fails.

    `boxes` has rows of (ymin, xmin, ymax, xmax) in [0, 1]; with none, the image is the box.
    `seeds` is TensorFlow's pair, with which `generator` is seeded here.
    """
    generator[_NUM_DRAWN] = 0
    seed0 = seeds[0]
    seed1 = seeds[1]
    key_and_counter = random_words(
        seed0 & LOW_MASK,
        seed0 >> WORD_BITS,
        seed1 & LOW_MASK,
        seed1 >> WORD_BITS,
        _SEEDING_KEY_0,
        _SEEDING_KEY_1,
    )
    for i in range(4):
        generator[i] = key_and_counter[i]
    y_scale = f32(height)
    x_scale = f32(width)
    for _ in range(_MAX_ATTEMPTS):
        crop = _draw_crop(generator, height, width)
        crop_height = crop[2]
        if crop_height == 0:
            continue
        if len(boxes) == 0 and _covers_box(crop, 0, 0, height, width):
            return crop
        for i in range(len(boxes)):
            ymin = int(boxes[i, _YMIN] * y_scale)
            ymax = int(boxes[i, _YMAX] * y_scale)
            xmin = int(boxes[i, _XMIN] * x_scale)
            xmax = int(boxes[i, _XMAX] * x_scale)
            if _covers_box(crop, ymin, xmin, ymax, xmax):
                return crop
    return 0, 0, height, width


def sample_crops(sizes: Ints, boxes: Floats, box_bounds: Ints, seeds: UInts) -> Ints:
    """Return a random crop (top, left, height, width) for each height and width in `sizes`.

    Row i has the boxes from `box_bounds[i]` to `box_bounds[i + 1]`, and the pair `seeds[i]`.
    """
    crops = np.empty((len(sizes), 4), np.int64)
    generator = np.empty(_GENERATOR_SIZE, u64)
    for row in range(len(sizes)):
        row_boxes = boxes[box_bounds[row] : box_bounds[row + 1]]
        height = int(sizes[row, 0])
        width = int(sizes[row, 1])
        crop = _sample_crop(height, width, row_boxes, seeds[row], generator)
        crops[row, 0], crops[row, 1], crops[row, 2], crops[row, 3] = crop
    return crops

"""The random choices of torchvision's and timm's transforms, with the same distributions.

The same source runs as plain Python and under Numba. Saved states rely on every draw staying as it
is, and on their order. `arguments` are those of an instruction, as `code` lists them.
"""

from __future__ import annotations

import math

import numpy as np
from numpy import float32 as f32
from numpy import uint64 as u64

from tfbridge.arrays import UInts
from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.philox import LOW_MASK, WORD_BITS, random_words

# The state of a generator: a record's seed, the number of its view, and the count of draws so far.
RandomState = UInts
SEED, VIEW, NUM_DRAWS = range(3)

_ATTEMPTS = 10  # To find a box that fits, as both libraries make.


def random(state: RandomState) -> float:
    """Draw a number that is at least 0 and below 1."""
    seed = state[SEED]
    high, low, _, _ = random_words(
        state[NUM_DRAWS], state[VIEW], u64(0), u64(0), seed & LOW_MASK, seed >> WORD_BITS
    )
    state[NUM_DRAWS] += u64(1)
    top_53_bits = (high << u64(21)) | (low >> u64(11))
    return float(top_53_bits) / 2.0**53


def uniform(state: RandomState, low: float, high: float) -> float:
    """Draw a number between the bounds. If they are equal, no random number is used."""
    if low == high:
        return low
    return low + (high - low) * random(state)


def _random32(state: RandomState) -> f32:
    """Draw as `torch.rand` does, with 24 bits, so that the float32 stays below 1."""
    return f32(math.floor(random(state) * 2.0**24) / 2.0**24)


def uniform32(state: RandomState, low: float, high: float) -> f32:
    """Draw a number between the bounds, in float32. Sizes are rounded down from such numbers."""
    return f32(low) + f32(high - low) * _random32(state)


def offset_below(state: RandomState, length: int) -> int:
    """Draw an integer from 0 that is below `length`, or 0 if that is 0."""
    return int(f32(length) * _random32(state))


def log_uniform(state: RandomState, low: float, high: float) -> float:
    """Draw a number between the bounds, whose logarithm is uniform."""
    return math.exp(uniform(state, math.log(low), math.log(high)))


def integer_up_to(state: RandomState, maximum: int) -> int:
    """Draw an integer from 0 to `maximum`, both included."""
    return int(random(state) * (maximum + 1))


def normal(state: RandomState) -> float:
    """Draw from the standard normal distribution, by the Box-Muller transform."""
    radius = math.sqrt(-2 * math.log(1 - random(state)))
    return radius * math.cos(2 * math.pi * random(state))


def round_half_even(value: float) -> int:
    """Round to an integer as Python does."""
    return int(np.rint(value))


def choose_option(state: RandomState, options: Rows, excluded: int) -> int:
    """Draw the index of an `OPTION` instruction by weight, but none whose bit is in `excluded`."""
    total = 0.0
    for index in range(len(options)):
        # With nothing excluded there may be more options than bits, so 0 is never shifted.
        if not (excluded and (excluded >> index) & 1):
            total += options[index, code.OPTION_WEIGHT]
    remaining = total * random(state)
    chosen = 0
    for index in range(len(options)):
        weight = options[index, code.OPTION_WEIGHT]
        if remaining >= 0 and weight > 0 and not (excluded and (excluded >> index) & 1):
            chosen = index
            remaining -= weight
    return chosen


def crop_box(
    state: RandomState, height: int, width: int, arguments: Rows
) -> tuple[int, int, int, int]:
    """Draw the top, left, height and width of a random resized crop."""
    min_share = arguments[0]
    max_share = arguments[1]
    min_ratio = arguments[2]
    max_ratio = arguments[3]
    for _ in range(_ATTEMPTS):
        area = height * width * uniform(state, min_share, max_share)
        ratio = log_uniform(state, min_ratio, max_ratio)
        box_height = round_half_even(math.sqrt(area / ratio))
        box_width = round_half_even(math.sqrt(area * ratio))
        if 0 < box_height <= height and 0 < box_width <= width:
            top = integer_up_to(state, height - box_height)
            left = integer_up_to(state, width - box_width)
            return top, left, box_height, box_width

    # Fall back to the largest central box of an allowed ratio. The bounds may be in either order.
    narrowest = min(min_ratio, max_ratio)
    widest = max(min_ratio, max_ratio)
    box_height = height
    box_width = width
    if width / height < narrowest:
        box_height = max(round_half_even(width / narrowest), 1)
    elif width / height > widest:
        box_width = max(round_half_even(height * widest), 1)
    return (height - box_height) // 2, (width - box_width) // 2, box_height, box_width


def erase_box(
    state: RandomState, height: int, width: int, arguments: Rows, num_boxes: int
) -> tuple[int, int, int, int]:
    """Draw the top, left, height and width of a box to erase. It is empty if no attempt fits."""
    min_share = arguments[0]
    max_share = arguments[1]
    min_ratio = arguments[2]
    max_ratio = arguments[3]
    for _ in range(_ATTEMPTS):
        area = height * width * uniform(state, min_share, max_share) / num_boxes
        ratio = log_uniform(state, min_ratio, max_ratio)
        box_height = round_half_even(math.sqrt(area * ratio))
        box_width = round_half_even(math.sqrt(area / ratio))
        if box_height < height and box_width < width:
            top = integer_up_to(state, height - box_height)
            left = integer_up_to(state, width - box_width)
            return top, left, box_height, box_width
    return 0, 0, 0, 0


def size_for_short_side(height: int, width: int, short_side: int, max_size: int) -> tuple[int, int]:
    """Return the size that torchvision's `Resize` gives for one side. 0 stands for None."""
    short = min(height, width)
    long = max(height, width)
    if short_side:
        long = int(short_side * long / short)
        short = short_side
    if max_size and (long > max_size or not short_side):
        short = int(max_size * short / long)
        long = max_size
    if width <= height:
        return long, short
    return short, long


def scaled_for_short_side(
    height: int, width: int, short_side: int, max_size: int
) -> tuple[int, int]:
    """Return the size that `RandomShortestSize` gives for one side. 0 stands for None."""
    factor = short_side / min(height, width)
    if max_size:
        factor = min(factor, max_size / max(height, width))
    return int(height * factor), int(width * factor)


def jittered_size(state: RandomState, height: int, width: int, arguments: Rows) -> tuple[int, int]:
    """Draw the size that `ScaleJitter` gives."""
    fitting = min(arguments[0] / height, arguments[1] / width)
    factor = f32(fitting) * uniform32(state, arguments[2], arguments[3])
    return int(f32(height) * factor), int(f32(width) * factor)


def size_keeping_ratio(
    state: RandomState, height: int, width: int, arguments: Rows
) -> tuple[int, int]:
    """Draw the size that timm's `ResizeKeepRatio` gives."""
    target_height = arguments[0]
    target_width = arguments[1]
    longest = arguments[2]
    scale_probability = arguments[3]
    min_scale = arguments[4]
    max_scale = arguments[5]
    scales_area = arguments[6]
    aspect_probability = arguments[7]
    min_aspect = arguments[8]
    max_aspect = arguments[9]
    min_side = int(arguments[10])

    height_ratio = height / target_height
    width_ratio = width / target_width
    larger_ratio = max(height_ratio, width_ratio)
    smaller_ratio = min(height_ratio, width_ratio)
    ratio = larger_ratio * longest + smaller_ratio * (1.0 - longest)
    scale = 1.0
    if random(state) < scale_probability:
        scale = uniform(state, min_scale, max_scale)
        if scales_area:
            scale = 1.0 / math.sqrt(scale)
    widening = 1.0
    if random(state) < aspect_probability:
        widening = math.sqrt(log_uniform(state, min_aspect, max_aspect))
    new_height = round_half_even(height * (scale / widening) / ratio)
    new_width = round_half_even(width * (scale * widening) / ratio)
    return max(new_height, min_side), max(new_width, min_side)

"""The random choices of torchvision's and timm's transforms, with their distributions.

The same source runs as plain Python and under Numba. Saved states rely on every draw staying as it
is, and on their order.
"""

from __future__ import annotations

import math

import numpy as np
from numpy import uint64 as u64

from tfbridge.arrays import UInts
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.philox import HALF, LOW, words

Stream = UInts  # A record's seed, the number of its view, and the count of draws so far.

_ATTEMPTS = 10


def fraction(stream: Stream) -> float:
    """Draw a number from 0 up to 1."""
    seed = stream[0]
    high, low, _, _ = words(stream[2], stream[1], u64(0), u64(0), seed & LOW, seed >> HALF)
    stream[2] += u64(1)
    return float(high << u64(21) | low >> u64(11)) / 2.0**53


def uniform(stream: Stream, low: float, high: float) -> float:
    return low if low == high else low + (high - low) * fraction(stream)


def log_uniform(stream: Stream, low: float, high: float) -> float:
    return math.exp(uniform(stream, math.log(low), math.log(high)))


def up_to(stream: Stream, most: int) -> int:
    """Draw an integer from 0 to `most`, both included."""
    return int(fraction(stream) * (most + 1))


def normal(stream: Stream) -> float:
    radius = math.sqrt(-2 * math.log(1 - fraction(stream)))
    return radius * math.cos(2 * math.pi * fraction(stream))


def rounded(value: float) -> int:
    """Round as Python does: a half goes to the even side."""
    return int(np.rint(value))


def option(stream: Stream, options: Rows, taken: int) -> int:
    """Draw one of some `OPTION` rows by weight, but none whose bit is set in `taken`."""
    total, chosen = 0.0, 0
    for number in range(len(options)):
        total += 0.0 if taken and taken >> number & 1 else options[number, 1]
    left = total * fraction(stream)
    for number in range(len(options)):
        if left >= 0 and options[number, 1] > 0 and not (taken and taken >> number & 1):
            chosen, left = number, left - options[number, 1]
    return chosen


def box(stream: Stream, height: int, width: int, bounds: Rows) -> tuple[int, int, int, int]:
    """Draw the top, left, height and width of a random resized crop."""
    least, most = bounds[2], bounds[3]
    for _ in range(_ATTEMPTS):
        area = height * width * uniform(stream, bounds[0], bounds[1])
        ratio = log_uniform(stream, least, most)
        h, w = rounded(math.sqrt(area / ratio)), rounded(math.sqrt(area * ratio))
        if 0 < h <= height and 0 < w <= width:
            return up_to(stream, height - h), up_to(stream, width - w), h, w
    least, most, h, w = min(least, most), max(least, most), height, width
    if width / height < least:
        h = max(rounded(width / least), 1)
    elif width / height > most:
        w = max(rounded(height * most), 1)
    return (height - h) // 2, (width - w) // 2, h, w


def patch(
    stream: Stream, height: int, width: int, bounds: Rows, count: int
) -> tuple[int, int, int, int]:
    """Draw one of `count` rectangles to erase. It is empty if none that was tried fits."""
    for _ in range(_ATTEMPTS):
        area = height * width * uniform(stream, bounds[0], bounds[1]) / count
        ratio = log_uniform(stream, bounds[2], bounds[3])
        h, w = rounded(math.sqrt(area * ratio)), rounded(math.sqrt(area / ratio))
        if h < height and w < width:
            return up_to(stream, height - h), up_to(stream, width - w), h, w
    return 0, 0, 0, 0


def by_short_side(height: int, width: int, side: int, most: int) -> tuple[int, int]:
    """Return the size that torchvision's `Resize` gives for one number, or for `max_size` alone."""
    short, long = min(height, width), max(height, width)
    if side:
        short, long = side, int(side * long / short)
    if most and (long > most or not side):
        short, long = int(most * short / long), most
    return (long, short) if width <= height else (short, long)


def fitted(stream: Stream, height: int, width: int, arguments: Rows) -> tuple[int, int]:
    """Draw the size that timm's `ResizeKeepRatio` gives."""
    down, across, longest = height / arguments[0], width / arguments[1], arguments[2]
    ratio = max(down, across) * longest + min(down, across) * (1.0 - longest)
    scale = stretch = 1.0
    if fraction(stream) < arguments[3]:
        scale = uniform(stream, arguments[4], arguments[5])
        scale = 1.0 / math.sqrt(scale) if arguments[6] else scale
    if fraction(stream) < arguments[7]:
        stretch = math.sqrt(log_uniform(stream, arguments[8], arguments[9]))
    return rounded(height * (scale / stretch) / ratio), rounded(width * (scale * stretch) / ratio)

"""The weights of TensorFlow's antialiased resizing, and that resizing in NumPy.

Each axis is resized in turn. An output value is a weighted sum of consecutive source values, its
taps. All arithmetic is in float32 and in TensorFlow's order, so that the results are equal.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from tfbridge.arrays import Array, Floats, Ints

_RADIUS_OF_METHOD = {"lanczos3": 3, "bilinear": 1}
_NEARLY_ZERO = f32(1e-3)


class Taps(NamedTuple):
    """For each output of an axis, its first source and the weights of the sources from there."""

    firsts: Ints
    weights: Floats


@functools.lru_cache(256)
def compute_taps(size: int, new_size: int, method: str = "lanczos3") -> Taps:
    """Return the taps that take an axis of `size` to `new_size`."""
    step = f32(1) / (f32(new_size) / f32(size))
    filter_scale = max(step, f32(1))  # Shrinking widens the filter, which is what antialiases.
    radius = f32(_RADIUS_OF_METHOD[method]) * filter_scale
    centres = (np.arange(new_size, dtype=f32) + f32(0.5)) * step
    firsts = np.ceil(centres - radius - f32(0.5)).clip(0, size - 1).astype(np.int64)
    lasts = np.floor(centres + radius - f32(0.5)).clip(0, size - 1).astype(np.int64)
    num_taps = int((lasts - firsts).max()) + 1
    # Every output has as many taps, so those near the end start earlier, with weights of 0.
    sources = np.minimum(firsts, size - num_taps)[:, None] + np.arange(num_taps)
    offsets = sources.astype(f32) + f32(0.5) - centres[:, None]
    distances = np.abs(offsets * (f32(1) / filter_scale))
    weights = _lanczos3(distances) if method == "lanczos3" else _triangle(distances)
    is_in_reach = (firsts[:, None] <= sources) & (sources <= lasts[:, None])
    weights *= is_in_reach
    totals = weights.cumsum(axis=1)[:, -1:]  # Unlike `sum`, it adds from left to right.
    return Taps(sources[:, 0].copy(), weights * (f32(1) / totals))


def _lanczos3(distances: Floats) -> Floats:
    pi = f32(np.pi)
    x = np.maximum(distances, _NEARLY_ZERO)  # It avoids dividing by 0.
    weights = f32(3) * np.sin(pi * x) * np.sin(pi * x / f32(3)) / (pi * pi * x * x)
    weights = np.where(distances <= _NEARLY_ZERO, f32(1), weights)
    return np.where(distances > 3, f32(0), weights)


def _triangle(distances: Floats) -> Floats:
    weights: Floats = np.maximum(f32(1) - distances, f32(0))
    return weights


def resize_array(image: Array, size: tuple[int, int], method: str) -> Array:
    """Resize the first two axes of an image of any dtype. Integers are rounded once, at the end."""
    values = image.astype(f32)
    for new_length in size:  # Resize the first axis, and then swap it with the second.
        firsts, weights = compute_taps(len(values), new_length, method)
        other_axes = [1] * (values.ndim - 1)
        weights = weights.reshape(*weights.shape, *other_axes)
        total = values[firsts] * weights[:, 0]
        for tap in range(1, weights.shape[1]):
            total += values[firsts + tap] * weights[:, tap]
        values = np.ascontiguousarray(total.swapaxes(0, 1))
    if image.dtype.kind in "iu":
        limits = np.iinfo(image.dtype)
        return np.rint(values, dtype="f8").clip(limits.min, limits.max).astype(image.dtype)
    return values.astype(image.dtype)

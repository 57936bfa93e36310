"""The weights of TensorFlow's antialiased resizing, and that resizing in NumPy."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from numpy import float32 as f32

from tfbridge.arrays import Array, Floats, Ints

_RADIUS = {"lanczos3": 3, "bilinear": 1}


class Taps(NamedTuple):
    """For each output of an axis, its first source and the weights of the sources from there."""

    firsts: Ints
    weights: Floats


@functools.lru_cache(256)
def taps(size: int, resized: int, method: str = "lanczos3") -> Taps:
    """The taps that take an axis of `size` to `resized`, in TensorFlow's float32 arithmetic."""
    step = f32(1) / (f32(resized) / f32(size))
    stretch = max(step, f32(1))
    reach = f32(_RADIUS[method]) * stretch
    centres = (np.arange(resized, dtype=f32) + f32(0.5)) * step
    firsts = np.ceil(centres - reach - f32(0.5)).clip(0, size - 1).astype(np.int64)
    lasts = np.floor(centres + reach - f32(0.5)).clip(0, size - 1).astype(np.int64)
    count = int((lasts - firsts).max()) + 1
    # Every output has as many taps, so those near the end start earlier, with weights of 0.
    sources = np.minimum(firsts, size - count)[:, None] + np.arange(count)
    x = np.abs((sources.astype(f32) + f32(0.5) - centres[:, None]) * (f32(1) / stretch))
    weights = _lanczos3(x) if method == "lanczos3" else np.maximum(f32(1) - x, f32(0))
    weights *= (firsts[:, None] <= sources) & (sources <= lasts[:, None])
    return Taps(sources[:, 0].copy(), weights * (f32(1) / weights.cumsum(axis=1)[:, -1:]))


def _lanczos3(x: Floats) -> Floats:
    pi, away = f32(np.pi), np.maximum(x, f32(1e-3))
    wave = f32(3) * np.sin(pi * away) * np.sin(pi * away / f32(3)) / (pi * pi * away * away)
    return np.where(x > 3, f32(0), np.where(x <= f32(1e-3), f32(1), wave))


def resized(image: Array, size: tuple[int, int], method: str) -> Array:
    """An image of any dtype, whose first two axes get this size. Integers are rounded once."""
    values = image.astype(f32)
    for length in size:
        firsts, weights = taps(len(values), length, method)
        weights = weights.reshape(*weights.shape, *[1] * (values.ndim - 1))
        total = values[firsts] * weights[:, 0]
        for tap in range(1, weights.shape[1]):
            total += values[firsts + tap] * weights[:, tap]
        values = np.ascontiguousarray(total.swapaxes(0, 1))
    if image.dtype.kind in "iu":
        limits = np.iinfo(image.dtype)
        return np.rint(values, dtype="f8").clip(limits.min, limits.max).astype(image.dtype)
    return values.astype(image.dtype)

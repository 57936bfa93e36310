"""The operations of `ColorJitter`, each in Pillow's arithmetic and in that of uint8 tensors."""

from __future__ import annotations

from typing import Any

from numpy import float32 as f32
from numpy import float64 as f64
from numpy import int32 as i32

from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.vectors import LANES, cast, least, load, most, store, where
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import (
    Image,
    joined,
    joined_floats,
    size_of,
    split,
    split_floats,
)


@helper(inline=True)
def _grey(pixels: Any, on_tensor: bool) -> Any:
    if on_tensor:
        red, green, blue = split_floats(pixels)
        # Each product after the first is added without being rounded.
        total = cast(cast(red * 0.2989, f64) + cast(green, f64) * f64(f32(0.587)), f32)
        return cast(cast(cast(total, f64) + cast(blue, f64) * f64(f32(0.114)), f32), i32)
    red, green, blue = split(pixels)
    return red * 19595 + green * 38470 + blue * 7471 + 32768 >> 16


@helper(inline=True)
def blended(plain: Any, pixels: Any, factor: f32) -> Any:
    """Return pixels that are `factor` times as far from three channels of floats as these are."""
    red, green, blue = split_floats(pixels)
    return joined_floats(
        plain[0] + (red - plain[0]) * factor,
        plain[1] + (green - plain[1]) * factor,
        plain[2] + (blue - plain[2]) * factor,
    )


@helper()
def _mean_grey(image: Image, count: int, on_tensor: bool, greys: Image) -> f32:
    for at in range(0, count, LANES):
        store(greys, at, _grey(load(image, at), on_tensor))
    total = 0
    for at in range(count):
        total += greys[at]
    return f32(total / count if on_tensor else int(total / count + 0.5))


def enhance(image: Image, row: Rows, out: Image) -> bool:
    """Change the brightness, the contrast or the saturation."""
    height, width = size_of(row)
    factor, on_tensor, level = f32(row[op.AMOUNT]), row[op.ON_TENSOR] > 0, f32(0)
    if row[op.KIND] == op.SATURATION:
        for at in range(0, height * width, LANES):
            grey = cast(_grey(load(image, at), on_tensor), f32)
            store(out, at, blended((grey, grey, grey), load(image, at), factor))
        return True
    if row[op.KIND] == op.CONTRAST:
        level = _mean_grey(image, height * width, on_tensor, out)
    for at in range(0, height * width, LANES):
        store(out, at, blended((level, level, level), load(image, at), factor))
    return True


@helper(inline=True)
def _on_hexagon(sector: Any, high: Any, low: Any, falling: Any, rising: Any) -> Any:
    """Return the red of a hue in that sixth of the circle. Green and blue follow it by two each."""
    sector = where(sector < 6, sector, sector - 6)
    ramp = where(sector == 1, falling, where(sector == 4, rising, low))
    return where((sector == 0) | (sector == 5), high, ramp)


@helper(inline=True)
def _from_hexagon(sector: Any, high: Any, low: Any, falling: Any, rising: Any) -> Any:
    return joined(
        _on_hexagon(sector, high, low, falling, rising),
        _on_hexagon(sector + 4, high, low, falling, rising),
        _on_hexagon(sector + 2, high, low, falling, rising),
    )


@helper(inline=True)
def _sixths(red: Any, green: Any, blue: Any, high: Any, spread: Any) -> Any:
    """Return the hue from -1 to 5. Sums are in float64, as Pillow's are."""
    is_red, is_green = red == high, green == high
    ahead, behind = where(is_red, blue, where(is_green, red, green)), where(is_green, blue, red)
    behind = where(is_red, green, behind)
    start = where(is_red, 0.0, where(is_green, 2.0, high * 0 + 4))
    sixths = cast(start, f64) + cast((high - ahead) / spread, f64)
    return cast(sixths - cast((high - behind) / spread, f64), f32)


def hue(image: Image, row: Rows, out: Image) -> bool:
    """Turn the hue as torchvision does with Pillow: in an HSV image of whole levels.

    A level of hue is up to six of colour, so every rounding follows Pillow's.
    """
    (height, width), turn = size_of(row), int(row[op.AMOUNT] * 255)
    for at in range(0, height * width, LANES):
        red, green, blue = split_floats(load(image, at))
        high = most(red, most(green, blue))
        spread = high - least(red, least(green, blue))
        angle = cast(_sixths(red, green, blue, high, most(spread, 1)), f64) / 6 + 1
        angle = cast(cast(where(angle < 1, angle, angle - 1), f32), f64)
        sixfold = (cast(angle * 255, i32) + turn & 0xFF) * 6
        saturation = cast(cast(cast(spread / most(high, 1), f64) * 255, i32), f32) / 255
        sector = sixfold * 257 + 257 >> 16  # Divided by 255.
        part = cast(sixfold - sector * 255, f32) / 255
        value, ramp = cast(high, f64), cast(saturation * part, f64)
        rising = value * (1 - cast(saturation, f64) * (1 - cast(part, f64)))
        low, falling = value * (1 - cast(saturation, f64)), value * (1 - ramp)
        levels = cast(low + 0.5, i32), cast(falling + 0.5, i32), cast(rising + 0.5, i32)
        store(out, at, _from_hexagon(sector, cast(high, i32), levels[0], levels[1], levels[2]))
    return True


def tensor_hue(image: Image, row: Rows, out: Image) -> bool:
    """Turn the hue as torchvision does with tensors: in floats."""
    (height, width), turn = size_of(row), f32(row[op.AMOUNT])
    for at in range(0, height * width, LANES):
        red, green, blue = split_floats(load(image, at))
        high = most(red, most(green, blue))
        spread = high - least(red, least(green, blue))
        sixths = _sixths(red, green, blue, high, most(spread, 1)) + 6 * turn + 6
        sector = cast(sixths, i32)
        ramp = (sixths - cast(sector, f32)) * spread
        scale, low = f32(255.999 / 255), high - spread
        falling, rising = cast((high - ramp) * scale, i32), cast((low + ramp) * scale, i32)
        sector = where(sector < 6, sector, sector - 6)
        store(out, at, _from_hexagon(sector, cast(high, i32), cast(low, i32), falling, rising))
    return True

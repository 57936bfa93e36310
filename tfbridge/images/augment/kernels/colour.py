"""The operations of `ColorJitter`, each in Pillow's arithmetic and in that of uint8 tensors.

Every cast and the order of every sum follow those libraries, so that the results round alike. A
sector is one sixth of the circle of hues, within which one channel is highest and one is lowest.
"""

# Vector arithmetic exists only under Numba, so mypy cannot tell the types of its results.
# mypy: disable-error-code="no-any-return, return-value, arg-type"

from __future__ import annotations

from numpy import float32 as f32
from numpy import float64 as f64
from numpy import int32 as i32

from tfbridge.backends.numba.jit import helper
from tfbridge.backends.numba.primitives.vectors import (
    LANES,
    Vector,
    cast,
    load,
    maximum,
    minimum,
    store,
    where,
)
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels.channels import (
    Channels,
    Image,
    join,
    join_floats,
    result_size,
    split,
    split_floats,
)

# How much each channel adds to grey, in torchvision.
_TENSOR_RED = 0.2989
_TENSOR_GREEN = 0.587
_TENSOR_BLUE = 0.114
# The same in Pillow, which has 16 bits after the point.
_PILLOW_RED = 19595
_PILLOW_GREEN = 38470
_PILLOW_BLUE = 7471
_PILLOW_HALF = 1 << 15


@helper(inline=True)
def _to_grey(pixels: Vector, on_tensor: bool) -> Vector:
    """Return the grey level of each pixel, as int32."""
    if on_tensor:
        red, green, blue = split_floats(pixels)
        # Each product after the first is added without being rounded.
        red_part = cast(red * _TENSOR_RED, f64)
        with_green = cast(red_part + cast(green, f64) * f64(f32(_TENSOR_GREEN)), f32)
        with_blue = cast(cast(with_green, f64) + cast(blue, f64) * f64(f32(_TENSOR_BLUE)), f32)
        return cast(with_blue, i32)
    red, green, blue = split(pixels)
    return (red * _PILLOW_RED + green * _PILLOW_GREEN + blue * _PILLOW_BLUE + _PILLOW_HALF) >> 16


@helper(inline=True)
def blend(base: Channels | tuple[f32, f32, f32], pixels: Vector, factor: f32) -> Vector:
    """Multiply the distance of pixels from `base`, which has floats, by `factor`."""
    red, green, blue = split_floats(pixels)
    base_red, base_green, base_blue = base
    return join_floats(
        base_red + (red - base_red) * factor,
        base_green + (green - base_green) * factor,
        base_blue + (blue - base_blue) * factor,
    )


@helper()
def _mean_grey(image: Image, num_pixels: int, on_tensor: bool, scratch: Image) -> f32:
    """Return the image's mean grey level, which Pillow rounds."""
    for i in range(0, num_pixels, LANES):
        store(scratch, i, _to_grey(load(image, i), on_tensor))
    total = 0
    for i in range(num_pixels):
        total += scratch[i]
    return f32(total / num_pixels if on_tensor else int(total / num_pixels + 0.5))


def enhance(image: Image, row: Rows, out: Image) -> bool:
    """Change the brightness, the contrast or the saturation.

    They blend with black, with the mean grey, and with each pixel's own grey.
    """
    height, width = result_size(row)
    factor = f32(row[op.AMOUNT])
    on_tensor = row[op.ON_TENSOR] > 0
    if row[op.KIND] == op.SATURATION:
        for i in range(0, height * width, LANES):
            grey = cast(_to_grey(load(image, i), on_tensor), f32)
            store(out, i, blend((grey, grey, grey), load(image, i), factor))
        return True
    level = f32(0)
    if row[op.KIND] == op.CONTRAST:
        level = _mean_grey(image, height * width, on_tensor, out)
    for i in range(0, height * width, LANES):
        store(out, i, blend((level, level, level), load(image, i), factor))
    return True


@helper(inline=True)
def _red_in_sector(
    sector: Vector, high: Vector, low: Vector, falling: Vector, rising: Vector
) -> Vector:
    """Return which of the four levels red has in each sector, which is from 0 to 11."""
    sector = where(sector < 6, sector, sector - 6)
    unless_high = where(sector == 1, falling, where(sector == 4, rising, low))
    return where((sector == 0) | (sector == 5), high, unless_high)


@helper(inline=True)
def _pixels_in_sector(
    sector: Vector, high: Vector, low: Vector, falling: Vector, rising: Vector
) -> Vector:
    """Return pixels with the hues of these sectors. Green lags red by two, and blue by four."""
    return join(
        _red_in_sector(sector, high, low, falling, rising),
        _red_in_sector(sector + 4, high, low, falling, rising),
        _red_in_sector(sector + 2, high, low, falling, rising),
    )


@helper(inline=True)
def _hue_in_sectors(
    red: Vector, green: Vector, blue: Vector, high: Vector, chroma: Vector
) -> Vector:
    """Return the hue, from -1 to 5. Sums are in float64, as Pillow's are."""
    is_red = red == high
    is_green = green == high
    # The channels before and after the highest one, in the cycle of red, green and blue.
    previous = where(is_red, blue, where(is_green, red, green))
    following = where(is_red, green, where(is_green, blue, red))
    start = where(is_red, 0.0, where(is_green, 2.0, high * 0 + 4))  # `where` needs one vector.
    partial_sum = cast(start, f64) + cast((high - previous) / chroma, f64)
    return cast(partial_sum - cast((high - following) / chroma, f64), f32)


def hue(image: Image, row: Rows, out: Image) -> bool:
    """Turn the hue as torchvision does with Pillow: in an HSV image of whole levels.

    One level of hue is up to six of colour, so every rounding follows Pillow's.
    """
    height, width = result_size(row)
    shift = int(row[op.AMOUNT] * 255)
    for i in range(0, height * width, LANES):
        # Convert to HSV, and shift the hue.
        red, green, blue = split_floats(load(image, i))
        high = maximum(red, maximum(green, blue))
        chroma = high - minimum(red, minimum(green, blue))
        turns = cast(_hue_in_sectors(red, green, blue, high, maximum(chroma, 1)), f64) / 6 + 1
        turns = cast(cast(where(turns < 1, turns, turns - 1), f32), f64)
        hue_level = (cast(turns * 255, i32) + shift) & 0xFF
        six_hues = hue_level * 6
        saturation_level = cast(cast(chroma / maximum(high, 1), f64) * 255, i32)

        # Convert back.
        saturation = cast(saturation_level, f32) / 255
        sector = (six_hues * 257 + 257) >> 16  # Divided by 255.
        fraction = cast(six_hues - sector * 255, f32) / 255
        value = cast(high, f64)
        drop = cast(saturation * fraction, f64)
        rising = value * (1 - cast(saturation, f64) * (1 - cast(fraction, f64)))
        low = value * (1 - cast(saturation, f64))
        falling = value * (1 - drop)
        low_level = cast(low + 0.5, i32)
        falling_level = cast(falling + 0.5, i32)
        rising_level = cast(rising + 0.5, i32)
        pixels = _pixels_in_sector(sector, cast(high, i32), low_level, falling_level, rising_level)
        store(out, i, pixels)
    return True


def tensor_hue(image: Image, row: Rows, out: Image) -> bool:
    """Turn the hue as torchvision does with tensors: in floats."""
    height, width = result_size(row)
    shift = f32(row[op.AMOUNT])
    for i in range(0, height * width, LANES):
        red, green, blue = split_floats(load(image, i))
        high = maximum(red, maximum(green, blue))
        chroma = high - minimum(red, minimum(green, blue))
        # A whole turn is added, so that truncating rounds down.
        new_hue = _hue_in_sectors(red, green, blue, high, maximum(chroma, 1)) + 6 * shift + 6
        sector = cast(new_hue, i32)
        change = (new_hue - cast(sector, f32)) * chroma
        scale = f32(255.999 / 255)  # As torchvision converts floats to uint8.
        low = high - chroma
        falling = cast((high - change) * scale, i32)
        rising = cast((low + change) * scale, i32)
        sector = where(sector < 6, sector, sector - 6)
        store(out, i, _pixels_in_sector(sector, cast(high, i32), cast(low, i32), falling, rising))
    return True

"""One kernel that crops, flips, resizes and normalises, and computes only the pixels it keeps.

It equals the reference bit for bit. Its inner loops are unchecked so that they vectorise, and
it validates the view and the output before entering them.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from tfbridge.arrays import Array, Bytes, Floats, Ints, Mask
from tfbridge.backends.numba.jit import helper, helpers_in, kernel
from tfbridge.backends.numba.primitives.vectors import LANES, load, load_pairs, store, where
from tfbridge.images import philox
from tfbridge.images.augment.kernels.channels import Image, split_floats
from tfbridge.images.codecs.jpeg_kernels import decoder
from tfbridge.images.imagenet import crop_sampler
from tfbridge.images.imagenet.protocols import PixelFormat

Words = NDArray[np.uint32]

_FLOAT32, _FLOAT16, _BFLOAT16, _UINT8 = range(4)
_ENCODINGS = {"float32": _FLOAT32, "float16": _FLOAT16, "bfloat16": _BFLOAT16, "uint8": _UINT8}

_VECTORS = [
    "backends/numba/primitives/pointers",
    "backends/numba/primitives/vectors",
    "images/augment/kernels/channels",
]

jpegs, decode = decoder, None

helpers_in(philox)
helpers_in(crop_sampler)
_SAMPLING = "(int64[:, ::1], float32[:, ::1], int64[::1], uint64[:, ::1])"
sample_crops = kernel(_SAMPLING, True, ["images/philox"])(crop_sampler.sample_crops)


def render(rgba: Bytes, view: Ints, form: PixelFormat, out: Array) -> None:
    if rgba.shape[1] == 1:  # The kernel loads two pixels at a time.
        rgba = rgba.repeat(2, axis=1)
    side, planar, dtype, mean, std = form
    _render(rgba, view, side, planar, _ENCODINGS[dtype], mean, std, out.view(np.uint8))


def render_jpegs(
    data: Bytes, spans: Ints, areas: Ints, views: Ints, form: PixelFormat, images: Array
) -> Mask:
    """Decode each area that is not empty, and render its view of it. Returns which were done.

    It empties the areas that the decoder declines.
    """
    side, planar, dtype, mean, std = form
    out, memory = images.view(np.uint8), decoder.memory()
    return _render_jpegs(  # type: ignore[no-any-return]
        data, spans, areas, memory, views, side, planar, _ENCODINGS[dtype], mean, std, out
    )


@helper()
def _tap(index: int, size: int, resized: int) -> tuple[int, int, f32]:
    position = f32(index) * (f32(size) / f32(resized))
    low = np.floor(position)
    high = min(int(np.ceil(position)), size - 1)
    return min(int(low), high), high, position - low


@helper()
def _resize_row(
    pixels: Image, at: int, taps: Words, sides: Image, weights: Floats, out: Floats, start: int
) -> None:
    """Resize the row of pixels at `at` horizontally, into three planes of floats from `start` on.

    `taps` has the column of each pair of neighbours. `sides` has 1 where the second of them is the
    left one, plus 2 where it is the right one.
    """
    for x in range(0, len(taps), LANES):
        (first, second), own = load_pairs(pixels, at, taps, x), load(sides, x)
        lefts = split_floats(where(own & 1 == 1, second, first))
        rights, weight = split_floats(where(own > 1, second, first)), load(weights, x)
        for channel in range(3):
            value = lefts[channel] + (rights[channel] - lefts[channel]) * weight
            store(out, start + channel * len(taps) + x, value)


@helper(inline=True)
def _blend(
    rows: Floats, above: int, below: int, weight: f32, mean: f32, std: f32, count: int, out: Floats
) -> None:
    """Blend and normalise `count` values, and as many more as fill a vector."""
    for x in range(0, count, LANES):
        start = load(rows, above + x)
        store(out, x, (start + (load(rows, below + x) - start) * weight - mean) / std)


@helper()
def _interleave(planes: Floats, out: Floats) -> None:
    for x in range(len(out) // 3):
        out[3 * x] = planes[0, x]
        out[3 * x + 1] = planes[1, x]
        out[3 * x + 2] = planes[2, x]


@helper()
def _half_bits(value: f32) -> Any:
    """Round to the nearest float16, ties to even. Numba has no such type, and pixels are finite."""
    sign = f32(value).view(np.int32) >> 16 & 0x8000
    bits = f32(abs(value)).view(np.int32)
    normal = (bits - 0x38000000 + 0xFFF + (bits >> 13 & 1)) >> 13
    # Adding a half makes the processor round at float16's smallest step.
    subnormal = f32(abs(value) + f32(0.5)).view(np.int32) - 0x3F000000
    return sign | (subnormal if bits < 0x38800000 else normal)


@helper()
def _store(line: Floats, encoding: int, out: Bytes, number: int) -> None:
    """Encode `line` as that line of the output."""
    first, last = number * len(line), (number + 1) * len(line)
    if encoding == _FLOAT32:
        floats = out.view(f32)[first:last]
        for x in range(len(line)):
            floats[x] = line[x]
    elif encoding == _UINT8:
        levels = out[first:last]
        for x in range(len(line)):
            levels[x] = np.int32(np.rint(line[x]))
    elif encoding == _FLOAT16:
        halves = out.view(np.uint16)[first:last]
        for x in range(len(line)):
            halves[x] = _half_bits(line[x])
    else:
        halves = out.view(np.uint16)[first:last]
        for x in range(len(line)):
            bits = f32(line[x]).view(np.int32)
            halves[x] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16


@helper()
def _store_row(
    planes: Floats, planar: bool, wide: Floats, encoding: int, out: Bytes, y: int
) -> None:
    side = len(wide) // 3
    if planar:
        for channel in range(3):
            _store(planes[channel][:side], encoding, out, channel * side + y)
    elif encoding == _FLOAT32:
        _interleave(planes, out.view(f32)[y * len(wide) : (y + 1) * len(wide)])
    else:
        _interleave(planes, wide)
        _store(wide, encoding, out, y)


@kernel(
    "(uint8[:, :, ::1], int64[::1], int64, boolean, int64, float32[::1], float32[::1], "
    "uint8[:, :, ::1])",
    uses=_VECTORS,
)
def _render(
    image: Bytes,
    view: Ints,
    side: int,
    planar: bool,
    encoding: int,
    mean: Floats,
    std: Floats,
    output: Bytes,
) -> None:
    out = output.reshape(output.size)
    top, left, height, width, flip, resized_height, resized_width, keep_top, keep_left = view
    item_size = 4 if encoding == _FLOAT32 else 1 if encoding == _UINT8 else 2
    if not (
        height > 0 < width
        and 0 <= keep_top < keep_top + side <= resized_height
        and 0 <= keep_left < keep_left + side <= resized_width
        and top + _tap(keep_top, height, resized_height)[0] >= 0
        and top + _tap(keep_top + side - 1, height, resized_height)[1] < image.shape[0]
        and image.shape[1] > 1
        and image.shape[2] == 4
        and len(mean) == len(std) == 3
        and len(out) == 3 * side * side * item_size
    ):
        raise IndexError("the view does not fit the image or the output")
    pixels, stride = image.reshape(image.size).view(np.int32), image.shape[1]

    padded = -(-side // LANES) * LANES
    taps, sides = np.zeros(padded, np.uint32), np.zeros(padded, np.int32)
    weights = np.zeros(padded, f32)
    for x in range(side):
        low, high, weights[x] = _tap(keep_left + x, width, resized_width)
        low, high = (width - 1 - low, width - 1 - high) if flip else (low, high)
        if left + min(low, high) < 0 or left + max(low, high) >= stride:
            raise IndexError("the view does not fit the image")
        taps[x] = pair = min(left + min(low, high), stride - 2)
        sides[x] = left + low - pair + 2 * (left + high - pair)

    # Source row r, once resized, stays in slot r % 2 for the next output row to use again.
    resized, held = np.empty(2 * 3 * padded, f32), np.full(2, -1)
    planes, wide, floats = (
        np.empty((3, padded), f32),
        np.empty(3 * side, f32),
        out[: len(out) // 4 * 4].view(f32),
    )
    is_direct = planar and encoding == _FLOAT32 and side == padded
    for y in range(side):
        low, high, weight = _tap(keep_top + y, height, resized_height)
        for row in range(low, high + 1):
            if held[row & 1] != row:
                held[row & 1], slot = row, (row & 1) * 3 * padded
                _resize_row(pixels, (top + row) * stride, taps, sides, weights, resized, slot)
        for channel in range(3):
            above, below = (3 * (low & 1) + channel) * padded, (3 * (high & 1) + channel) * padded
            line = floats[(channel * side + y) * side :] if is_direct else planes[channel]
            _blend(resized, above, below, weight, mean[channel], std[channel], side, line)
        if not is_direct:
            _store_row(planes, planar, wide, encoding, out, y)


@kernel(
    f"({decoder.DATA}, int64[:, ::1], int64[:, ::1], {decoder.MEMORY}, int64[:, ::1], int64, "
    "boolean, int64, float32[::1], float32[::1], uint8[:, :, :, ::1])",
    uses=[*_VECTORS, *decoder.SOURCES],
)
def _render_jpegs(
    data: Bytes,
    spans: Ints,
    areas: Ints,
    memory: Any,
    views: Ints,
    side: int,
    planar: bool,
    encoding: int,
    mean: Floats,
    std: Floats,
    images: Bytes,
) -> Any:
    is_done = np.zeros(len(spans), np.bool_)
    for row in range(len(spans)):
        height, width = areas[row, 2] - areas[row, 0], areas[row, 3] - areas[row, 1]
        if width > 1:
            own = data[spans[row, 0] : spans[row, 1]]
            words = decoder.decode_area(own, areas[row], True, memory)
            is_done[row] = len(words) > 0
            areas[row, 2] *= is_done[row]
            if is_done[row]:
                image = words[: height * width].view(np.uint8).reshape(height, width, 4)
                _render(image, views[row], side, planar, encoding, mean, std, images[row])
    return is_done

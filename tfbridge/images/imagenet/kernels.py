"""The kernel that crops, flips, resizes and normalises for ImageNet, all in one pass.

It computes only the pixels that it keeps, and equals `reference` bit for bit. Resizing is bilinear:
an output blends two source columns, its taps, and then two such rows. A crop spec is a row of
`CropSpec` fields. The inner loops are unchecked so that they vectorise, and the kernel validates
the spec and the output before entering them.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from tfbridge.arrays import Array, Bytes, Floats, Ints, Mask
from tfbridge.backends.numba.jit import helper, helpers_in, kernel
from tfbridge.backends.numba.primitives.calls import seconds
from tfbridge.backends.numba.primitives.shuffles import load_pairs, store_interleaved
from tfbridge.backends.numba.primitives.vectors import LANES, Vector, load, store
from tfbridge.host.counters import TRANSFORM, count_as
from tfbridge.images import philox
from tfbridge.images.augment.kernels.channels import Image, split_floats
from tfbridge.images.codecs.jpeg_kernels import decoder
from tfbridge.images.imagenet import crop_sampler
from tfbridge.images.imagenet.protocols import PixelFormat

_FLOAT32, _FLOAT16, _BFLOAT16, _UINT8 = range(4)
_ENCODINGS = {"float32": _FLOAT32, "float16": _FLOAT16, "bfloat16": _BFLOAT16, "uint8": _UINT8}
_TOP, _LEFT, _BOTTOM, _RIGHT = range(4)  # The columns of an area.

# For converting to float16, as the bits of a float32.
_EXPONENT_BIAS_DIFFERENCE = 0x38000000
_SMALLEST_NORMAL_FLOAT16 = 0x38800000
_ONE_HALF = 0x3F000000

_USES = [
    "backends/numba/primitives/pointers",
    "backends/numba/primitives/shuffles",
    "backends/numba/primitives/vectors",
    "images/augment/kernels/channels",
]

# The optional parts of `ImageNetKernels`, besides `render_jpegs`.
jpegs = decoder
decode = None

helpers_in(philox)
helpers_in(crop_sampler)
sample_crops = kernel(
    "(int64[:, ::1], float32[:, ::1], int64[::1], uint64[:, ::1])",
    boundscheck=True,
    uses=["images/philox"],
)(crop_sampler.sample_crops)


def render(rgba: Bytes, spec: Ints, pixel_format: PixelFormat, out: Array) -> None:
    """Crop, flip, resize and normalise an image into `out`."""
    if rgba.shape[1] == 1:  # The kernel loads two pixels at a time.
        rgba = rgba.repeat(2, axis=1)
    side, planar, dtype, mean, std = pixel_format
    _render(rgba, spec, side, planar, _ENCODINGS[dtype], mean, std, out.view(np.uint8))


def render_jpegs(
    data: Bytes, spans: Ints, areas: Ints, specs: Ints, pixel_format: PixelFormat, images: Array
) -> Mask:
    """Decode each JPEG's area, unless it is empty, and render its crop. Return which were done.

    An area is a top, left, bottom and right. Where the decoder declines, its bottom is set to 0.
    """
    side, planar, dtype, mean, std = pixel_format
    out = images.view(np.uint8)
    memory = decoder.memory()
    encoding = _ENCODINGS[dtype]
    is_done, render_seconds = _render_jpegs(
        data, spans, areas, memory, specs, side, planar, encoding, mean, std, out
    )
    count_as(TRANSFORM, render_seconds)
    return is_done


@helper()
def _compute_taps(index: int, size: int, resized_size: int) -> tuple[int, int, f32]:
    """Return the two sources of an output along one axis, and the second one's weight."""
    position = f32(index) * (f32(size) / f32(resized_size))
    low = np.floor(position)
    high = min(int(np.ceil(position)), size - 1)
    return min(int(low), high), high, position - low


@helper()
def _resize_row(
    pixels: Image,
    row_start: int,
    pair_columns: NDArray[np.uint32],
    is_flipped: bool,
    weights: Floats,
    out: Floats,
    out_start: int,
) -> None:
    """Resize a row of pixels horizontally, into a vector for each channel in turn.

    An output's taps are the pair of neighbours that starts at its `pair_columns`. The weight is
    that of the right one, or of the left one if the image is flipped.
    """
    for x in range(0, len(pair_columns), LANES):
        first, second = load_pairs(pixels, row_start, pair_columns, x)
        if is_flipped:
            first, second = second, first
        firsts = split_floats(first)
        others = split_floats(second)
        weight = load(weights, x)
        for channel in range(3):
            value = firsts[channel] + (others[channel] - firsts[channel]) * weight
            store(out, out_start + 3 * x + channel * LANES, value)


@helper(inline=True)
def _blend(rows: Floats, above: int, below: int, weight: f32) -> Vector:
    upper = load(rows, above)
    blended: Vector = upper + (load(rows, below) - upper) * weight
    return blended


@helper()
def _blend_and_normalise(
    rows: Floats,
    above: int,
    below: int,
    weight: f32,
    mean: Floats,
    std: Floats,
    plane_stride: int,
    out: Floats,
) -> None:
    """Blend and normalise two rows from `_resize_row`, which each fill half of `rows`.

    The channels are written `plane_stride` apart, or interleaved if that is 0.
    """
    red_mean, green_mean, blue_mean = mean[0], mean[1], mean[2]
    red_std, green_std, blue_std = std[0], std[1], std[2]
    for x in range(0, len(rows) // 6, LANES):
        upper = above + 3 * x
        lower = below + 3 * x
        red = (_blend(rows, upper, lower, weight) - red_mean) / red_std
        green = (_blend(rows, upper + LANES, lower + LANES, weight) - green_mean) / green_std
        blue = (_blend(rows, upper + 2 * LANES, lower + 2 * LANES, weight) - blue_mean) / blue_std
        if plane_stride:
            store(out, x, red)
            store(out, plane_stride + x, green)
            store(out, 2 * plane_stride + x, blue)
        else:
            store_interleaved(out, 3 * x, (red, green, blue))


@helper()
def _float16_bits(value: f32) -> np.integer[Any]:
    """Round to the nearest float16, ties to even. Numba has no such type, and pixels are finite."""
    sign = (f32(value).view(np.int32) >> 16) & 0x8000
    bits = f32(abs(value)).view(np.int32)
    # A float16 has 13 fewer bits of fraction.
    normal = (bits - _EXPONENT_BIAS_DIFFERENCE + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Adding a half makes the processor round at float16's smallest step.
    subnormal = f32(abs(value) + f32(0.5)).view(np.int32) - _ONE_HALF
    return sign | (subnormal if bits < _SMALLEST_NORMAL_FLOAT16 else normal)


@helper()
def _encode_line(line: Floats, encoding: int, out: Bytes, number: int) -> None:
    """Encode `line` into the output, as that `number` among lines of its length."""
    start = number * len(line)
    end = (number + 1) * len(line)
    if encoding == _FLOAT32:
        floats = out.view(f32)[start:end]
        for x in range(len(line)):
            floats[x] = line[x]
    elif encoding == _UINT8:
        levels = out[start:end]
        for x in range(len(line)):
            levels[x] = np.int32(np.rint(line[x]))
    elif encoding == _FLOAT16:
        halves = out.view(np.uint16)[start:end]
        for x in range(len(line)):
            halves[x] = _float16_bits(line[x])
    else:  # A bfloat16 is the upper half of the bits, rounded to even.
        halves = out.view(np.uint16)[start:end]
        for x in range(len(line)):
            bits = f32(line[x]).view(np.int32)
            halves[x] = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


@helper()
def _encode_row(row: Floats, side: int, planar: bool, encoding: int, out: Bytes, y: int) -> None:
    """Write row `y` of the output from floats that are padded to whole vectors."""
    if not planar:
        _encode_line(row[: 3 * side], encoding, out, y)
        return
    for channel in range(3):
        start = channel * len(row) // 3
        _encode_line(row[start : start + side], encoding, out, channel * side + y)


@kernel(
    "(uint8[:, :, ::1], int64[::1], int64, boolean, int64, float32[::1], float32[::1], "
    "uint8[:, :, ::1])",
    uses=_USES,
)
def _render(
    image: Bytes,
    spec: Ints,
    side: int,
    planar: bool,
    encoding: int,
    mean: Floats,
    std: Floats,
    output: Bytes,
) -> None:
    out = output.reshape(output.size)
    top, left, height, width, flip, resized_height, resized_width, keep_top, keep_left = spec
    if encoding == _FLOAT32:
        item_size = 4
    elif encoding == _UINT8:
        item_size = 1
    else:
        item_size = 2
    # The crop may reach outside the image, but its first and last taps must not.
    if not (
        height > 0
        and width > 0
        and 0 <= keep_top < keep_top + side <= resized_height
        and 0 <= keep_left < keep_left + side <= resized_width
        and top + _compute_taps(keep_top, height, resized_height)[0] >= 0
        and top + _compute_taps(keep_top + side - 1, height, resized_height)[1] < image.shape[0]
        and image.shape[1] > 1
        and image.shape[2] == 4
        and len(mean) == len(std) == 3
        and len(out) == 3 * side * side * item_size
    ):
        raise IndexError("the crop does not fit the image or the output")
    pixels = image.reshape(image.size).view(np.int32)
    stride = image.shape[1]

    # Find each output column's taps, in the form that `_resize_row` takes.
    padded_side = -(-side // LANES) * LANES
    pair_columns = np.zeros(padded_side, np.uint32)
    x_weights = np.zeros(padded_side, f32)
    is_flipped = flip != 0
    for x in range(side):
        low, high, x_weight = _compute_taps(keep_left + x, width, resized_width)
        first_tap = left + (width - 1 - low if is_flipped else low)
        second_tap = left + (width - 1 - high if is_flipped else high)
        if min(first_tap, second_tap) < 0 or max(first_tap, second_tap) >= stride:
            raise IndexError("the crop does not fit the image")
        wanted_column = first_tap - is_flipped
        pair_column = min(max(wanted_column, 0), stride - 2)
        pair_columns[x] = pair_column
        if pair_column != wanted_column:  # At the image's edge, the only tap is the pair's other.
            x_weights[x] = 1
        elif first_tap != second_tap:
            x_weights[x] = x_weight

    # Source row r, once resized, stays in half r % 2 of this, for the next output row to use again.
    row_size = 3 * padded_side
    resized_rows = np.empty(2 * row_size, f32)
    row_in_half = np.full(2, -1)
    line = np.empty(row_size, f32)
    out_floats = out[: len(out) // 4 * 4].view(f32)
    writes_directly = encoding == _FLOAT32 and side == padded_side
    plane_stride = 0
    if planar:
        plane_stride = side * side if writes_directly else padded_side
    for y in range(side):
        low, high, y_weight = _compute_taps(keep_top + y, height, resized_height)
        for row in range(low, high + 1):
            half = row & 1
            if row_in_half[half] != row:
                row_in_half[half] = row
                start = (top + row) * stride
                _resize_row(
                    pixels,
                    start,
                    pair_columns,
                    is_flipped,
                    x_weights,
                    resized_rows,
                    half * row_size,
                )
        above = (low & 1) * row_size
        below = (high & 1) * row_size
        target = out_floats[y * (side if planar else row_size) :] if writes_directly else line
        _blend_and_normalise(resized_rows, above, below, y_weight, mean, std, plane_stride, target)
        if not writes_directly:
            _encode_row(line, side, planar, encoding, out, y)


@kernel(
    f"({decoder.DATA}, int64[:, ::1], int64[:, ::1], {decoder.MEMORY}, int64[:, ::1], int64, "
    "boolean, int64, float32[::1], float32[::1], uint8[:, :, :, ::1])",
    uses=[*_USES, *decoder.SOURCES, "backends/numba/primitives/calls"],
)
def _render_jpegs(
    data: Bytes,
    spans: Ints,
    areas: Ints,
    memory: decoder.Memory,
    specs: Ints,
    side: int,
    planar: bool,
    encoding: int,
    mean: Floats,
    std: Floats,
    images: Bytes,
) -> tuple[Mask, float]:
    is_done = np.zeros(len(spans), np.bool_)
    render_seconds = 0.0
    for row in range(len(spans)):
        height = areas[row, _BOTTOM] - areas[row, _TOP]
        width = areas[row, _RIGHT] - areas[row, _LEFT]
        if width > 1:  # A single column is left to `render`, which widens it.
            jpeg = data[spans[row, 0] : spans[row, 1]]
            pixels = decoder.decode_area(jpeg, areas[row], True, memory)  # With the fast DCT.
            if len(pixels) > 0:
                is_done[row] = True
                image = pixels[: height * width].view(np.uint8).reshape(height, width, 4)
                started = seconds()
                _render(image, specs[row], side, planar, encoding, mean, std, images[row])
                render_seconds += seconds() - started
            else:
                areas[row, _BOTTOM] = 0
    return is_done, render_seconds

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
from tfbridge.backends.numba.primitives.vectors import LANES, load, load_pairs, store, where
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
    tap_choices: Image,
    weights: Floats,
    out: Floats,
    out_start: int,
) -> None:
    """Resize a row of pixels horizontally, into three planes of floats from `out_start` on.

    Both taps of an output are in one pair of neighbours, which starts at its `pair_columns`. Its
    `tap_choices` has 1 if the left tap is the second of the pair, plus 2 if the right tap is.
    """
    for x in range(0, len(pair_columns), LANES):
        first, second = load_pairs(pixels, row_start, pair_columns, x)
        choices = load(tap_choices, x)
        lefts = split_floats(where((choices & 1) == 1, second, first))
        rights = split_floats(where(choices > 1, second, first))
        weight = load(weights, x)
        for channel in range(3):
            value = lefts[channel] + (rights[channel] - lefts[channel]) * weight
            store(out, out_start + channel * len(pair_columns) + x, value)


@helper(inline=True)
def _blend_and_normalise(
    rows: Floats, above: int, below: int, weight: f32, mean: f32, std: f32, count: int, out: Floats
) -> None:
    """Blend and normalise `count` values of two rows, and as many more as fill a vector."""
    for x in range(0, count, LANES):
        upper = load(rows, above + x)
        blended = upper + (load(rows, below + x) - upper) * weight
        store(out, x, (blended - mean) / std)


@helper()
def _interleave_planes(planes: Floats, out: Floats) -> None:
    for x in range(len(out) // 3):
        out[3 * x] = planes[0, x]
        out[3 * x + 1] = planes[1, x]
        out[3 * x + 2] = planes[2, x]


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
def _store_row(
    planes: Floats, planar: bool, interleaved: Floats, encoding: int, out: Bytes, y: int
) -> None:
    """Write row `y` of the output from its three planes. `interleaved` is scratch memory."""
    row_size = len(interleaved)
    side = row_size // 3
    if planar:
        for channel in range(3):
            _encode_line(planes[channel][:side], encoding, out, channel * side + y)
    elif encoding == _FLOAT32:
        _interleave_planes(planes, out.view(f32)[y * row_size : (y + 1) * row_size])
    else:
        _interleave_planes(planes, interleaved)
        _encode_line(interleaved, encoding, out, y)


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
    tap_choices = np.zeros(padded_side, np.int32)
    x_weights = np.zeros(padded_side, f32)
    for x in range(side):
        low, high, x_weight = _compute_taps(keep_left + x, width, resized_width)
        x_weights[x] = x_weight
        if flip:
            low = width - 1 - low
            high = width - 1 - high
        if left + min(low, high) < 0 or left + max(low, high) >= stride:
            raise IndexError("the crop does not fit the image")
        pair_column = min(left + min(low, high), stride - 2)
        pair_columns[x] = pair_column
        tap_choices[x] = left + low - pair_column + 2 * (left + high - pair_column)

    # Source row r, once resized, stays in half r % 2 of this, for the next output row to use again.
    resized_rows = np.empty(2 * 3 * padded_side, f32)
    row_in_half = np.full(2, -1)
    planes = np.empty((3, padded_side), f32)
    interleaved = np.empty(3 * side, f32)
    out_floats = out[: len(out) // 4 * 4].view(f32)
    writes_directly = planar and encoding == _FLOAT32 and side == padded_side
    for y in range(side):
        low, high, y_weight = _compute_taps(keep_top + y, height, resized_height)
        for row in range(low, high + 1):
            half = row & 1
            if row_in_half[half] != row:
                row_in_half[half] = row
                out_start = half * 3 * padded_side
                row_start = (top + row) * stride
                _resize_row(
                    pixels, row_start, pair_columns, tap_choices, x_weights, resized_rows, out_start
                )
        for channel in range(3):
            above = (3 * (low & 1) + channel) * padded_side
            below = (3 * (high & 1) + channel) * padded_side
            line = out_floats[(channel * side + y) * side :] if writes_directly else planes[channel]
            _blend_and_normalise(
                resized_rows, above, below, y_weight, mean[channel], std[channel], side, line
            )
        if not writes_directly:
            _store_row(planes, planar, interleaved, encoding, out, y)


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

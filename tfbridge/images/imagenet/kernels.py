"""The kernel that crops, flips, resizes and normalises for ImageNet, all in one pass.

It computes only the pixels that it keeps, and equals `reference` bit for bit. Resizing is bilinear:
an output blends two source columns, its taps, and then two such rows. A crop spec is a row of
`CropSpec` fields. The inner loops are unchecked so that they vectorise, and the kernel validates
the spec and the output before entering them.

A group of 8 output pixels has 24 slots, which fill three vectors. Their order depends on the
output's layout, so that the vectors can be stored with no further shuffling.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from tfbridge.arrays import Array, Bytes, Floats, Ints, Mask
from tfbridge.backends.numba.jit import helper, helpers_in, kernel
from tfbridge.backends.numba.primitives.calls import seconds
from tfbridge.backends.numba.primitives.shuffles import load_pairs, spread_colours, store_halves
from tfbridge.backends.numba.primitives.vectors import LANES, cast, load, store
from tfbridge.host.counters import TRANSFORM, count_as
from tfbridge.images import philox
from tfbridge.images.augment.kernels.channels import Image, split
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

# For each slot of a group, 3 times its pixel plus its channel: if interleaved, and if planar.
_SLOT_VALUES = np.array(
    [
        np.arange(3 * LANES).reshape(2, 3, LANES // 2).transpose(1, 0, 2).ravel(),
        np.arange(3 * LANES).reshape(LANES, 3).T.ravel(),
    ]
)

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


class _Columns(NamedTuple):
    """How each value of a row is made. The taps of an output column are a pair of neighbours."""

    pair_starts: NDArray[np.uint32]  # For each column.
    is_flipped: bool
    planar: bool
    weights: Floats  # For each slot: that of the right tap, or of the left one if flipped.
    means: Floats  # For each slot of a group.
    stds: Floats


@helper()
def _resize_row(pixels: Image, row_start: int, columns: _Columns, out: Floats) -> None:
    """Resize a row of pixels horizontally, into slots."""
    for x in range(0, len(columns.pair_starts), LANES):
        first, second = load_pairs(pixels, row_start, columns.pair_starts, x)
        if columns.is_flipped:
            first, second = second, first
        if columns.planar:
            near = split(first)
            far = split(second)
        else:
            near = spread_colours(first)
            far = spread_colours(second)
        for part in range(3):
            slot = 3 * x + part * LANES
            difference = cast(far[part] - near[part], f32)
            store(out, slot, cast(near[part], f32) + difference * load(columns.weights, slot))


@helper()
def _blend_and_normalise(
    above: Floats, below: Floats, weight: f32, columns: _Columns, plane_size: int, out: Floats
) -> None:
    """Blend and normalise two rows of slots. If planar, the channels go `plane_size` apart."""
    if columns.planar:
        pixel_stride = 1
        part_stride = plane_size
        half_stride = LANES // 2
    else:
        pixel_stride = 3
        part_stride = LANES // 2
        half_stride = 3 * LANES // 2
    for x in range(0, len(columns.pair_starts), LANES):
        for part in range(3):
            slot = 3 * x + part * LANES
            upper = load(above, slot)
            blended = upper + (load(below, slot) - upper) * weight
            mean = load(columns.means, part * LANES)
            std = load(columns.stds, part * LANES)
            values = (blended - mean) / std
            store_halves(out, x * pixel_stride + part * part_stride, half_stride, values)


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


@helper(allocates=True)
def _plan_columns(
    spec: Ints, stride: int, side: int, planar: bool, mean: Floats, std: Floats
) -> _Columns:
    """Find the taps of each output column, in an image that is `stride` pixels wide."""
    _, left, _, width, flip, _, resized_width, _, keep_left = spec
    is_flipped = flip != 0
    padded_side = -(-side // LANES) * LANES
    pair_starts = np.zeros(padded_side, np.uint32)
    column_weights = np.zeros(padded_side, f32)
    for x in range(side):
        low, high, weight = _compute_taps(keep_left + x, width, resized_width)
        near = left + (width - 1 - low if is_flipped else low)
        far = left + (width - 1 - high if is_flipped else high)
        if min(near, far) < 0 or max(near, far) >= stride:
            raise IndexError("the crop does not fit the image")
        pair_start = min(max(near - is_flipped, 0), stride - 2)
        pair_starts[x] = pair_start
        if pair_start != near - is_flipped:  # At the image's edge, the only tap is the other one.
            column_weights[x] = 1
        elif near != far:
            column_weights[x] = weight

    weights = np.empty(3 * padded_side, f32)
    means = np.empty(3 * LANES, f32)
    stds = np.empty(3 * LANES, f32)
    for slot in range(3 * LANES):
        column, channel = divmod(_SLOT_VALUES[int(planar), slot], 3)
        means[slot] = mean[channel]
        stds[slot] = std[channel]
        for x in range(0, padded_side, LANES):
            weights[3 * x + slot] = column_weights[x + column]
    return _Columns(pair_starts, is_flipped, planar, weights, means, stds)


@helper()
def _render_rows(
    pixels: Image,
    stride: int,
    spec: Ints,
    columns: _Columns,
    side: int,
    encoding: int,
    scratch: Floats,
    out: Bytes,
) -> None:
    """Write every row of the output. `scratch` has three rows of slots."""
    top, _, height, _, _, resized_height, _, keep_top, _ = spec
    padded_side = len(columns.pair_starts)
    out_floats = out[: len(out) // 4 * 4].view(f32)
    row_stride = side if columns.planar else 3 * side
    # Source row r, once resized, stays in row r % 2 of `scratch`, for the next output row to use.
    next_row = 0
    for y in range(side):
        low, high, weight = _compute_taps(keep_top + y, height, resized_height)
        for row in range(max(low, next_row), high + 1):
            _resize_row(pixels, (top + row) * stride, columns, scratch[row & 1])
        next_row = high + 1
        above = scratch[low & 1]
        below = scratch[high & 1]
        if encoding == _FLOAT32 and side == padded_side:
            line = out_floats[y * row_stride :]
            _blend_and_normalise(above, below, weight, columns, side * side, line)
        else:
            _blend_and_normalise(above, below, weight, columns, padded_side, scratch[2])
            _encode_row(scratch[2], side, columns.planar, encoding, out, y)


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
    top, _, height, width, _, resized_height, resized_width, keep_top, keep_left = spec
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
    columns = _plan_columns(spec, stride, side, planar, mean, std)
    scratch = np.empty((3, len(columns.weights)), f32)
    _render_rows(pixels, stride, spec, columns, side, encoding, scratch, out)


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

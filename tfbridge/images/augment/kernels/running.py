"""The kernels that draw an image's operations, run them, and write the result into its batch.

This module is the Numba backend's `AugmentKernels`; see `augment/protocols.py`. It calls most
operations by their addresses. So each is compiled only if a transform uses it, and an image still
costs one call from Python.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy import uint64 as u64
from numpy.typing import NDArray

from tfbridge.arrays import Array, Bytes, Ints, Mask
from tfbridge.backends.numba.jit import callback, helper, helpers_in, kernel
from tfbridge.backends.numba.primitives.calls import seconds
from tfbridge.backends.numba.primitives.shuffles import look_up_channel
from tfbridge.backends.numba.primitives.vectors import LANES, cast, store
from tfbridge.images import philox
from tfbridge.images.augment.drawing import (
    boxes,
    geometry,
    hoisting,
    interpreter,
    matrices,
    moving,
    sampling,
)
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels import colour, filling, filters, levels, reordering, warps
from tfbridge.images.augment.kernels.channels import Image, result_size
from tfbridge.images.augment.kernels.resampling import resample
from tfbridge.images.codecs.jpeg_kernels import decoder

Tables = NDArray[np.uint32]  # Those of an `Encoding`.
# It takes an image, which it may overwrite, the operation's row and the result. It returns True.
OperationFunction = Callable[[Image, Rows, Image], bool]

_FUNCTIONS: dict[int, OperationFunction] = {
    op.PAD: filling.pad,
    op.COVER: filling.cover,
    op.WARP: warps.warp,
    op.TENSOR_WARP: warps.tensor_warp,
    op.TRANSPOSE: reordering.transpose,
    op.PERMUTE: reordering.permute,
    op.BRIGHTNESS: colour.enhance,
    op.CONTRAST: colour.enhance,
    op.SATURATION: colour.enhance,
    op.HUE: colour.hue,
    op.TENSOR_HUE: colour.tensor_hue,
    op.SOLARIZE: levels.threshold,
    op.SOLARIZE_ADD: levels.threshold,
    op.POSTERIZE: levels.threshold,
    op.AUTOCONTRAST: levels.spread_histogram,
    op.EQUALIZE: levels.spread_histogram,
    op.SHARPNESS: filters.sharpness,
    op.GAUSSIAN_BLUR: filters.gaussian_blur,
    op.BOX_BLUR: filters.box_blur,
}

# The files whose edits must make Numba compile again.
_DRAW_SOURCES = [
    "images/augment/drawing/operations",
    "images/philox",
    "images/augment/drawing/boxes",
    "images/augment/drawing/code",
    "images/augment/drawing/geometry",
    "images/augment/drawing/matrices",
    "images/augment/drawing/moving",
    "images/augment/drawing/sampling",
]
_PIXEL_SOURCES = [
    "images/augment/drawing/operations",
    "backends/numba/primitives/bits",
    "backends/numba/primitives/pointers",
    "backends/numba/primitives/shuffles",
    "backends/numba/primitives/vectors",
    "images/augment/kernels/channels",
]
_RUN_SOURCES = [
    *_PIXEL_SOURCES,
    "images/augment/drawing/geometry",
    "images/augment/kernels/resampling",
]

_AREA_BOTTOM = 2  # Of top, left, bottom and right. It is 0 in an empty area.

jpegs = decoder

for _module in philox, boxes, geometry, hoisting, interpreter, matrices, moving, sampling:
    helpers_in(_module, but=[interpreter.draw, hoisting.hoist_crops])
helper(inline=True)(op.noise_index)

draw = kernel(
    "(float64[:, ::1], int64, int64[:, ::1], uint64[::1], int64, "
    "Tuple((int64[::1], int64[::1], float32[:, ::1], boolean)), "
    "Tuple((float64[:, :, ::1], float32[:, ::1], boolean[::1])))",
    boundscheck=True,
    uses=_DRAW_SOURCES,
)(interpreter.draw)
hoist_crops = kernel(
    "(float64[:, :, ::1], int64[:, ::1], int64[:, ::1])", boundscheck=True, uses=_DRAW_SOURCES
)(hoisting.hoist_crops)


@functools.cache
def _compiled(function: OperationFunction) -> Any:
    """Compile an operation's function, and keep it alive for as long as its address is in use."""
    uses = [*_PIXEL_SOURCES, "images/augment/drawing/matrices", "images/augment/kernels/colour"]
    return callback("uint8(int32[::1], float64[::1], int32[::1])", function, uses)


def prepare(kinds: Collection[int]) -> Ints:
    """Compile these kinds of operation, and return their addresses, indexed by kind."""
    addresses = np.zeros(op.ERASE, np.int64)
    for kind in _FUNCTIONS.keys() & kinds:
        addresses[kind] = _compiled(_FUNCTIONS[kind]).address
    return addresses


@intrinsic  # type: ignore[untyped-decorator]
def _call_address(_: object, address: Any, image: Any, row: Any, out: Any) -> Any:
    """Call the operation's function at `address` with the other arguments."""

    def generate(context: object, builder: ir.IRBuilder, signature: object, values: Any) -> Any:
        address_value, *arguments = values
        function_type = ir.FunctionType(ir.IntType(8), [argument.type for argument in arguments])
        function = builder.inttoptr(address_value, function_type.as_pointer())
        return builder.call(function, arguments)

    return numba.uint8(address, image, row, out), generate


@helper()
def _look_up_levels(
    image: Image, num_pixels: int, tables: Tables, planar: bool, out: Array
) -> None:
    """Write the output value of each level of the image."""
    image_bytes = image.view(np.uint8)
    if planar or tables.shape[1] == 1:
        num_in_vectors = num_pixels // LANES * LANES
        for channel in range(tables.shape[1]):
            table = tables[0, channel]
            plane = out[channel * num_pixels :]
            for i in range(0, num_in_vectors, LANES):
                values = look_up_channel(table, image_bytes, 4 * i + channel)
                store(plane, i, cast(values, out.dtype.type))
            for i in range(num_in_vectors, num_pixels):
                plane[i] = table[image_bytes[4 * i + channel]]
        return
    for i in range(num_pixels):
        for channel in range(3):  # Unsigned indexes are not tested for being negative.
            out[u64(3 * i + channel)] = tables[0, channel, image_bytes[u64(4 * i + channel)]]


@helper()
def _copy_levels(image: Image, num_pixels: int, channels: int, planar: bool, out: Bytes) -> None:
    """Write the image as uint8, which needs no table."""
    if planar or channels == 1:
        for channel in range(channels):
            plane = out[channel * num_pixels :]
            shift = np.int32(8 * channel)
            for i in range(num_pixels):
                plane[i] = image[i] >> shift
    else:
        for i in range(num_pixels):
            for channel in range(3):
                out[u64(3 * i + channel)] = image[i] >> (8 * channel)


@helper()
def _erase(row: Rows, tables: Tables, planar: bool, out: Array) -> None:
    """Run an `ERASE` on an image that has its output values."""
    height, width = result_size(row)
    channels = tables.shape[1]
    key = int(row[op.KEY])
    top = int(row[op.RECT_START])
    left = int(row[op.RECT_START + 1])
    num_columns = int(row[op.RECT_SIZE + 1])
    noise_step = int(row[op.IS_PER_PIXEL])  # With 0, all pixels get the noise of the first.
    for channel in range(channels):
        table = tables[int(row[op.TABLE]), channel]
        if planar:
            channel_start = channel * height * width
            pixel_stride = 1
        else:
            channel_start = channel
            pixel_stride = channels
        for y in range(top, top + int(row[op.RECT_SIZE])):
            first_pixel = y * width + left
            line = out[channel_start + first_pixel * pixel_stride :]
            # Two loops, so that the first is vectorised. It leaves each entry's number in the line.
            for x in range(num_columns):
                position = 3 * (first_pixel + x) * noise_step + channel
                line[u64(x * pixel_stride)] = op.noise_index(key, position)
            for x in range(num_columns):
                line[u64(x * pixel_stride)] = table[line[u64(x * pixel_stride)]]


@helper()
def _write_floats(image: Image, rows: Rows, tables: Tables, planar: bool, out: Array) -> None:
    """Write the image as floats, and erase parts of it. `rows` are any `ERASE`s and the `END`."""
    height, width = result_size(rows[0])
    _look_up_levels(image, height * width, tables, planar, out)
    for i in range(len(rows) - 1):
        _erase(rows[i], tables, planar, out)


@kernel(
    "(int32[::1], int64[:, ::1], float64[:, :, ::1], int64, int32[::1], int64[::1], "
    "uint32[:, :, ::1], int64, boolean, uint8[::1], int64)",
    uses=_RUN_SOURCES,
)
def run(
    source: Image,
    regions: Ints,
    drawn: Rows,
    number: int,
    work: Image,
    addresses: Ints,
    tables: Tables,
    item_size: int,
    planar: bool,
    batch: Bytes,
    batch_row: int,
) -> None:
    """Run the operations of image `number`, and write the result as that row of `batch`.

    `source` has a part of the image, whose top, left, height and width are in its row of
    `regions`. `work` is scratch memory, and `addresses` is from `prepare`. The three arguments
    before `batch` are an `Encoding`.
    """
    rows = drawn[number]
    end = 0
    max_pixels = 0
    while rows[end, op.KIND] != op.END:
        max_pixels = max(max_pixels, int(rows[end, op.HEIGHT] * rows[end, op.WIDTH]))
        if rows[end, op.KIND] == op.RESAMPLE:
            max_pixels = max(max_pixels, geometry.pixels_between_passes(rows[end]))
        end += 1

    # Two buffers take turns to hold the result, and a third is for the middle of a resize.
    buffer_size = (max_pixels // LANES + 4) * LANES
    if 3 * buffer_size > len(work):
        work = np.empty(3 * buffer_size, np.int32)
    image = source
    result = work[:buffer_size]
    spare = work[buffer_size : 2 * buffer_size]
    region = (regions[number, 0], regions[number, 1], regions[number, 2], regions[number, 3])
    i = 0
    while op.END < rows[i, op.KIND] < op.ERASE:
        kind = int(rows[i, op.KIND])
        if kind == op.RESAMPLE:
            resample(image, region, rows[i], work[2 * buffer_size :], result)
        elif not (addresses[kind] and _call_address(addresses[kind], image, rows[i], result)):
            raise RuntimeError("a pixel operation failed")
        image = result
        result, spare = spare, result
        region = (0, 0, int(rows[i, op.HEIGHT]), int(rows[i, op.WIDTH]))
        i += 1

    _, _, height, width = region
    channels = tables.shape[1]
    num_bytes = height * width * channels * item_size
    out = batch[batch_row * num_bytes : (batch_row + 1) * num_bytes]
    if i == 0 or len(out) != num_bytes:
        raise IndexError("the image does not fit the output")
    if item_size == 1:
        _copy_levels(image, height * width, channels, planar, out)
    elif item_size == 2:
        _write_floats(image, rows[i : end + 1], tables, planar, out.view(np.uint16))
    else:
        _write_floats(image, rows[i : end + 1], tables, planar, out.view(np.uint32))


@kernel(
    f"({decoder.DATA}, int64[:, ::1], int64[:, ::1], {decoder.MEMORY}, int64[:, ::1], "
    "float64[:, :, ::1], int32[::1], int64[::1], uint32[:, :, ::1], int64, boolean, uint8[::1])",
    uses=[*_RUN_SOURCES, *decoder.SOURCES, "backends/numba/primitives/calls"],
)
def run_jpegs(
    data: Bytes,
    spans: Ints,
    areas: Ints,
    memory: decoder.Memory,
    regions: Ints,
    drawn: Rows,
    work: Image,
    addresses: Ints,
    tables: Tables,
    item_size: int,
    planar: bool,
    batch: Bytes,
) -> tuple[Mask, float]:
    """Decode an area of the JPEG in each span of `data`, and `run` it into its row of `batch`.

    Return which rows were done, and the seconds spent in `run`. An empty area is skipped, and one
    that the decoder declines is made empty.
    """
    is_done = np.zeros(len(spans), np.bool_)
    run_seconds = 0.0
    for row in range(len(spans)):
        if not areas[row, _AREA_BOTTOM]:
            continue
        jpeg = data[spans[row, 0] : spans[row, 1]]
        image = decoder.decode_area(jpeg, areas[row], False, memory)
        if len(image) == 0:
            areas[row, _AREA_BOTTOM] = 0
            continue
        started = seconds()
        run(image, regions, drawn, row, work, addresses, tables, item_size, planar, batch, row)
        run_seconds += seconds() - started
        is_done[row] = True
    return is_done, run_seconds

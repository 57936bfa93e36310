"""The kernel that runs one image's operations, and writes the result into its batch.

It calls most operations by their addresses. So each is compiled only if a transform uses it, and
an image still costs one call from Python.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy import uint64 as u64
from numpy.typing import NDArray

from tfbridge.arrays import Array, Bytes, Ints, Mask
from tfbridge.backends.numba.jit import callback, helper, helpers_in, kernel
from tfbridge.backends.numba.primitives.vectors import LANES
from tfbridge.images import philox
from tfbridge.images.augment.drawing import geometry, interpreter, sampling
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.kernels import colour, filters, levels, moving
from tfbridge.images.augment.kernels.channels import Image, size_of
from tfbridge.images.augment.kernels.resampling import resample
from tfbridge.images.codecs.jpeg_kernels import decoder

Tables = NDArray[np.uint32]

# Each takes an image, which it may spoil, the operation's row and the result. It returns True.
_FUNCTIONS = {
    op.PAD: moving.pad,
    op.COVER: moving.cover,
    op.WARP: moving.warp,
    op.TENSOR_WARP: moving.tensor_warp,
    **dict.fromkeys((op.BRIGHTNESS, op.CONTRAST, op.SATURATION), colour.enhance),
    op.HUE: colour.hue,
    op.TENSOR_HUE: colour.tensor_hue,
    **dict.fromkeys((op.SOLARIZE, op.SOLARIZE_ADD, op.POSTERIZE), levels.threshold),
    **dict.fromkeys((op.AUTOCONTRAST, op.EQUALIZE), levels.stretch),
    op.SHARPNESS: filters.sharpness,
    op.GAUSSIAN_BLUR: filters.gaussian_blur,
    op.BOX_BLUR: filters.box_blur,
}
_ROWS = "images/augment/drawing/operations"
_VECTORS = [
    _ROWS,
    "backends/numba/primitives/pointers",
    "backends/numba/primitives/vectors",
    "images/augment/kernels/channels",
]
_RUNNING = [*_VECTORS, "images/augment/drawing/geometry", "images/augment/kernels/resampling"]

jpegs = decoder

for _module in philox, geometry, sampling, interpreter:
    helpers_in(_module, but=[interpreter.draw])
helper(inline=True)(op.noise_place)

draw = kernel(
    "(float64[:, ::1], int64, int64[:, ::1], uint64[::1], int64, float64[:, :, ::1], "
    "int64[:, ::1])",
    True,
    [
        _ROWS,
        "images/philox",
        "images/augment/drawing/code",
        "images/augment/drawing/geometry",
        "images/augment/drawing/sampling",
    ],
)(interpreter.draw)


@functools.cache
def _compiled(function: Any) -> Any:
    uses = [*_VECTORS, "images/augment/kernels/colour"]
    return callback("uint8(int32[::1], float64[::1], int32[::1])", function, uses)


def prepare(kinds: Collection[int]) -> Ints:
    """Compile these kinds of operation, and return the address of each at its number."""
    addresses = np.zeros(op.ERASE, np.int64)
    for kind in _FUNCTIONS.keys() & kinds:
        addresses[kind] = _compiled(_FUNCTIONS[kind]).address
    return addresses


@intrinsic  # type: ignore[untyped-decorator]
def _call(_: Any, address: Any, image: Any, row: Any, out: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        function = ir.FunctionType(ir.IntType(8), [own.type for own in given[1:]])
        return builder.call(builder.inttoptr(given[0], function.as_pointer()), given[1:])

    return numba.uint8(address, image, row, out), generate


@helper()
def _encode(image: Image, count: int, tables: Tables, planar: bool, out: Array) -> None:
    levels, red = image.view(np.uint8), tables[0, 0]
    if tables.shape[1] == 1:
        for at in range(count):
            out[at] = red[levels[4 * at]]
        return
    green, blue = tables[0, 1], tables[0, 2]
    step, apart = (u64(1), u64(count)) if planar else (u64(3), u64(1))
    for at in range(count):
        first, place = u64(4 * at), u64(at) * step
        out[place] = red[levels[first]]
        out[place + apart] = green[levels[first + u64(1)]]
        out[place + apart + apart] = blue[levels[first + u64(2)]]


@helper()
def _copy_levels(image: Image, count: int, channels: int, planar: bool, out: Bytes) -> None:
    """`_encode` for uint8, whose table changes nothing."""
    if planar or channels == 1:
        for channel in range(channels):
            plane, shift = out[channel * count :], np.int32(8 * channel)
            for at in range(count):
                plane[at] = image[at] >> shift
    else:
        for at in range(count):
            for channel in range(3):
                out[u64(3 * at + channel)] = image[at] >> 8 * channel


@helper()
def _erase(row: Rows, tables: Tables, planar: bool, out: Array) -> None:
    (height, width), channels, key = size_of(row), tables.shape[1], int(row[op.KEY])
    top, left, step = int(row[op.INSET_AT]), int(row[op.INSET_AT + 1]), int(row[op.IS_PER_PIXEL])
    for channel in range(channels):
        table = tables[int(row[op.TABLE]), channel]
        first, stride = (channel * height * width, 1) if planar else (channel, channels)
        for y in range(top, top + int(row[op.INSET])):
            for at in range(y * width + left, y * width + left + int(row[op.INSET + 1])):
                place = op.noise_place(key, 3 * at * step + channel)
                out[u64(first + at * stride)] = table[place]


@helper()
def _write(image: Image, rows: Rows, tables: Tables, planar: bool, out: Array) -> None:
    """Write an image as floats, and erase as `rows` say, which are the rest of its operations."""
    height, width = size_of(rows[0])
    _encode(image, height * width, tables, planar, out)
    for number in range(len(rows) - 1):
        _erase(rows[number], tables, planar, out)


@kernel(
    "(int32[::1], int64[:, ::1], float64[:, :, ::1], int64, int32[::1], int64[::1], "
    "uint32[:, :, ::1], int64, boolean, uint8[::1], int64)",
    uses=_RUNNING,
)
def run(
    source: Image,
    places: Ints,
    drawn: Rows,
    number: int,
    work: Image,
    addresses: Ints,
    tables: Tables,
    item_size: int,
    planar: bool,
    batch: Bytes,
    slot: int,
) -> None:
    rows, last, largest = drawn[number], 0, 0
    while rows[last, op.KIND] != op.END:
        largest = max(largest, int(rows[last, op.HEIGHT] * rows[last, op.WIDTH]))
        if rows[last, op.KIND] == op.RESAMPLE:
            largest = max(largest, geometry.pixels_between_passes(rows[last]))
        last += 1
    room = (largest // LANES + 4) * LANES
    work = work if 3 * room <= len(work) else np.empty(3 * room, np.int32)
    image, result, spare = source, work[:room], work[room : 2 * room]
    place, at = (places[number, 0], places[number, 1], places[number, 2], places[number, 3]), 0
    while op.END < rows[at, op.KIND] < op.ERASE:
        kind = int(rows[at, op.KIND])
        if kind == op.RESAMPLE:
            resample(image, place, rows[at], work[2 * room :], result)
        elif not (addresses[kind] and _call(addresses[kind], image, rows[at], result)):
            raise RuntimeError("a pixel operation failed")
        image, result, spare = result, spare, result
        place, at = (0, 0, int(rows[at, op.HEIGHT]), int(rows[at, op.WIDTH])), at + 1
    size = place[2] * place[3] * tables.shape[1] * item_size
    out = batch[slot * size : (slot + 1) * size]
    if at == 0 or len(out) != size:
        raise IndexError("the image does not fit the output")
    if item_size == 1:
        _copy_levels(image, place[2] * place[3], tables.shape[1], planar, out)
    elif item_size == 2:
        _write(image, rows[at : last + 1], tables, planar, out.view(np.uint16))
    else:
        _write(image, rows[at : last + 1], tables, planar, out.view(np.uint32))


@kernel(
    f"({decoder.DATA}, int64[:, ::1], int64[:, ::1], {decoder.MEMORY}, int64[:, ::1], "
    "float64[:, :, ::1], int32[::1], int64[::1], uint32[:, :, ::1], int64, boolean, uint8[::1])",
    uses=[*_RUNNING, *decoder.SOURCES],
)
def run_jpegs(
    data: Bytes,
    spans: Ints,
    areas: Ints,
    memory: Any,
    places: Ints,
    drawn: Rows,
    work: Image,
    addresses: Ints,
    tables: Tables,
    item_size: int,
    planar: bool,
    batch: Bytes,
) -> Mask:
    """Decode each area that is not empty, and `run` it into its row. Returns which were done.

    It empties the areas that the decoder declines.
    """
    is_done = np.zeros(len(spans), np.bool_)
    for row in range(len(spans)):
        if areas[row, 2]:
            own = data[spans[row, 0] : spans[row, 1]]
            image = decoder.decode_area(own, areas[row], False, memory)
            is_done[row] = len(image) > 0
            areas[row, 2] *= is_done[row]
            if is_done[row]:
                run(
                    image,
                    places,
                    drawn,
                    row,
                    work,
                    addresses,
                    tables,
                    item_size,
                    planar,
                    batch,
                    row,
                )
    return is_done

"""`jpeg_layout` compiled, with vector code for its two NumPy steps, and with skimming."""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic, overload

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends import jpeg_layout
from tfbridge.backends.numba.jit import HELPER_OPTIONS, helpers_in, kernel
from tfbridge.backends.numba.jpeg.skimming import skim_pieces
from tfbridge.backends.numba.primitives.bits import trailing_zeros

_LANES = 64


@intrinsic  # type: ignore[untyped-decorator]
def _marker_bits(_: Any, data: Any, position: Any) -> Any:
    """Return a mask whose bit i says whether a marker is at `position + i`.

    It reads one byte past the lanes.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), _LANES)
        base = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        first = builder.gep(base, [arguments[1]])
        own, following = (
            builder.load(builder.bitcast(address, vector.as_pointer()), align=1)
            for address in (first, builder.gep(first, [ir.IntType(64)(1)]))
        )
        ones, zeros = vector([-1] * _LANES), vector([0] * _LANES)
        is_code = builder.and_(*(builder.icmp_unsigned("!=", following, v) for v in (ones, zeros)))
        is_marker = builder.and_(builder.icmp_unsigned("==", own, ones), is_code)
        return builder.bitcast(is_marker, ir.IntType(_LANES))

    return numba.int64(data, numba.int64), generate


def _find_markers(data: Bytes, start: int, end: int, found: Ints) -> int:
    if not 0 <= start <= end <= len(data):
        raise IndexError("the span is outside the data")
    count = 0
    while start + _LANES < end and count < len(found):
        bits = _marker_bits(data, start)
        while bits and count < len(found):
            found[count] = start + trailing_zeros(bits)
            count, bits = count + 1, bits & (bits - 1)
        start += _LANES
    while start + 1 < end and count < len(found):
        if data[start] == 0xFF and 0 < data[start + 1] < 0xFF:
            found[count] = start
            count += 1
        start += 1
    return count


def _copy(data: Bytes, start: int, end: int, out: Bytes, at: int) -> None:
    if not (0 <= start <= end <= len(data) and 0 <= at <= len(out) - (end - start)):
        raise IndexError("the span is outside the data or the output")
    source, target = data[start:end], out[at:]
    for index in range(len(source)):
        target[index] = source[index]


_REPLACED = {jpeg_layout.find_markers: _find_markers, jpeg_layout.copy: _copy}
for _plain, _compiled in _REPLACED.items():
    overload(_plain, HELPER_OPTIONS, strict=False)(lambda *_, own=_compiled: own)
helpers_in(jpeg_layout, but=_REPLACED)

read_layouts = kernel("(uint8[::1], int64[:, ::1], int64)", True)(jpeg_layout.read_layouts)
_CUTTING = "(uint8[::1], int64[:, ::1], int64[:, ::1], uint8[::1], int64[:, ::1])"
_cut = kernel(_CUTTING, True, ["jpeg/layout", "primitives/bits"])(jpeg_layout.cut_pieces)
_skim = kernel(
    _CUTTING, True, ["../jpeg_layout", "primitives/bits", "jpeg/huffman", "jpeg/layout"]
)(skim_pieces)


def cut_pieces(data: Bytes, layouts: Ints, areas: Ints, out: Bytes, pieces: Ints) -> None:
    """Cut pieces as `jpeg_layout.cut_pieces` does, but by skimming where that pays."""
    _skim(data, layouts, areas, out, pieces)
    _cut(data, layouts, areas, out, pieces)

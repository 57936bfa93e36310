"""Words of bits: loading them from bytes, and counting their ones and zeros."""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from tfbridge.backends.numba.primitives.pointers import pointer_to


def _counter(build: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return build(builder, arguments[0])

    return intrinsic(lambda _, word: (numba.int64(word), generate))


count_ones = _counter(lambda builder, word: builder.ctpop(word))
trailing_zeros = _counter(lambda builder, word: builder.cttz(word, ir.IntType(1)(0)))


def _loader(is_swapped: bool) -> Any:
    """Make `load(data, at)`, which gives the eight bytes at `at` as a number."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = pointer_to(context, builder, signature.args[0], arguments[0], arguments[1], 8)
        word = builder.load(builder.bitcast(first, ir.IntType(64).as_pointer()), align=1)
        return builder.bswap(word) if is_swapped else word

    return intrinsic(lambda _, data, at: (numba.uint64(data, numba.int64), generate))


load, load_little = _loader(True), _loader(False)  # Big-endian, and little-endian.

"""Words of bits: loading them from bytes, and counting their zeros."""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from tfbridge.backends.numba.primitives.pointers import pointer_to


@intrinsic  # type: ignore[untyped-decorator]
def trailing_zeros(_: Any, word: Any) -> Any:
    """Return the number of zero bits at the low end of a word."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return numba.int64(word), generate


@intrinsic  # type: ignore[untyped-decorator]
def load(_: Any, data: Any, at: Any) -> Any:
    """Return the eight bytes at `at` as a big-endian number."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first = pointer_to(context, builder, data, arguments[0], arguments[1], 8)
        address = builder.bitcast(first, ir.IntType(64).as_pointer())
        return builder.bswap(builder.load(address, align=1))

    return numba.uint64(data, numba.int64), generate

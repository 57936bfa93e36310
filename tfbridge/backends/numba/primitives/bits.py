"""Intrinsics that load 64-bit words from an array of bytes, and count their bits."""

from __future__ import annotations

from collections.abc import Callable

import numba
import numpy as np
from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from tfbridge.arrays import Bytes
from tfbridge.backends.numba.primitives.pointers import pointer_to

_WORD_BYTES = 8
_FALSE = ir.IntType(1)(0)


def _make_counter(build: Callable[[ir.IRBuilder, ir.Value], ir.Value]) -> Callable[..., int]:
    """Make `count(word)`, whose instruction `build` generates."""

    def generate(
        _context: BaseContext, builder: ir.IRBuilder, _: Signature, values: list[ir.Value]
    ) -> ir.Value:
        return build(builder, values[0])

    count: Callable[..., int] = intrinsic(lambda _, word: (numba.int64(word), generate))
    return count


def _make_loader(is_big_endian: bool) -> Callable[[Bytes, int], np.uint64]:
    """Make `load(data, position)`, which gives the eight bytes from there on as a number."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        data, position = values
        data_type, _ = signature.args
        first_byte = pointer_to(context, builder, data_type, data, position, _WORD_BYTES)
        word = builder.load(builder.bitcast(first_byte, ir.IntType(64).as_pointer()), align=1)
        if is_big_endian:
            return builder.bswap(word)
        return word

    load: Callable[[Bytes, int], np.uint64] = intrinsic(
        lambda _, data, position: (numba.uint64(data, numba.int64), generate)
    )
    return load


count_ones = _make_counter(lambda builder, word: builder.ctpop(word))
# The flag makes the result defined for a word of 0: it is 64.
trailing_zeros = _make_counter(lambda builder, word: builder.cttz(word, _FALSE))
load_big_endian = _make_loader(is_big_endian=True)
load_little_endian = _make_loader(is_big_endian=False)

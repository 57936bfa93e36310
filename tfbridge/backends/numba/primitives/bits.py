"""Streams of bits, highest first, and JPEG's rule that a zero follows each FF byte in them.

Nothing here is checked: callers leave `SLACK` bytes after the last that they use.
"""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic
from numpy import uint64 as u64

from tfbridge.arrays import Bytes
from tfbridge.backends.numba.jit import helper

SLACK = 16
_WORD = ir.IntType(64)
_LOW_BITS, _TOP_BITS, _ONES = (
    u64(0x7F7F7F7F7F7F7F7F),
    u64(0x8080808080808080),
    u64(0x0101010101010101),
)


def _zero_counter(instruction: str) -> Any:
    """An intrinsic that counts the zero bits at one end of a word."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(arguments[0], ir.IntType(1)(0))

    return intrinsic(lambda _, word: (numba.int64(word), generate))


leading_zeros, trailing_zeros = _zero_counter("ctlz"), _zero_counter("cttz")


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    base = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(base, [arguments[1]]), _WORD.as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def load(_: Any, data: Any, at: Any) -> Any:
    """Return the eight bytes at `at` as a big-endian number."""

    def generate(context: Any, builder: Any, *call: Any) -> Any:
        return builder.bswap(builder.load(_address(context, builder, *call), align=1))

    return numba.uint64(data, numba.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def store(_: Any, data: Any, at: Any, word: Any) -> Any:
    """Write `word` as eight big-endian bytes at `at`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        builder.store(builder.bswap(arguments[2]), address, align=1)
        return context.get_dummy_value()

    return numba.void(data, numba.int64, numba.uint64), generate


@helper()
def peek(bits: Bytes, position: int) -> u64:
    """Return a word whose top 57 bits or more are those from bit `position` on."""
    return u64(load(bits, position >> 3) << u64(position & 7))


@helper()
def put(bits: Bytes, position: int, word: u64) -> None:
    """Write the top 57 bits or more of `word` at bit `position`. Whatever followed is lost."""
    used = u64(position & 7)
    kept = u64(bits[position >> 3]) >> u64(8) - used << u64(8) - used << u64(56)
    store(bits, position >> 3, kept | word >> used)


@helper()
def copy_bits(source: Bytes, start: int, end: int, target: Bytes, position: int) -> int:
    """Copy the bits from `start` to `end` to bit `position`. Returns the position after them."""
    put(target, position, peek(source, start))
    at = (position >> 3) + 1
    for following in range(start + 8 - (position & 7), end, 56):
        store(target, at, peek(source, following))
        at += 7
    return position + end - start


@helper()
def _copy_until_ff(source: Bytes, start: int, end: int, target: Bytes, at: int) -> int:
    """Copy the bytes before the first FF, and return their number. A few more may be copied."""
    count = 0
    while start + count + 8 <= end:
        word = load(source, start + count)
        store(target, at + count, word)
        found = (word & _LOW_BITS) + _ONES & word & _TOP_BITS
        if found:
            return count + (int(leading_zeros(found)) >> 3)
        count += 8
    while start + count < end and source[start + count] != 0xFF:
        target[at + count] = source[start + count]
        count += 1
    return count


@helper()
def unstuff(data: Bytes, start: int, end: int, bits: Bytes) -> int:
    """Copy a scan without its added zeros. Returns its size, or 0 unless the image ends there."""
    size = 0
    while True:
        count = _copy_until_ff(data, start, end, bits, size)
        start, size = start + count + 2, size + count
        if start > end or data[start - 1]:
            return size if start <= end and data[start - 1] == 0xD9 else 0
        bits[size] = 0xFF
        size += 1


@helper()
def stuff(bits: Bytes, size: int, out: Bytes, at: int, limit: int) -> int:
    """Copy a scan into `out` with a zero after each FF, and end the image: `unstuff` reversed.

    Returns the end in `out`, or 0 if it comes near `limit`.
    """
    start = 0
    while at + size - start + SLACK <= limit:
        count = _copy_until_ff(bits, start, size, out, at)
        start, at = start + count + 1, at + count + 2
        out[at - 2], out[at - 1] = 0xFF, 0 if start <= size else 0xD9
        if start > size:
            return at
    return 0

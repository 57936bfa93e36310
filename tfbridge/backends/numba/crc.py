"""Checking and writing the CRCs of a batch of frames, with the processor's CRC-32C instruction.

A frame is the payload's length in 8 bytes, the masked CRC of those, the payload, and its masked
CRC. `all_intact` and `write_framing` are the kernels, and are None without that instruction.
"""

from __future__ import annotations

from collections.abc import Callable

import google_crc32c
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import has_instructions, helper, kernel
from tfbridge.backends.numba.primitives.pointers import pointer_to
from tfbridge.backends.numba.primitives.vectors import call_llvm
from tfbridge.records.format.framing import CRC_MASK_DELTA

_LENGTH_BYTES = 8
_CRC_BYTES = 4
_HEADER_BYTES = _LENGTH_BYTES + _CRC_BYTES
_WORD_BYTES = 8
# The instruction takes three cycles, and one can start in each. So three blocks are done at once.
_BLOCK_BYTES = 256


def _make_crc_step(
    llvm_name: str, crc_type: ir.IntType, operand_type: ir.IntType
) -> Callable[[int, Bytes, int], int]:
    """Make `step(crc, buffer, position)`, which folds one operand's worth of bytes into a CRC."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]
    ) -> ir.Value:
        crc, buffer, position = values
        _, buffer_type, _ = signature.args
        num_bytes = operand_type.width // 8
        first_byte = pointer_to(context, builder, buffer_type, buffer, position, num_bytes)
        address = builder.bitcast(first_byte, operand_type.as_pointer())
        operands = [builder.trunc(crc, crc_type), builder.load(address, align=1)]
        return builder.zext(call_llvm(builder, llvm_name, crc_type, *operands), ir.IntType(64))

    def step(
        _: object, crc: types.Type, buffer: types.Array, position: types.Type
    ) -> tuple[Signature, Callable[..., ir.Value]]:
        return numba.int64(numba.int64, buffer, numba.int64), generate

    compiled: Callable[[int, Bytes, int], int] = intrinsic(step)
    return compiled


_fold_word = _make_crc_step("llvm.x86.sse42.crc32.64.64", ir.IntType(64), ir.IntType(64))
_fold_byte = _make_crc_step("llvm.x86.sse42.crc32.32.8", ir.IntType(32), ir.IntType(8))


def _make_skip_table() -> Ints:
    """Return what a block of zeros makes of a CRC, for each value of each of its four bytes."""
    zeros = bytes(_BLOCK_BYTES)
    table = np.zeros((_CRC_BYTES, 256), np.int64)
    for byte, bit in np.ndindex(_CRC_BYTES, 8):  # A CRC is linear in its bits.
        # The library inverts a CRC before and after.
        skipped = google_crc32c.extend(0xFFFFFFFF ^ (1 << (8 * byte + bit)), zeros) ^ 0xFFFFFFFF
        table[byte, 1 << bit : 2 << bit] = table[byte, : 1 << bit] ^ skipped
    return table


_SKIP_TABLE = _make_skip_table()


@helper(inline=True)
def _skip_block(crc: int) -> int:
    """Return the CRC after a block of zeros."""
    skipped = 0
    for byte in range(_CRC_BYTES):
        skipped ^= _SKIP_TABLE[byte, (crc >> (8 * byte)) & 0xFF]
    return skipped


@helper(inline=True)
def _fold_three_blocks(crc: int, buffer: Bytes, start: int) -> int:
    second = third = 0
    for position in range(start, start + _BLOCK_BYTES, _WORD_BYTES):
        crc = _fold_word(crc, buffer, position)
        second = _fold_word(second, buffer, position + _BLOCK_BYTES)
        third = _fold_word(third, buffer, position + 2 * _BLOCK_BYTES)
    return _skip_block(_skip_block(crc) ^ second) ^ third


@helper(boundscheck=True)
def _read_little_endian(buffer: Bytes, start: int, size: int) -> int:
    value = 0
    for i in range(size):
        value |= int(buffer[start + i]) << (8 * i)
    return value


@helper(boundscheck=True)
def _write_little_endian(buffer: Bytes, start: int, size: int, value: int) -> None:
    for i in range(size):
        buffer[start + i] = (value >> (8 * i)) & 0xFF


@helper(boundscheck=True)
def _masked_crc(buffer: Bytes, start: int, end: int) -> int:
    """Return the CRC-32C of `buffer[start:end]`, masked as TFRecord stores it.

    Return -1 unless the bytes, and room for a CRC after them, are inside the buffer.
    """
    if not 0 <= start <= end <= len(buffer) - _CRC_BYTES:
        return -1
    crc = 0xFFFFFFFF
    while start + 3 * _BLOCK_BYTES <= end:
        crc = _fold_three_blocks(crc, buffer, start)
        start += 3 * _BLOCK_BYTES
    words_end = end - (end - start) % _WORD_BYTES
    for position in range(start, words_end, _WORD_BYTES):
        crc = _fold_word(crc, buffer, position)
    for position in range(words_end, end):
        crc = _fold_byte(crc, buffer, position)
    crc ^= 0xFFFFFFFF
    rotated = (crc >> 15) | (crc << 17)
    return (rotated + CRC_MASK_DELTA) & 0xFFFFFFFF


@helper(boundscheck=True)
def _is_followed_by_its_crc(buffer: Bytes, start: int, end: int) -> bool:
    crc = _masked_crc(buffer, start, end)
    return crc >= 0 and crc == _read_little_endian(buffer, end, _CRC_BYTES)


def _write_framing(buffer: Bytes, starts: Ints, ends: Ints) -> None:
    """Write the header and footer around each payload."""
    for row in range(len(starts)):
        start = starts[row]
        end = ends[row]
        length_start = start - _HEADER_BYTES
        length_end = start - _CRC_BYTES
        _write_little_endian(buffer, length_start, _LENGTH_BYTES, end - start)
        length_crc = _masked_crc(buffer, length_start, length_end)
        _write_little_endian(buffer, length_end, _CRC_BYTES, length_crc)
        _write_little_endian(buffer, end, _CRC_BYTES, _masked_crc(buffer, start, end))


def _all_intact(buffer: Bytes, starts: Ints, ends: Ints) -> bool:
    """Return whether the frame around every payload has the right length and CRCs."""
    for row in range(len(starts)):
        start = starts[row]
        end = ends[row]
        length_start = start - _HEADER_BYTES
        if not (
            _is_followed_by_its_crc(buffer, length_start, start - _CRC_BYTES)
            and _read_little_endian(buffer, length_start, _LENGTH_BYTES) == end - start
            and _is_followed_by_its_crc(buffer, start, end)
        ):
            return False
    return True


all_intact: Callable[[Bytes, Ints, Ints], bool] | None = None
write_framing: Callable[[Bytes, Ints, Ints], None] | None = None
if has_instructions("sse4.2"):
    _SIGNATURE = "(uint8[::1], int64[::1], int64[::1])"
    _USES = ["backends/numba/primitives/pointers", "backends/numba/primitives/vectors"]
    all_intact = kernel(_SIGNATURE, boundscheck=True, uses=_USES)(_all_intact)
    write_framing = kernel(_SIGNATURE, boundscheck=True, uses=_USES)(_write_framing)

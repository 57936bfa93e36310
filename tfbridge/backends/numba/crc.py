"""Checking a whole batch of frames with the processor's CRC-32C instruction."""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import binding, ir
from numba.extending import intrinsic

from tfbridge.arrays import Bytes, Ints
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.primitives.pointers import pointer_to
from tfbridge.records.format.framing import CRC_MASK_DELTA


def _has_instruction() -> bool:
    if numba.config.CPU_NAME or numba.config.CPU_FEATURES is not None:
        return "+sse4.2" in (numba.config.CPU_FEATURES or "")  # It is for some other processor.
    is_x86_64 = binding.get_process_triple().startswith("x86_64")
    return is_x86_64 and bool(binding.get_host_cpu_features().get("sse4.2"))


def _instruction(name: str, state: Any, operand: Any) -> Any:
    """Make `step(crc, buffer, position)`, which folds one operand's worth of bytes into a CRC."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        crc, buffer, position = arguments
        first = pointer_to(
            context, builder, signature.args[1], buffer, position, operand.width // 8
        )
        address = builder.bitcast(first, operand.as_pointer())
        function = builder.module.declare_intrinsic(
            name, fnty=ir.FunctionType(state, [state, operand])
        )
        result = builder.call(function, [builder.trunc(crc, state), builder.load(address, align=1)])
        return builder.zext(result, ir.IntType(64))

    def step(_: Any, crc: Any, buffer: Any, position: Any) -> Any:
        return numba.int64(numba.int64, buffer, numba.int64), generate

    return intrinsic(step)


_fold_word = _instruction("llvm.x86.sse42.crc32.64.64", ir.IntType(64), ir.IntType(64))
_fold_byte = _instruction("llvm.x86.sse42.crc32.32.8", ir.IntType(32), ir.IntType(8))


@helper(boundscheck=True)
def _little_endian(buffer: Bytes, start: int, size: int) -> int:
    value = 0
    for i in range(size):
        value |= int(buffer[start + i]) << 8 * i
    return value


@helper(boundscheck=True)
def _put_little_endian(buffer: Bytes, start: int, size: int, value: int) -> None:
    for i in range(size):
        buffer[start + i] = value >> 8 * i & 0xFF


@helper(boundscheck=True)
def _masked_crc(buffer: Bytes, start: int, end: int) -> int:
    """Return the masked CRC-32C of `buffer[start:end]`.

    It is -1 unless the bytes, and room for a CRC after them, are inside the buffer.
    """
    if not 0 <= start <= end <= len(buffer) - 4:
        return -1
    crc = 0xFFFFFFFF
    words_end = end - (end - start) % 8
    for position in range(start, words_end, 8):
        crc = _fold_word(crc, buffer, position)
    for position in range(words_end, end):
        crc = _fold_byte(crc, buffer, position)
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + CRC_MASK_DELTA) & 0xFFFFFFFF


@helper(boundscheck=True)
def _is_followed_by_its_crc(buffer: Bytes, start: int, end: int) -> bool:
    crc = _masked_crc(buffer, start, end)
    return crc >= 0 and crc == _little_endian(buffer, end, 4)


def _seal(buffer: Bytes, starts: Ints, ends: Ints) -> None:
    """Write the header and footer around each payload."""
    for row in range(len(starts)):
        start, end = starts[row], ends[row]
        _put_little_endian(buffer, start - 12, 8, end - start)
        _put_little_endian(buffer, start - 4, 4, _masked_crc(buffer, start - 12, start - 4))
        _put_little_endian(buffer, end, 4, _masked_crc(buffer, start, end))


def _all_intact(buffer: Bytes, starts: Ints, ends: Ints) -> bool:
    for row in range(len(starts)):
        start, end = starts[row], ends[row]
        if not (
            _is_followed_by_its_crc(buffer, start - 12, start - 4)
            and _little_endian(buffer, start - 12, 8) == end - start
            and _is_followed_by_its_crc(buffer, start, end)
        ):
            return False
    return True


all_intact = seal = None
if _has_instruction():
    _compiled = kernel(
        "(uint8[::1], int64[::1], int64[::1])", True, ["backends/numba/primitives/pointers"]
    )
    all_intact, seal = _compiled(_all_intact), _compiled(_seal)

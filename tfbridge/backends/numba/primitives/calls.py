"""Calling C functions from kernels.

A kernel gets the function's address as an argument, because Numba cannot cache one that refers to a
ctypes object. It calls, for example, `memcpy(address, (target, source, size))`.
"""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numba.types import Tuple, Type, float64, int64, intc, intp, uintp, ulong, voidptr

# Takes the function's address and a tuple of its arguments.
CFunction = Callable[[int, tuple[object, ...]], int]


def address_of(function: str, *libraries: str | None) -> int:
    """Return a function's address in the first library that has it, or 0. None is this process."""
    for library in libraries:
        with contextlib.suppress(OSError, AttributeError):
            pointer = ctypes.cast(getattr(ctypes.CDLL(library), function), ctypes.c_void_p)
            return pointer.value or 0
    return 0


def _declare(result: Type, parameters: Sequence[Type]) -> CFunction:
    """Make the intrinsic that calls a C function with these types."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, _: Signature, values: list[ir.Value]
    ) -> ir.Value:
        address, argument_tuple = values
        parameter_types = [context.get_value_type(parameter) for parameter in parameters]
        function_type = ir.FunctionType(context.get_value_type(result), parameter_types)
        function = builder.inttoptr(address, function_type.as_pointer())
        arguments = [builder.extract_value(argument_tuple, i) for i in range(len(parameters))]
        return builder.call(function, arguments)

    def call(
        _: object, address: Type, arguments: Type
    ) -> tuple[Signature, Callable[..., ir.Value]]:
        return result(uintp, Tuple(parameters)), generate

    function: CFunction = intrinsic(call)
    return function


def _make_clock() -> Callable[[], float]:
    """Make `seconds()`, which reads the clock of `time.monotonic`."""

    def generate(context: BaseContext, builder: ir.IRBuilder, *_: object) -> ir.Value:
        long_type = context.get_value_type(intp)
        int_type = context.get_value_type(intc)
        timespec = cgutils.alloca_once(builder, ir.LiteralStructType([long_type, long_type]))
        function_type = ir.FunctionType(int_type, [int_type, timespec.type])
        function = cgutils.get_or_insert_function(builder.module, function_type, "clock_gettime")
        builder.call(function, [int_type(time.CLOCK_MONOTONIC), timespec])
        double = ir.DoubleType()
        whole, nanoseconds = (
            builder.sitofp(builder.extract_value(builder.load(timespec), field), double)
            for field in range(2)
        )
        return builder.fadd(whole, builder.fmul(nanoseconds, double(1e-9)))

    clock: Callable[[], float] = intrinsic(lambda _: (float64(), generate))
    return clock


seconds = _make_clock()
pread = _declare(intp, (intc, voidptr, uintp, int64))
posix_fadvise = _declare(intc, (intc, int64, int64, intc))
fstat = _declare(intc, (intc, voidptr))
memcpy = _declare(voidptr, (voidptr, voidptr, uintp))
uncompress = _declare(intc, (voidptr, voidptr, voidptr, ulong))

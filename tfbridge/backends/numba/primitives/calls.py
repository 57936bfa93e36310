"""Calling C functions from kernels.

A kernel gets the function's address as an argument, because Numba cannot cache one that refers to a
ctypes object. It calls, for example, `memcpy(address, (target, source, size))`.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numba.types import Tuple, Type, int64, intc, intp, uintp, ulong, voidptr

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


pread = _declare(intp, (intc, voidptr, uintp, int64))
posix_fadvise = _declare(intc, (intc, int64, int64, intc))
fstat = _declare(intc, (intc, voidptr))
memcpy = _declare(voidptr, (voidptr, voidptr, uintp))
uncompress = _declare(intc, (voidptr, voidptr, voidptr, ulong))

"""Calling C functions from kernels by address, which unlike a ctypes object allows caching."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic
from numba.types import Tuple, int64, intc, intp, uintp, ulong, voidptr


def address_of(function: str, *libraries: str | None) -> int:
    """The address of a function in the first library that has it, or 0. None is this process."""
    for library in libraries:
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(getattr(ctypes.CDLL(library), function), ctypes.c_void_p).value or 0
    return 0


def _c_function(result: Any, *parameters: Any) -> Any:
    """Make `function(address, arguments)`, which calls C with a tuple of these types."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        returned, *taken = map(context.get_value_type, (result, *parameters))
        function = builder.inttoptr(values[0], ir.FunctionType(returned, taken).as_pointer())
        arguments = [builder.extract_value(values[1], n) for n in range(len(taken))]
        return builder.call(function, arguments)

    def typed(_: Any, address: Any, arguments: Any) -> Any:
        return result(uintp, Tuple(parameters)), generate

    return intrinsic(typed)


pread = _c_function(intp, intc, voidptr, uintp, int64)
posix_fadvise = _c_function(intc, intc, int64, int64, intc)
fstat = _c_function(intc, intc, voidptr)
memcpy = _c_function(voidptr, voidptr, voidptr, uintp)
uncompress = _c_function(intc, voidptr, voidptr, voidptr, ulong)

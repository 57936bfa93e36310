"""Calling C functions from kernels by address, which unlike a ctypes object allows caching."""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


def address_of(function: str, *libraries: str | None) -> int:
    """0 if none has it. None stands for the process itself."""
    for library in libraries:
        with contextlib.suppress(OSError, AttributeError):
            return ctypes.cast(getattr(ctypes.CDLL(library), function), ctypes.c_void_p).value or 0
    return 0


@intrinsic  # type: ignore[untyped-decorator]
def call(_: Any, address: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """For a function of up to four integers or pointers. Gives the low 32 bits of its result."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * 4)
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return types.int32(*[types.uint64] * 5), generate

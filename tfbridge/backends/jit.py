"""How kernels are compiled."""

from __future__ import annotations

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

_NEWEST_KNOWN = 0, 68


def kernel(
    signature: str, boundscheck: bool | None = None, uses: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Compile at import, to run without the GIL, and cache on disk where possible.

    One signature a kernel: with several, ranks that fill Numba's cache at once can mix them up.
    Numba notices edits to the kernel's own file only, so name other modules of helpers in `uses`.
    """

    def compiled(function: Function) -> Function:
        with contextlib.suppress(OSError):  # Without sources, nothing is cached either.
            sources = b"".join(Path(__file__).with_name(f"{name}.py").read_bytes() for name in uses)
            function.__qualname__ += f"_{zlib.crc32(sources):08x}" if uses else ""
        options = {"nogil": True, "boundscheck": boundscheck, "error_model": "numpy"}
        try:
            return cast(Function, _cached(function, signature, options))
        except Exception:  # The cache is unwritable or damaged. Any other failure comes again.
            return cast(Function, numba.njit(signature, **options)(function))

    return compiled


def _cached(function: Any, signature: str, options: dict[str, Any]) -> Any:
    """Before it loads a cached kernel, Numba prepares to compile, which takes most of a second.

    Loading needs only its runtime. That is not a promise of Numba's, hence the check of versions.
    """
    if numba.version_info.short > _NEWEST_KNOWN:
        return numba.njit(signature, cache=True, **options)(function)
    from numba.core.runtime import rtsys

    dispatcher = numba.njit(cache=True, **options)(function)
    rtsys.initialize(dispatcher.targetctx)
    cache = dispatcher._cache
    cache.load_overload = lambda *key: cache._load_overload(*key) or _announce_compiling()
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


@functools.cache
def _announce_compiling() -> None:
    if sys.stderr and sys.stderr.isatty():
        print("tfbridge: compiling kernels, which later runs will reuse", file=sys.stderr)


def helper(boundscheck: bool | None = None, inline: bool = False) -> Callable[[Function], Function]:
    """Let kernels call a function, which stays plain Python to everything else."""

    def registered(function: Function) -> Function:
        # Helpers allocate nothing, so counting references to their arrays would be pure cost.
        options = {"boundscheck": boundscheck, "error_model": "numpy", "forceinline": inline}
        register_jitable(_nrt=False, **options)(function)
        return function

    return registered

"""How kernels are compiled."""

from __future__ import annotations

import inspect
import pkgutil
import posixpath
import sys
import zlib
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import register_jitable

from tfbridge.host import upstream

Function = TypeVar("Function", bound=Callable[..., Any])

# Helpers allocate nothing, so counting references to their arrays would be pure cost.
HELPER_OPTIONS = {"error_model": "numpy", **upstream.NUMBA_WITHOUT_REFERENCE_COUNTS}


def kernel(
    signature: str, boundscheck: bool | None = None, uses: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """A decorator that compiles a function at import, to run without the GIL, and caches it.

    A kernel has one signature: with several, ranks that fill Numba's cache at once can mix them
    up. Numba notices edits to the kernel's own file only, so `uses` names the other modules of
    its helpers, by their paths from this folder.
    """

    def compiled(function: Function) -> Function:
        if uses and __file__.endswith(".py"):  # Without sources, nothing is cached either.
            files = (posixpath.normpath(f"numba/{name}.py") for name in uses)
            sources = (pkgutil.get_data("tfbridge.backends", file) or b"" for file in files)
            function.__qualname__ += f"_{zlib.crc32(b''.join(sources)):08x}"
        options = {"nogil": True, "boundscheck": boundscheck, "error_model": "numpy"}
        with event.install_listener("numba:compile", _NOTICE):
            try:
                return cast(Function, numba.njit(signature, cache=True, **options)(function))
            except Exception:  # The cache is unwritable or damaged. Any other failure comes again.
                return cast(Function, numba.njit(signature, **options)(function))

    return compiled


class _Notice(event.Listener):  # type: ignore[misc]
    """Tells a terminal, once, why nothing seems to happen."""

    is_due = True

    def on_start(self, _: object) -> None:
        if self.is_due and sys.stderr and sys.stderr.isatty():
            print("tfbridge: compiling kernels, which later runs will reuse", file=sys.stderr)
        self.is_due = False

    def on_end(self, _: object) -> None:
        pass


_NOTICE = _Notice()


def helper(boundscheck: bool | None = None, inline: bool = False) -> Callable[[Function], Function]:
    """A decorator that lets kernels call a function, which stays plain Python to other callers."""

    def registered(function: Function) -> Function:
        register_jitable(boundscheck=boundscheck, forceinline=inline, **HELPER_OPTIONS)(function)
        return function

    return registered


def helpers_in(module: ModuleType, but: Collection[Any] = ()) -> None:
    """Let kernels call the functions of a module that runs as plain Python too."""
    for _, function in inspect.getmembers(module, lambda f: inspect.isfunction(f) and f not in but):
        helper(boundscheck=True)(function)

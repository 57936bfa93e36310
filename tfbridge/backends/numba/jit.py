"""How kernels are compiled."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import posixpath
import sys
import zlib
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any, TypeVar

import numba
from numba.core import event
from numba.extending import register_jitable

from tfbridge.host import upstream

Function = TypeVar("Function", bound=Callable[..., Any])

# Most helpers allocate nothing, so counting references to their arrays would be pure cost.
HELPER_OPTIONS = {"error_model": "numpy", **upstream.NUMBA_WITHOUT_REFERENCE_COUNTS}


def kernel(
    signature: str, boundscheck: bool | None = None, uses: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """A decorator that compiles a function at import, to run without the GIL, and caches it.

    A kernel has one signature: with several, ranks that fill Numba's cache at once can mix them
    up. Numba notices edits to the kernel's own file only, so `uses` names the other modules of
    its helpers, by their paths from this folder.
    """

    compiler = functools.partial(numba.njit, signature, nogil=True, boundscheck=boundscheck)
    return lambda function: _compiled(compiler, function, uses)


def callback(signature: str, function: Callable[..., Any], uses: Sequence[str]) -> Any:
    """Compile a function, as `kernel` does, for kernels to call by its `address`.

    It cannot raise to its caller: it prints the error and returns 0.
    """
    return _compiled(functools.partial(numba.cfunc, signature), function, uses)


def _compiled(compiler: Callable[..., Any], function: Any, uses: Sequence[str]) -> Any:
    if uses and __file__.endswith(".py"):  # Without sources, nothing is cached either.
        files = (posixpath.normpath(f"numba/{name}.py") for name in uses)
        sources = (pkgutil.get_data("tfbridge.backends", file) or b"" for file in files)
        function.__qualname__ += f"_{zlib.crc32(b''.join(sources)):08x}"
    with event.install_listener("numba:compile", _NOTICE):
        try:
            return compiler(cache=True, error_model="numpy")(function)
        except Exception:  # The cache is unwritable or damaged. Any other failure comes again.
            return compiler(error_model="numpy")(function)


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
_SHARED: set[Any] = set()  # Several kernels may ask for one module's functions.


def helper(
    boundscheck: bool | None = None, inline: bool = False, allocates: bool = False
) -> Callable[[Function], Function]:
    """A decorator that lets kernels call a function, which stays plain Python to other callers."""
    options = {"error_model": "numpy"} if allocates else HELPER_OPTIONS

    def registered(function: Function) -> Function:
        register_jitable(boundscheck=boundscheck, forceinline=inline, **options)(function)
        return function

    return registered


def helpers_in(module: ModuleType, but: Collection[Any] = ()) -> None:
    """Let kernels call the functions of a module that runs as plain Python too."""
    for _, function in inspect.getmembers(module, inspect.isfunction):
        if function not in but and function not in _SHARED:
            _SHARED.add(helper(boundscheck=True)(function))

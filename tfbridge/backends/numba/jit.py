"""How kernels are compiled."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pkgutil
import re
import threading
import zlib
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any, TypeVar

import numba
from llvmlite import binding
from numba.core import event
from numba.extending import register_jitable

from tfbridge.backends import compiling
from tfbridge.backends.compiling import NotCompiled
from tfbridge.host import upstream
from tfbridge.storage import locks

Function = TypeVar("Function", bound=Callable[..., Any])

_PATIENCE_SECONDS = 120  # Several times what any kernel takes.
# Most helpers allocate nothing, so counting references to their arrays would be pure cost.
HELPER_OPTIONS = {"error_model": "numpy", **upstream.NUMBA_WITHOUT_REFERENCE_COUNTS}


def kernel(
    signature: str, boundscheck: bool | None = None, uses: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """A decorator that compiles a function at import, to run without the GIL, and caches it.

    A kernel has one signature: with several, ranks that fill Numba's cache at once can mix them
    up. Numba notices edits to the kernel's own file only, so `uses` names the other modules of
    its helpers, by their paths from `tfbridge/`.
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
        sources = (pkgutil.get_data("tfbridge", f"{path}.py") or b"" for path in uses)
        function.__qualname__ += f"_{zlib.crc32(b''.join(sources)):08x}"
    # Hosts that share a cache share no lock, so other processors must write to other files.
    function.__qualname__ += f"_{_processor_tag()}"
    try:
        with event.install_listener("numba:run_pass", _Refusal()):
            return compiler(cache=True, error_model="numpy")(function)
    except NotCompiled:
        if not compiling.may_compile.get():
            raise
    except Exception:  # The cache is unwritable or damaged, which the next attempt finds too.
        pass
    compiling.say_once("", is_kept=cache_directory() is not None)
    try:
        with _turn():
            return compiler(cache=True, error_model="numpy")(function)
    except Exception:  # Any failure that is not the cache's comes again.
        return compiler(error_model="numpy")(function)


class _Refusal(event.Listener):  # type: ignore[misc]
    """Stops its own thread from compiling, so that it can only load from the cache."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def on_start(self, _: object) -> None:
        if threading.get_ident() == self._thread:
            raise NotCompiled

    def on_end(self, _: object) -> None:
        pass


def _turn() -> contextlib.ExitStack:
    """The lock under which one process compiles, so that the others find its work in the cache."""
    directory = numba.config.CACHE_DIR or os.path.dirname(__file__)
    with contextlib.suppress(OSError):  # Without it, work is only repeated.
        return locks.claim(directory, lambda path: os.open(path, os.O_RDONLY), _PATIENCE_SECONDS)
    return contextlib.ExitStack()


def cache_directory() -> str | None:
    """Where Numba keeps the kernels, or None if it has nowhere to."""
    try:
        return str(numba.njit(cache=True)(processor).stats.cache_path)
    except RuntimeError:
        return None


def processor() -> str:
    """The model that the kernels are compiled for."""
    return str(numba.config.CPU_NAME or binding.get_host_cpu_name())


@functools.cache
def _processor_tag() -> str:
    """The model and a hash of its features, for the names of files."""
    features = numba.config.CPU_FEATURES
    if features is None:
        with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every system.
            features = binding.get_host_cpu_features().flatten()
    model = re.sub(r"\W", "_", processor())
    return f"{model}_{zlib.crc32(str(features).encode()):08x}"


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

"""The decorators that compile functions with Numba, and cache the results.

A kernel is a compiled function that Python calls. A helper is a function that kernels call, and
that is compiled into each of them.
"""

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

Function = TypeVar("Function", bound=Callable[..., object])

_LOCK_TIMEOUT_SECONDS = 120  # Several times what any kernel takes to compile.
# Most helpers allocate nothing, so counting references to their arrays would be pure cost.
HELPER_OPTIONS = {"error_model": "numpy", **upstream.NUMBA_WITHOUT_REFERENCE_COUNTS}

# What `helpers_in` has registered. Several kernels may ask for one module's functions.
_registered_helpers: set[Callable[..., object]] = set()


def kernel(
    signature: str, boundscheck: bool | None = None, uses: Sequence[str] = ()
) -> Callable[[Function], Function]:
    """Return a decorator that compiles a function at import, to run without the GIL, and caches it.

    Args:
        signature: Numba's signature. A kernel has just one: with several, ranks that fill the cache
            at once can mix them up.
        boundscheck: whether every index is checked.
        uses: the other modules that hold the kernel's helpers, by their paths from `tfbridge/`.
            By itself, Numba notices edits to the kernel's file only.
    """
    compiler = functools.partial(numba.njit, signature, nogil=True, boundscheck=boundscheck)
    return lambda function: _load_or_compile(compiler, function, uses)


def callback(signature: str, function: Callable[..., object], uses: Sequence[str]) -> Any:
    """Compile a function, as `kernel` does, for kernels to call by its `address`.

    It cannot raise to its caller: it prints the error and returns 0.
    """
    return _load_or_compile(functools.partial(numba.cfunc, signature), function, uses)


def helper(
    boundscheck: bool | None = None, inline: bool = False, allocates: bool = False
) -> Callable[[Function], Function]:
    """Return a decorator that lets kernels call a function, which stays plain Python to others.

    Args:
        boundscheck: whether every index is checked.
        inline: whether LLVM must inline the function.
        allocates: whether the function makes arrays, which needs reference counts.
    """
    options = {"error_model": "numpy"} if allocates else HELPER_OPTIONS

    def register(function: Function) -> Function:
        register_jitable(boundscheck=boundscheck, forceinline=inline, **options)(function)
        return function

    return register


def helpers_in(module: ModuleType, but: Collection[object] = ()) -> None:
    """Let kernels call all functions, `but` some, of a module that runs as plain Python too."""
    for _, function in inspect.getmembers(module, inspect.isfunction):
        if function not in but and function not in _registered_helpers:
            helper(boundscheck=True)(function)
            _registered_helpers.add(function)


def cache_directory() -> str | None:
    """Return where Numba keeps the kernels, or None if it has nowhere to."""
    try:
        dispatcher = numba.njit(cache=True)(processor)  # Any function will do. It is not compiled.
        return str(dispatcher.stats.cache_path)
    except RuntimeError:
        return None


def processor() -> str:
    """Return the processor model that the kernels are compiled for."""
    return str(numba.config.CPU_NAME or binding.get_host_cpu_name())


def has_instructions(name: str) -> bool:
    """Return whether the kernels are compiled for an x86-64 with this extension, such as "avx2"."""
    if numba.config.CPU_NAME or numba.config.CPU_FEATURES is not None:  # It is not this one.
        return f"+{name}" in (numba.config.CPU_FEATURES or "").split(",")
    is_x86_64 = binding.get_process_triple().startswith("x86_64")
    is_allowed = numba.config.ENABLE_AVX or not name.startswith("avx")
    return is_x86_64 and is_allowed and bool(binding.get_host_cpu_features().get(name))


def _load_or_compile(
    compiler: Callable[..., Any], function: Callable[..., object], uses: Sequence[str]
) -> Any:
    """Load a function from the cache. Failing that, compile it, into the cache if that works."""
    _name_cache_files(function, uses)
    try:
        with event.install_listener("numba:run_pass", _CompilingBlocker()):
            return compiler(cache=True, error_model="numpy")(function)
    except NotCompiled:
        if not compiling.may_compile.get():
            raise
    except Exception:  # The cache is unwritable or damaged, which the next attempt finds too.
        pass
    compiling.log_compiling_once("", is_cached=cache_directory() is not None)
    try:
        with _lock_cache():
            return compiler(cache=True, error_model="numpy")(function)
    except Exception:  # A failure that is not the cache's is raised again by this attempt.
        return compiler(error_model="numpy")(function)


def _name_cache_files(function: Callable[..., object], uses: Sequence[str]) -> None:
    """Add all that the code depends on to `__qualname__`, after which Numba names cache files."""
    if uses and __file__.endswith(".py"):  # Without sources, nothing is cached either.
        sources = b"".join(pkgutil.get_data("tfbridge", f"{path}.py") or b"" for path in uses)
        function.__qualname__ += f"_{zlib.crc32(sources):08x}"
    # Hosts that share a cache share no lock, so other processors must write to other files.
    function.__qualname__ += f"_{_processor_tag()}"


class _CompilingBlocker(event.Listener):  # type: ignore[misc]
    """Stops the thread that made it from compiling, so that it can only load from the cache."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def on_start(self, _: object) -> None:
        if threading.get_ident() == self._thread:
            raise NotCompiled

    def on_end(self, _: object) -> None:
        pass


def _lock_cache() -> contextlib.ExitStack:
    """Take the lock under which one process compiles, so that the others find its work cached."""
    directory = numba.config.CACHE_DIR or os.path.dirname(__file__)
    with contextlib.suppress(OSError):  # Without the lock, work is only repeated.
        return locks.acquire(
            directory, lambda path: os.open(path, os.O_RDONLY), _LOCK_TIMEOUT_SECONDS
        )
    return contextlib.ExitStack()


@functools.cache
def _processor_tag() -> str:
    """Return the processor's model and a hash of its features, for the names of files."""
    features = numba.config.CPU_FEATURES
    if features is None:
        with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every system.
            features = binding.get_host_cpu_features().flatten()
    model = re.sub(r"\W", "_", processor())
    return f"{model}_{zlib.crc32(str(features).encode()):08x}"

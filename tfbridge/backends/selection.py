"""Choosing a backend and loading its halves. Loading compiles, so do it before threads start."""

from __future__ import annotations

import functools
import gc
import importlib
import warnings
from typing import Any, cast

from tfbridge.backends.interface import Framer, Parser, Pixels
from tfbridge.errors import ArgumentError, require_choice
from tfbridge.host.tensorflow_runtime import import_tensorflow


def resolve_backend(name: str) -> str:
    require_choice("backend", name, ("auto", "numba", "python", "tensorflow"))
    if name == "auto":
        return _best_available()
    if name == "numba" and (problem := _numba_problem()):
        raise ArgumentError(f'backend="numba" is unavailable: {problem}')
    if name == "tensorflow":
        import_tensorflow()
    return name


def load_parser(backend: str, with_lists: bool = False) -> Parser:
    if with_lists and backend == "numba":
        _imported("tfbridge.backends.numba.lists")
    return cast(Parser, _imported(f"tfbridge.backends.{backend}.parser"))


def load_framer(backend: str) -> Framer:
    return cast(Framer, _imported(f"tfbridge.backends.{backend}.framer"))


def load_pixels(backend: str) -> Pixels:
    return cast(Pixels, _imported(f"tfbridge.backends.{backend}.pixels"))


def load_bulk_reads(backend: str) -> Any:
    return _imported("tfbridge.backends.numba.reads") if backend == "numba" else None


def load_png_kernel(backend: str) -> Any:
    is_numba = backend == "numba"
    return _imported("tfbridge.backends.numba.png").decode_alike if is_numba else None


@functools.cache
def _best_available() -> str:
    if problem := _numba_problem():
        warnings.warn(f"tfbridge is using its slower python backend: {problem}", stacklevel=5)
        return "python"
    return "numba"


def _numba_problem() -> str | None:
    try:
        numba = _imported("numba")
    except (ImportError, OSError) as error:
        return f"Numba cannot be imported ({error}). Run `pip install --upgrade numba`."
    return "NUMBA_DISABLE_JIT is set." if numba.config.DISABLE_JIT else None


def _imported(name: str) -> Any:
    """Numba makes many objects, and each collection that they set off walks all of torch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if was_enabled:
            gc.enable()

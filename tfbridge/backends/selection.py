"""Choosing a backend and loading its parts. Loading compiles, so do it before threads start."""

from __future__ import annotations

import functools
import gc
import importlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from tfbridge.arrays import Bytes
from tfbridge.backends.interface import (
    Augmenting,
    Framer,
    Join,
    JpegDecoder,
    OutColumn,
    Parser,
    Pixels,
)
from tfbridge.errors import ArgumentError, require_choice
from tfbridge.host.tensorflow_runtime import import_tensorflow
from tfbridge.records.format.payloads import Payloads

_SMALL_JOB = 1 << 18


@dataclass(frozen=True)
class Backend:
    """A backend by name, whose parts are loaded when they are asked for."""

    name: str

    def before_forking(self) -> Backend:
        """The backend for work in a constructor. TensorFlow must not start before workers fork."""
        return Backend("python") if self.name == "tensorflow" else self

    def parser(self, with_lists: bool = False) -> Parser:
        """Return its parser, as `load_parser` does."""
        return load_parser(self.name, with_lists)

    def joiner(self) -> Join:
        """Return its function that joins bytes values. TensorFlow has none of its own."""
        return cast(Join, self._part("joining").join)

    def encoder(self) -> Callable[[Sequence[OutColumn], int], Payloads]:
        """Return its function that makes framed Examples of the columns of so many rows."""
        return self._part("encoder").encode  # type: ignore[no-any-return]

    def positions(self) -> Callable[..., None]:
        """Return its function that numbers packed tokens. TensorFlow has none of its own."""
        return self._part("positions").number  # type: ignore[no-any-return]

    def pixels(self) -> Pixels:
        """Return its functions for cropping and rendering images."""
        return load_pixels(self.name)

    def augmenting(self) -> Augmenting:
        """Return its functions for `Images`. TensorFlow has none of its own."""
        module = "numba.augment.running" if self.name == "numba" else "python.augment"
        return cast(Augmenting, _imported(f"tfbridge.backends.{module}"))

    def lanczos(self) -> Callable[[Bytes, Bytes], None]:
        """Return its function that resizes a colour image. TensorFlow's is the reference."""
        return self._part("lanczos").resize  # type: ignore[no-any-return]

    def image_decoder(self) -> Pixels | None:
        """Its `pixels` if those decode images, which only TensorFlow's do."""
        return self.pixels() if self.name == "tensorflow" else None

    def jpeg_decoder(self) -> JpegDecoder | None:
        """Return its own decoder of ordinary JPEGs, or None. Only Numba has one."""
        return _imported("tfbridge.backends.numba.jpeg.decoder") if self.name == "numba" else None

    def bulk_reads(self) -> Any:
        """Return its module of kernels that read a whole batch, or None. Only Numba has one."""
        return _imported("tfbridge.backends.numba.reads") if self.name == "numba" else None

    def png_kernel(self) -> Any:
        """Return its function that decodes a batch of PNGs, or None. Only Numba has one."""
        is_numba = self.name == "numba"
        return _imported("tfbridge.backends.numba.png").decode_alike if is_numba else None

    def _part(self, module: str) -> Any:
        """Import a module that Numba and the reference have, and TensorFlow lacks."""
        folder = "numba" if self.name == "numba" else "python"
        return _imported(f"tfbridge.backends.{folder}.{module}")


def resolve_backend(name: str) -> str:
    """The backend that a `backend=` argument stands for, if it can run here."""
    require_choice("backend", name, ("auto", "numba", "python", "tensorflow"))
    if name == "auto":
        return _best_available()
    if name == "numba" and (problem := _numba_problem()):
        raise ArgumentError(f'backend="numba" is unavailable: {problem}')
    if name == "tensorflow":
        import_tensorflow()
    return name


def backend_for(size: int) -> str:
    """The backend for a job of so many bytes or tokens. Loading Numba pays only for large ones."""
    return "python" if size < _SMALL_JOB else _best_available()


def load_parser(backend: str, with_lists: bool = False) -> Parser:
    """Import a backend's parser. `with_lists` also loads Numba's kernel for feature lists."""
    if with_lists and backend == "numba":
        _imported("tfbridge.backends.numba.protobuf.lists")
    return cast(Parser, _imported(f"tfbridge.backends.{backend}.parser"))


def load_framer(backend: str) -> Framer:
    return cast(Framer, _imported(f"tfbridge.backends.{backend}.framer"))


def load_pixels(backend: str) -> Pixels:
    return cast(Pixels, _imported(f"tfbridge.backends.{backend}.pixels"))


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
    """Import a module with the garbage collector paused.

    Numba makes many objects, and each collection that they set off walks all of torch's.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        if was_enabled:
            gc.enable()

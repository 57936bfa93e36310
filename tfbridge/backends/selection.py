"""Choosing a backend and loading its parts. Loading may compile, so do it before threads start."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from tfbridge.arrays import Bytes
from tfbridge.backends import compiling
from tfbridge.backends.augment import code
from tfbridge.backends.compiling import AUGMENTING, Part, imported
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
        """Return its parser. `with_lists` also loads Numba's kernel for feature lists."""
        own = self._own("parser")
        if self.name == "numba" and with_lists and not self._kernels("protobuf.lists"):
            own = _reference("parser")
        return cast(Parser, own)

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
        return cast(Pixels, self._own("pixels"))

    def augmenting(self, codes: Sequence[code.Code]) -> Augmenting:
        """Return its functions for the `Images` of this code. TensorFlow has none of its own."""
        kinds = tuple(sorted({kind for own in codes for kind in code.kinds_in(own)}))
        return cast(Augmenting, self._kernels(AUGMENTING, kinds) or _reference("augment"))

    def lanczos(self) -> Callable[[Bytes, Bytes], None]:
        """Return its function that resizes a colour image. TensorFlow's is the reference."""
        return self._part("lanczos").resize  # type: ignore[no-any-return]

    def image_decoder(self) -> Pixels | None:
        """Its `pixels` if those decode images, which only TensorFlow's do."""
        return self.pixels() if self.name == "tensorflow" else None

    def jpeg_decoder(self) -> JpegDecoder | None:
        """Return its own decoder of ordinary JPEGs, or None. Only Numba has one."""
        return self._kernels("jpeg.decoder")  # type: ignore[no-any-return]

    def bulk_reads(self) -> Any:
        """Return its module of kernels that read a whole batch, or None. Only Numba has one."""
        return self._kernels("reads")

    def png_kernel(self) -> Any:
        """Return its function that decodes a batch of PNGs, or None. Only Numba has one."""
        return (own := self._kernels("png")) and own.decode_alike

    def _own(self, module: str) -> Any:
        """Import a module that every backend has."""
        is_tensorflow = self.name == "tensorflow"
        return (
            imported(f"tfbridge.backends.tensorflow.{module}")
            if is_tensorflow
            else self._part(module)
        )

    def _part(self, module: str) -> Any:
        """Import a module that Numba and the reference have."""
        return self._kernels(module) or _reference(module)

    def _kernels(self, module: str, kinds: tuple[int, ...] = ()) -> Any:
        """Return one of Numba's modules, or None to do without it."""
        return compiling.load(Part(module, kinds)) if self.name == "numba" else None


@dataclass(frozen=True)
class WarmingBackend(Backend):
    """Numba's backend, in which the reference stands in for the parts that are being compiled."""

    def augmenting(self, codes: Sequence[code.Code]) -> Augmenting:
        # No result may depend on when compiling ends.
        is_exact = all(map(code.is_exact, codes))
        return super().augmenting(codes) if is_exact else Backend(self.name).augmenting(codes)

    def _kernels(self, module: str, kinds: tuple[int, ...] = ()) -> Any:
        return compiling.load_if_compiled(Part(module, kinds))


def backend_named(name: str) -> Backend:
    """The backend for a dataset's `backend=`. "auto" does not wait for Numba to compile."""
    resolved = resolve_backend(name)
    return WarmingBackend(resolved) if name == "auto" and resolved == "numba" else Backend(resolved)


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


def load_parser(backend: str) -> Parser:
    return Backend(backend).parser()


def load_framer(backend: str) -> Framer:
    return cast(Framer, imported(f"tfbridge.backends.{backend}.framer"))


def load_pixels(backend: str) -> Pixels:
    return Backend(backend).pixels()


def _reference(module: str) -> Any:
    return imported(f"tfbridge.backends.python.{module}")


@functools.cache
def _best_available() -> str:
    if problem := _numba_problem():
        warnings.warn(f"tfbridge is using its slower python backend: {problem}", stacklevel=6)
        return "python"
    return "numba"


def _numba_problem() -> str | None:
    try:
        numba = imported("numba")
    except (ImportError, OSError) as error:
        return f"Numba cannot be imported ({error}). Run `pip install --upgrade numba`."
    return "NUMBA_DISABLE_JIT is set." if numba.config.DISABLE_JIT else None

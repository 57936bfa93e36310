"""Choosing a backend and loading its kernels. That may compile, so do it before threads start."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from tfbridge.backends import compiling
from tfbridge.backends.compiling import KernelModule
from tfbridge.backends.protocols import Framer, Join, OutColumn, Parser
from tfbridge.errors import ArgumentError, require_choice
from tfbridge.host.tensorflow_runtime import import_tensorflow
from tfbridge.importing import import_without_gc
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.sources.fetch import BulkReads

_SMALL_JOB = 1 << 18


class Kernels(NamedTuple):
    """Modules that offer the same functions, one for each backend. Names follow "tfbridge.".

    Attributes:
        numba: the compiled kernels.
        reference: plain Python that the others must equal. None if callers can do without.
        tensorflow: TensorFlow's own ops. None if that backend uses the reference.
        operations: the numbers that the Numba module's `prepare` function gets, if it has one.
        is_exact: whether the reference equals the kernels bit for bit. Only then may it serve
            while they are being compiled.
    """

    numba: str
    reference: str | None = None
    tensorflow: str | None = None
    operations: tuple[int, ...] = ()
    is_exact: bool = True

    @property
    def numba_module(self) -> KernelModule:
        return KernelModule(self.numba, self.operations)


PARSER = Kernels("backends.numba.parser", "backends.python.parser", "backends.tensorflow.parser")
_LIST_PARSER = Kernels("backends.numba.protobuf.lists")
_BULK_READS = Kernels("backends.numba.reads")
_JOINING = Kernels("backends.numba.joining", "backends.python.joining")
_FRAMER = Kernels("backends.numba.framer", "backends.python.framer")
_ENCODER = Kernels("backends.numba.encoder", "backends.python.encoder")
RECORD_KERNELS = _BULK_READS, PARSER, _LIST_PARSER, _JOINING, _FRAMER, _ENCODER


@dataclass(frozen=True)
class Backend:
    """A backend by name: "numba", "python" or "tensorflow". It loads kernels when asked."""

    name: str

    def load(self, kernels: Kernels) -> Any:
        """Return this backend's module of these kernels, or None if it has none."""
        if self.name == "numba" and (module := self._load_numba(kernels)):
            return module
        name = kernels.reference
        if self.name == "tensorflow" and kernels.tensorflow:
            name = kernels.tensorflow
        return import_without_gc(f"tfbridge.{name}") if name else None

    def before_forking(self) -> Backend:
        """Return the backend for work in a constructor. TensorFlow must not start before a fork."""
        return Backend("python") if self.name == "tensorflow" else self

    def parser(self, with_lists: bool = False) -> Parser:
        """Return the parser of Examples. `with_lists` also loads the kernel for feature lists."""
        parser = self.load(PARSER)
        if self.name == "numba" and with_lists and not self.load(_LIST_PARSER):
            parser = Backend("python").load(PARSER)
        return cast(Parser, parser)

    def framer(self) -> Framer:
        """Return the module that finds the frames in a buffer."""
        return cast(Framer, self.load(_FRAMER))

    def joiner(self) -> Join:
        """Return the function that joins bytes values."""
        return cast(Join, self.load(_JOINING).join)

    def encoder(self) -> Callable[[Sequence[OutColumn], int], Payloads]:
        """Return the function that makes framed Examples from the columns of so many rows."""
        return self.load(_ENCODER).encode  # type: ignore[no-any-return]

    def bulk_reads(self) -> BulkReads | None:
        """Return the module that reads a whole batch in one call, or None. Only Numba has one."""
        return cast("BulkReads | None", self.load(_BULK_READS))

    def _load_numba(self, kernels: Kernels) -> Any:
        return compiling.load(kernels.numba_module)


@dataclass(frozen=True)
class WarmingBackend(Backend):
    """Numba's backend, which falls back on the reference for kernels that are being compiled."""

    def _load_numba(self, kernels: Kernels) -> Any:
        if not kernels.is_exact:  # No result may depend on when compiling ends.
            return super()._load_numba(kernels)
        return compiling.load_if_compiled(kernels.numba_module)


def backend_named(name: str) -> Backend:
    """Return the backend for a dataset's `backend=`. "auto" does not wait for Numba to compile."""
    resolved = resolve_backend(name)
    if name == "auto" and resolved == "numba":
        return WarmingBackend(resolved)
    return Backend(resolved)


def resolve_backend(name: str) -> str:
    """Return the name that a `backend=` argument stands for. Raise if it cannot run here."""
    require_choice("backend", name, ("auto", "numba", "python", "tensorflow"))
    if name == "auto":
        return _best_available()
    if name == "numba" and (problem := _numba_problem()):
        raise ArgumentError(f'backend="numba" is unavailable: {problem}')
    if name == "tensorflow":
        import_tensorflow()
    return name


def backend_for(size: int) -> str:
    """Name the backend for a job of so many bytes or tokens. Numba pays only for large ones."""
    return "python" if size < _SMALL_JOB else _best_available()


@functools.cache
def _best_available() -> str:
    if problem := _numba_problem():
        warnings.warn(f"tfbridge is using its slower python backend: {problem}", stacklevel=6)
        return "python"
    return "numba"


def _numba_problem() -> str | None:
    try:
        numba = import_without_gc("numba")
    except (ImportError, OSError) as error:
        return f"Numba cannot be imported ({error}). Run `pip install --upgrade numba`."
    return "NUMBA_DISABLE_JIT is set." if numba.config.DISABLE_JIT else None

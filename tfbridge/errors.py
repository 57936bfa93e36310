"""The exceptions, and the argument checks that raise them.

Each `TFBridgeError` takes one message and nothing else, because that is how a DataLoader rebuilds
an error raised in a worker.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection, Iterator
from typing import Any

RESTORE = "Copy or write the file again."
# Advice for those who gave `features=`. Under a recipe it is replaced.
READ_RAW = 'read them with features="raw" or read_records().'
USE_STORED_DTYPE = "give `features` the dtype that is stored, or leave the key out."
CHANGED = "the input changed while it was read. Run the command again."


class TFBridgeError(Exception):
    """The base of every error that tfbridge raises."""


class CorruptRecordError(TFBridgeError):
    """The bytes are damaged, or are not what they were taken for."""


class DamagedFile(CorruptRecordError):
    """Damage met while reading a file in order, with its parts for a caller that goes on."""

    problem = ""
    length = 0  # What the damaged frame's header claims, if that header is sound.

    @classmethod
    def at(cls, where: str, problem: str, length: int = 0) -> DamagedFile:
        """Return the error for `problem` at the place `where`, with its parts kept."""
        error = cls(f"{where}: {problem}")
        error.problem, error.length = problem, length
        return error


class ForeignFile(CorruptRecordError):
    """A file that is recognisably of another kind, and for all we know intact."""


class FeatureError(TFBridgeError):
    """A well-formed record does not fit the features asked of it."""


class StorageError(TFBridgeError, OSError):
    """A remote store failed or refused."""

    is_transient = False
    is_denied = False


class InputError(TFBridgeError):
    """A file to be converted is not what it was taken for."""


class ArgumentError(TFBridgeError, ValueError):
    """The caller passed something unusable."""


class MissingDataError(ArgumentError, FileNotFoundError):
    """A path names no data."""


class RowError(Exception):
    """An error about one row of a batch, on its way to code that knows the row's record."""

    def __init__(self, row: int, error: TFBridgeError) -> None:
        super().__init__(row, error)
        self.row = row
        self.error = error

    def at(self, where: str) -> TFBridgeError:
        """Return the error for users, with the record's place in front of its message."""
        self.error.args = (f"{where}: {self.error}",)
        return self.error


@contextlib.contextmanager
def among(rows: Any) -> Iterator[None]:
    """Renumber a `RowError` raised by code that works on these `rows` of a larger batch.

    The error is raised again with the row's number in that batch. It serves as a context manager or
    as a decorator.
    """
    try:
        yield
    except RowError as failure:
        raise RowError(int(rows[failure.row]), failure.error) from None


def place(path: str, record: int, offset: int, compressed: bool = False) -> str:
    """Say where a record is, the same way in every message."""
    unit = "uncompressed byte" if compressed else "byte"
    return f"{path}: record {record} at {unit} offset {offset}"


def add_place(error: Exception, place: str, doing: str) -> None:
    """Name where a user's function failed, without changing the type that they may be catching."""
    if isinstance(error, TFBridgeError):
        error.args = (f"{place}: {error}",)
    elif hasattr(error, "add_note"):  # Python 3.11 and later.
        error.add_note(f"while {doing} {place}")


class Unasked(int):
    """A default that can be told from the same number given on purpose."""


class UnaskedChoice(str):
    """A default that can be told from the same string given on purpose."""


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Raise `ArgumentError` unless the argument `name` equals one of `choices`."""
    if not any(value == choice for choice in choices):
        listed = ", ".join(repr(choice) for choice in choices)
        raise ArgumentError(f"{name}={value!r} is not supported; use one of: {listed}")


def require_int(name: str, value: Any, minimum: int | None = None) -> int:
    """Return the argument `name` as an int of at least `minimum`, or raise `ArgumentError`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {number}")
    return number


def require_bytes(name: str, size: Any) -> int:
    """Return a number of bytes as an int. It may be written as a float, such as 8e9."""
    return require_int(name, int(size) if isinstance(size, float) and size % 1 == 0 else size, 0)

"""The exceptions, and the argument checks that raise them.

Each `TFBridgeError` takes one message and nothing else, because that is how a DataLoader rebuilds
an error raised in a worker.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

RESTORE = "Copy or write the file again."
CHANGED = "the input changed while it was read. Run the command again."

Error = TypeVar("Error", bound="TFBridgeError")
Advised = TypeVar("Advised", bound="ErrorWithAdvice")


class TFBridgeError(Exception):
    """The base of every error that tfbridge raises."""


class CorruptRecordError(TFBridgeError):
    """The bytes are damaged, or are not what they were taken for."""

    # Where the record is, if several samples share it. Skipping then counts it only once.
    shared_record = ""


class DamagedFile(CorruptRecordError):
    """Damage found while reading a file in order. Its attributes let a caller read on past it."""

    problem = ""  # The message, without the location.
    length = 0  # The payload length in the damaged record's header, if that header is intact.

    @classmethod
    def at(cls, where: str, problem: str, length: int = 0) -> DamagedFile:
        """Return the error for `problem` at the location `where`."""
        error = cls(f"{where}: {problem}")
        error.problem = problem
        error.length = length
        return error


class ForeignFile(CorruptRecordError):
    """A file is recognisably in another format, and may well be intact."""


class FeatureError(TFBridgeError):
    """A well-formed record does not fit the features asked of it."""


class InvalidSample(FeatureError, CorruptRecordError):
    """The features of one record contradict each other, so it can be skipped as a damaged one."""


class ErrorWithAdvice(TFBridgeError):
    """An error that keeps its problem apart from its advice, for callers that know better advice.

    The message is the `problem`, then the advice, then a `hint` that holds in any case.
    """

    problem = ""
    hint = ""

    @classmethod
    def of(cls: type[Advised], problem: str, advice: str, hint: str = "") -> Advised:
        """Return the error that has these parts."""
        error = cls()
        error.problem = problem
        error.hint = hint
        error.set_advice(advice)
        return error

    def set_advice(self, advice: str) -> None:
        """Replace the advice in the message."""
        self.args = (f"{self.problem} {advice}{self.hint}",)


class WrongDtype(ErrorWithAdvice, FeatureError):
    """A feature is stored with another dtype than was asked for."""

    mismatch = ""  # The first sentence of the problem, which names the key and both dtypes.


class NotAnExample(ErrorWithAdvice):
    """A record is not a serialized Example. The advice says how to read its payload."""

    READ_RAW = 'read them with features="raw" or read_records().'


class MalformedExample(NotAnExample, CorruptRecordError):
    """A record is not a well-formed protobuf message."""


class OtherMessage(NotAnExample, FeatureError):
    """A record is a protobuf message of another type."""


class UndecodableImage(ErrorWithAdvice, CorruptRecordError):
    """An image is damaged, or has a format that is not known."""


class StorageError(TFBridgeError, OSError):
    """A remote store failed or refused."""

    is_transient = False  # Whether trying again later may succeed.
    is_denied = False  # Whether the store answered with status 401 or 403.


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
        """Return the error for users, with the record's location in front of its message."""
        return prefix_message(self.error, where)


def prefix_message(error: Error, location: str) -> Error:
    """Put a location, such as a record or a feature, in front of an error's message. Return it."""
    error.args = (f"{location}: {error}",)
    if isinstance(error, ErrorWithAdvice):
        error.problem = f"{location}: {error.problem}"
    return error


@contextlib.contextmanager
def remap_error_rows(rows: Any) -> Iterator[None]:
    """Renumber a `RowError` raised by code that works on these `rows` of a larger batch.

    The error is raised again with the row's number in that batch. It serves as a context manager or
    as a decorator.
    """
    try:
        yield
    except RowError as failure:
        raise RowError(int(rows[failure.row]), failure.error) from None


def describe_record(path: str, record: int, offset: int, compressed: bool = False) -> str:
    """Return a record's location, worded the same way for every message."""
    unit = "uncompressed byte" if compressed else "byte"
    return f"{path}: record {record} at {unit} offset {offset}"


def add_location(error: Exception, location: str, doing: str) -> None:
    """Add to an error the location of the record on which a user's function failed.

    The error keeps its type, because the user may be catching it.
    """
    if isinstance(error, TFBridgeError):
        prefix_message(error, location)
    elif hasattr(error, "add_note"):  # Python 3.11 and later.
        error.add_note(f"while {doing} {location}")
    else:
        error.args = (*error.args, f"while {doing} {location}")


class DefaultInt(int):
    """A default that can be told from the same number given on purpose."""


class DefaultStr(str):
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
    if isinstance(size, float) and size % 1 == 0:
        size = int(size)
    return require_int(name, size, minimum=0)

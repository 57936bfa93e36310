"""The exceptions.

Each takes one message and nothing else, because that is how a DataLoader rebuilds an error
raised in a worker.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any


class TFBridgeError(Exception):
    """The base of every error that tfbridge raises."""


class CorruptRecordError(TFBridgeError):
    """The bytes are damaged, or are not what they were taken for."""

    # Set where one record is at fault, and the rest of the dataset can still be read.
    _record: int | None = None


class FeatureError(TFBridgeError):
    """A well-formed record does not fit the features asked of it."""


class StorageError(TFBridgeError, OSError):
    """A remote store failed or refused."""

    is_transient = False


class InputError(TFBridgeError):
    """A file to be converted is not what it was taken for."""


class ArgumentError(TFBridgeError, ValueError):
    """The caller passed something unusable."""


class MissingDataError(ArgumentError, FileNotFoundError):
    """A path names no data."""


class RowError(Exception):
    """Carries an error from code that knows only a row of a batch to code that knows the file."""

    def __init__(self, row: int, error: TFBridgeError) -> None:
        super().__init__(row, error)
        self.row = row
        self.error = error


def place(path: str, record: int, offset: int, compressed: bool = False) -> str:
    """Say where a record is, the same way in every message."""
    unit = "uncompressed byte" if compressed else "byte"
    return f"{path}: record {record} at {unit} offset {offset}"


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(value == choice for choice in choices):
        listed = ", ".join(repr(choice) for choice in choices)
        raise ArgumentError(f"{name}={value!r} is not supported; use one of: {listed}")


def require_int(name: str, value: Any, minimum: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {number}")
    return number

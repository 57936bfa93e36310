"""Reading TFDS's JSON files, most of which are protobuf messages written as JSON."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from tfbridge.errors import CorruptRecordError
from tfbridge.storage.location import Location

JsonObject = dict[str, Any]

# What code raises when JSON does not have the structure that it expects.
_STRUCTURE_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
)


@contextlib.contextmanager
def open_json(path: Location) -> Iterator[JsonObject]:
    """Yield a JSON file's content, and blame the file if that lacks what the block expects."""
    data = path.read_bytes()
    try:
        yield json.loads(data)
    except _STRUCTURE_ERRORS as error:
        if data.startswith(b"version https://git-lfs"):
            problem = "a Git LFS pointer, which `git lfs pull` resolves"
        elif isinstance(error, KeyError):
            problem = f"no {error}"
        else:
            problem = f"something else ({error})"
        raise CorruptRecordError(
            f"{path}: expected TFDS's metadata, found {problem}. Copy the file again, or prepare "
            "the dataset anew."
        ) from None


def get_field(message: JsonObject, name: str, default: object = None) -> Any:
    """Return a message's field, or `default` if it is absent or null.

    `name` is in snake case. Writers use camel case, and leave out fields at their default.
    """
    camel_case = re.sub(r"_(.)", lambda match: match[1].upper(), name)
    value = message.get(camel_case, message.get(name))
    return default if value is None else value


def as_int(value: str | float) -> int:
    """Return a JSON value as an int. 64-bit integers are written as strings."""
    if isinstance(value, bool) or (isinstance(value, float) and value % 1):
        raise ValueError(f"{value!r} is not an integer")
    return int(value)


def as_str(value: object) -> str:
    """Return a JSON value that must be a string, or raise `TypeError`."""
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is not a string")
    return value

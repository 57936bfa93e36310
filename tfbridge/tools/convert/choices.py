"""Which columns a conversion writes, and how it stores them.

A *key* is the name of a feature in the output: a column's name, or "parent/child" for a field
inside a column. A *kind* is a way to store a key's values, such as "int64" or "text".
"""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tfbridge.errors import ArgumentError, InputError

# The kinds that users may ask for.
TYPES = "int64", "float32", "text", "json", "float64", "uint64"
# The kinds of number that an Example lacks, so that they are stored as raw bytes.
RAW_NUMBERS = "float64", "uint64"

MAX_KEYS = 10_000
MAX_DEPTH = 32  # Of nested lists and objects.
MAX_LISTED_KEYS = 50  # In a message.


@dataclass(frozen=True)
class Choices:
    """What the user chose, and what earlier passes over the rows have learned about the keys."""

    columns: tuple[str, ...] | None  # Those to write, or None for all.
    types: Mapping[str, str]  # The kinds that the user asked for, by key.
    # For keys whose batches differed, the narrowest kind that fits all rows.
    widened: Mapping[str, str] = field(default_factory=dict)
    nan_is_null: frozenset[str] = frozenset()  # The keys in which NaN stands for a null.

    def wants(self, name: str) -> bool:
        """Return whether the column of this name is to be written."""
        return self.columns is None or name in self.columns

    def select_columns(
        self, names: Sequence[str], source: str, extra_names: Iterable[str] = ()
    ) -> list[str]:
        """Return the wanted names among a table's columns. Raise if one is missing or repeated.

        `extra_names` are columns that the table gets from elsewhere, such as from its path.
        """
        available = {*names, *extra_names}
        for name in self.columns or ():
            if name not in available:
                shown = list(names)[:MAX_LISTED_KEYS]
                raise ArgumentError(f"{source} has no column {name!r}, only {shown}")
        wanted = [name for name in names if self.wants(name)]
        for name, count in Counter(wanted).items():
            if count > 1:
                raise InputError(f"{source} has two columns named {name!r}. Rename one of them.")
        return wanted


def type_flag(key: str, kind: str) -> str:
    """Return the command-line flag that stores a key as this kind."""
    return "--type " + shlex.quote(f"{key}={kind}")


def type_option(key: str, kind: str) -> str:
    """Return both the flag and the Python argument that store a key as this kind, for a message."""
    types = {key: kind}
    return f"{type_flag(key, kind)} (types={types!r})"


def too_many_keys_error(location: str, parent: str | None) -> InputError:
    """Return the error for objects whose keys are data, so that each would make a column.

    `parent` is the key that holds the objects. Without one, they are the rows themselves.
    """
    advice = "Name those to keep with --columns"
    if parent:
        advice = f"Pass {type_option(parent, 'json')}"
    return InputError(f"{location}: expected at most {MAX_KEYS:,} keys, found more. {advice}.")

"""A batch of rows as the columns to be written, with the facts that each shows of its key."""

from __future__ import annotations

import itertools
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Array, Bytes, Floats, Ints, Mask, run_bounds, run_sums
from tfbridge.backends.protocols import OutColumn
from tfbridge.errors import ArgumentError, InputError
from tfbridge.example.losses import first_spoiled
from tfbridge.features.fields import row_of
from tfbridge.tools.specs import Encoding, encodings_of

TYPES = "int64", "float32", "text", "json", "float64", "uint64"  # Those that users may ask for.
RAW_NUMBERS = "float64", "uint64"
MAX_KEYS, MAX_DEPTH = 10_000, 32

_NO_NUMBERS, _NO_DATA = np.empty(0, np.int64), np.empty(0, np.uint8)


def option(key: str, kind: str) -> str:
    """The words for asking that a column be stored as this kind, on the command line or not."""
    return f"--type {shlex.quote(f'{key}={kind}')} (types={ {key: kind}!r})"


def too_many_keys(place: str, parent: str | None) -> InputError:
    """The error for objects whose keys are data, so that each would make a column."""
    advice = f"Pass {option(parent, 'json')}" if parent else "Name those to keep with --columns"
    return InputError(f"{place}: expected at most {MAX_KEYS:,} keys, found more. {advice}.")


@dataclass(frozen=True)
class Choices:
    """What the user chose, and what an earlier pass learned of the keys."""

    columns: tuple[str, ...] | None
    types: Mapping[str, str]
    widened: Mapping[str, str] = field(default_factory=dict)  # The least kind that fits all rows.
    nan_is_null: frozenset[str] = frozenset()

    def among(self, names: Sequence[str], source: str, others: Iterable[str] = ()) -> list[str]:
        """Those of a table's column names that are wanted. It also has `others`, from elsewhere."""
        if unknown := [own for own in self.columns or () if own not in {*names, *others}]:
            raise ArgumentError(f"{source} has no column {unknown[0]!r}, only {list(names)[:50]}")
        wanted = list(filter(self.wants, names))
        if twice := [name for name, count in Counter(wanted).items() if count > 1]:
            raise InputError(f"{source} has two columns named {twice[0]!r}. Rename one of them.")
        return wanted

    def wants(self, name: str) -> bool:
        return self.columns is None or name in self.columns


class Nesting(NamedTuple):
    """Where a column's items lie: in some `rows`, below lists that have these lengths."""

    rows: Ints
    levels: tuple[Ints, ...] = ()  # Outermost first.
    are_fixed: tuple[bool, ...] = ()  # Whether a level's length is part of the type.
    is_null: Mask | None = None  # For the items of lists. They count in `levels`, and are left out.

    def without(self, is_null: Mask) -> Nesting:
        """The nesting of the items that are not null."""
        if not is_null.any():
            return self
        return self._replace(is_null=is_null) if self.levels else Nesting(self.rows[~is_null])

    def inside(self, lengths: Ints, is_fixed: bool = False) -> Nesting:
        """The nesting of what is in the items, which are lists of these lengths."""
        return Nesting(self.rows, (*self.levels, lengths), (*self.are_fixed, is_fixed))

    def counts(self, depth: int | None = None) -> Ints:
        """How many items each row has at a depth, by default the deepest, nulls included."""
        counts = self.levels[0] if self.levels[:depth] else np.ones(len(self.rows), np.int64)
        for lengths in self.levels[1:depth]:
            counts = run_sums(lengths, counts)
        return counts


class Cells(NamedTuple):
    """How far the cells of a column of CSV are numbers."""

    given: int = 0
    numeric: int = 0  # Those that look like numbers, in any spelling.
    leading_words: int = 0  # Other cells that are in the first row of their file.
    odd: str = ""  # The place and text of the first that is not a plain number.

    def merged(self, other: Cells) -> Cells:
        """Return the counts of both."""
        return Cells(
            self.given + other.given,
            self.numeric + other.numeric,
            self.leading_words + other.leading_words,
            self.odd or other.odd,
        )


class Facts(NamedTuple):
    """What some rows show of a key.

    A kind is one of `TYPES`, or "bool", "array" or "tensor". "nan" and "missing" are for values
    that may or may not stand for nulls, which the other rows decide.
    """

    kind: str
    fits: frozenset[str]  # The kinds that could hold these values.
    place: str  # Of the first row.
    rows: int
    sizes: tuple[tuple[int, int], ...]  # The least and most of each level of lists, or each axis.
    unit: str = ""  # The dtype of arrays, or the unit of times.
    encodings: frozenset[Encoding] = frozenset()  # Of bytes.
    part_of: str | None = None  # The key whose lists it describes.
    cells: Cells = Cells()


class Loss(NamedTuple):
    """A value that its column's usual kind would spoil, so that the user must choose a kind."""

    problem: str  # With its place.
    exact_kind: str
    usual_kind: str


class Batch:
    """Rows on their way to columns. Messages name a row as `label` and its entry in `numbers`."""

    def __init__(self, label: str, numbers: Sequence[int], choices: Choices) -> None:
        self.choices, self.size = choices, len(numbers)
        self._label, self.numbers = label, numbers
        self.columns: list[OutColumn] = []
        self.facts: list[tuple[str, Facts]] = []
        self.notes: dict[str, str] = {}  # Warnings, by key.
        self.losses: dict[str, Loss] = {}
        self.keys: set[str] = set()  # All that were met, even with no value.
        self.has_open_keys = False  # Each row brings its own, so they may be countless.

    def all_rows(self) -> Nesting:
        return Nesting(np.arange(self.size))

    def place(self, nesting: Nesting, item: int = 0) -> str:
        """Where the row is that holds this item, counting those that are not null."""
        item = item if nesting.is_null is None else int(np.flatnonzero(~nesting.is_null)[item])
        row = min(row_of(item, nesting.levels), len(nesting.rows) - 1)
        return f"{self._label} {self.numbers[nesting.rows[row]]}"

    def error(self, key: str, nesting: Nesting, item: int, problem: str) -> InputError:
        return InputError(f"{self.place(nesting, item)}: column {key!r}: {problem}")

    def add_numbers(self, key: str, nesting: Nesting, values: Array, /, **facts: Any) -> None:
        """Add a flat array of numbers of any dtype."""
        wanted, is_float = self.choices.types.get(key), values.dtype.kind == "f"
        kind = wanted or ("float32" if is_float else self.choices.widened.get(key))
        if kind in RAW_NUMBERS:
            data = self._exactly(key, nesting, values, kind).view(np.uint8)
            self._add(key, nesting, kind, "bytes", _NO_NUMBERS, data, **facts)
        elif kind == "float32":
            with np.errstate(over="ignore"):
                narrow = values.astype(np.float32)
            if not wanted and (item := _first_spoiled(values, narrow)) is not None:
                self._lose(key, nesting, item, values[item], narrow[item], "float64")
            self._add(key, nesting, kind, kind, _NO_NUMBERS, narrow.view(np.uint8), **facts)
        else:
            facts = facts if wanted else {"fits": frozenset({"int64", "float32"}), **facts}
            self._add(key, nesting, "int64", "int64", self._int64(key, nesting, values), **facts)

    def add_bytes(
        self, key: str, nesting: Nesting, cuts: Ints, data: Bytes, /, **facts: Any
    ) -> None:
        """Add the values that lie in `data` between these bounds."""
        if "kind" not in facts:  # Otherwise they are arrays that were just encoded.
            spans = zip(cuts, itertools.islice(cuts, 1, None))
            facts["encodings"] = encodings_of(data.data[start:end] for start, end in spans)
        self._add(key, nesting, "text", "bytes", cuts, data, **facts)

    def add_each(self, key: str, nesting: Nesting, values: Sequence[Any], /, **facts: Any) -> None:
        """Add a list of bytes."""
        cuts = run_bounds(np.fromiter(map(len, values), np.int64, len(values)))
        self.add_bytes(key, nesting, cuts, np.frombuffer(b"".join(values), np.uint8), **facts)

    def add_empty(self, key: str, nesting: Nesting) -> None:
        """Add lists that hold no values, and so have no type."""
        if nesting.levels and len(nesting.rows):
            self._add_structure(key, nesting)
            counts = np.zeros(len(nesting.rows), np.int64)
            self.columns.append(OutColumn(key, None, nesting.rows, counts, _NO_NUMBERS, _NO_DATA))

    def _add(
        self,
        key: str,
        nesting: Nesting,
        stored_as: str,
        dtype: str,
        numbers: Ints,
        data: Bytes = _NO_DATA,
        /,
        **facts: Any,
    ) -> None:
        if not len(nesting.rows):
            return
        counts = self._add_structure(key, nesting)
        if stored_as in RAW_NUMBERS:  # One value for each row.
            numbers, counts = run_bounds(counts * 8), np.ones(len(counts), np.int64)
        arrays: Any = map(np.ascontiguousarray, (nesting.rows, counts, numbers, data))
        self.columns.append(OutColumn(key, dtype, *arrays))
        sizes = [(int(n.min()), int(n.max())) if len(n) else (2**62, 0) for n in nesting.levels]
        if nesting.is_null is not None:
            sizes[-1] = 0, max(sizes[-1][1], 1)
        place = self.place(Nesting(nesting.rows))
        plain = Facts(stored_as, frozenset({stored_as}), place, len(counts), tuple(sizes))
        self.facts.append((key, plain._replace(**facts)))

    def _add_structure(self, key: str, nesting: Nesting) -> Ints:
        """Add the columns that keep what flattening loses, and count each row's values."""
        rows, counts = nesting.rows, nesting.counts()
        for depth, lengths in enumerate(nesting.levels):
            if depth and not nesting.are_fixed[depth]:
                name = f"{key}/lengths{depth if depth > 1 else ''}"
                own = Nesting(rows).inside(nesting.counts(depth))
                self._add(name, own, "int64", "int64", lengths, part_of=key)
        if nesting.is_null is None:
            return counts
        nulls, name = run_sums(nesting.is_null, counts), f"{key}/nulls"
        places = np.flatnonzero(nesting.is_null) - np.repeat(run_bounds(counts)[:-1], nulls)
        own = Nesting(rows[nulls > 0]).inside(nulls[nulls > 0])
        self._add(name, own, "int64", "int64", places, part_of=key)
        problem = f"has nulls inside its lists. They are left out, and {name!r} holds their places."
        advice = f"To keep them in place, pass {option(key, 'json')}."
        self.notes.setdefault(key, f"column {key!r} {problem} {advice}")
        return counts - nulls

    def _int64(self, key: str, nesting: Nesting, values: Array) -> Ints:
        if values.dtype.kind == "f":
            return self._exactly(key, nesting, values, "int64")
        signed = values.astype(np.int64, copy=False)
        if values.dtype == np.uint64 and key not in self.choices.types and (signed < 0).any():
            item = int(np.argmax(signed < 0))
            self._lose(key, nesting, item, values[item], signed[item], "uint64")
        return signed

    def _exactly(self, key: str, nesting: Nesting, values: Array, dtype: str) -> Array:
        with np.errstate(invalid="ignore"):
            cast = values.astype(dtype)
            differs = (cast != values) | (cast.astype(values.dtype) != values)
        if values.dtype.kind == "f" and "int" in dtype:
            differs |= np.abs(values.astype(np.float64)) >= 2**53  # It may be a rounded integer.
        if (differs := differs & (cast == cast)).any():  # NaN differs from itself.
            item = int(differs.argmax())
            problem = f"{values[item]} is no exact {dtype}. Ask for another type, such as text."
            raise self.error(key, nesting, item, problem)
        return cast

    def _lose(
        self, key: str, nesting: Nesting, item: int, value: Any, stored: Any, exact_kind: str
    ) -> None:
        """Note a spoiled value. It is not raised yet, so that one error can name every column."""
        change = f"{stored.dtype} would turn {value.item()!r} into {stored.item()!r}"
        problem = f"{self.place(nesting, item)}: column {key!r}: {change}"
        self.losses.setdefault(key, Loss(problem, exact_kind, stored.dtype.name))


def _first_spoiled(values: Array, narrow: Floats) -> int | None:
    """Return the index of the first number of any dtype that its float32 spoils, or None."""
    if values.dtype.kind == "f":
        return first_spoiled(values, narrow) if values.itemsize > 4 else None
    with np.errstate(invalid="ignore"):  # As integers, since float64 too rounds large ones.
        differs = narrow.astype(values.dtype) != values
    return int(differs.argmax()) if differs.any() else None

"""A batch of input rows, collected as the flat columns that the encoder turns into Examples.

An Example has only flat lists. So nested lists are flattened, and extra columns keep what that
loses: KEY/lengths has the lengths of the inner lists, and KEY/nulls the positions of null items.

A *key* is a feature's name in the output, and its *kind* is how its values are stored, such as
"int64" or "text". *Choices* are the columns and kinds that are already decided. *Hints* are what a
reader knows about a key beyond its values, such as the unit of a time.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Array, Bytes, Floats, Ints, Mask, run_bounds, run_sums
from tfbridge.backends.protocols import NO_DATA, NO_NUMBERS, OutColumn
from tfbridge.errors import InputError
from tfbridge.example.losses import first_spoiled
from tfbridge.example.specs import AnySpec
from tfbridge.features.fields import row_of
from tfbridge.tools.convert.choices import RAW_NUMBERS, Choices, type_option
from tfbridge.tools.convert.key_stats import KeyStats, Loss, SizeRanges, StatsHints
from tfbridge.tools.specs import encodings_of

# From this size on, a float64 cannot hold every integer.
EXACT_INTEGER_LIMIT = 2**53

_RAW_NUMBER_BYTES = 8
_NO_HINTS = StatsHints()
_EMPTY_SIZE_RANGE = 2**62, 0  # Merging it with another range gives that range.


class Nesting(NamedTuple):
    """Where the items of a flat sequence belong: in which rows, and in which nested lists.

    If row 0 holds [[1, 2], [3]] and row 2 holds [[4]], the items 1, 2, 3, 4 have the `rows` [0, 2]
    and the `levels` ([2, 1], [2, 1, 1]). Without levels, each of the rows has one item.
    """

    rows: Ints
    levels: tuple[Ints, ...] = ()  # The lengths of the lists at each depth, outermost first.
    are_fixed: tuple[bool, ...] = ()  # Whether each level's length is part of the column's type.
    is_null: Mask | None = None  # For the items of lists. Nulls count in `levels`, unstored.

    def drop_nulls(self, is_null: Mask) -> Nesting:
        """Return the nesting of the items that are not null."""
        if not is_null.any():
            return self
        if self.levels:
            return self._replace(is_null=is_null)
        return Nesting(self.rows[~is_null])

    def enter_lists(self, lengths: Ints, is_fixed: bool = False) -> Nesting:
        """Return the nesting of what is inside the items, which are lists of these lengths."""
        return Nesting(self.rows, (*self.levels, lengths), (*self.are_fixed, is_fixed))

    def count_items(self, depth: int | None = None) -> Ints:
        """Return how many items each row has at a depth, by default the deepest. Nulls count."""
        levels = self.levels[:depth]
        if not levels:
            return np.ones(len(self.rows), np.int64)
        counts = levels[0]
        for lengths in levels[1:]:
            counts = run_sums(lengths, counts)
        return counts

    def size_ranges(self) -> SizeRanges:
        """Return the smallest and the largest length of the lists at each level."""
        ranges = []
        for lengths in self.levels:
            if len(lengths):
                ranges.append((int(lengths.min()), int(lengths.max())))
            else:
                ranges.append(_EMPTY_SIZE_RANGE)
        if self.is_null is not None:  # With nulls left out, the innermost length is not fixed.
            _, largest = ranges[-1]
            ranges[-1] = (0, max(largest, 1))
        return tuple(ranges)


class Batch:
    """The columns of some rows, and statistics about their keys. Readers add one key at a time.

    Messages name a row by `label` and its entry in `row_numbers`, as in "a.csv: data row 7".
    """

    def __init__(self, label: str, row_numbers: Sequence[int], choices: Choices) -> None:
        self._label = label
        self.row_numbers = row_numbers
        self.size = len(row_numbers)
        self.choices = choices
        self.columns: list[OutColumn] = []
        self.stats: list[tuple[str, KeyStats]] = []  # A key may occur more than once.
        self.warnings: dict[str, str] = {}  # By key.
        self.losses: dict[str, Loss] = {}
        self.seen_keys: set[str] = set()  # Even those with no value.
        self.is_schemaless = False  # Each row brings its own keys, so there may be countless ones.
        # What is serialized already, by row: whole records, and what follows a row's columns.
        self.payloads: dict[int, bytes] = {}
        self.feature_lists: dict[int, bytes] = {}
        self.specs: dict[str, AnySpec] = {}  # Those that read the two above, where they are known.
        self.is_raw = False  # Whether it has payloads whose features are not known.

    @property
    def num_bytes(self) -> int:
        """About how much memory the values take."""
        in_columns = sum(column.numbers.nbytes + column.data.nbytes for column in self.columns)
        return in_columns + sum(map(len, [*self.payloads.values(), *self.feature_lists.values()]))

    def free_values(self) -> None:
        """Drop the values once they are encoded. The survey needs only the statistics."""
        self.columns = []
        self.payloads = {}
        self.feature_lists = {}

    def all_rows(self) -> Nesting:
        """Return the nesting of a sequence that has one item for each row."""
        return Nesting(np.arange(self.size))

    def describe_row(self, row: int) -> str:
        """Return the location in the input of the batch's row of this index."""
        return f"{self._label} {self.row_numbers[row]}"

    def describe_item(self, nesting: Nesting, item: int) -> str:
        """Return the location of the row that holds an item. `item` does not count nulls."""
        if nesting.is_null is not None:
            item = int(np.flatnonzero(~nesting.is_null)[item])
        index = min(row_of(item, nesting.levels), len(nesting.rows) - 1)
        return self.describe_row(nesting.rows[index])

    def error(self, key: str, nesting: Nesting, item: int, problem: str) -> InputError:
        """Return the error for a problem with one item, which names its row and its column."""
        return InputError(f"{self.describe_item(nesting, item)}: column {key!r}: {problem}")

    def add_numbers(
        self, key: str, nesting: Nesting, values: Array, hints: StatsHints = _NO_HINTS
    ) -> None:
        """Add a flat array of numbers of any dtype."""
        requested = self.choices.types.get(key)
        kind: str | None
        if requested:
            kind = requested
        elif values.dtype.kind == "f":
            kind = "float32"
        else:
            kind = self.choices.widened.get(key)

        if kind in RAW_NUMBERS:
            data = self._cast_exactly(key, nesting, values, kind).view(np.uint8)
            self._add_column(key, nesting, kind, hints, data=data)
        elif kind == "float32":
            data = self._to_float32(key, nesting, values).view(np.uint8)
            self._add_column(key, nesting, kind, hints, data=data)
        else:
            if not requested and hints.fitting_kinds is None:
                hints = hints._replace(fitting_kinds=frozenset({"int64", "float32"}))
            integers = self._to_int64(key, nesting, values)
            self._add_column(key, nesting, "int64", hints, numbers=integers)

    def add_bytes(
        self, key: str, nesting: Nesting, bounds: Ints, data: Bytes, hints: StatsHints = _NO_HINTS
    ) -> None:
        """Add the bytes values that lie in `data` between consecutive `bounds`."""
        if hints.kind is None:  # Otherwise they are arrays that were just encoded.
            spans = zip(bounds, itertools.islice(bounds, 1, None))
            encodings = encodings_of(data.data[start:end] for start, end in spans)
            hints = hints._replace(encodings=encodings)
        self._add_column(key, nesting, "text", hints, numbers=bounds, data=data)

    def add_bytes_list(
        self, key: str, nesting: Nesting, values: Sequence[bytes], hints: StatsHints = _NO_HINTS
    ) -> None:
        """Add a list of bytes values."""
        bounds = run_bounds(np.fromiter(map(len, values), np.int64, len(values)))
        data = np.frombuffer(b"".join(values), np.uint8)
        self.add_bytes(key, nesting, bounds, data, hints)

    def add_empty_lists(self, key: str, nesting: Nesting) -> None:
        """Add lists that hold no values, and so have no type. Without lists, add nothing."""
        if nesting.levels and len(nesting.rows):
            self._add_structure_columns(key, nesting)
            counts = np.zeros(len(nesting.rows), np.int64)
            self.columns.append(OutColumn(key, None, nesting.rows, counts, NO_NUMBERS, NO_DATA))

    def _add_column(
        self,
        key: str,
        nesting: Nesting,
        kind: str,
        hints: StatsHints,
        numbers: Ints = NO_NUMBERS,
        data: Bytes = NO_DATA,
    ) -> None:
        """Add a column and its statistics. `numbers` and `data` are as in an `OutColumn`."""
        if not len(nesting.rows):
            return
        counts = self._add_structure_columns(key, nesting)
        if kind in RAW_NUMBERS:  # All of a row's numbers make one bytes value.
            numbers = run_bounds(counts * _RAW_NUMBER_BYTES)
            counts = np.ones(len(counts), np.int64)
        column = OutColumn(
            key,
            dtype=kind if kind in ("int64", "float32") else "bytes",
            rows=np.ascontiguousarray(nesting.rows),
            counts=np.ascontiguousarray(counts),
            numbers=np.ascontiguousarray(numbers),
            data=np.ascontiguousarray(data),
        )
        self.columns.append(column)
        stats = KeyStats(
            kind=hints.kind or kind,
            fitting_kinds=hints.fitting_kinds or frozenset({kind}),
            location=self.describe_row(nesting.rows[0]),
            num_rows=len(counts),
            sizes=nesting.size_ranges() if hints.sizes is None else hints.sizes,
            unit=hints.unit,
            encodings=hints.encodings,
            part_of=hints.part_of,
            cells=hints.cells,
        )
        self.stats.append((key, stats))

    def _add_structure_columns(self, key: str, nesting: Nesting) -> Ints:
        """Add the columns that keep what flattening loses. Return each row's number of values."""
        for depth in range(1, len(nesting.levels)):
            if not nesting.are_fixed[depth]:
                self._add_lengths_column(key, nesting, depth)
        counts = nesting.count_items()
        if nesting.is_null is None:
            return counts
        return counts - self._add_nulls_column(key, nesting.rows, nesting.is_null, counts)

    def _add_lengths_column(self, key: str, nesting: Nesting, depth: int) -> None:
        name = f"{key}/lengths"
        if depth > 1:
            name += str(depth)
        lists = Nesting(nesting.rows).enter_lists(nesting.count_items(depth))
        hints = StatsHints(part_of=key)
        self._add_column(name, lists, "int64", hints, numbers=nesting.levels[depth])

    def _add_nulls_column(self, key: str, rows: Ints, is_null: Mask, item_counts: Ints) -> Ints:
        """Add the positions of the nulls among each row's items. Return how many each row has."""
        name = f"{key}/nulls"
        null_counts = run_sums(is_null, item_counts)
        row_starts = run_bounds(item_counts)[:-1]
        positions = np.flatnonzero(is_null) - np.repeat(row_starts, null_counts)
        has_nulls = null_counts > 0
        nesting = Nesting(rows[has_nulls]).enter_lists(null_counts[has_nulls])
        self._add_column(name, nesting, "int64", StatsHints(part_of=key), numbers=positions)
        self.warnings.setdefault(
            key,
            f"column {key!r} has nulls inside its lists. They are left out, and {name!r} holds "
            f"their places. To keep them in place, pass {type_option(key, 'json')}.",
        )
        return null_counts

    def _to_float32(self, key: str, nesting: Nesting, values: Array) -> Floats:
        with np.errstate(over="ignore"):
            floats = values.astype(np.float32)
        if key not in self.choices.types:
            item = _find_float32_loss(values, floats)
            if item is not None:
                self._record_loss(key, nesting, item, values[item], floats[item], "float64")
        return floats

    def _to_int64(self, key: str, nesting: Nesting, values: Array) -> Ints:
        if values.dtype.kind == "f":
            return self._cast_exactly(key, nesting, values, "int64")
        signed = values.astype(np.int64, copy=False)
        if values.dtype == np.uint64 and key not in self.choices.types and (signed < 0).any():
            item = int(np.argmax(signed < 0))
            self._record_loss(key, nesting, item, values[item], signed[item], "uint64")
        return signed

    def _cast_exactly(self, key: str, nesting: Nesting, values: Array, dtype: str) -> Array:
        """Return the values as another dtype. Raise if that changes one."""
        with np.errstate(invalid="ignore"):
            cast = values.astype(dtype)
            differs = (cast != values) | (cast.astype(values.dtype) != values)
        if values.dtype.kind == "f" and "int" in dtype:
            # So large a float may be an integer that was rounded.
            differs |= np.abs(values.astype(np.float64)) >= EXACT_INTEGER_LIMIT
        differs &= cast == cast  # NaN differs from itself, though it is kept.
        if differs.any():
            item = int(differs.argmax())
            problem = f"{values[item]} is no exact {dtype}. Ask for another type, such as text."
            raise self.error(key, nesting, item, problem)
        return cast

    def _record_loss(
        self,
        key: str,
        nesting: Nesting,
        item: int,
        value: np.generic,
        stored: np.generic,
        exact_kind: str,
    ) -> None:
        """Note a changed value. It is not raised yet, so that one error can name every column."""
        change = f"{stored.dtype} would turn {value.item()!r} into {stored.item()!r}"
        problem = f"{self.describe_item(nesting, item)}: column {key!r}: {change}"
        self.losses.setdefault(key, Loss(problem, exact_kind, stored.dtype.name))


def _find_float32_loss(values: Array, floats: Floats) -> int | None:
    """Return the index of the first number that float32 changes beyond ordinary rounding.

    `values` may have any dtype, and `floats` are their float32 casts. An integer must stay equal.
    """
    if values.dtype.kind == "f":
        if values.itemsize <= floats.itemsize:
            return None
        return first_spoiled(values, floats)
    with np.errstate(invalid="ignore"):  # As integers, since float64 too rounds large ones.
        differs = floats.astype(values.dtype) != values
    if not differs.any():
        return None
    return int(differs.argmax())

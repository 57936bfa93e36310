"""What a batch of rows shows about each key. `survey.py` merges these statistics over all batches.

A *kind* is a way to store a key's values: one of `choices.TYPES`, or "bool", "array" or "tensor".
Two more mark values that may stand for nulls, which only the other rows can decide: "nan" for NaN,
and "missing" for CSV cells such as NA.
"""

from __future__ import annotations

from typing import NamedTuple

from tfbridge.tools.specs import Encoding

# The smallest and the largest length, for each level of lists or each axis of an array.
SizeRanges = tuple[tuple[int, int], ...]


class CellCounts(NamedTuple):
    """How many cells of a CSV column are numbers. An *odd* cell is not a plain number."""

    total: int = 0  # Without the missing ones.
    numeric: int = 0  # Those that look like numbers, in any spelling.
    leading_words: int = 0  # Those that do not, and are in the first row of their file.
    first_odd: str = ""  # Its location and its text, for a message.
    is_first_odd_integer: bool = False  # As are 007, and numbers too large for 64 bits.

    def merge(self, later: CellCounts) -> CellCounts:
        """Return the counts of these cells and of later ones together."""
        earliest_odd = self if self.first_odd else later
        return CellCounts(
            self.total + later.total,
            self.numeric + later.numeric,
            self.leading_words + later.leading_words,
            earliest_odd.first_odd,
            earliest_odd.is_first_odd_integer,
        )


class KeyStats(NamedTuple):
    """What some rows show about one key."""

    kind: str
    fitting_kinds: frozenset[str]  # All the kinds that could hold these values.
    location: str  # Of the first row, for messages.
    num_rows: int
    sizes: SizeRanges
    unit: str = ""  # The dtype of arrays, or the unit of times.
    encodings: frozenset[Encoding] = frozenset()  # Of bytes values.
    part_of: str | None = None  # For a column of list lengths or of nulls, the key it describes.
    cells: CellCounts = CellCounts()


class StatsHints(NamedTuple):
    """The fields of `KeyStats` that a reader knows, and that the stored values may not show.

    A `kind`, `fitting_kinds` or `sizes` of None is derived from the stored values.
    """

    kind: str | None = None
    fitting_kinds: frozenset[str] | None = None
    sizes: SizeRanges | None = None
    unit: str = ""
    encodings: frozenset[Encoding] = frozenset()
    part_of: str | None = None
    cells: CellCounts = CellCounts()


class Loss(NamedTuple):
    """A value that its key's default kind would change, so that the user must choose a kind."""

    problem: str  # With its location.
    exact_kind: str  # The kind that would keep it.
    default_kind: str

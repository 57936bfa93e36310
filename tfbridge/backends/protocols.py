"""The interfaces that every backend implements, with the same values and the same errors.

A frame is a record as TFRecord stores it: a header, the payload and a footer. A span is a start and
an end in a buffer. A Feature's kind is the list that it has set: of bytes, floats or integers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tfbridge.arrays import Array, Bytes, Ints, Mask
from tfbridge.example.specs import Spec
from tfbridge.records.format.payloads import Payloads

# Takes a buffer, spans of it, and the number of spans in each row. Returns the spans' bytes end to
# end, and the number of bytes in each row.
Join = Callable[[Bytes, Ints, Ints], tuple[Bytes, Ints]]


class Column(NamedTuple):
    """One key's values over a batch.

    Attributes:
        dtype: "int64", "float32" or "bytes".
        values: those of all records, end to end. Bytes are (start, end) rows into the frames.
        lengths: the number of values in each record.
        present: false where the key is absent or has no kind set.
        common_length: the length of every record, if the parser knows them to be equal, or -1.
    """

    dtype: str
    values: Array
    lengths: Ints
    present: Mask
    common_length: int = -1


# Keys that are parsed into one column, which has a row for each record of each key in turn. They
# have one dtype. The column goes by the first key.
KeyGroup = Mapping[str, Spec]
ParseGroups = Callable[[Payloads], dict[str, Column]]


class StepColumn(NamedTuple):
    """One feature list of SequenceExamples over a batch.

    Attributes:
        steps: a column with a row for each step of each record.
        counts: the number of steps in each record.
        present: whether each record has the feature list.
    """

    steps: Column
    counts: Ints
    present: Mask


class OutColumn(NamedTuple):
    """One key's values in a batch that is to be written.

    Attributes:
        key: the feature's name.
        dtype: "int64", "float32", "bytes", or None for a feature with no kind set.
        rows: the records that have the key.
        counts: the number of values in each of those.
        numbers: the integers, or the bounds of the bytes values in `data`.
        data: the bytes of the floats, or of the bytes values.
    """

    key: str
    dtype: str | None
    rows: Ints
    counts: Ints
    numbers: Ints
    data: Bytes


# For the field of an `OutColumn` that its dtype does not use.
NO_NUMBERS = np.empty(0, np.int64)
NO_DATA = np.empty(0, np.uint8)


class Parser(Protocol):
    """The part of a backend that checks and parses records. All functions raise `RowError`."""

    def check(self, frames: Payloads) -> None:
        """Check each frame's length and both of its CRCs."""

    def parse(
        self, frames: Payloads, specs: Mapping[str, Spec], all_keys: bool
    ) -> dict[str, Column]:
        """Read the keys of `specs` and, with `all_keys`, any other key that has a kind set."""

    def prepare(self, groups: Sequence[KeyGroup], all_keys: bool) -> ParseGroups:
        """Return a function that does what `parse` does, with one column for each group."""

    def parse_lists(self, frames: Payloads, dtypes: Mapping[str, str]) -> dict[str, StepColumn]:
        """Read the feature lists that `dtypes` names from SequenceExamples."""


class Framer(Protocol):
    """The part of a backend that finds TFRecord frames in a buffer."""

    def frame_ends(self, buffer: Bytes) -> Ints:
        """Return where each frame ends, from the buffer's start to the last one that is whole.

        It follows the stored lengths, and leaves finding damage to `Parser.check`.
        """

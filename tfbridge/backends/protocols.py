"""What a backend does. Every backend gives the same values and the same errors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from tfbridge.arrays import Array, Bytes, Ints, Mask
from tfbridge.example.specs import Spec
from tfbridge.records.format.payloads import Payloads

# From a buffer, spans of it and how many of those each row has, to their bytes and each row's size.
Join = Callable[[Bytes, Ints, Ints], tuple[Bytes, Ints]]


class Column(NamedTuple):
    """One key's values over a batch. Bytes are (start, end) rows that point into the frames."""

    dtype: str
    values: Array
    lengths: Ints
    present: Mask  # False where the key is absent or has no kind set.
    common_length: int = -1  # If the parser knows that all records have that many values.


class StepColumn(NamedTuple):
    """One feature list over a batch: a column with a row for each step, and the records' counts."""

    steps: Column
    counts: Ints
    present: Mask


class OutColumn(NamedTuple):
    """One key's values in some `rows` of a batch that is to be written, with a count for each.

    Integers are in `numbers`, and floats in `data`. Bytes are in `data`, with their bounds in
    `numbers`. A dtype of None is a feature with no kind set.
    """

    key: str
    dtype: str | None
    rows: Ints
    counts: Ints
    numbers: Ints
    data: Bytes


class Parser(Protocol):
    """The part of a backend that checks and parses records. All functions raise `RowError`."""

    def check(self, frames: Payloads) -> None:
        """Check each frame's length and both of its CRCs."""

    def parse(
        self, frames: Payloads, specs: Mapping[str, Spec], all_keys: bool
    ) -> dict[str, Column]:
        """Read the keys of `specs` and, with `all_keys`, any other key that has a kind set."""

    def parse_lists(self, frames: Payloads, dtypes: Mapping[str, str]) -> dict[str, StepColumn]:
        """Read feature lists of SequenceExamples."""


class Framer(Protocol):
    """The part of a backend that finds TFRecord frames in a buffer."""

    def frame_ends(self, buffer: Bytes) -> Ints:
        """Return where each frame ends, from the buffer's start to the last one that is whole.

        It follows the stored lengths, and leaves finding damage to `Parser.check`.
        """

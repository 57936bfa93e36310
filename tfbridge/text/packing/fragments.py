"""What a plan says about some rows, and which stretches of documents must be decoded for them."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from tfbridge.arrays import Array, Ints, Mask
from tfbridge.backends.selection import Backend, Kernels

PACKING_KERNELS = Kernels("text.packing.kernels", "text.packing.reference")


class Passages(NamedTuple):
    """Parts of documents that can be decoded by themselves: whole ones, or some of their segments.

    `counts` has all the tokens of each one's document. Bytes count from the start of its value.
    """

    documents: Ints
    counts: Ints
    first_tokens: Ints
    stop_tokens: Ints
    first_bytes: Ints
    stop_bytes: Ints

    @property
    def lengths(self) -> Ints:
        """The tokens in each."""
        return self.stop_tokens - self.first_tokens

    @property
    def is_partial(self) -> Mask:
        """Whether each is less than its whole document."""
        return np.less(self.lengths, self.counts)

    def rows(self, rows: Ints | Mask) -> Passages:
        """Return only some of the passages."""
        return Passages(*(array[rows] for array in self))


class Fragments(NamedTuple):
    """The parts of documents that fill some rows, in order. None is empty.

    Attributes:
        rows: the index of each one's row, among those that were asked for.
        passages: the index of the passage that holds it.
        starts, lengths: its first token in that passage, and its number of tokens.
    """

    rows: Ints
    passages: Ints
    starts: Ints
    lengths: Ints


class LongValues(NamedTuple):
    """Where the values of some long documents are in their payloads, and how to check a part.

    `checksums` has those of all long values. `first_checksums` are indexes into it.
    """

    starts: Ints
    sizes: Ints
    first_checksums: Ints
    checksums: Array


class RowPlan(Protocol):
    """Which fragments each row of a packed dataset has. Saved states depend on it."""

    @property
    def num_rows(self) -> int: ...

    def with_kernels(self, backend: Backend) -> RowPlan:
        """Return the same plan with this backend's kernels loaded, which is not for pickling."""

    def fragments(self, rows: Ints) -> tuple[Fragments, Passages]:
        """Return the fragments of these rows, and what must be decoded for them."""

    def find_sliced(self, passages: Passages) -> tuple[Ints, LongValues] | None:
        """Return the indexes of any passages that are read without the rest of their records."""

    def first_rows(self, documents: Ints) -> Ints:
        """Return, for each document, the first row from which on no earlier one is needed."""

    def documents_around(self, rows: Ints) -> Ints:
        """Return, in order, the documents to read for ascending rows, so as never to go back."""

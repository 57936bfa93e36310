"""What a plan says about some rows, and which stretches of documents must be decoded for them."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

from tfbridge.arrays import Array, Ints, Mask

TO_THE_END = 2**32 - 1  # In place of the size of a value, in bytes.


class Spans(NamedTuple):
    """Parts of documents that can be decoded by themselves: whole ones, or some of their segments.

    `counts` has all the tokens of each one's document. Bytes count from the start of its value.
    """

    documents: Ints
    counts: Ints
    first_tokens: Ints
    stop_tokens: Ints
    first_bytes: Ints
    stop_bytes: Ints

    @classmethod
    def whole(cls, documents: Ints, counts: Ints) -> Spans:
        """Return the spans of whole documents. No two of its arrays share memory."""
        zeros = np.zeros(len(counts), np.int64)
        return cls(documents, counts, zeros, counts.copy(), zeros.copy(), zeros + TO_THE_END)

    @property
    def lengths(self) -> Ints:
        """The tokens in each."""
        return self.stop_tokens - self.first_tokens

    @property
    def is_partial(self) -> Mask:
        """Whether each is less than its whole document."""
        return np.less(self.lengths, self.counts)

    def rows(self, rows: Ints | Mask) -> Spans:
        """Return only some of the spans."""
        return Spans(*(array[rows] for array in self))


class Fragments(NamedTuple):
    """The parts of documents that fill some rows, in order.

    Attributes:
        rows: the index of each one's row, among those that were asked for.
        starts, lengths: its first token in its document, and its number of tokens.
        spans: the smallest span that holds each.
    """

    rows: Ints
    starts: Ints
    lengths: Ints
    spans: Spans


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

    def fragments(self, rows: Ints) -> Fragments:
        """Return the fragments of these rows. None is empty."""

    def find_long(self, documents: Ints) -> tuple[Ints, LongValues]:
        """Return the indexes of those of the documents that can be read in part, and how."""

    def first_rows(self, documents: Ints) -> Ints:
        """Return, for each document, the first row from which on no earlier one is needed."""

    def documents_around(self, rows: Ints) -> Ints:
        """Return, in order, the documents to read for ascending rows, so as never to go back."""


def merge_spans(spans: Spans) -> tuple[Spans, Ints]:
    """Join the spans that touch, so that nothing is decoded twice.

    Return the results, ordered by document, and the one that each span went into.
    """
    order = np.lexsort((spans.stop_tokens, spans.first_tokens, spans.documents))
    ordered = spans.rows(order)
    is_first = np.ones(len(order), bool)
    is_first[1:] = ordered.documents[1:] != ordered.documents[:-1]
    is_first[1:] |= ordered.first_tokens[1:] > ordered.stop_tokens[:-1]
    # Rows do not overlap, so a span that starts later never ends sooner.
    is_last = np.append(is_first[1:], True)
    merged = ordered.rows(is_first)._replace(
        stop_tokens=ordered.stop_tokens[is_last], stop_bytes=ordered.stop_bytes[is_last]
    )
    merged_into = np.empty(len(order), np.int64)
    merged_into[order] = np.cumsum(is_first) - 1
    return merged, merged_into

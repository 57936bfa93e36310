"""The plan of `packed(split=False)`: whole documents share rows, by best fit.

Only the documents of one *block* share rows. A block is consecutive documents, with enough tokens
that little room is wasted, and few enough that a streaming shuffle can read it in one go.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tfbridge.arrays import (
    Array,
    Ints,
    index_dtype_for,
    run_bounds,
    run_index,
    run_items,
)
from tfbridge.backends.selection import Backend
from tfbridge.host.built_once import BuiltOnce
from tfbridge.text.packing.documents import DocumentChunk, Documents
from tfbridge.text.packing.fragments import Fragments, Passages
from tfbridge.text.packing.walking import TO_THE_END

# A block ends with the document that gives it the tokens of so many rows, or so many documents.
# Saved states depend on both.
_BLOCK_ROWS = 1024
_BLOCK_DOCUMENTS = 1 << 18
_NONE = np.empty(0, np.int64)

BestFit = Callable[[Ints, int], tuple[Ints, Ints]]  # As `best_fit.best_fit`.


class _Block(NamedTuple):
    documents: Ints
    lengths: Ints


def whole_dtypes(num_documents: int, seq_length: int) -> dict[str, DTypeLike]:
    """Return the dtype of each array of the plan."""
    return {
        # The documents, row by row, and the tokens of each.
        "documents": index_dtype_for(num_documents),
        "lengths": np.min_scalar_type(seq_length),
        # Where each row starts in those, and then the end.
        "row_bounds": index_dtype_for(num_documents),
        # The first row of each block, and then the end.
        "block_bounds": np.int64,
    }


class WholeRows:
    """The `RowPlan` whose `arrays` come from `plan_whole_rows`."""

    def __init__(self, arrays: BuiltOnce) -> None:
        self._arrays = arrays
        self.num_rows = len(arrays["row_bounds"]) - 1

    def with_kernels(self, backend: Backend) -> WholeRows:
        return self

    def fragments(self, rows: Ints) -> tuple[Fragments, Passages]:
        slots, sizes = self._slots(rows, rows + 1)
        documents = self._arrays["documents"][slots].astype(np.int64)
        lengths = self._arrays["lengths"][slots].astype(np.int64)
        # In stored order, each compressed shard is needed only once.
        unique, firsts, passage_indexes = np.unique(
            documents, return_index=True, return_inverse=True
        )
        counts = lengths[firsts]
        zeros = np.zeros_like(counts)
        passages = Passages(unique, counts, zeros, counts, zeros, np.full_like(counts, TO_THE_END))
        row_indexes = np.arange(len(rows)).repeat(sizes)
        return Fragments(row_indexes, passage_indexes, np.zeros_like(lengths), lengths), passages

    def find_sliced(self, passages: Passages) -> None:
        return None

    def first_rows(self, documents: Ints) -> Ints:
        block_bounds = self._arrays["block_bounds"]
        first_slots = self._arrays["row_bounds"][block_bounds[:-1]]
        first_documents = self._arrays["documents"][first_slots]
        rows: Ints = block_bounds[np.searchsorted(first_documents, documents)]
        return rows

    def documents_around(self, rows: Ints) -> Ints:
        block_bounds = self._arrays["block_bounds"]
        blocks = np.unique(run_index(block_bounds, rows))
        slots, _ = self._slots(block_bounds[blocks], block_bounds[blocks + 1])
        return np.sort(self._arrays["documents"][slots].astype(np.int64))

    def _slots(self, first_rows: Ints, stop_rows: Ints) -> tuple[Ints, Ints]:
        """Return where the documents of some runs of rows are, and how many each run has."""
        row_bounds = self._arrays["row_bounds"]
        starts = row_bounds[first_rows].astype(np.int64)
        sizes = row_bounds[stop_rows] - starts
        return run_items(starts, sizes), sizes


def plan_whole_rows(
    documents: Documents,
    chunks: Iterable[DocumentChunk],
    seq_length: int,
    truncates: bool,
    best_fit: BestFit,
) -> Iterator[dict[str, Array]]:
    """Yield the arrays of `whole_dtypes`, chunk by chunk."""
    num_slots = 0
    num_rows = 0
    yield {"row_bounds": np.array([0]), "block_bounds": np.array([0])}
    fitted = (_fit_lengths(documents, chunk, seq_length, truncates) for chunk in chunks)
    for blocks in _cut_into_blocks(fitted, seq_length):
        packed = []
        row_sizes = []
        for block in blocks:
            order, sizes = best_fit(block.lengths, seq_length)
            packed.append(_Block(block.documents[order], block.lengths[order]))
            row_sizes.append(sizes)
        row_ends = np.cumsum(np.concatenate(row_sizes)) + num_slots
        block_ends = np.cumsum(list(map(len, row_sizes))) + num_rows
        num_slots = row_ends[-1]
        num_rows = block_ends[-1]
        joined = _join(packed)
        yield {
            "documents": joined.documents,
            "lengths": joined.lengths,
            "row_bounds": row_ends,
            "block_bounds": block_ends,
        }


def _fit_lengths(
    documents: Documents, chunk: DocumentChunk, seq_length: int, truncates: bool
) -> _Block:
    """Return the documents that are not empty, with lengths that fit in a row. Or raise."""
    if not truncates and chunk.counts.max() > seq_length:
        place = int((chunk.counts > seq_length).argmax())
        raise documents.error(
            chunk.first + place,
            f"expected at most {seq_length} tokens, found {chunk.counts[place]}. Raise seq_length, "
            "give Tokens truncate=True, or let packed(split=True) cut it into rows.",
        )
    places = np.flatnonzero(chunk.counts)
    return _Block(chunk.first + places, np.minimum(chunk.counts[places], seq_length))


def _cut_into_blocks(parts: Iterable[_Block], seq_length: int) -> Iterator[list[_Block]]:
    """Yield the blocks, several at a time. They do not depend on how the parts were cut."""
    left = _Block(_NONE, _NONE)
    for part in parts:
        documents, lengths = _join([left, part])
        bounds = run_bounds(lengths)
        blocks = []
        start = 0
        while True:
            stop = int(np.searchsorted(bounds, bounds[start] + _BLOCK_ROWS * seq_length))
            stop = min(stop, start + _BLOCK_DOCUMENTS)
            if stop > len(lengths):
                break
            blocks.append(_Block(documents[start:stop], lengths[start:stop]))
            start = stop
        left = _Block(documents[start:], lengths[start:])
        if blocks:
            yield blocks
    if len(left.lengths):
        yield [left]


def _join(blocks: list[_Block]) -> _Block:
    return _Block(*map(np.concatenate, zip(*blocks)))

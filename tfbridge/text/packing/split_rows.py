"""The plan of `packed(split=True)`: the documents lie end to end, and are cut into full rows.

With documents of 3, 6 and 2 tokens, rows of 4 are: (a0 a1 a2 b0) (b1 b2 b3 b4) (b5 c0 c1 padding).
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from tfbridge.arrays import Array, Ints, run_bounds, run_items
from tfbridge.backends.selection import Backend
from tfbridge.host.built_once import BuiltOnce
from tfbridge.text.packing.counts import RECORD_SHIFT, TokenCounts, count_blocks
from tfbridge.text.packing.documents import DocumentChunk, Documents
from tfbridge.text.packing.fragments import PACKING_KERNELS, Fragments, LongValues, Passages
from tfbridge.text.packing.walking import GROUP, TO_THE_END, walk_rows

# Each row of a passage decodes all of it, so its cost is quadratic. This limit bounds that.
MAX_PASSAGE_TOKENS = 1 << 18
_MAX_PASSAGE_ROWS = 8  # Allowed in any case.
_TOKEN_MASK = (1 << RECORD_SHIFT) - 1

SPLIT_DTYPES: dict[str, DTypeLike] = {
    # The tokens of each document, and zeros to fill the last group.
    "counts": np.uint32,
    # The tokens before each group, and then all of them.
    "group_bounds": np.int64,
    # The rows that start inside a document with segments. For each, the segment in which it starts:
    # its first token, stop token, first byte and stop byte.
    "cut_rows": np.int64,
    "cut_segments": np.uint32,
    # The documents that are read in part. For each, the first three fields of `LongValues`.
    "long_documents": np.int64,
    "long_values": np.int64,
    "checksums": np.uint32,
}


class SplitRows:
    """The `RowPlan` whose `arrays` come from `plan_split_rows`."""

    def __init__(
        self,
        seq_length: int,
        arrays: BuiltOnce,
        walk: Callable[..., tuple[Ints, Ints]] = walk_rows,
    ) -> None:
        self._seq_length = seq_length
        self._arrays = arrays
        self._walk = walk
        self.num_rows = -(-int(arrays["group_bounds"][-1]) // seq_length)

    def with_kernels(self, backend: Backend) -> SplitRows:
        return SplitRows(self._seq_length, self._arrays, backend.load(PACKING_KERNELS).walk_rows)

    def fragments(self, rows: Ints) -> tuple[Fragments, Passages]:
        fragments, passages = self._walk(
            np.ascontiguousarray(rows),
            self._seq_length,
            self._arrays["counts"],
            self._arrays["group_bounds"],
            self._arrays["cut_rows"],
            self._arrays["cut_segments"].reshape(-1, 4),
        )
        return Fragments(*fragments), Passages(*passages)

    def find_sliced(self, passages: Passages) -> tuple[Ints, LongValues] | None:
        long_documents = self._arrays["long_documents"]
        if not len(long_documents):
            return None
        partial = np.flatnonzero(passages.is_partial)
        indexes, entries = _find(long_documents, passages.documents[partial])
        if not len(indexes):
            return None
        starts, sizes, firsts = self._arrays["long_values"].reshape(-1, 3)[entries].T
        return partial[indexes], LongValues(starts, sizes, firsts, self._arrays["checksums"])

    def first_rows(self, documents: Ints) -> Ints:
        groups, places = np.divmod(documents, GROUP)
        counts = self._arrays["counts"].reshape(-1, GROUP)[groups]
        is_earlier = np.arange(GROUP) < places[:, None]
        earlier_tokens = (counts * is_earlier).sum(axis=1, dtype=np.int64)
        first_tokens = self._arrays["group_bounds"][groups] + earlier_tokens
        rows: Ints = -(-first_tokens // self._seq_length)
        return rows

    def documents_around(self, rows: Ints) -> Ints:
        _, passages = self.fragments(rows)
        return passages.documents[np.diff(passages.documents, prepend=-1) > 0]


def plan_split_rows(
    documents: Documents, chunks: Iterable[DocumentChunk], seq_length: int
) -> Iterator[dict[str, Array]]:
    """Yield the arrays of `SPLIT_DTYPES`, chunk by chunk."""
    num_tokens = 0
    num_checksums = 0
    for chunk in chunks:
        bounds = run_bounds(chunk.counts) + num_tokens
        num_tokens = int(bounds[-1])
        yield {"counts": chunk.counts, "group_bounds": bounds[-chunk.first % GROUP : -1 : GROUP]}
        if len(chunk.stored.segment_ends) or chunk.counts.max() > MAX_PASSAGE_TOKENS:
            yield _plan_cuts(documents, chunk, bounds, seq_length)
        if len(chunk.stored.long_records):
            long_values = _plan_long_values(chunk, num_checksums)
            num_checksums += len(long_values["checksums"])
            yield long_values
    # There is always a last group that is not full, so that the end has a group too.
    num_left = documents.size % GROUP
    ends = [num_tokens] if num_left else [num_tokens, num_tokens]
    yield {"counts": np.zeros(GROUP - num_left, np.int64), "group_bounds": np.array(ends)}


def _plan_cuts(
    documents: Documents, chunk: DocumentChunk, bounds: Ints, seq_length: int
) -> dict[str, Array]:
    """Find the segment in which each row starts. `bounds` has the tokens before each document."""
    first_rows = -(-bounds // seq_length)
    rows = np.arange(first_rows[0], first_rows[-1])
    places = np.arange(len(chunk.counts)).repeat(np.diff(first_rows))  # Of each row's document.
    tokens = rows * seq_length - bounds[places]
    counts = chunk.counts[places]

    records = chunk.stored_rows[places]
    segments = _find_segments(chunk.stored, records, tokens, counts)
    first_tokens, stop_tokens, _, _ = segments.T
    lengths = stop_tokens - first_tokens

    limit = max(MAX_PASSAGE_TOKENS, _MAX_PASSAGE_ROWS * seq_length)
    too_long = np.flatnonzero(lengths > limit)
    if len(too_long):
        row = too_long[0]
        raise documents.error(
            chunk.first + int(places[row]),
            f"expected at most {limit} tokens that can only be decoded together, found "
            f"{lengths[row]}. That is so for ids with labels, padding or positions, for several "
            "texts in a record, and for text that the tokenizer cannot take in pieces. Write it as "
            "shorter records, or leave it out with select().",
        )
    is_cut = (lengths < counts) & (tokens > 0)
    return {"cut_rows": rows[is_cut], "cut_segments": segments[is_cut]}


def _find_segments(stored: TokenCounts, records: Ints, tokens: Ints, counts: Ints) -> Ints:
    """Return the segment that has a token of each record, as a row of "cut_segments".

    `counts` has all the tokens of each record. One without segments is a single segment.
    """
    ends = stored.segment_ends
    byte_ends = stored.segment_bytes
    if not len(ends):
        ends = byte_ends = np.array([-1])  # Of no record.
    entries = np.searchsorted(ends, (records << RECORD_SHIFT) + tokens, "right")
    end = ends.take(entries, mode="clip")
    previous_end = ends.take(entries - 1, mode="clip")
    has_previous = (previous_end >> RECORD_SHIFT == records) & (entries > 0)
    first_tokens = np.where(has_previous, previous_end & _TOKEN_MASK, 0)
    stop_tokens = np.where(end >> RECORD_SHIFT == records, end & _TOKEN_MASK, counts)
    # A segment may have no tokens, so the first and the last are told by those.
    first_bytes = np.where(first_tokens > 0, byte_ends.take(entries - 1, mode="clip"), 0)
    stop_bytes = np.where(stop_tokens < counts, byte_ends.take(entries, mode="clip"), TO_THE_END)
    return np.stack([first_tokens, stop_tokens, first_bytes, stop_bytes], axis=1)


def _plan_long_values(chunk: DocumentChunk, num_earlier_checksums: int) -> dict[str, Array]:
    stored = chunk.stored
    places, entries = _find(stored.long_records, chunk.stored_rows)
    all_blocks = count_blocks(stored.value_sizes)
    num_blocks = all_blocks[entries]
    first_checksums = run_bounds(num_blocks)[:-1] + num_earlier_checksums
    columns = [stored.value_starts[entries], stored.value_sizes[entries], first_checksums]
    return {
        "long_documents": chunk.first + places,
        "long_values": np.stack(columns, axis=1),
        "checksums": stored.checksums[run_items(run_bounds(all_blocks)[entries], num_blocks)],
    }


def _find(ascending: Array, wanted: Ints) -> tuple[Ints, Ints]:
    """Return the indexes of the wanted numbers that are in an array, and their indexes there."""
    entries = np.searchsorted(ascending, wanted)
    indexes = np.flatnonzero(entries < len(ascending))
    indexes = indexes[ascending[entries[indexes]] == wanted[indexes]]
    return indexes, entries[indexes]

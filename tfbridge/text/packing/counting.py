"""Counting the tokens of some records, for their shard's sidecar."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints, Mask, run_bounds, run_index
from tfbridge.backends.protocols import Column
from tfbridge.backends.python.reference import refuse_other_messages
from tfbridge.errors import RowError, remap_error_rows
from tfbridge.example import decode, wire
from tfbridge.example.specs import VarLen
from tfbridge.features.fields import Field
from tfbridge.features.hints import StoredKeys
from tfbridge.pipeline.field_parser import FieldParser
from tfbridge.pipeline.recipe import advice_for_recipe
from tfbridge.records.format.payloads import Payloads
from tfbridge.text.features import TokensOptions, read_stored_tokens
from tfbridge.text.packing.counts import MISSING, RECORD_SHIFT, TokenCounts, block_checksums
from tfbridge.text.packing.segments import CUT_BYTES, Segments, cut_ids, cut_text
from tfbridge.text.stored_text import StoredText
from tfbridge.text.token_features import POSITIONS, Tokenized
from tfbridge.text.tokenizing import DocumentTokenizer

# A row reads all of a shorter value, together with its neighbours, which is quicker.
_LONG_VALUE_BYTES = 32 << 10
_MIN_CUT_TEXT_BYTES = 3 * CUT_BYTES


class _CutRecord(NamedTuple):
    row: int
    value: wire.Span  # In the buffer.
    segments: Segments


class TokenCounter:
    """Counts the tokens that a recipe's `parser` and `tokenizer` give. Any thread may use it."""

    def __init__(
        self, parser: FieldParser, options: TokensOptions, tokenizer: DocumentTokenizer | None
    ) -> None:
        self._parser = parser
        self._options = options
        self._tokenizer = tokenizer
        self._parse_columns = parser.backend.parser().parse
        self._parse_fields = parser.load()

    def count(self, payloads: Payloads) -> TokenCounts:
        """Return the counts of some checked records, or raise `RowError`."""
        options = self._options
        with advice_for_recipe(if_wrong_dtype=options.dtype_advice):
            columns = self._parse_columns(payloads, {options.key: VarLen(options.dtype)}, False)
            refuse_other_messages(payloads, columns, {})
            column = columns[options.key]
            if self._tokenizer is None:
                counts, cut_records = self._count_ids(payloads, column)
            else:
                counts, cut_records = self._count_text(payloads, column, self._tokenizer)
        # A key with no kind is how an empty list is stored.
        for row in np.flatnonzero(~column.present):
            payload = payloads.buffer.data[payloads.starts[row] : payloads.ends[row]]
            if options.key not in StoredKeys.of(payload).features:
                counts[row] = MISSING
        return _with_segments(payloads, counts, cut_records)

    def _count_text(
        self, payloads: Payloads, column: Column, tokenizer: DocumentTokenizer
    ) -> tuple[Ints, list[_CutRecord]]:
        field = Field(column.values, (column.lengths,), payloads.buffer.data)
        stored = StoredText.of(self._options.key, field)
        pieces, indices = stored.decode()
        rows = stored.rows[indices]
        starts, ends = stored.spans[indices].T
        is_cut = (ends - starts >= _MIN_CUT_TEXT_BYTES) & (stored.counts[rows] == 1)
        lengths = np.empty(len(pieces), np.int64)
        with remap_error_rows(rows[~is_cut]):
            uncut = [piece for piece, cut in zip(pieces, is_cut.tolist()) if not cut]
            lengths[~is_cut] = tokenizer.encode(uncut).lengths
        cut_records = []
        for number in np.flatnonzero(is_cut).tolist():
            row = int(rows[number])
            start = int(starts[number])
            end = int(ends[number])
            try:
                segments = cut_text(tokenizer, pieces[number].text, end - start)
            except RowError as failure:  # It has the number of a segment.
                raise RowError(row, failure.error) from None
            lengths[number] = segments.token_ends[-1]
            cut_records.append(_CutRecord(row, (start, end), segments))
        return stored.sum_by_record(lengths, indices), cut_records

    def _count_ids(self, payloads: Payloads, column: Column) -> tuple[Ints, list[_CutRecord]]:
        counts = np.zeros(len(column.lengths), np.int64)
        rows = np.flatnonzero(column.lengths)
        if not len(rows):
            return counts, []
        buffer, starts, ends = payloads
        with remap_error_rows(rows):
            fields = self._parse_fields(Payloads(buffer, starts[rows], ends[rows]))
            tokens = read_stored_tokens(self._parser, fields, self._options.labels_key)
            tokens = tokens.without_padding()
            _require_plain_positions(tokens)
        counts[rows] = tokens.lengths
        may_cut = (ends - starts >= _LONG_VALUE_BYTES) & (counts == column.lengths)
        if self._options.labels_key in self._options.mark_keys:  # Each read then demands labels.
            may_cut[:] = False
        if may_cut.any():
            may_cut[rows] &= _needs_no_marks(tokens)
        cut_records = []
        for row in np.flatnonzero(may_cut).tolist():
            record = (int(starts[row]), int(ends[row]))
            start, end = _find_packed_ids(buffer.data, record, self._options.key)
            # Parsing is quick, so ids have segments only where that saves reading too.
            if end - start >= _LONG_VALUE_BYTES:
                cut_records.append(_CutRecord(row, (start, end), cut_ids(buffer.data[start:end])))
        return counts, cut_records


def _require_plain_positions(tokens: Tokenized) -> None:
    """Raise for stored positions that say more than where documents start."""
    if tokens.positions is None:
        return
    follows_on = tokens.positions == np.roll(tokens.positions, 1) + 1
    tokens.refuse(
        (tokens.positions > 0) & ~(follows_on & (tokens.token_indices() > 0)),
        f"feature {POSITIONS!r}: expected 0, 1, 2 and on for each document, found other numbers, "
        "which packed rows would lose. Read such records without packed().",
    )


def _needs_no_marks(tokens: Tokenized) -> Mask:
    """Return whether each row is one document, all of which is learned, so it needs no marks."""
    is_marked = tokens.labels != tokens.ids
    if tokens.positions is not None:
        is_marked |= tokens.positions == 0
    # The first token always starts a document, and is never learned.
    bounds = run_bounds(tokens.lengths)
    is_marked[bounds[:-1][tokens.lengths > 0]] = False
    has_no_marks = np.ones(len(tokens.lengths), bool)
    has_no_marks[run_index(bounds, np.flatnonzero(is_marked))] = False
    return has_no_marks


def _find_packed_ids(data: memoryview, record: wire.Span, key: str) -> wire.Span:
    """Return where a record's ids are, or an empty span unless they are the usual packed list."""
    features = [feature for name, feature in decode.entries(data, record) if name == key.encode()]
    _, lists = decode.feature_value_lists(data, features[-1])
    runs = [run for span in lists for _, _, run in wire.fields(data, span)]
    return runs[0] if len(runs) == 1 else (0, 0)


def _with_segments(payloads: Payloads, counts: Ints, cut_records: list[_CutRecord]) -> TokenCounts:
    """Return the counts, with the segments of the records that have several."""
    cut_records = [record for record in cut_records if len(record.segments.token_ends) > 1]
    if not cut_records:
        return TokenCounts(counts)
    long_records = []
    value_starts = []
    value_sizes = []
    checksums = []
    for row, (start, end), _ in cut_records:
        if end - start >= _LONG_VALUE_BYTES:
            long_records.append(row)
            value_starts.append(start - payloads.starts[row])
            value_sizes.append(end - start)
            checksums += block_checksums(payloads.buffer.data[start:end])
    segment_ends = [(row << RECORD_SHIFT) + segments.token_ends for row, _, segments in cut_records]
    return TokenCounts(
        counts,
        np.concatenate(segment_ends),
        np.concatenate([record.segments.byte_ends for record in cut_records]),
        np.array(long_records, np.int64),
        np.array(value_starts, np.int64),
        np.array(value_sizes, np.int64),
        np.array(checksums, np.int64),
    )

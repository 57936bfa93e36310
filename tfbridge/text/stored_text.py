"""Tokenizing the text that records store."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints, Mask, run_sums
from tfbridge.errors import InvalidSample, RowError, remap_error_rows
from tfbridge.features.fields import Field
from tfbridge.text.token_features import Tokenized
from tfbridge.text.tokenizing import DocumentTokenizer, Piece, is_blank

# To keep a text's first tokens, it is enough to tokenize so many characters for each.
_CHARACTERS_PER_KEPT_TOKEN = 32
_MIN_KEPT_CHARACTERS = 4096
_MAX_NUL_SHARE = 0.25  # Web pages hold a stray one now and then.


class StoredText(NamedTuple):
    """UTF-8 values in a buffer, each of which is a document or a part of one.

    Attributes:
        key: the feature that they come from.
        data: the buffer.
        spans: each value's start and end in it.
        counts: the number of values in each record.
        is_first, is_last: whether each value has the start, and the end, of its document.
    """

    key: str
    data: memoryview
    spans: Ints
    counts: Ints
    is_first: Mask
    is_last: Mask

    @classmethod
    def of(cls, key: str, field: Field) -> StoredText:
        """Return the whole documents in a field whose values are spans."""
        is_whole = np.ones(len(field.values), bool)
        return cls(key, field.data, field.values, field.lengths[0], is_whole, is_whole)

    def decode(self) -> tuple[list[Piece], Ints]:
        """Return the values as pieces, without blank documents, and the index of each piece.

        Raise `RowError` for a record that is not UTF-8.
        """
        pieces = []
        indices = []
        values = zip(self.spans.tolist(), self.is_first.tolist(), self.is_last.tolist())
        for index, ((start, end), is_first, is_last) in enumerate(values):
            try:
                text = str(self.data[start:end], "utf-8")
            except UnicodeDecodeError as error:
                found = f"{error.object[error.start : error.start + 8]!r} at byte {error.start}"
                raise self._not_text_error(index, found) from None
            is_whole = is_first and is_last
            if is_whole and "\0" in text and text.count("\0") > _MAX_NUL_SHARE * len(text) + 1:
                raise self._not_text_error(index, "many NUL bytes, as raw ids and UTF-16 have")
            if not (is_whole and is_blank(text)):
                pieces.append(Piece(text, is_first, is_last))
                indices.append(index)
        return pieces, np.array(indices, np.int64)

    @property
    def rows(self) -> Ints:
        """The record of each value."""
        return np.arange(len(self.counts)).repeat(self.counts)

    def sum_by_record(self, numbers: Ints, indices: Ints) -> Ints:
        """Return each record's total, given numbers for the values at some `indices`."""
        by_value = np.zeros(len(self.spans), np.int64)
        by_value[indices] = numbers
        return run_sums(by_value, self.counts)

    def _not_text_error(self, index: int, found: str) -> RowError:
        problem = (
            f"feature {self.key!r}: expected UTF-8 text, found {found}. Write it as UTF-8, name "
            'another key, or pass on_error="skip".'
        )
        return RowError(int(self.rows[index]), InvalidSample(problem))


def tokenize(stored: StoredText, tokenizer: DocumentTokenizer, max_tokens: int | None) -> Tokenized:
    """Return each record's tokens, or raise `RowError`.

    With `max_tokens`, those after so many may be wrong or missing, and the caller drops them.
    """
    pieces, indices = stored.decode()
    with remap_error_rows(stored.rows[indices]):
        if max_tokens is not None:
            pieces = _shorten(pieces, tokenizer, max_tokens)
        ids, lengths = tokenizer.encode(pieces, with_context=True)
    return Tokenized(stored.sum_by_record(lengths, indices), ids, labels=ids)


def _shorten(pieces: list[Piece], tokenizer: DocumentTokenizer, max_tokens: int) -> list[Piece]:
    """Replace each very long text with its start, if that has tokens to spare."""
    max_characters = max(_CHARACTERS_PER_KEPT_TOKEN * max_tokens, _MIN_KEPT_CHARACTERS)
    shortened = list(pieces)
    for number, piece in enumerate(pieces):
        if len(piece.text) > 2 * max_characters:
            start, _, _ = piece.text[:max_characters].rpartition(" ")
            head = Piece(start or piece.text[:max_characters])
            with remap_error_rows([number]):
                ids, _ = tokenizer.encode([head])
            if len(ids) > 2 * max_tokens:
                shortened[number] = head
    return shortened

"""Reading the documents of a corpus from text, JSON and Parquet files.

A document is text, or token ids that are stored already. Text is yielded in *pieces* of bounded
size, so that one document may be larger than memory. Ids are yielded as arrays.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Union

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import InputError
from tfbridge.text.token_features import ATTENTION_MASKS
from tfbridge.text.tokenizing import Piece, is_blank
from tfbridge.tools.inputs import parquet
from tfbridge.tools.inputs.decoding import decoded_chunks
from tfbridge.tools.inputs.json_rows import JsonOptions, parse_row, read_json

_MAX_PIECE = 1 << 18  # In characters.
# Matches up to the last place where a single space stands between two words.
_LAST_WORD_END = re.compile(r"(?s:.*)\S(?= \S)")


TextOrIds = Union[Piece, Array]


@dataclass
class Documents:
    """Reads the documents in text, JSON and Parquet files, and counts the faulty ones."""

    key: str | None  # Of the document in a row. None means "text" or "input_ids".
    encoding: str | None
    has_tokenizer: bool
    num_null: int = 0  # Documents that were left out.
    num_mended: int = 0  # Documents in which half a surrogate pair became U+FFFD.

    def read_lines(self, path: str) -> Iterator[Piece]:
        """Yield each line that is not blank as a document. One line may be the whole corpus."""
        pending = ""  # The text of the current line that has not been yielded.
        is_begun = False  # Whether some of that line has been.
        for chunk in itertools.chain(decoded_chunks(path, self.encoding), ["\n"]):
            *lines, pending = (pending + chunk).split("\n")
            for line in lines:
                if is_begun or line.strip():
                    yield from _cut_into_pieces(line, is_begun)
                is_begun = False
            *full_pieces, last_piece = _cut_into_pieces(pending, is_begun)
            pending = last_piece.text
            if full_pieces:
                is_begun = True
                yield from full_pieces

    def read_whole_file(self, path: str) -> Iterator[Piece]:
        """Yield a file as one document, with its line breaks, unless it is blank."""
        pending = ""
        is_begun = False
        for chunk in decoded_chunks(path, self.encoding):
            *full_pieces, last_piece = _cut_into_pieces(pending + chunk, is_begun)
            pending = last_piece.text
            if full_pieces:
                is_begun = True
                yield from full_pieces
        if is_begun or pending.strip():
            yield from _cut_into_pieces(pending, is_begun)

    def read_json_rows(self, path: str, options: JsonOptions) -> Iterator[TextOrIds]:
        """Yield the document in each row. An array's items may also be the documents themselves."""
        unit, rows = read_json(path, options)
        key = None
        for number, text in rows:
            row = parse_row(path, unit, number, text)
            if isinstance(row, dict):
                if key is None:
                    key = self.choose_key(f"{path}: {unit} {number}", row)
                if key not in row:
                    raise _missing_key_error(f"{path}: {unit} {number}", repr(key), row)
                document = row[key]
            elif type(row) is int and unit == "item":  # The file is one flat array of ids.
                document = [row]
            else:
                document = row
            if isinstance(document, str):
                yield from self.split_text(document)
            else:
                yield from self._read_ids(f"{path}: {unit} {number}", document, row)

    def read_parquet(self, path: str) -> Iterator[TextOrIds]:
        """Yield the document in each row."""

        def select_columns(names: list[str]) -> list[str]:
            key = self.choose_key(path, names)
            masks = [mask for mask in ATTENTION_MASKS if mask in names and mask != key]
            return [key, *masks]

        row_number = 0
        for batch in parquet.read_batches(path, select_columns):
            for values in zip(*[column.to_pylist() for column in batch.columns]):
                document = values[0]
                if isinstance(document, str):
                    yield from self.split_text(document)
                else:
                    row = dict(zip(batch.schema.names, values))
                    yield from self._read_ids(f"{path}: row {row_number}", document, row)
                row_number += 1

    def choose_key(self, location: str, keys: Collection[str]) -> str:
        """Return which of a row's keys holds its document. `location` is for the error."""
        if self.key is not None:
            candidates = [self.key]
        elif self.has_tokenizer:
            candidates = ["text", "input_ids"]
        else:
            candidates = ["input_ids", "text"]
        for candidate in candidates:
            if candidate in keys:
                return candidate
        raise _missing_key_error(location, " or ".join(map(repr, candidates)), keys)

    def split_text(self, text: str) -> list[Piece]:
        """Return the pieces of one document, of which a blank one has none."""
        if is_blank(text):
            return []
        if not text.isascii():
            try:
                text.encode("utf-16")  # The quickest way to find a surrogate.
            except UnicodeEncodeError:
                text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
                self.num_mended += 1
        if len(text) <= _MAX_PIECE:
            return [Piece(text, True, True)]
        return list(_cut_into_pieces(text))

    def _read_ids(self, location: str, document: object, row: object) -> Iterator[Array]:
        """Yield the ids of a document that is not text, without padding. A null yields nothing."""
        if document is None:
            self.num_null += 1
            return
        if (
            not isinstance(document, list)
            or not set(map(type, document)) <= {int}
            or max(map(abs, document), default=0) >= 2**63
        ):
            raise InputError(
                f"{location}: expected a string or a list of token ids, found {document!r:.40}. "
                "Correct it, or name another key with --text-key."
            )
        ids = np.array(document, np.int64)
        mask = _find_attention_mask(row)
        if mask is not None:
            if len(mask) != len(ids):
                raise mask_length_error(location)
            ids = ids[np.array(mask, bool)]
        yield ids


def mask_length_error(location: str) -> InputError:
    """Return the error for an attention mask that is not as long as its ids."""
    return InputError(
        f"{location}: expected an {' or '.join(ATTENTION_MASKS)} with one value for each id, found "
        "another number. Correct it, or remove it."
    )


def _find_attention_mask(row: object) -> list[object] | None:
    if isinstance(row, dict):
        for name in ATTENTION_MASKS:
            mask = row.get(name)
            if isinstance(mask, list):
                return mask
    return None


def _missing_key_error(location: str, expected: str, keys: Collection[str]) -> InputError:
    return InputError(
        f"{location}: expected the key {expected}, found {list(keys)[:20]}. Name the one that "
        "holds the text or the ids with --text-key."
    )


def _cut_into_pieces(text: str, is_begun: bool = False) -> Iterator[Piece]:
    """Yield text in pieces, cut before a single space, where tokenizers cut too.

    `is_begun` says that earlier text of the same document has been yielded.
    """
    start = 0
    is_first = not is_begun
    while len(text) - start > _MAX_PIECE:
        end = start + _MAX_PIECE
        if word_end := _LAST_WORD_END.match(text, start, end):
            end = word_end.end()
        yield Piece(text[start:end], is_first, False)
        start = end
        is_first = False
    yield Piece(text[start:], is_first, True)

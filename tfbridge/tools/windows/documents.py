"""The documents of a corpus, as pieces of text of bounded size or as arrays of stored ids."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Union

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import InputError
from tfbridge.text.token_marks import ATTENTION_MASKS
from tfbridge.tools.inputs import parquet
from tfbridge.tools.inputs.decoding import decoded_chunks
from tfbridge.tools.inputs.json_rows import JsonOptions, parse_row, read_json

_MAX_PIECE = 1 << 18
_LAST_WORD_END = re.compile(r"(?s:.*)\S(?= \S)")


class Piece(NamedTuple):
    """Some text, and whether its document starts and ends with it."""

    text: str
    starts: bool
    ends: bool


Part = Union[Piece, Array]


@dataclass
class Documents:
    """A reader of the documents in text, JSON and Parquet files, which counts the odd ones.

    `key` is that of the documents in a row, or None for a usual one.
    """

    key: str | None
    encoding: str | None
    has_tokenizer: bool
    num_null: int = 0  # Documents that were left out.
    num_mended: int = 0  # Documents in which half a surrogate pair became U+FFFD.

    def in_lines(self, path: str) -> Iterator[Piece]:
        """Yield each line that is not blank as a document. One line may be the whole corpus."""
        rest, is_begun = "", False
        for chunk in itertools.chain(decoded_chunks(path, self.encoding), "\n"):
            *lines, rest = (rest + chunk).split("\n")
            for line in lines:
                if is_begun or line.strip():
                    yield from _pieces(line, is_begun)
                is_begun = False
            *ready, (rest, _, _) = _pieces(rest, is_begun)
            is_begun = is_begun or bool(ready)
            yield from ready

    def in_file(self, path: str) -> Iterator[Piece]:
        """Yield a whole file as one document, with its line breaks, unless it is blank."""
        rest, is_begun = "", False
        for chunk in decoded_chunks(path, self.encoding):
            *ready, (rest, _, _) = _pieces(rest + chunk, is_begun)
            is_begun = is_begun or bool(ready)
            yield from ready
        if is_begun or rest.strip():
            yield from _pieces(rest, is_begun)

    def in_json(self, path: str, options: JsonOptions) -> Iterator[Part]:
        """Yield the document in each row. An array's items may also be the documents themselves."""
        unit, rows = read_json(path, options)
        key = None
        for number, text in rows:
            row = value = parse_row(path, unit, number, text)
            if isinstance(row, dict):
                key = key or self.choose_key(f"{path}: {unit} {number}", row)
                if key not in row:
                    raise _no_key(f"{path}: {unit} {number}", repr(key), row)
                value = row[key]
            elif type(row) is int and unit == "item":
                value = [row]
            if isinstance(value, str):
                yield from self.of_text(value)
            else:
                yield from self._of_other(f"{path}: {unit} {number}", value, row)

    def in_parquet(self, path: str) -> Iterator[Part]:
        """Yield the document in each row."""

        def choose(columns: list[str]) -> list[str]:
            key = self.choose_key(path, columns)
            return [key, *(mask for mask in ATTENTION_MASKS if mask in columns and mask != key)]

        number = 0
        for batch in parquet.batches(path, choose):
            for values in zip(*(column.to_pylist() for column in batch.columns)):
                if isinstance(values[0], str):
                    yield from self.of_text(values[0])
                else:
                    row = dict(zip(batch.schema.names, values))
                    yield from self._of_other(f"{path}: row {number}", values[0], row)
                number += 1

    def choose_key(self, place: str, keys: Collection[str]) -> str:
        """Return which of a row's keys holds its document."""
        usual = ["text", "input_ids"] if self.has_tokenizer else ["input_ids", "text"]
        choices = usual if self.key is None else [self.key]
        if found := [key for key in choices if key in keys]:
            return found[0]
        raise _no_key(place, " or ".join(map(repr, choices)), keys)

    def of_text(self, text: str) -> list[Piece]:
        """Return the pieces of one document, of which a blank one has none."""
        if not text or text.isspace():
            return []
        if not text.isascii():
            try:
                text.encode("utf-16")  # The quickest way to find a surrogate.
            except UnicodeEncodeError:
                text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
                self.num_mended += 1
        return [Piece(text, True, True)] if len(text) <= _MAX_PIECE else list(_pieces(text))

    def _of_other(self, place: str, value: Any, row: Any) -> Iterator[Array]:
        """Yield the ids of a document that is not text, unless it is null."""
        if value is None:
            self.num_null += 1
            return
        is_ids = isinstance(value, list) and set(map(type, value)) <= {int}
        if not is_ids or max(map(abs, value), default=0) >= 2**63:
            raise InputError(
                f"{place}: expected a string or a list of token ids, found {value!r:.40}. Correct "
                "it, or name another key with --text-key."
            )
        ids = np.array(value, np.int64)
        masks = [row.get(name) for name in ATTENTION_MASKS] if isinstance(row, dict) else []
        mask = next((mask for mask in masks if isinstance(mask, list)), None)
        if mask is not None and len(mask) != len(ids):
            raise mask_length_error(place)
        yield ids if mask is None else ids[np.array(mask, bool)]


def mask_length_error(place: str) -> InputError:
    """Return the error for a padding mask that is not as long as its ids."""
    return InputError(
        f"{place}: expected an {' or '.join(ATTENTION_MASKS)} with one value for each id, found "
        "another number. Correct it, or remove it."
    )


def _no_key(place: str, wanted: str, keys: Collection[str]) -> InputError:
    return InputError(
        f"{place}: expected the key {wanted}, found {list(keys)[:20]}. Name the one that holds the "
        "text or the ids with --text-key."
    )


def _pieces(document: str, is_begun: bool = False) -> Iterator[Piece]:
    """Yield a document in pieces, cut before a single space, where tokenizers cut too."""
    start = 0
    while len(document) - start > _MAX_PIECE:
        word_end = _LAST_WORD_END.match(document, start, start + _MAX_PIECE)
        end = word_end.end() if word_end else start + _MAX_PIECE
        yield Piece(document[start:end], not (is_begun or start), False)
        start = end
    yield Piece(document[start:], not (is_begun or start), True)

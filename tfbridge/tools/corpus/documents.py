"""The documents in text, JSON Lines and Parquet files, in pieces of bounded size."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfbridge.errors import InputError
from tfbridge.tools.corpus import parquet
from tfbridge.tools.corpus.decoding import decoded_chunks, numbered_lines, text_chunks

_MAX_PIECE = 1 << 18
_JSON = json.JSONDecoder(strict=False)
_LAST_WORD_END = re.compile(r"(?s:.*)\S(?= \S)")


class Piece(NamedTuple):
    """Some text, and whether its document starts and ends with it."""

    text: str
    starts: bool
    ends: bool


def text_pieces(path: str, encoding: str | None) -> Iterator[Piece]:
    """Yield each line that is not blank as a document. One line may be the whole corpus."""
    rest, is_begun = "", False
    for chunk in text_chunks(path, encoding):
        *lines, rest = (rest + chunk).split("\n")
        for line in lines:
            if is_begun or line.strip():
                yield from _pieces(line, is_begun)
            is_begun = False
        *ready, (rest, _, _) = _pieces(rest, is_begun)
        is_begun = is_begun or bool(ready)
        yield from ready


def file_pieces(path: str, encoding: str | None) -> Iterator[Piece]:
    """Yield a whole file as one document, with its line breaks, unless it is blank."""
    rest, is_begun = "", False
    for chunk in decoded_chunks(path, encoding):
        *ready, (rest, _, _) = _pieces(rest + chunk, is_begun)
        is_begun = is_begun or bool(ready)
        yield from ready
    if is_begun or rest.strip():
        yield from _pieces(rest, is_begun)


def json_pieces(path: str, key: str, encoding: str | None) -> Iterator[Piece]:
    """Yield the string under `key` in each line's JSON object as a document."""
    for number, line in numbered_lines(path, encoding):
        record = parsed_line(path, number, line)
        text = record.get(key) if isinstance(record, dict) else None
        if not isinstance(text, str):
            found = f"the keys {list(record)[:10]}" if isinstance(record, dict) else repr(line[:40])
            found = f"{text!r:.40}" if isinstance(record, dict) and key in record else found
            raise InputError(
                f"{path}: line {number}: expected an object with a string under {key!r}, found "
                f"{found}. Correct the line, or name the key with --text-key."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{path}: line {number}: expected Unicode text, found half of a surrogate pair, "
                f"{text[error.start]!a}. Remove it."
            ) from None
        if text and not text.isspace():
            yield from _pieces(text)


def parsed_line(path: str, number: int, line: str) -> Any:
    """Return the value on one line of a JSON Lines file."""
    try:
        return _JSON.decode(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: line {number}: expected one JSON object, found {line[:40]!r} "
            f"({getattr(error, 'msg', error)}). Put each object on a line of its own."
        ) from None


def parquet_pieces(path: str, key: str) -> Iterator[Piece]:
    """Yield each string in the column `key` as a document."""

    def choose(columns: list[str]) -> list[str]:
        if key not in columns:
            raise InputError(
                f"{path}: expected a column {key!r}, found {columns[:20]}. Name the one that holds "
                "the text with --text-key."
            )
        return [key]

    texts = (text for batch in parquet.batches(path, choose) for text in batch[0].to_pylist())
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(
                f"{path}: row {number}: expected a string in the column {key!r}, found "
                f"{text!r:.40}. Remove such rows, or name another column with --text-key."
            )
        if text and not text.isspace():
            yield from _pieces(text)


def _pieces(document: str, is_begun: bool = False) -> Iterator[Piece]:
    """Yield a document in pieces, cut before a single space, where tokenizers cut too."""
    start = 0
    while len(document) - start > _MAX_PIECE:
        word_end = _LAST_WORD_END.match(document, start, start + _MAX_PIECE)
        end = word_end.end() if word_end else start + _MAX_PIECE
        yield Piece(document[start:end], not (is_begun or start), False)
        start = end
    yield Piece(document[start:], not (is_begun or start), True)

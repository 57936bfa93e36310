"""Tokenizing text and JSON Lines in bounded memory."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfbridge.errors import ArgumentError, InputError
from tfbridge.tools.corpus.decoding import numbered_lines, text_chunks

# A tokenizer needs a few hundred bytes for each character that it is working on.
_MAX_PIECE = _BATCH_CHARACTERS = 1 << 18
_LAST_WORD_END = re.compile(r"(?s:.*)\S(?= \S)")
_USUAL_END_TOKENS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"

Piece = tuple[str, bool]  # Some text, and whether its document ends there.


class Tokenizer:
    """A Hugging Face tokenizer that puts an end token after each document.

    An `eos_token` of None looks for a usual one, and "" adds none.
    """

    def __init__(self, name: str, eos_token: str | None) -> None:
        self._model = _for_whole_texts(_load(name))
        candidates = _USUAL_END_TOKENS if eos_token is None else [eos_token]
        ids = [i for token in candidates if (i := self._model.token_to_id(token)) is not None]
        if eos_token != "" and len(ids) != 1:
            problem = "no one usual end token" if eos_token is None else f"no token {eos_token!r}"
            raise ArgumentError(
                f"the tokenizer {name} has {problem}. Name the token that ends a document with "
                '--eos-token, or give "" for none.'
            )
        self._ending = ids if eos_token != "" else []

    def encode(self, pieces: Iterator[Piece]) -> Iterator[NDArray[np.int32]]:
        """Yield the token ids of the pieces, in one array for each batch."""
        for batch in _batches(pieces):
            encodings = self._model.encode_batch([t for t, _ in batch], add_special_tokens=False)
            parts = ([*e.ids, *self._ending * ends] for e, (_, ends) in zip(encodings, batch))
            yield np.fromiter(itertools.chain.from_iterable(parts), np.int32)


def _load(name: str) -> Any:
    """Return the tokenizer in a file or folder, or else the one of that name on Hugging Face."""
    try:
        import tokenizers
    except ImportError:
        raise ArgumentError("--tokenizer needs a package: pip install tokenizers") from None
    path = os.path.expanduser(name)
    path = os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path
    try:
        if os.path.exists(path) or path.lower().endswith(".json"):
            text = "\n".join(line for _, line in numbered_lines(path))
            return tokenizers.Tokenizer.from_str(text)
        return tokenizers.Tokenizer.from_pretrained(name)
    except Exception as error:  # The library raises nothing more specific.
        raise ArgumentError(
            f"cannot load the tokenizer {name} ({' '.join(str(error).split())[:300]}). Give a "
            "tokenizer.json, or a Hugging Face name such as openai-community/gpt2."
        ) from None


def _for_whole_texts(model: Any) -> Any:
    """Return the tokenizer without the truncation and padding that it may be saved with."""
    if hasattr(model, "compile"):  # tokenizers 1.0 and later.
        model.truncation = model.padding = None
        return model.compile()
    model.no_truncation()
    model.no_padding()
    return model


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    """Yield lists of pieces that hold about `_BATCH_CHARACTERS` each."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0]) + 16
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def text_pieces(path: str, encoding: str | None) -> Iterator[Piece]:
    """Yield each line that is not blank as a document. One line may be the whole corpus."""
    rest, is_begun = "", False
    for chunk in text_chunks(path, encoding):
        *lines, rest = (rest + chunk).split("\n")
        for line in lines:
            if is_begun or line.strip():
                yield from _pieces(line)
            is_begun = False
        *ready, (rest, _) = _pieces(rest)
        is_begun = is_begun or bool(ready)
        yield from ready


def json_pieces(path: str, key: str, encoding: str | None) -> Iterator[Piece]:
    """Yield the string under `key` in each line's JSON object as a document."""
    for number, line in numbered_lines(path, encoding):
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path}: line {number}: expected one JSON object, found {line[:40]!r} "
                f"({getattr(error, 'msg', error)}). Put each object on a line of its own."
            ) from None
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
        if text.strip():
            yield from _pieces(text)


def _pieces(document: str) -> Iterator[Piece]:
    """Yield a document in pieces, cut before a single space, where tokenizers cut too."""
    start = 0
    while len(document) - start > _MAX_PIECE:
        word_end = _LAST_WORD_END.match(document, start, start + _MAX_PIECE)
        end = word_end.end() if word_end else start + _MAX_PIECE
        yield document[start:end], False
        start = end
    yield document[start:], True

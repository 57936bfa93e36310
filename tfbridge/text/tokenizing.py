"""`DocumentTokenizer`: turning text into ids, for both `Tokens` and `tfbridge windows`."""

from __future__ import annotations

import array
import functools
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Array, Ints
from tfbridge.errors import ArgumentError, FeatureError, RowError
from tfbridge.text.tokenizer import (
    find_end_ids,
    find_start_ids,
    load_tokenizer,
    read_tokenizer_json,
)

# A rough figure for the memory that a tokenizer needs for each character that it works on.
BYTES_PER_CHARACTER = 100
BATCH_CHARACTERS = 1 << 18  # About how much text one call of the tokenizer should get.

_CONTEXT = "a"


class Piece(NamedTuple):
    """Some of a document's text."""

    text: str
    is_first: bool = True  # In its document.
    is_last: bool = True


class Encoded(NamedTuple):
    """The ids of some pieces, end to end, and how many each piece has."""

    ids: Ints
    lengths: Ints


def is_blank(text: str) -> bool:
    """Return whether a document is empty or all white space. Such a one gets no tokens."""
    return not text or text.isspace()


class DocumentTokenizer:
    """A Hugging Face tokenizer that puts each document between a start and an end token.

    An `eos_token` of None looks for a usual one. A `bos_token` of None is the tokenizer's own, if
    it has one, and "auto" demands that. For either, "" adds none. Without a `tokenizer_json`, the
    tokenizer is found by its `name`. Any thread may use it.
    """

    def __init__(
        self,
        name: str,
        eos_token: str | None,
        bos_token: str | None,
        tokenizer_json: str | None = None,
    ) -> None:
        self.name = name
        self._eos_token = eos_token
        self._bos_token = bos_token
        self._json = tokenizer_json or read_tokenizer_json(name)
        self._tokenizer = load_tokenizer(self._json, name)
        self._loaded_by = os.getpid()
        # `encode_batch_fast` finds no offsets. In 1.0 and later, `encode_batch` finds none either.
        self._encode_batch: Callable[..., list[Any]] = getattr(
            self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch
        )
        self.start_ids = np.array(find_start_ids(self._tokenizer, name, bos_token), np.int64)

    def __reduce__(self) -> tuple[object, ...]:
        return DocumentTokenizer, (self.name, self._eos_token, self._bos_token, self._json)

    @functools.cached_property
    def end_ids(self) -> Ints:
        """The ids after each document. A tokenizer that only decodes need not have any."""
        return np.array(find_end_ids(self._tokenizer, self.name, self._eos_token), np.int64)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all that decides a text's ids, which neither a path nor a release changes."""
        description = json.loads(self._json)
        if description["model"].get("dropout"):
            raise ArgumentError(
                f"the tokenizer {self.name} draws its merges at random, so its tokens cannot be "
                'counted ahead. Set its model\'s "dropout" to null.'
            )
        special_ids = [self.start_ids.tolist(), self.end_ids.tolist(), self._is_default_start]
        content = json.dumps([description, special_ids], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    def decode(self, ids: Array) -> str:
        """Return the text of some ids, special ones too. Ids that it lacks are passed over."""
        unsigned_ids = [token_id for token_id in ids.tolist() if 0 <= token_id < 2**32]
        return str(self._tokenizer.decode(unsigned_ids, skip_special_tokens=False))

    def encode(self, pieces: Sequence[Piece], with_context: bool = False) -> Encoded:
        """Tokenize pieces, or raise `RowError` with the number of one that the tokenizer refuses.

        Some tokenizers put a space before every text. `with_context` prevents that for a piece that
        is not the first: it is tokenized after a letter, whose ids are then dropped.
        """
        context, num_context_ids = self._context if with_context else ("", 0)
        texts = [text if is_first else context + text for text, is_first, _ in pieces]
        start_ids = self.start_ids.tolist()
        parts: list[Any] = [np.empty(0, np.int64)]
        lengths = []
        for ids, (_, is_first, is_last) in zip(self._ids_of(texts), pieces):
            length = 0
            if not is_first:
                ids = ids[num_context_ids:]
            elif start_ids:
                # Text from a chat template has the start token spelled out already.
                has_start = self._is_default_start and ids[: len(start_ids)].tolist() == start_ids
                if not has_start:
                    parts.append(self.start_ids)
                    length += len(start_ids)
            parts.append(ids)
            if is_last:
                parts.append(self.end_ids)
                length += len(self.end_ids)
            lengths.append(length + len(ids))
        return Encoded(np.concatenate(parts, dtype=np.int64), np.array(lengths, np.int64))

    @property
    def _is_default_start(self) -> bool:
        return self._bos_token in (None, "auto")

    @functools.cached_property
    def _context(self) -> tuple[str, int]:
        """The text to put before a later piece, and its number of ids. Most need none."""
        for rest in " a", ",a":
            try:
                before, after, joined = self._ids_of([_CONTEXT, rest, _CONTEXT + rest])
            except RowError:  # The vocabulary lacks these, and has no token for unknown words.
                break
            if before.tolist() + after.tolist() != joined.tolist():
                return _CONTEXT, len(before)
        return "", 0

    def _ids_of(self, texts: list[str]) -> list[Any]:
        """Return an array of ids for each text, with no special ones added."""
        # A fork loses the library's threads, and a batch may then wait for them for ever.
        if os.getpid() != self._loaded_by:
            encodings = self._encode_singly(texts)
        else:
            try:
                encodings = self._encode_batch(texts, add_special_tokens=False)
            except Exception:  # The library raises nothing more specific, and names no text.
                encodings = self._encode_singly(texts)
        if encodings and hasattr(encodings[0], "ids_dlpack"):  # From tokenizers 1.0 on.
            return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        return [array.array("I", encoding.ids) for encoding in encodings]

    def _encode_singly(self, texts: list[str]) -> list[Any]:
        encodings = []
        for number, text in enumerate(texts):
            try:
                encodings += self._encode_batch([text], add_special_tokens=False)
            except Exception as error:
                problem = (
                    f"the tokenizer {self.name} refuses the text {text[:40]!r} ({error}). Use a "
                    "tokenizer that has a token for unknown text."
                )
                raise RowError(number, FeatureError(problem)) from None
        return encodings

"""Tokenizing documents on all cores, in bounded memory. A document comes as pieces of its text."""

from __future__ import annotations

import array
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfbridge.arrays import Array
from tfbridge.text.tokenizer import find_end_ids, find_start_ids, load_tokenizer
from tfbridge.tools.common import map_in_order
from tfbridge.tools.inputs.decoding import numbered_lines
from tfbridge.tools.windows.documents import Piece

_BATCH_CHARACTERS = 1 << 18
_CHARACTERS_PER_PIECE = 16  # Counted on top, so that a batch of short pieces is not too long.
# A rough figure for the memory that a tokenizer needs for each character that it works on.
_BYTES_PER_CHARACTER = 100
_MAX_THREADS = 64


class DocumentTokenizer:
    """A Hugging Face tokenizer that puts each document between a start and an end token.

    An `eos_token` of None looks for a usual one. A `bos_token` of None is the tokenizer's own, if
    it has one, and "auto" demands that. For either, "" adds none.
    """

    def __init__(self, name: str, eos_token: str | None, bos_token: str | None) -> None:
        self._name = name
        self._tokenizer = load_tokenizer(name, _read_text)
        # `encode_batch_fast` finds no offsets. In 1.0 and later, `encode_batch` finds none either.
        self._encode_texts: Callable[..., list[Any]] = getattr(
            self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch
        )
        self._eos_token = eos_token
        self._start_ids = np.array(find_start_ids(self._tokenizer, name, bos_token), np.int32)
        self._is_default_start = bos_token in (None, "auto")
        self.num_documents = 0  # That it has encoded.

    @property
    def bos_id(self) -> int | None:
        """The id that it has put before each document, or None if it has put none."""
        if self.num_documents and len(self._start_ids):
            return int(self._start_ids[0])
        return None

    @property
    def eos_id(self) -> int | None:
        """The id that it has put after each document, or None if it has put none."""
        if self.num_documents and len(self._end_ids):
            return int(self._end_ids[0])
        return None

    @functools.cached_property
    def _end_ids(self) -> NDArray[np.int32]:
        # Found on first use, because a tokenizer that only decodes need not have an end token.
        return np.array(find_end_ids(self._tokenizer, self._name, self._eos_token), np.int32)

    def decode(self, ids: Array) -> str:
        """Return the text of some ids, special ones too. Ids that it lacks are passed over."""
        unsigned_ids = [token_id for token_id in ids.tolist() if 0 <= token_id < 2**32]
        return str(self._tokenizer.decode(unsigned_ids, skip_special_tokens=False))

    def encode(self, pieces: Iterator[Piece]) -> Iterator[NDArray[np.int32]]:
        """Yield the token ids of the pieces, in one array for each batch.

        Several batches run at once, so that no core waits for reading or for a long document.
        """
        batch_bytes = _BATCH_CHARACTERS * _BYTES_PER_CHARACTER
        batches = _group_into_batches(pieces)
        results = map_in_order(self._encode_batch, batches, _MAX_THREADS, lambda _: batch_bytes)
        for ids, num_documents in results:
            self.num_documents += num_documents
            yield ids

    def _encode_batch(self, batch: list[Piece]) -> tuple[NDArray[np.int32], int]:
        """Return a batch's ids, and the number of documents that end in it."""
        encodings = self._encode_texts([piece.text for piece in batch], add_special_tokens=False)
        has_dlpack = hasattr(encodings[0], "ids_dlpack")  # From tokenizers 1.0 on.
        start_ids = self._start_ids.tolist()
        parts: list[Any] = []
        ids: Array | array.array[int]
        for encoding, (_, is_first, is_last) in zip(encodings, batch):
            if has_dlpack:
                ids = np.from_dlpack(encoding.ids_dlpack)
            else:
                ids = array.array("I", encoding.ids)
            if is_first and start_ids:
                # Text from a chat template has the start token spelled out already.
                has_start = self._is_default_start and ids[: len(start_ids)].tolist() == start_ids
                if not has_start:
                    parts.append(self._start_ids)
            parts.append(ids)
            if is_last:
                parts.append(self._end_ids)
        num_documents = sum(piece.is_last for piece in batch)
        return np.concatenate(parts, dtype=np.int32, casting="unsafe"), num_documents


def _read_text(path: str) -> str:
    """Return the text of a file in any Unicode encoding, without its blank lines."""
    return "\n".join(line for _, line in numbered_lines(path))


def _group_into_batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    """Yield lists of pieces that hold about `_BATCH_CHARACTERS` each."""
    batch = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + _CHARACTERS_PER_PIECE
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch

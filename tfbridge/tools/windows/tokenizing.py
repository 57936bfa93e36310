"""Tokenizing a corpus on all cores, in bounded memory. A document comes as pieces of its text."""

from __future__ import annotations

from collections.abc import Iterator

from tfbridge.arrays import Ints
from tfbridge.errors import RowError
from tfbridge.host.prefetch import map_in_order
from tfbridge.text.tokenizing import (
    BATCH_CHARACTERS,
    BYTES_PER_CHARACTER,
    DocumentTokenizer,
    Piece,
)

_CHARACTERS_PER_PIECE = 16  # Counted on top, so that a batch of short pieces is not too long.
_MAX_THREADS = 64


class CorpusTokenizer:
    """Runs a `DocumentTokenizer` over a stream of pieces, and counts the documents."""

    def __init__(self, tokenizer: DocumentTokenizer) -> None:
        self._tokenizer = tokenizer
        self.decode = tokenizer.decode
        self.num_documents = 0  # That it has encoded.

    @property
    def bos_id(self) -> int | None:
        """The id that it has put before each document, or None if it has put none."""
        if self.num_documents and len(self._tokenizer.start_ids):
            return int(self._tokenizer.start_ids[0])
        return None

    @property
    def eos_id(self) -> int | None:
        """The id that it has put after each document, or None if it has put none."""
        if self.num_documents and len(self._tokenizer.end_ids):
            return int(self._tokenizer.end_ids[0])
        return None

    def encode(self, pieces: Iterator[Piece]) -> Iterator[Ints]:
        """Yield the token ids of the pieces, in one array for each batch.

        Several batches run at once, so that no core waits for reading or for a long document.
        """
        batch_bytes = BATCH_CHARACTERS * BYTES_PER_CHARACTER
        batches = _group_into_batches(pieces)
        results = map_in_order(self._encode_batch, batches, _MAX_THREADS, lambda _: batch_bytes)
        for ids, num_documents in results:
            self.num_documents += num_documents
            yield ids

    def _encode_batch(self, batch: list[Piece]) -> tuple[Ints, int]:
        """Return a batch's ids, and the number of documents that end in it."""
        try:
            ids, _ = self._tokenizer.encode(batch)
        except RowError as failure:
            raise failure.error from None
        return ids, sum(piece.is_last for piece in batch)


def _group_into_batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    """Yield lists of pieces that hold about `BATCH_CHARACTERS` each."""
    batch = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + _CHARACTERS_PER_PIECE
        if size >= BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch

"""Tokenizing documents on all cores, in bounded memory."""

from __future__ import annotations

import functools
import os
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfbridge.arrays import Array
from tfbridge.errors import ArgumentError
from tfbridge.tools.common import in_order
from tfbridge.tools.inputs.decoding import numbered_lines
from tfbridge.tools.windows.documents import Piece

# A tokenizer needs a few hundred bytes for each character that it is working on.
_BATCH_CHARACTERS, _BYTES_A_CHARACTER = 1 << 18, 100
_MAX_THREADS = 64
_USUAL_END_TOKENS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"
_PROBED_TOKENS = 8


class Tokenizer:
    """A Hugging Face tokenizer that puts each document between a start and an end token.

    An `eos_token` of None looks for a usual one. A `bos_token` of None is the tokenizer's own, if
    it has one, and "auto" demands that. For either, "" adds none.
    """

    def __init__(self, name: str, eos_token: str | None, bos_token: str | None) -> None:
        self._name, self._model = name, _for_whole_texts(_load(name))
        # It finds no offsets. In 1.0 and later, `encode_batch` finds none either.
        self._encode = getattr(self._model, "encode_batch_fast", self._model.encode_batch)
        self._eos_token = eos_token
        self._start = np.array(self._start_ids(bos_token), np.int32)
        self._is_own_start = bos_token in (None, "auto")
        self.num_documents = 0  # That it has encoded.

    @property
    def bos_id(self) -> int | None:
        """The id that it has put before each document."""
        return int(self._start[0]) if self.num_documents and len(self._start) else None

    @property
    def eos_id(self) -> int | None:
        """The id that it has put after each document."""
        return int(self._ending[0]) if self.num_documents and len(self._ending) else None

    @functools.cached_property
    def _ending(self) -> NDArray[np.int32]:
        """Found when text needs it, as a tokenizer that only decodes may have no end token."""
        return np.array(self._end_ids(self._eos_token), np.int32)

    def decode(self, ids: Array) -> str:
        """Return the text of some ids, special ones too. Ids that it lacks are passed over."""
        known = [number for number in ids.tolist() if 0 <= number < 2**32]
        return str(self._model.decode(known, skip_special_tokens=False))

    def encode(self, pieces: Iterator[Piece]) -> Iterator[NDArray[np.int32]]:
        """Yield the token ids of the pieces, in one array for each batch.

        Several batches run at once, so that no core waits for reading or for a long document.
        """
        size = _BATCH_CHARACTERS * _BYTES_A_CHARACTER
        for ids, count in in_order(self._ids, _batches(pieces), _MAX_THREADS, lambda _: size):
            self.num_documents += count
            yield ids

    def _ids(self, batch: list[Piece]) -> tuple[NDArray[np.int32], int]:
        """Return a batch's ids, and the number of documents that end in it."""
        encodings = self._encode([piece.text for piece in batch], add_special_tokens=False)
        is_array, parts = hasattr(encodings[0], "ids_dlpack"), list[Any]()  # From 1.0 on.
        start = self._start.tolist()
        for encoding, (_, starts, ends) in zip(encodings, batch):
            ids = np.from_dlpack(encoding.ids_dlpack) if is_array else array("I", encoding.ids)
            if starts and start:
                # Text from a chat template has the start token spelled out already.
                has_start = self._is_own_start and ids[: len(start)].tolist() == start
                if not has_start:
                    parts.append(self._start)
            parts.append(ids)
            if ends:
                parts.append(self._ending)
        count = sum(piece.ends for piece in batch)
        return np.concatenate(parts, dtype=np.int32, casting="unsafe"), count

    def _end_ids(self, token: str | None) -> list[int]:
        candidates = _USUAL_END_TOKENS if token is None else [token] * bool(token)
        ids = [i for own in candidates if (i := self._model.token_to_id(own)) is not None]
        if token != "" and len(ids) != 1:
            problem = "no one usual end token" if token is None else f"no token {token!r}"
            raise ArgumentError(
                f"the tokenizer {self._name} has {problem}. Name the token that ends a document "
                'with --eos-token, or give "" for none.'
            )
        return ids

    def _start_ids(self, token: str | None) -> list[int]:
        if token is None:
            return self._own_start()
        if not token:
            return []
        ids = self._own_start() if token == "auto" else [self._model.token_to_id(token)]
        if not ids or None in ids:
            problem = "no start token of its own" if token == "auto" else f"no token {token!r}"
            raise ArgumentError(
                f"the tokenizer {self._name} has {problem}. Name the token that starts a document "
                "with --bos-token, or leave that out."
            )
        return ids

    def _own_start(self) -> list[int]:
        """The ids that the tokenizer would put before a text."""
        # A small vocabulary may lack "a", so some of its own tokens are tried too.
        probes = ["a", *filter(None, map(self._model.id_to_token, range(_PROBED_TOKENS)))]
        return max(map(self._ids_before, probes), key=len)

    def _ids_before(self, text: str) -> list[int]:
        try:
            bare = self._model.encode(text, add_special_tokens=False).ids
        except Exception:  # A vocabulary with neither this word nor an unknown one.
            return []
        whole: list[int] = self._model.encode(text).ids
        starts = (n for n in range(len(whole)) if whole[n : n + len(bare)] == bare)
        return whole[: next(starts, 0)]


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
        size += len(piece.text) + 16
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch

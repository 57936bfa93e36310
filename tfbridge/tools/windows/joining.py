"""Any mix of token files and text as one array of ids, which lives on disk."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import ArgumentError, InputError
from tfbridge.storage.sink import Sink
from tfbridge.tools.inputs.json_rows import JsonOptions
from tfbridge.tools.inputs.pipes import as_file, stored_at
from tfbridge.tools.windows import token_files
from tfbridge.tools.windows.documents import Documents, Part, Piece
from tfbridge.tools.windows.formats import Input
from tfbridge.tools.windows.pickles import read_pickle
from tfbridge.tools.windows.stored_documents import StoredDocuments
from tfbridge.tools.windows.tokenizing import Tokenizer

_COPIED_AT_ONCE = 1 << 22


class Corpus:
    """A reader of the inputs of `windows` as token ids. `dtype` is that of raw ids."""

    def __init__(
        self,
        documents: Documents,
        tokenizer: Tokenizer | None,
        dtype: str | None,
        json_options: JsonOptions,
    ) -> None:
        self._documents = documents
        self._tokenizer = tokenizer
        self._dtype = dtype
        self._json_options = json_options
        self._stored = StoredDocuments(documents, dtype)
        self._path = ""  # Of the file that is being read.

    def tokens(self, inputs: Sequence[Input], spool: str, tick: Callable[[int], Any]) -> Array:
        """Return the ids in all the files as one memory-mapped array.

        A lone token file is mapped as it is. Anything else is joined in the file `spool` first.
        """
        formats = [file.format for file in inputs]
        if formats in (["npy"], ["raw"]):
            return self._mapped(inputs[0])
        is_wide = not {"npy", "pickle"}.isdisjoint(formats) or self._dtype == "uint32"
        dtype = np.dtype(np.int64 if is_wide else np.int32)
        sink = Sink(spool)
        for array in self._arrays(inputs):
            for first in range(0, len(array), _COPIED_AT_ONCE):
                part = self._cast(array[first : first + _COPIED_AT_ONCE], dtype)
                sink.write(part.view(np.uint8).data)
                tick(len(part))
        sink.close(is_durable=False)
        return token_files.map_file(spool, dtype)

    def _arrays(self, inputs: Sequence[Input]) -> Iterator[Array]:
        """Yield the ids in the files, as arrays in order."""
        # Across files, so that small ones too make batches for all cores.
        parts: Iterator[Any] = itertools.chain.from_iterable(map(self._parts, inputs))
        for kind, run in itertools.groupby(parts, type):
            if kind is not Piece:
                yield from run
            elif self._tokenizer:
                yield from self._tokenizer.encode(run)
            else:
                raise ArgumentError(
                    f"{self._path} seems to hold text. For text, pass --tokenizer; for raw token "
                    "ids, pass --dtype."
                )

    def _parts(self, file: Input) -> Iterator[Part]:
        self._path = path = file.path
        if file.format == "document":
            yield from self._documents.in_file(path)
        elif file.format == "text":
            yield from self._documents.in_lines(path)
        elif file.format in ("json", "jsonl"):
            yield from self._documents.in_json(path, self._json_options)
        elif file.format == "parquet":
            with as_file(path) as copy:  # Parquet is read from its end.
                yield from self._documents.in_parquet(copy)
        elif file.format == "tfrecord":
            yield from self._stored.read(path, file.stretch)
        elif file.format == "pickle":
            yield from (token_files.checked_ids(path, array) for array in read_pickle(path))
        else:
            yield self._mapped(file)

    def _mapped(self, file: Input) -> Array:
        """Return the ids in a raw or .npy file as a flat, memory-mapped array."""
        # A map outlives its file's name.
        with as_file(file.path, must_be_local=True) as copy:
            if file.format == "npy":
                return token_files.read_npy(stored_at(copy), file.path)
            return token_files.read_raw(stored_at(copy), file.path, self._dtype)

    def _cast(self, ids: Array, dtype: np.dtype[Any]) -> Array:
        cast = ids.astype(dtype, copy=False)
        if dtype.itemsize == 4 and not np.can_cast(ids.dtype, dtype) and (cast != ids).any():
            raise InputError(
                f"{self._path}: expected ids that fit in int32, found {ids[cast != ids][0]}. Check "
                "--text-key, or save such ids as .npy."
            )
        return cast

"""Joining any mix of token files and text into one array of token ids, which lives on disk."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import ArgumentError, InputError
from tfbridge.storage.sink import Sink
from tfbridge.text.tokenizing import Piece
from tfbridge.tools.inputs.json_rows import JsonOptions
from tfbridge.tools.inputs.pipes import as_file, locate_input
from tfbridge.tools.windows import token_files
from tfbridge.tools.windows.documents import Documents, TextOrIds
from tfbridge.tools.windows.formats import InputFile
from tfbridge.tools.windows.pickles import read_pickle
from tfbridge.tools.windows.stored_documents import RecordDocumentReader
from tfbridge.tools.windows.tokenizing import CorpusTokenizer

_IDS_PER_WRITE = 1 << 22


class CorpusReader:
    """Reads the files of a corpus as token ids. `raw_dtype` is the dtype of raw ids."""

    def __init__(
        self,
        documents: Documents,
        tokenizer: CorpusTokenizer | None,
        raw_dtype: str | None,
        json_options: JsonOptions,
    ) -> None:
        self._documents = documents
        self._tokenizer = tokenizer
        self._raw_dtype = raw_dtype
        self._json_options = json_options
        self._records = RecordDocumentReader(documents, raw_dtype)
        self._current_path = ""  # For messages.

    def read_tokens(
        self, files: Sequence[InputFile], scratch_path: str, on_progress: Callable[[int], object]
    ) -> Array:
        """Return the ids in all the files as one memory-mapped array.

        A lone token file is mapped as it is. Anything else is first joined in a file at
        `scratch_path`, and `on_progress` is called with the number of ids in each write.
        """
        formats = [file.format for file in files]
        if formats in (["npy"], ["raw"]):
            return self._map_token_file(files[0])
        needs_64_bits = "npy" in formats or "pickle" in formats or self._raw_dtype == "uint32"
        dtype = np.dtype(np.int64 if needs_64_bits else np.int32)
        sink = Sink(scratch_path)
        for array in self._read_arrays(files):
            for start in range(0, len(array), _IDS_PER_WRITE):
                ids = self._cast(array[start : start + _IDS_PER_WRITE], dtype)
                sink.write(ids.view(np.uint8).data)
                on_progress(len(ids))
        sink.close(is_durable=False)
        return token_files.map_file(scratch_path, dtype)

    def _read_arrays(self, files: Sequence[InputFile]) -> Iterator[Array]:
        """Yield the ids in the files, as arrays in order. Text is tokenized."""
        # Chained across files, so that small ones too make batches for all cores. The type is
        # `Any` because a checker cannot see that each run holds only pieces, or only arrays.
        contents: Iterator[Any] = itertools.chain.from_iterable(map(self._read_file, files))
        for content_type, run in itertools.groupby(contents, type):
            if content_type is not Piece:
                yield from run
            elif self._tokenizer:
                yield from self._tokenizer.encode(run)
            else:
                raise ArgumentError(
                    f"{self._current_path} seems to hold text. For text, pass --tokenizer; for raw "
                    "token ids, pass --dtype."
                )

    def _read_file(self, file: InputFile) -> Iterator[TextOrIds]:
        path = file.path
        self._current_path = path
        if file.format == "document":
            yield from self._documents.read_whole_file(path)
        elif file.format == "text":
            yield from self._documents.read_lines(path)
        elif file.format in ("json", "jsonl"):
            yield from self._documents.read_json_rows(path, self._json_options)
        elif file.format == "parquet":
            with as_file(path) as seekable:  # Parquet is read from its end.
                yield from self._documents.read_parquet(seekable)
        elif file.format == "tfrecord":
            yield from self._records.read(path, file.shard_slice)
        elif file.format == "pickle":
            for array in read_pickle(path):
                yield token_files.require_int64_ids(path, array)
        else:
            yield self._map_token_file(file)

    def _map_token_file(self, file: InputFile) -> Array:
        """Return the ids in a raw or .npy file as a flat, memory-mapped array."""
        # The map stays valid after a temporary copy is removed.
        with as_file(file.path, must_be_local=True) as local:
            if file.format == "npy":
                return token_files.read_npy(locate_input(local), file.path)
            return token_files.read_raw(locate_input(local), file.path, self._raw_dtype)

    def _cast(self, ids: Array, dtype: np.dtype[np.generic]) -> Array:
        """Return ids as int32 or int64. Raise if int32 cannot hold one."""
        cast = ids.astype(dtype, copy=False)
        may_overflow = dtype == np.int32 and not np.can_cast(ids.dtype, dtype)
        if may_overflow and (cast != ids).any():
            raise InputError(
                f"{self._current_path}: expected ids that fit in int32, found "
                f"{ids[cast != ids][0]}. Check --text-key, or save such ids as .npy."
            )
        return cast

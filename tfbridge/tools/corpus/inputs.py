"""Any mix of token files and text as one array of ids, which lives on disk."""

from __future__ import annotations

import functools
import itertools
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import ArgumentError, InputError, require_choice
from tfbridge.storage.sink import Sink
from tfbridge.tools.corpus import documents, parquet
from tfbridge.tools.corpus.decoding import COMPRESSED_ENDING, text_chunks
from tfbridge.tools.corpus.pickles import read_pickle
from tfbridge.tools.corpus.pipes import Pipe, as_file, open_input, stored_at
from tfbridge.tools.corpus.tokenizing import Tokenizer

_TEXT_FORMATS = "text", "document", "jsonl", "parquet"
FORMATS = "pickle", "npy", "raw", *_TEXT_FORMATS
RAW_DTYPES = "uint16", "uint32", "int32"

_FORMAT_OF_ENDING = {
    **dict.fromkeys((".pkl", ".pickle", ".p"), "pickle"),
    **dict.fromkeys((".bin", ".raw", ".u16", ".u32"), "raw"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md"), "prose"),
    **dict.fromkeys((".csv", ".tsv"), "a table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_SOURCE_CODE = re.compile(r"\.(py|[ch](pp)?|cc|cs|go|java|[jt]sx?|php|rb|rs|sh|sql)")
JSON_OBJECT_START = re.compile(r'\s*\{[ \t]*["}]')
_COPIED_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Corpus:
    """The options that say how to read the inputs of `windows` as token ids."""

    input_format: str | None
    dtype: str | None
    tokenizer: str | None
    eos_token: str | None
    text_key: str
    encoding: str | None
    bos_token: str | None

    def __post_init__(self) -> None:
        require_choice("input_format", self.input_format, (None, *FORMATS))
        require_choice("dtype", self.dtype, (None, *RAW_DTYPES))

    def tokens(self, paths: Sequence[str], spool: str, tick: Callable[[int], Any]) -> Array:
        """Return the ids in all the files as one memory-mapped array.

        A lone token file is mapped as it is. Anything else is joined in the file `spool` first.
        """
        formats = [self._format(path) for path in paths]
        self._warn_of_lost_line_breaks(paths, formats)
        if formats in (["npy"], ["raw"]):
            return self._mapped(paths[0], formats[0])
        is_wide = not {"npy", "pickle"}.isdisjoint(formats) or self.dtype == "uint32"
        dtype, sink = np.dtype(np.int64 if is_wide else np.int32), Sink(spool)
        for array in self._arrays(paths, formats):
            for first in range(0, len(array), _COPIED_AT_ONCE):
                part = array[first : first + _COPIED_AT_ONCE].astype(dtype, copy=False)
                sink.write(part.view(np.uint8).data)
                tick(len(part))
        sink.close(is_durable=False)
        return _map(spool, dtype)

    @property
    def eos_id(self) -> int | None:
        """The id that follows each document of text."""
        return self._tokenizer.eos_id if "_tokenizer" in vars(self) else None

    def _arrays(self, paths: Sequence[str], formats: list[str]) -> Iterator[Array]:
        """Yield the ids in the files, as arrays in order."""
        runs = itertools.groupby(zip(paths, formats), lambda file: file[1] in _TEXT_FORMATS)
        for is_text, files in runs:
            if is_text:  # Together, so that small files too make batches for all cores.
                pieces = itertools.starmap(self._pieces, files)
                yield from self._tokenizer.encode(itertools.chain.from_iterable(pieces))
                continue
            for path, kind in files:
                if kind == "pickle":
                    yield from (_checked(path, array) for array in read_pickle(path))
                else:
                    yield self._mapped(path, kind)

    def _pieces(self, path: str, kind: str) -> Iterator[documents.Piece]:
        if kind == "text":
            yield from documents.text_pieces(path, self.encoding)
        elif kind == "document":
            yield from documents.file_pieces(path, self.encoding)
        elif kind == "jsonl":
            yield from documents.json_pieces(path, self.text_key, self.encoding)
        else:
            with as_file(path) as file:  # Parquet is read from its end.
                yield from documents.parquet_pieces(file, self.text_key)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(str(self.tokenizer), self.eos_token, self.bos_token)

    def _warn_of_lost_line_breaks(self, paths: Sequence[str], formats: list[str]) -> None:
        lined = (path for path, kind in zip(paths, formats) if kind == "text")
        code = next((path for path in lined if _SOURCE_CODE.fullmatch(ending_of(path))), None)
        if code and not self.input_format:
            warnings.warn(
                f"{code} seems to be source code, and each of its lines is being taken as a "
                "document, without its line break. Pass --input-format document to take whole "
                "files, or --input-format text if lines are meant.",
                stacklevel=4,
            )

    def _format(self, path: str) -> str:
        """Return which of `FORMATS` a file has, by the options, its name and its start."""
        with open_input(path) as file:
            head = file.read(16)
        name = path.lower()
        kind = self.input_format or _FORMAT_OF_ENDING.get(ending_of(path))
        kind = "parquet" if head.startswith(parquet.MAGIC) and not self.dtype else kind
        if head.startswith(b"\x93NUMPY") or (kind is None and name.endswith(".npy")):
            return "npy"
        if kind is None and (self.dtype or head.startswith(b"\x80")) and not self.tokenizer:
            kind = "raw" if self.dtype else "pickle"
        # WikiText's files end in .raw.
        is_raw_text = kind == "raw" and self.tokenizer and not (self.input_format or self.dtype)
        if kind in (None, "prose") or is_raw_text:
            start = next(text_chunks(path, self.encoding), "") if self.tokenizer else ""
            as_json = "jsonl" if isinstance(path, Pipe) else "JSON Lines"  # No name says otherwise.
            kind = as_json if JSON_OBJECT_START.match(start) else "text"
        if kind not in FORMATS:
            raise InputError(
                f"{path} seems to be {kind}. Pass --input-format jsonl to read one key of each "
                "line, or --input-format text to tokenize whole lines."
            )
        if kind in _TEXT_FORMATS and self.tokenizer is None:
            raise ArgumentError(
                f"{path} is no pickle or .npy file. For text, pass --tokenizer; for raw token "
                "ids, pass --dtype."
            )
        if kind == "raw" and COMPRESSED_ENDING.search(name):
            raise InputError(
                f"{path}: raw token ids cannot be read compressed. Run gunzip, bunzip2, unxz or "
                "unzstd first."
            )
        if kind == "raw" and self.dtype is None:
            raise ArgumentError(
                f"{path} holds raw token ids, whose width cannot be told from the file. Pass "
                f"--dtype with one of {', '.join(RAW_DTYPES)}."
            )
        return kind

    def _mapped(self, path: str, kind: str) -> Array:
        """Return the ids in a raw or .npy file as a flat, memory-mapped array."""
        # A map outlives its file's name.
        with as_file(path, must_be_local=True) as copy:
            file = stored_at(copy)
            return _npy(file, path) if kind == "npy" else _raw(file, path, str(self.dtype))


def ending_of(path: str) -> str:
    """The ending of a file's name in lower case, before that of any compression."""
    return os.path.splitext(COMPRESSED_ENDING.sub("", path.lower()))[1]


def _raw(path: str, name: str, width: str) -> Array:
    dtype = np.dtype(width).newbyteorder("<")
    if (size := os.path.getsize(path)) % dtype.itemsize:
        raise InputError(
            f"{name}: expected whole {width} values, found {size} bytes. Check --dtype, and that "
            "the file is complete."
        )
    return _map(path, dtype)


def _npy(path: str, name: str) -> Array:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{name}: expected a whole .npy of integers ({error})") from None
    if not (isinstance(array, np.ndarray) and array.flags.c_contiguous):
        raise InputError(f"{name}: expected one array in C order. Save array.ravel() instead.")
    return _checked(name, np.asarray(array).reshape(-1))


def _map(path: str, dtype: np.dtype[Any]) -> Array:
    """Return a memory map of a file, or an empty array, as an empty file cannot be mapped."""
    return np.asarray(np.memmap(path, dtype, "r")) if os.path.getsize(path) else np.empty(0, dtype)


def _checked(path: str, array: Array) -> Array:
    """Return the array if it holds integers that fit in int64."""
    if array.dtype.kind not in "iu":
        raise InputError(f"{path}: expected integers, found {array.dtype}. Save the ids as such.")
    if array.dtype.kind == "u" and array.itemsize == 8 and int(array.max(initial=0)) >= 2**63:
        raise InputError(f"{path}: expected ids that fit in int64, found {array.max()}")
    return array

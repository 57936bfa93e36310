"""Any mix of token files and text as one array of ids, which lives on disk."""

from __future__ import annotations

import functools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import ArgumentError, InputError, require_choice
from tfbridge.storage.discovery import locate, open_file
from tfbridge.storage.sink import Sink
from tfbridge.tools.corpus import documents
from tfbridge.tools.corpus.decoding import text_chunks
from tfbridge.tools.corpus.pickles import read_pickle

FORMATS = "pickle", "npy", "raw", "text", "jsonl"
RAW_DTYPES = "uint16", "uint32", "int32"

_FORMAT_OF_ENDING = {
    **dict.fromkeys((".pkl", ".pickle", ".p"), "pickle"),
    **dict.fromkeys((".bin", ".raw", ".u16", ".u32"), "raw"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".txt", ".text", ".md"), "prose"),
    **dict.fromkeys((".csv", ".tsv"), "a table"),
}
_COMPRESSED_ENDING = re.compile(r"\.(gz|bz2|xz|zst)$")
_JSON_OBJECT_START = re.compile(r'\s*\{[ \t]*["}]')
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

    def __post_init__(self) -> None:
        require_choice("input_format", self.input_format, (None, *FORMATS))
        require_choice("dtype", self.dtype, (None, *RAW_DTYPES))

    def tokens(self, paths: Sequence[str], spool: str, tick: Callable[[int], Any]) -> Array:
        """Return the ids in all the files as one memory-mapped array.

        A lone token file is mapped as it is. Anything else is joined in the file `spool` first.
        """
        formats = [self._format(path) for path in paths]
        if formats in (["npy"], ["raw"]):
            return self._mapped(paths[0], formats[0])
        is_wide = not {"npy", "pickle"}.isdisjoint(formats) or self.dtype == "uint32"
        dtype, sink = np.dtype(np.int64 if is_wide else np.int32), Sink(spool)
        for path, kind in zip(paths, formats):
            for array in self._arrays(path, kind):
                for first in range(0, len(array), _COPIED_AT_ONCE):
                    part = array[first : first + _COPIED_AT_ONCE].astype(dtype)
                    sink.write(part.view(np.uint8).data)
                    tick(len(part))
        sink.close()
        return _map(spool, dtype)

    def _arrays(self, path: str, kind: str) -> Iterator[Array]:
        """Yield the ids in one file, as arrays in order."""
        if kind == "pickle":
            yield from (_checked(path, array) for array in read_pickle(path))
        elif kind == "text":
            yield from self._tokenizer.encode(documents.text_pieces(path, self.encoding))
        elif kind == "jsonl":
            pieces = documents.json_pieces(path, self.text_key, self.encoding)
            yield from self._tokenizer.encode(pieces)
        else:
            yield self._mapped(path, kind)

    @functools.cached_property
    def _tokenizer(self) -> documents.Tokenizer:
        return documents.Tokenizer(str(self.tokenizer), self.eos_token)

    def _format(self, path: str) -> str:
        """Return which of `FORMATS` a file has, by the options, its name and its start."""
        with open_file(path) as file:
            head = file.read(16)
        name = path.lower()
        ending = os.path.splitext(_COMPRESSED_ENDING.sub("", name))[1]
        kind = self.input_format or _FORMAT_OF_ENDING.get(ending)
        if head.startswith(b"\x93NUMPY") or (kind is None and name.endswith(".npy")):
            return "npy"
        if kind is None and (self.dtype or head.startswith(b"\x80")) and not self.tokenizer:
            kind = "raw" if self.dtype else "pickle"
        # WikiText's files end in .raw.
        is_raw_text = kind == "raw" and self.tokenizer and not (self.input_format or self.dtype)
        if kind in (None, "prose") or is_raw_text:
            start = next(text_chunks(path, self.encoding), "") if self.tokenizer else ""
            kind = "JSON Lines" if _JSON_OBJECT_START.match(start) else "text"
        if kind not in FORMATS:
            raise InputError(
                f"{path} seems to be {kind}. Pass --input-format jsonl to read one key of each "
                "line, or --input-format text to tokenize whole lines."
            )
        if kind in ("text", "jsonl") and self.tokenizer is None:
            raise ArgumentError(
                f"{path} is no pickle or .npy file. For text, pass --tokenizer; for raw token "
                "ids, pass --dtype."
            )
        if kind == "raw" and _COMPRESSED_ENDING.search(name):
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
        if (url := locate(path)).is_remote:
            with tempfile.NamedTemporaryFile(suffix=f"-{url.name[-99:]}") as copy:
                with open_file(path) as source:
                    shutil.copyfileobj(source, copy, 1 << 20)
                copy.flush()
                return self._mapped(copy.name, kind)  # A map outlives its file's name.
        if kind == "raw":
            dtype = np.dtype(self.dtype).newbyteorder("<")
            if (size := os.path.getsize(path)) % dtype.itemsize:
                raise InputError(
                    f"{path}: expected whole {self.dtype} values, found {size} bytes. Check "
                    "--dtype, and that the file is complete."
                )
            return _map(path, dtype)
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise InputError(f"{path}: expected a whole .npy of integers ({error})") from None
        if not (isinstance(array, np.ndarray) and array.flags.c_contiguous):
            raise InputError(f"{path}: expected one array in C order. Save array.ravel() instead.")
        return _checked(path, np.asarray(array).reshape(-1))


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

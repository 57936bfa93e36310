"""Finding the files of a corpus, and detecting the format of each.

Three of the `FORMATS` need a word. "raw" is token ids with no header, or llm.c's token file.
"document" is a text file that is one document, and "text" has a document on each line.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tfbridge.errors import ArgumentError, InputError, require_choice
from tfbridge.records.format.sniffing import (
    SNIFF_SIZE,
    find_shards,
    holds_records,
    starts_with_record,
)
from tfbridge.records.sources.catalog import ShardSlice
from tfbridge.storage.discovery import find_files
from tfbridge.storage.location import Location
from tfbridge.storage.naming import sidecars
from tfbridge.storage.naming.listing import Listing
from tfbridge.tfds.info import INFO_FILE, read_info
from tfbridge.tfds.splits import resolve
from tfbridge.tools.inputs import parquet
from tfbridge.tools.inputs.decoding import COMPRESSED_EXTENSION, decoded_chunks, file_extension
from tfbridge.tools.inputs.json_rows import JSON_EXTENSIONS, JSON_START
from tfbridge.tools.inputs.pipes import Pipe, find_inputs, open_input, require_one_standard_input
from tfbridge.tools.windows.token_files import RAW_DTYPES, is_llm_c

FORMATS = "pickle", "npy", "raw", "document", "text", "json", "jsonl", "parquet", "tfrecord"

# "prose" and "table" are not formats: the first needs a look at the text, the second is refused.
_FORMAT_OF_EXTENSION = {
    **dict.fromkeys((".pkl", ".pickle", ".p"), "pickle"),
    **dict.fromkeys((".bin", ".raw", ".u16", ".u32"), "raw"),
    **dict.fromkeys(JSON_EXTENSIONS, "json"),
    **dict.fromkeys((".txt", ".text", ".md"), "prose"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".npy": "npy",
}
_NPY_MAGIC = b"\x93NUMPY"
_PICKLE_MAGIC = b"\x80"
_SHARD_NAME = re.compile(r"\.tfrecords?\b[^/]*$")
_TFDS_FILE_NAME = re.compile(r"\.(tfrecord|array_record)|^features\.json$")


class InputFile(NamedTuple):
    """One file of a corpus."""

    path: str
    format: str  # One of `FORMATS`.
    shard_slice: ShardSlice | None = None  # The records that a TFDS split takes from it.


@dataclass(frozen=True)
class InputFinder:
    """Finds files and their formats, by the arguments of `write_windows` that decide those."""

    input_format: str | None
    dtype: str | None
    encoding: str | None
    has_tokenizer: bool
    split: str | None

    def __post_init__(self) -> None:
        require_choice("input_format", self.input_format, (None, *FORMATS))
        require_choice("dtype", self.dtype, (None, *RAW_DTYPES))

    def find(self, names: Sequence[Location]) -> tuple[list[InputFile], str | None]:
        """Return the files that the user named, in order, and the TFDS split if one is read."""
        require_one_standard_input(names)
        files: list[InputFile] = []
        split = None
        for name in names:
            if _is_tfds_directory(name):
                info = read_info(name)
                split = self._choose_split(list(info.splits))
                for shard_slice in resolve(info, split):
                    files.append(InputFile(shard_slice.path, "tfrecord", shard_slice))
            else:
                files += self._expand(name)
        if self.split and not split:
            raise ArgumentError(f"--split is for a directory that holds TFDS's {INFO_FILE}")
        return files, split

    def _choose_split(self, available: list[str]) -> str:
        if self.split:
            return self.split
        if len(available) == 1:
            return available[0]
        return "train"

    def _expand(self, name: Location) -> list[InputFile]:
        """Return the files that a path, a directory or a glob stands for."""
        if self.input_format in (None, "tfrecord") and _contains_shards(name):
            shards = find_shards(name, listing=Listing(for_joining=True))
            return [InputFile(path, "tfrecord") for path in shards]
        # Among documents, a name such as __init__.py is not a marker file to be skipped.
        paths = find_inputs(name, with_markers=self.input_format == "document")
        return [InputFile(path, self._detect_format(path)) for path in paths]

    def _detect_format(self, path: str) -> str:
        """Return a file's format: by its magic number, or else the options, or else a guess."""
        with open_input(path) as file:
            head = file.read(SNIFF_SIZE)
        if head.startswith(_NPY_MAGIC):
            return "npy"
        if is_llm_c(head):
            return "raw"
        if starts_with_record(head):
            return "tfrecord"
        if head.startswith(parquet.MAGIC) and not self.dtype:
            return "parquet"
        file_format = self.input_format or self._guess_format(path, head)
        if file_format == "raw" and COMPRESSED_EXTENSION.search(path.lower()):
            raise InputError(
                f"{path}: raw token ids cannot be read compressed. Run gunzip, bunzip2, unxz or "
                "unzstd first."
            )
        if file_format == "raw" and self.dtype is None:
            raise ArgumentError(
                f"{path} holds raw token ids, whose width cannot be told from the file. Pass "
                f"--dtype with one of {', '.join(RAW_DTYPES)}."
            )
        return file_format

    def _guess_format(self, path: str, head: bytes) -> str:
        """Return the format that a file's name suggests, or else the one that its start does."""
        by_name = _FORMAT_OF_EXTENSION.get(file_extension(path))
        if by_name == "table":
            raise InputError(
                f"{path} seems to be a table. Write it with `tfbridge convert`, and give those "
                "shards with --text-key. Or pass --input-format text to tokenize whole lines."
            )
        if by_name == "prose":
            return self._guess_text_format(path, may_be_raw=False)
        if by_name == "raw" and self.has_tokenizer and not self.dtype:  # As WikiText's .raw files.
            return self._guess_text_format(path, may_be_raw=True)
        if by_name is not None:
            return by_name
        if _SHARD_NAME.search(path):  # It starts with no record, so it is empty or damaged.
            return "tfrecord"
        if self.dtype:
            return "raw"
        if head.startswith(_PICKLE_MAGIC):
            return "pickle"
        return self._guess_text_format(path, may_be_raw=True)

    def _guess_text_format(self, path: str, may_be_raw: bool) -> str:
        """Return "document" or "json". With `may_be_raw`, the error for non-text says so."""
        try:
            start = next(decoded_chunks(path, self.encoding), "")
        except InputError as error:
            if not may_be_raw:
                raise
            raise InputError(f"{error} For raw token ids, pass --dtype.") from None
        if not JSON_START.match(start):
            return "document"
        if isinstance(path, Pipe):  # It has no name that says otherwise.
            return "json"
        raise InputError(
            f"{path} seems to be JSON Lines or JSON. Pass --input-format json to read one key of "
            "each row, or --input-format document to tokenize all of it."
        )


def _is_tfds_directory(name: Location) -> bool:
    """Return whether a name is that of a directory that TFDS prepared."""
    if name == "-" or name.is_pattern:
        return False
    if not name.is_dir() or not (name / INFO_FILE).is_file():
        return False
    # Hugging Face has an info file of that name too.
    return any(_TFDS_FILE_NAME.search(path.name) for path in name.entries())


def _contains_shards(name: Location) -> bool:
    """Return whether a directory or a glob has TFRecord files, so that JSON there is metadata."""
    if name == "-" or not (name.is_pattern or name.is_dir()):
        return False
    data_files = [
        path
        for path in find_files([name], Listing("documents"))
        if not (sidecars.is_sidecar(path.name) or path.endswith(sidecars.TABLE_SUFFIX))
    ]
    if not data_files:
        return False
    first_and_last = {data_files[0], data_files[-1]}  # One of the two may be a README.
    return any(map(holds_records, first_and_last))

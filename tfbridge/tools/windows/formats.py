"""Finding the files of a corpus, and telling the format of each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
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
from tfbridge.tools.inputs.decoding import COMPRESSED_ENDING, decoded_chunks, ending_of
from tfbridge.tools.inputs.json_rows import JSON_ENDINGS, JSON_START
from tfbridge.tools.inputs.pipes import Pipe, find_inputs, open_input, require_one_standard_input
from tfbridge.tools.windows.token_files import RAW_DTYPES, is_llm_c

FORMATS = "pickle", "npy", "raw", "document", "text", "json", "jsonl", "parquet", "tfrecord"

_FORMAT_OF_ENDING = {
    **dict.fromkeys((".pkl", ".pickle", ".p"), "pickle"),
    **dict.fromkeys((".bin", ".raw", ".u16", ".u32"), "raw"),
    **dict.fromkeys(JSON_ENDINGS, "json"),
    **dict.fromkeys((".txt", ".text", ".md"), "prose"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".npy": "npy",
}
_SHARD_NAME = re.compile(r"\.tfrecords?\b[^/]*$")


class Input(NamedTuple):
    """A file, which of `FORMATS` it has, and which of its records a TFDS split takes."""

    path: str
    format: str
    stretch: ShardSlice | None = None


@dataclass(frozen=True)
class InputFinder:
    """The options that decide which files are read, and in which format."""

    input_format: str | None
    dtype: str | None
    encoding: str | None
    has_tokenizer: bool
    split: str | None

    def __post_init__(self) -> None:
        require_choice("input_format", self.input_format, (None, *FORMATS))
        require_choice("dtype", self.dtype, (None, *RAW_DTYPES))

    def find(self, names: Sequence[Location]) -> tuple[list[Input], str | None]:
        """Return the files that the user named, in order, and the split that TFDS gave, if any."""
        require_one_standard_input(names)
        inputs: list[Input] = []
        split = None
        for name in names:
            if _is_tfds(name):
                info = read_info(name)
                split = self.split or (min(info.splits) if len(info.splits) == 1 else "train")
                inputs += [Input(part.path, "tfrecord", part) for part in resolve(info, split)]
            else:
                inputs += self._files(name)
        if self.split and not split:
            raise ArgumentError(f"--split is for a directory that holds TFDS's {INFO_FILE}")
        return inputs, split

    def _files(self, name: Location) -> Iterator[Input]:
        if self.input_format in (None, "tfrecord") and _lists_shards(name):
            shards = find_shards(name, listing=Listing(for_joining=True))
            return (Input(path, "tfrecord") for path in shards)
        paths = find_inputs(name, with_markers=self.input_format == "document")  # As __init__.py.
        return (Input(path, self._format(path)) for path in paths)

    def _format(self, path: str) -> str:
        """Return a file's format, by its start, the options and its name."""
        with open_input(path) as file:
            head = file.read(SNIFF_SIZE)
        if head.startswith(b"\x93NUMPY"):
            return "npy"
        if is_llm_c(head):
            return "raw"
        if starts_with_record(head):
            return "tfrecord"
        if head.startswith(parquet.MAGIC) and not self.dtype:
            return "parquet"
        kind = self.input_format or self._guess(path, head)
        if kind == "raw" and COMPRESSED_ENDING.search(path.lower()):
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

    def _guess(self, path: str, head: bytes) -> str:
        kind = _FORMAT_OF_ENDING.get(ending_of(path))
        if kind == "table":
            raise InputError(
                f"{path} seems to be a table. Write it with `tfbridge convert`, and give those "
                "shards with --text-key. Or pass --input-format text to tokenize whole lines."
            )
        if kind is None and _SHARD_NAME.search(path):  # It is empty or damaged.
            return "tfrecord"
        if kind is None and self.dtype:
            return "raw"
        if kind is None and head.startswith(b"\x80"):
            return "pickle"
        is_wikitext = kind == "raw" and self.has_tokenizer and not self.dtype  # Its files are .raw.
        if kind and kind != "prose" and not is_wikitext:
            return kind
        try:
            start = next(decoded_chunks(path, self.encoding), "")
        except InputError as error:
            if kind == "prose":
                raise
            raise InputError(f"{error} For raw token ids, pass --dtype.") from None
        if not JSON_START.match(start):
            return "document"
        if isinstance(path, Pipe):  # No name says otherwise.
            return "json"
        raise InputError(
            f"{path} seems to be JSON Lines or JSON. Pass --input-format json to read one key of "
            "each row, or --input-format document to tokenize all of it."
        )


def _is_tfds(name: Location) -> bool:
    """Return whether a name is that of a directory that TFDS prepared."""
    if name == "-" or name.is_pattern or not (name.is_dir() and (name / INFO_FILE).is_file()):
        return False
    # Hugging Face has a file of that name too.
    return any(
        re.search(r"\.(tfrecord|array_record)|^features\.json$", path.name)
        for path in name.entries()
    )


def _lists_shards(name: Location) -> bool:
    """Return whether a directory or a glob has TFRecord files, so that JSON there is metadata."""
    if name == "-" or not (name.is_pattern or name.is_dir()):
        return False
    files = find_files([name], Listing("documents"))
    data = [
        path
        for path in files
        if not (sidecars.is_sidecar(path.name) or path.endswith(sidecars.TABLE_SUFFIX))
    ]
    return any(map(holds_records, {*data[:1], *data[-1:]}))  # One of the two may be a README.

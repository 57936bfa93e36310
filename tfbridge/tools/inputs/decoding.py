"""Reading text files: compressed or not, in any Unicode encoding, with any line ends."""

from __future__ import annotations

import codecs
import contextlib
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np

from tfbridge.errors import ArgumentError, InputError, TFBridgeError
from tfbridge.records.format import foreign
from tfbridge.records.format.sniffing import SNIFF_SIZE, starts_with_record
from tfbridge.tools.inputs import parquet
from tfbridge.tools.inputs.decompressing import open_decompressor
from tfbridge.tools.inputs.pipes import open_input

Opener = Callable[[str], IO[bytes]]  # Opens the input of this name for reading.

COMPRESSED_EXTENSION = re.compile(r"\.(gz|bz2|xz|zstd?)$")

_HEAD_BYTES = 32  # Enough for any magic number that is looked for.
_LONGEST_COMPRESSION_MAGIC = 6
_CHUNK_BYTES = 1 << 20
_DECODED_BYTES = 1 << 16  # So that the text is still in the processor's cache when it is parsed.
_BYTE_ORDER_MARK = "\ufeff"
# The magic numbers of files that people mistake for text, and what a message says of each.
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet or a document. Save it as text",
    parquet.MAGIC: "a Parquet file. Give it to `tfbridge convert` or `tfbridge windows`",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}


def file_extension(path: str) -> str:
    """Return a file's extension in lower case, ignoring that of any compression."""
    _, extension = os.path.splitext(COMPRESSED_EXTENSION.sub("", path.lower()))
    return extension


@contextlib.contextmanager
def open_decompressed(path: str, opener: Opener = open_input) -> Iterator[io.BufferedReader]:
    """Open a file, which may be gzip, bzip2, xz or Zstandard, as its decompressed bytes.

    An error inside the `with` block is reported as damage, unless it is ours or the system's.
    """
    with opener(path) as file:
        head = file.read(_HEAD_BYTES)
        for magic, description in _NOT_TEXT.items():
            if head.startswith(magic):
                raise InputError(f"{path}: expected text, found what seems to be {description}.")
        if len(head) < _LONGEST_COMPRESSION_MAGIC and COMPRESSED_EXTENSION.search(path.lower()):
            raise InputError(
                f"{path}: expected compressed data, found {len(head)} bytes. Copy it again."
            )
        file.seek(0)
        try:
            yield io.BufferedReader(open_decompressor(file, head), _CHUNK_BYTES)
        except Exception as error:  # Each decompressor has errors of its own.
            if isinstance(error, (TFBridgeError, MemoryError)) or getattr(error, "errno", None):
                raise
            raise InputError(
                f"{path}: the Zstandard, bzip2, xz or gzip stream is damaged ({error}). "
                "Copy it again."
            ) from None


def decoded_chunks(path: str, encoding: str | None, opener: Opener = open_input) -> Iterator[str]:
    """Yield a file's text in chunks of bounded size, with LF for every kind of line end.

    An `encoding` of None is detected. A byte order mark at the start of a line is removed.
    """
    previous_character = "\n"
    with open_decompressed(path, opener) as file:
        head = file.peek()[:_DECODED_BYTES]
        try:
            for text in _decode(file, encoding or _detect_encoding(head)):
                if _BYTE_ORDER_MARK in text:  # Files that were concatenated keep theirs.
                    text = previous_character + text
                    text = text.replace("\n" + _BYTE_ORDER_MARK, "\n")[1:]
                if text:
                    yield text
                    previous_character = text[-1]
        except LookupError:
            raise ArgumentError(f"{encoding!r} is not an encoding; try utf-8 or cp1252") from None
        except UnicodeError as error:
            refuse_binary(path, head)
            raise InputError(
                f"{path}: {error}. Name the file's encoding with --encoding, such as cp1252 or "
                "utf-16-le, or mend the file."
            ) from None


def read_line_chunks(
    path: str, encoding: str | None, opener: Opener, longest_line: int
) -> Iterator[str]:
    """Yield a file's text in chunks of whole lines, of which the last has a line end too.

    Only a line of over `longest_line` characters is cut.
    """
    pending: list[str] = []
    pending_size = 0
    for chunk in decoded_chunks(path, encoding, opener):
        lines_end = chunk.rfind("\n") + 1
        is_full = lines_end > 0 and pending_size + lines_end >= _CHUNK_BYTES
        is_overlong = pending_size + len(chunk) > _CHUNK_BYTES + longest_line
        if is_full or is_overlong:
            yield "".join([*pending, chunk[:lines_end]])
            pending.clear()
            pending_size = 0
            chunk = chunk[lines_end:]
        pending.append(chunk)
        pending_size += len(chunk)
    rest = "".join(pending)
    if rest:
        if not rest.endswith("\n"):
            rest += "\n"
        yield rest


def numbered_lines(path: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield the number, from 1, and the text of each line of a file that is not blank."""
    return split_lines(decoded_chunks(path, encoding))


def split_lines(chunks: Iterable[str], first_number: int = 1) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line in some chunks of text that is not blank."""
    number = first_number
    unfinished: list[str] = []  # The parts of the current line that were in earlier chunks.
    for chunk in chunks:
        start = 0
        # For long lines, `find` is several times faster than `split`.
        while (end := chunk.find("\n", start)) >= 0:
            line = chunk[start:end]
            if unfinished:
                line = "".join([*unfinished, line])
                unfinished.clear()
            if line and not line.isspace():
                yield number, line
            number += 1
            start = end + 1
        unfinished.append(chunk[start:])
    last_line = "".join(unfinished)
    if last_line.strip():
        yield number, last_line


def refuse_binary(path: str, head: bytes) -> None:
    """Raise an error that says what a file is, if it starts like a known kind of binary file."""
    head = head[:SNIFF_SIZE]
    if starts_with_record(head):
        kind = (
            "a TFRecord file. `tfbridge windows`, `tfbridge rebalance` and "
            "write_records(TFRecordShards(...)) read those"
        )
    else:
        kind = foreign.describe_binary_file(head)
    if kind:
        raise InputError(
            f"{path}: found what seems to be {kind}, or choose other files with a glob."
        )


def _decode(file: IO[bytes], encoding: str) -> Iterator[str]:
    """Yield a file's text. A NUL or a bad byte raises a `UnicodeError` that names its line."""
    "\n".encode(encoding)  # Refuses codecs that are not for text, such as "hex".
    byte_decoder = codecs.getincrementaldecoder(encoding)()
    decoder = io.IncrementalNewlineDecoder(byte_decoder, translate=True)
    line = 1
    while True:
        data = file.read(min(_DECODED_BYTES, _CHUNK_BYTES))
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            text_before = error.object[: error.start].decode(encoding, "ignore")
            line += io.StringIO(text_before, newline=None).read().count("\n")
            found = f"the byte {error.object[error.start]:#x}"
            raise UnicodeError(f"line {line}: expected {encoding} text, found {found}") from None
        # Here and below, bytes are several times quicker to search than text that is not ASCII.
        if b"\0" in data and "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise UnicodeError(f"line {line}: expected text, found a NUL, as in a binary file")
        yield text
        if not data:
            return
        if encoding == "utf-8" and decoder.newlines == "\n":
            line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        else:
            line += text.count("\n")


def _detect_encoding(head: bytes) -> str:
    """Return the Unicode encoding of a file that starts with `head`."""
    encoding = json.detect_encoding(head[:4])
    # With no byte order mark, one character decides, and the wrong byte order still decodes.
    is_unmarked = encoding.endswith(("-le", "-be"))
    if is_unmarked and b"\n" in head and "\n" not in head.decode(encoding, "ignore"):
        raise UnicodeError(f"it starts like {encoding} text, but has no such line ends")
    return encoding

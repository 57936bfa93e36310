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
from tfbridge.tools.inputs.decompressing import decompressing
from tfbridge.tools.inputs.pipes import open_input

Opener = Callable[[str], IO[bytes]]

COMPRESSED_ENDING = re.compile(r"\.(gz|bz2|xz|zstd?)$")

_LONGEST_MAGIC, _AGAIN = 6, "Copy it again."
_CHUNK_BYTES = 1 << 20
_DECODED_BYTES = 1 << 16  # So that the text is still in the processor's cache when it is parsed.
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet or a document. Save it as text",
    parquet.MAGIC: "a Parquet file. Give it to `tfbridge convert` or `tfbridge windows`",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
_ADVICE = "Name the file's encoding with --encoding, such as cp1252 or utf-16-le"


def ending_of(path: str) -> str:
    """Return the ending of a file's name in lower case, before that of any compression."""
    return os.path.splitext(COMPRESSED_ENDING.sub("", path.lower()))[1]


@contextlib.contextmanager
def decompressed(path: str, opener: Opener = open_input) -> Iterator[io.BufferedReader]:
    """Open a file, which may be gzip, bzip2, xz or Zstandard, as its decompressed bytes."""
    with opener(path) as file:
        head = file.read(32)
        if seeming := [what for magic, what in _NOT_TEXT.items() if head.startswith(magic)]:
            raise InputError(f"{path}: expected text, found what seems to be {seeming[0]}.")
        if len(head) < _LONGEST_MAGIC and COMPRESSED_ENDING.search(path.lower()):
            raise InputError(f"{path}: expected compressed data, found {len(head)} bytes. {_AGAIN}")
        file.seek(0)
        try:
            yield io.BufferedReader(decompressing(file, head), _CHUNK_BYTES)
        except Exception as error:  # Each decompressor has errors of its own.
            if isinstance(error, (TFBridgeError, MemoryError)) or getattr(error, "errno", None):
                raise
            raise InputError(
                f"{path}: the Zstandard, bzip2, xz or gzip stream is damaged ({error}). {_AGAIN}"
            ) from None


def decoded_chunks(path: str, encoding: str | None, opener: Opener = open_input) -> Iterator[str]:
    """Yield a file's text in chunks of bounded size, with LF for every kind of line end."""
    last = "\n"
    with decompressed(path, opener) as file:
        head = file.peek()[:_DECODED_BYTES]
        try:
            for text in _decode(file, encoding or _detected_encoding(head)):
                if "\ufeff" in text:  # Files that were joined keep their byte order marks.
                    text = (last + text).replace("\n\ufeff", "\n")[1:]
                if text:
                    yield text
                    last = text[-1]
        except LookupError:
            raise ArgumentError(f"{encoding!r} is not an encoding; try utf-8 or cp1252") from None
        except UnicodeError as error:
            refuse_binary(path, head)
            raise InputError(f"{path}: {error}. {_ADVICE}, or mend the file.") from None


def line_chunks(
    path: str, encoding: str | None, opener: Opener, longest_line: int
) -> Iterator[str]:
    """Yield a file's text in chunks of whole lines, of which the last has a line end too.

    Only a line of over `longest_line` characters is cut.
    """
    held: list[str] = []
    size = 0
    for chunk in decoded_chunks(path, encoding, opener):
        end = chunk.rfind("\n") + 1
        size += len(chunk)
        is_full = end > 0 and size - len(chunk) + end >= _CHUNK_BYTES
        if is_full or size > _CHUNK_BYTES + longest_line:
            yield "".join([*held, chunk[:end]])
            held.clear()
            chunk = chunk[end:]
            size = len(chunk)
        held.append(chunk)
    if rest := "".join(held):
        yield rest if rest.endswith("\n") else rest + "\n"


def numbered_lines(path: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield the number, from 1, and the text of each line of a file that is not blank."""
    return lines_in(decoded_chunks(path, encoding))


def lines_in(chunks: Iterable[str], number: int = 1) -> Iterator[tuple[int, str]]:
    """Yield each line of some text that is not blank, with its number from `number` on."""
    begun: list[str] = []
    for chunk in chunks:
        start = 0
        # For long lines, `find` is several times faster than `split`.
        while (end := chunk.find("\n", start)) >= 0:
            line = chunk[start:end]
            if begun:
                line = "".join([*begun, line])
                begun.clear()
            if line and not line.isspace():
                yield number, line
            number += 1
            start = end + 1
        begun.append(chunk[start:])
    if (line := "".join(begun)).strip():
        yield number, line


def refuse_binary(path: str, head: bytes) -> None:
    """Raise an error that says what a file is, if it starts like a known kind of binary file."""
    head = head[:SNIFF_SIZE]
    if starts_with_record(head):
        kind = "a TFRecord file. `tfbridge windows` and `tfbridge rebalance` read those"
    elif not (kind := foreign.binary_kind(head)):
        return
    raise InputError(f"{path}: found what seems to be {kind}, or choose other files with a glob.")


def _decode(file: IO[bytes], encoding: str) -> Iterator[str]:
    """Yield a file's text. A NUL or a bad byte raises a `UnicodeError` that names its line."""
    "\n".encode(encoding)  # Refuses codecs that are not for text, such as "hex".
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
    line = 1
    while True:
        data = file.read(min(_DECODED_BYTES, _CHUNK_BYTES))
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "ignore")
            line += io.StringIO(before, newline=None).read().count("\n")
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


def _detected_encoding(head: bytes) -> str:
    """Return the Unicode encoding of a file that starts with `head`."""
    encoding = json.detect_encoding(head[:4])
    # With no mark, one character decides, and the wrong byte order still decodes.
    is_unmarked = encoding.endswith(("-le", "-be"))
    if is_unmarked and b"\n" in head and "\n" not in head.decode(encoding, "ignore"):
        raise UnicodeError(f"it starts like {encoding} text, but has no such line ends")
    return encoding

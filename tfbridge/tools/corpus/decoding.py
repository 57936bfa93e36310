"""Reading text files: compressed or not, in any Unicode encoding, with any line ends."""

from __future__ import annotations

import contextlib
import io
import json
import re
from collections.abc import Callable, Iterator
from typing import IO

from tfbridge.errors import ArgumentError, InputError, TFBridgeError
from tfbridge.tools.corpus import parquet
from tfbridge.tools.corpus.decompressing import decompressing
from tfbridge.tools.corpus.pipes import open_input

Opener = Callable[[str], IO[bytes]]

COMPRESSED_ENDING = re.compile(r"\.(gz|bz2|xz|zstd?)$")

_LONGEST_MAGIC, _AGAIN = 6, "Copy it again."
_CHUNK_BYTES = 1 << 20  # Also the number of characters that are read at once.
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet or a document. Save it as text",
    parquet.MAGIC: "a Parquet file. Give it to `tfbridge convert` or `tfbridge windows`",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
_NUL_OR_UNDECODED = re.compile(r"[\0\ud800-\udfff]")
_ADVICE = "Name the file's encoding with --encoding, such as cp1252 or utf-16-le"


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


def text_chunks(
    path: str, encoding: str | None, opener: Opener = open_input, longest_line: int = 0
) -> Iterator[str]:
    """Yield the `decoded_chunks` of a file, and a line end if its last line has none."""
    last = "\n"
    for chunk in decoded_chunks(path, encoding, opener, longest_line):
        yield chunk
        last = chunk[-1:] or last
    if last != "\n":
        yield "\n"


def decoded_chunks(
    path: str, encoding: str | None, opener: Opener = open_input, longest_line: int = 0
) -> Iterator[str]:
    """Yield a file's text in chunks of bounded size, with LF for every kind of line end.

    No chunk ends inside a line of up to `longest_line` characters, or inside any line if it is -1.
    """
    line, last = 1, "\n"
    with decompressed(path, opener) as data:
        try:
            encoding = encoding or _detected_encoding(data.peek())
            # Bad bytes are let through, because a decoder's error does not tell their line.
            reader = io.TextIOWrapper(data, encoding, "surrogateescape")
            while text := reader.read(_CHUNK_BYTES) + reader.readline(longest_line):
                _check_text(path, line, text, encoding)
                if "\ufeff" in text:  # Files that were joined keep their byte order marks.
                    text = (last + text).replace("\n\ufeff", "\n")[1:]
                yield text
                line, last = line + text.count("\n"), text[-1:] or last
        except LookupError:
            raise ArgumentError(f"{encoding!r} is not an encoding; try utf-8 or cp1252") from None
        except UnicodeError as error:
            raise InputError(f"{path}: line {line} or later: {error}. {_ADVICE}.") from None


def numbered_lines(path: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield the number, from 1, and the text of each line that is not blank."""
    chunks = text_chunks(path, encoding, longest_line=-1)
    lines = (line for chunk in chunks for line in chunk.removesuffix("\n").split("\n"))
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _detected_encoding(head: bytes) -> str:
    """Return the Unicode encoding of a file that starts with `head`."""
    encoding = json.detect_encoding(head[:4])
    # With no mark, one character decides, and the wrong byte order still decodes.
    is_unmarked = encoding.endswith(("-le", "-be"))
    if is_unmarked and b"\n" in head and "\n" not in head.decode(encoding, "ignore"):
        raise UnicodeError(f"it starts like {encoding} text, but has no such line ends")
    return encoding


def _check_text(path: str, line: int, text: str, encoding: str) -> None:
    """Refuse NULs and bytes that did not decode, in a chunk of text that starts on `line`."""
    is_suspect = "\0" in text or not text.isascii()  # Far quicker than the search.
    if is_suspect and (bad := _NUL_OR_UNDECODED.search(text)):
        line, byte = line + text.count("\n", 0, bad.start()), ord(bad[0]) & 0xFF
        problem = f"{encoding} text, found the byte {byte:#x}" if byte else "text, found a NUL"
        raise InputError(f"{path}: line {line}: expected {problem}. {_ADVICE}, or mend the line.")

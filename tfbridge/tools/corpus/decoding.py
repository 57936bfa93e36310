"""Text as people save it: gzipped or not, in any Unicode encoding, with any line ends."""

from __future__ import annotations

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from typing import IO

from tfbridge.errors import ArgumentError, InputError
from tfbridge.storage.files import open_file

_CHUNK_BYTES = 1 << 20
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_NOT_TEXT = (
    (b"PK\x03\x04", "a zip archive or a spreadsheet. Unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "a spreadsheet or a document. Save it as text"),
    (b"PAR1\x15", "a Parquet file. Export it as text"),
    (b"\x28\xb5\x2f\xfd", "Zstandard data. Decompress it"),
    (b"\xfd7zXZ\x00", "xz data. Decompress it"),
    (b"BZh91AY&SY", "bzip2 data. Decompress it"),
    (b"version https://git-lfs", "a Git LFS pointer. Fetch the data with `git lfs pull`"),
)


def open_bytes(path: str) -> IO[bytes]:
    return open_file(path)


def ungzipped(file: IO[bytes]) -> IO[bytes]:
    is_gzip = file.read(3) == b"\x1f\x8b\x08"
    file.seek(0)
    return gzip.GzipFile(fileobj=file) if is_gzip else file  # type: ignore[return-value]


def text_chunks(path: str, file: IO[bytes], encoding: str | None = None) -> Iterator[str]:
    """Yield the text in pieces of bounded size. Every line ends in LF, the last one too."""
    try:
        yield from _decoded(path, ungzipped(file), encoding)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path}: the gzip stream is damaged ({error}). Copy it again.") from None


def numbered_lines(path: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, without its end, and its number from 1."""
    with open_bytes(path) as file:
        number = 0
        parts: list[str] = []
        for chunk in text_chunks(path, file, encoding):
            *ended, rest = chunk.split("\n")
            for end in ended:
                number, line, parts = number + 1, "".join([*parts, end]), []
                if line.strip():
                    yield number, line
            parts.append(rest)


def _decoded(path: str, file: IO[bytes], encoding: str | None) -> Iterator[str]:
    data = file.read(_CHUNK_BYTES)
    encoding = _encoding(path, data, encoding)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
    line, last = 1, "\n"
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            raise InputError(
                f"{path}: line {line}: expected {encoding} text, found the bytes "
                f"{error.object[error.start : error.start + 8]!r}. Name the file's encoding with "
                "--encoding, such as cp1252."
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(
                f"{path}: line {line}: expected text, found a NUL character. If the file is text, "
                "name its encoding with --encoding, or remove the character."
            )
        if "\ufeff" in text:  # Files that were joined keep their byte order marks.
            text = (last + text).replace("\n\ufeff", "\n")[1:]
        if text:
            yield text
            line, last = line + text.count("\n"), text[-1]
        if not data:
            break
        data = file.read(_CHUNK_BYTES)
    if last != "\n":
        yield "\n"


def _encoding(path: str, head: bytes, given: str | None) -> str:
    if seeming := next((what for magic, what in _NOT_TEXT if head.startswith(magic)), None):
        raise InputError(f"{path}: expected text, found what seems to be {seeming}.")
    if marked := next((name for mark, name in _MARKS if head.startswith(mark)), None):
        return marked
    if given is not None:
        try:
            "".encode(given)
        except LookupError:
            raise ArgumentError(f"{given!r} is not an encoding; try utf-8 or cp1252") from None
        return given
    # UTF-16 with no mark: Latin letters have a zero in every other byte.
    even, odd = head[0:512:2], head[1:512:2]
    for zeros, others, name in (odd, even, "utf-16-le"), (even, odd, "utf-16-be"):
        if 2 * zeros.count(0) > len(zeros) and 10 * others.count(0) < len(others):
            return name
    return "utf-8"

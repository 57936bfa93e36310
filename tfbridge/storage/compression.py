"""gzip and zlib, which wrap a file's whole stream of records."""

from __future__ import annotations

import contextlib
import io
import zlib
from typing import Any, BinaryIO

from tfbridge import limits
from tfbridge.errors import RESTORE, DamagedFile, require_choice
from tfbridge.storage.location import BUFFER_BYTES, CHUNK_BYTES, Location

WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}


def checked_compression(name: str | None) -> str | None:
    """A `compression=` argument as None, "gzip" or "zlib"."""
    if isinstance(name, str):
        name = name.lower() or None  # TensorFlow's spellings: "GZIP" and "".
    require_choice("compression", name, (None, *WINDOW_BITS))
    return name


def inflated(
    path: str,
    file: BinaryIO,
    compression: str | None,
    is_lenient: bool = False,
    read_size: int = BUFFER_BYTES,
    buffer_size: int = BUFFER_BYTES,
) -> BinaryIO:
    """A buffered stream of the file's uncompressed bytes. Closing it closes the file."""
    if compression is None:
        return file
    return io.BufferedReader(Inflater(path, file, compression, is_lenient, read_size), buffer_size)


class Inflater(io.RawIOBase):
    """A raw stream of every member of a compressed file, which raises `DamagedFile` at damage.

    With `is_lenient` it instead ends there, and says what is wrong in `failure`.
    """

    def __init__(
        self, path: str, file: BinaryIO, compression: str, is_lenient: bool, read_size: int
    ) -> None:
        self._path, self._file, self._compression = path, file, compression
        self._read_size, self._is_lenient = read_size, is_lenient
        self._window_bits = WINDOW_BITS[compression]
        self._member = zlib.decompressobj(self._window_bits)
        self._total = 0
        self.failure: str | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # In steps, or a large read would be held twice.
        data = b"" if self.failure else self._inflate(min(len(buffer), CHUNK_BYTES))
        buffer[: len(data)] = data
        self._total += len(data)
        if self._total > limits.current["decompressed_bytes"]:
            raise DamagedFile.at(self._path, str(limits.refusal("decompressed_bytes", "more")))
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _inflate(self, size: int) -> bytes:
        while True:
            if self._member.eof:
                compressed = self._member.unused_data or self._file.read(self._read_size)
                if not compressed:
                    return b""
                self._member = zlib.decompressobj(self._window_bits)
            else:
                compressed = self._member.unconsumed_tail or self._file.read(self._read_size)
            before = self._member.copy() if self._is_lenient else None
            try:
                data = self._member.decompress(compressed, size)
                if not (data or compressed or self._member.eof):
                    raise zlib.error("it is truncated")
            except zlib.error as error:
                problem = f"the {self._compression} stream is damaged ({error})"
                if isinstance(self._path, Location):
                    self._path.evict(0, self._path.size)
                if before is None:
                    raise DamagedFile.at(self._path, f"{problem}. {RESTORE}") from None
                self.failure = problem
                return _up_to_damage(before, compressed)[:size]
            if data:
                return data


def _up_to_damage(member: Any, compressed: bytes) -> bytes:
    """What can still be inflated, a byte at a time: zlib drops the output of a failed call."""
    pieces = []
    with contextlib.suppress(zlib.error):
        for at in range(len(compressed)):
            pieces.append(member.decompress(compressed[at : at + 1]))
    return b"".join(pieces)

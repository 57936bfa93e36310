"""Reading files that are compressed as a whole, with gzip or zlib.

A file may consist of several compressed streams, one after another. Each is called a member.
"""

from __future__ import annotations

import contextlib
import io
import zlib
from typing import Any, BinaryIO

from tfbridge import limits
from tfbridge.errors import RESTORE, DamagedFile, require_choice
from tfbridge.storage.location import BUFFER_BYTES, CHUNK_BYTES, Location

# The `wbits` argument by which the zlib module selects each format.
WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}


def checked_compression(name: str | None) -> str | None:
    """Return a `compression=` argument as None, "gzip" or "zlib", or raise."""
    if isinstance(name, str):
        name = name.lower() or None  # TensorFlow's spellings: "GZIP" and "".
    require_choice("compression", name, (None, *WINDOW_BITS))
    return name


def open_decompressed(
    path: str,
    file: BinaryIO,
    compression: str | None,
    is_lenient: bool = False,
    read_size: int = BUFFER_BYTES,
    buffer_size: int = BUFFER_BYTES,
) -> BinaryIO:
    """Return a buffered stream of the file's uncompressed bytes. Closing it closes the file."""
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
        self._path = path
        self._file = file
        self._compression = compression
        self._is_lenient = is_lenient
        self._read_size = read_size
        self._window_bits = WINDOW_BITS[compression]
        self._decompressor = zlib.decompressobj(self._window_bits)  # Of the current member.
        self._total_bytes = 0
        self.failure: str | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        if not self.failure:
            # At most a chunk at a time, or a large read would be in memory twice.
            data = self._inflate(min(len(buffer), CHUNK_BYTES))
        buffer[: len(data)] = data
        self._total_bytes += len(data)
        if self._total_bytes > limits.current["decompressed_bytes"]:
            raise DamagedFile.at(
                self._path, str(limits.exceeded_error("decompressed_bytes", "more"))
            )
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()

    def _inflate(self, size: int) -> bytes:
        """Return up to `size` more bytes, or none at the end of the file."""
        while True:
            if self._decompressor.eof:
                compressed = self._decompressor.unused_data or self._file.read(self._read_size)
                if not compressed:
                    return b""
                self._decompressor = zlib.decompressobj(self._window_bits)
            else:
                compressed = self._decompressor.unconsumed_tail or self._file.read(self._read_size)
            checkpoint = self._decompressor.copy() if self._is_lenient else None
            try:
                data = self._decompressor.decompress(compressed, size)
                if not (data or compressed or self._decompressor.eof):
                    raise zlib.error("it is truncated")
            except zlib.error as error:
                problem = f"the {self._compression} stream is damaged ({error})"
                if isinstance(self._path, Location):
                    self._path.evict(0, self._path.size)
                if checkpoint is None:
                    raise DamagedFile.at(self._path, f"{problem}. {RESTORE}") from None
                self.failure = problem
                return _inflate_up_to_damage(checkpoint, compressed)[:size]
            if data:
                return data


def _inflate_up_to_damage(decompressor: zlib._Decompress, compressed: bytes) -> bytes:
    """Return what can be decompressed before the damage.

    It goes a byte at a time, because zlib drops the output of a failed call.
    """
    pieces = []
    with contextlib.suppress(zlib.error):
        for offset in range(len(compressed)):
            pieces.append(decompressor.decompress(compressed[offset : offset + 1]))
    return b"".join(pieces)

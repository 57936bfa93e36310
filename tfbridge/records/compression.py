"""gzip and zlib, which wrap a file's whole stream of records."""

from __future__ import annotations

import io
import zlib
from typing import Any, BinaryIO

from tfbridge.errors import require_choice

WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}
_READ_SIZE = 1 << 16


def checked_compression(name: str | None) -> str | None:
    if isinstance(name, str):
        name = name.lower() or None  # TensorFlow's spellings: "GZIP" and "".
    require_choice("compression", name, (None, *WINDOW_BITS))
    return name


class Inflater(io.RawIOBase):
    """Reads every member of a compressed file, and raises `zlib.error` unless each is whole."""

    def __init__(self, file: BinaryIO, compression: str) -> None:
        self._file = file
        self._window_bits = WINDOW_BITS[compression]
        self._member = zlib.decompressobj(self._window_bits)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self._member.eof:
                compressed = self._member.unused_data or self._file.read(_READ_SIZE)
                if not compressed:
                    return 0
                self._member = zlib.decompressobj(self._window_bits)
            else:
                compressed = self._member.unconsumed_tail or self._file.read(_READ_SIZE)
            data = self._member.decompress(compressed, len(buffer))
            if data:
                buffer[: len(data)] = data
                return len(data)
            if not compressed and not self._member.eof:
                raise zlib.error("it is truncated")

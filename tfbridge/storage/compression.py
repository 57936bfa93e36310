"""gzip and zlib, which wrap a file's whole stream of records."""

from __future__ import annotations

import contextlib
import io
import zlib
from typing import Any, BinaryIO

from tfbridge import limits
from tfbridge.errors import require_choice

WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "zlib": zlib.MAX_WBITS}


def checked_compression(name: str | None) -> str | None:
    if isinstance(name, str):
        name = name.lower() or None  # TensorFlow's spellings: "GZIP" and "".
    require_choice("compression", name, (None, *WINDOW_BITS))
    return name


class Inflater(io.RawIOBase):
    """Reads every member of a compressed file, and raises `zlib.error` unless each is whole.

    With `is_lenient` it instead ends at the damage, and keeps the error as `failure`.
    """

    def __init__(
        self, file: BinaryIO, compression: str, read_size: int = 1 << 16, is_lenient: bool = False
    ) -> None:
        self._file, self._read_size, self._is_lenient = file, read_size, is_lenient
        self._window_bits = WINDOW_BITS[compression]
        self._member = zlib.decompressobj(self._window_bits)
        self._total = 0
        self.failure: zlib.error | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b"" if self.failure else self._inflate(len(buffer))
        buffer[: len(data)] = data
        self._total += len(data)
        if self._total > limits.current["decompressed_bytes"]:
            raise limits.refusal("decompressed_bytes", "more")
        return len(data)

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
                if before is None:
                    raise
                self.failure = error
                return _up_to_damage(before, compressed)[:size]
            if data:
                return data


def _up_to_damage(member: Any, compressed: bytes) -> bytes:
    """zlib drops the output of a call that fails, so make the calls small."""
    pieces = []
    with contextlib.suppress(zlib.error):
        for at in range(len(compressed)):
            pieces.append(member.decompress(compressed[at : at + 1]))
    return b"".join(pieces)

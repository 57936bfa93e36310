"""Decompressing a corpus, so that no cut or damaged stream is taken for its end."""

from __future__ import annotations

import bz2
import importlib
import io
import lzma
import re
import sys
from collections.abc import Callable
from typing import IO, Any

from xopen import xopen

ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"

# A frame, or the skippable one that pzstd starts with.
_ZSTANDARD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_READ_BYTES = 1 << 16


def decompressing(file: IO[bytes], head: bytes) -> Any:
    """Return a stream of the content of a file that starts with `head`."""
    if head.startswith(b"BZh"):
        return _Streams(file, bz2.BZ2Decompressor)
    if head.startswith(b"\xfd7zXZ\0"):
        return _Streams(file, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ))
    if _ZSTANDARD.match(head):  # The last xopen for Python 3.9 takes a cut one for whole.
        zstd = importlib.import_module(ZSTD_MODULE)
        window = zstd.DecompressionParameter.window_log_max  # Large dumps use --long=31.
        return zstd.open(file, options={window: window.bounds()[1]})
    return xopen(io.BufferedReader(_Nameless(file)), "rb", threads=0)  # No subprocess.


class _Nameless(io.RawIOBase):
    """A view of an open file without its name, which xopen would trust over its content."""

    def __init__(self, file: IO[bytes]) -> None:
        self.readinto = file.readinto  # type: ignore[attr-defined, method-assign]

    def readable(self) -> bool:
        return True


class _Streams(io.RawIOBase):
    """All the streams of a file. Python's own readers end silently at one that starts badly."""

    def __init__(self, file: IO[bytes], new_decompressor: Callable[[], Any]) -> None:
        self._file, self._new, self._stream = file, new_decompressor, new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self._stream.eof:
                data = self._stream.unused_data
                while not (data := data.lstrip(b"\0")):  # Streams may be padded.
                    if not (data := self._file.read(_READ_BYTES)):
                        return 0
                self._stream = self._new()
            elif self._stream.needs_input and not (data := self._file.read(_READ_BYTES)):
                raise EOFError("it is cut short")
            if content := self._stream.decompress(data, len(buffer)):
                buffer[: len(content)] = content
                return len(content)

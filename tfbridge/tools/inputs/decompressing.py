"""Decompressing gzip, bzip2, xz and Zstandard files, so that damage never passes for their end."""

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

_BZIP2_MAGIC = b"BZh"
_XZ_MAGIC = b"\xfd7zXZ\0"
# A frame, or the skippable one that pzstd starts with.
_ZSTANDARD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
_READ_BYTES = 1 << 16


def open_decompressor(file: IO[bytes], head: bytes) -> Any:
    """Return a readable stream of the content of a file that starts with `head`.

    A file that is not compressed is read as it is. Each library's stream has its own type.
    """
    if head.startswith(_BZIP2_MAGIC):
        return _MultiStreamReader(file, bz2.BZ2Decompressor)
    if head.startswith(_XZ_MAGIC):
        return _MultiStreamReader(file, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ))
    # Not through xopen, whose last release for Python 3.9 takes a truncated file for a whole one.
    if _ZSTANDARD_MAGIC.match(head):
        zstd = importlib.import_module(ZSTD_MODULE)
        window_log = zstd.DecompressionParameter.window_log_max
        _, largest = window_log.bounds()  # Large dumps are made with --long=31.
        return zstd.open(file, options={window_log: largest})
    # With threads=0, xopen starts no subprocess.
    return xopen(io.BufferedReader(_NamelessFile(file)), "rb", threads=0)


class _NamelessFile(io.RawIOBase):
    """A wrapper that hides an open file's name, which xopen would trust over its content."""

    def __init__(self, file: IO[bytes]) -> None:
        self.readinto = file.readinto  # type: ignore[attr-defined, method-assign]

    def readable(self) -> bool:
        return True


class _MultiStreamReader(io.RawIOBase):
    """Reads all the concatenated streams of a bzip2 or xz file.

    Python's own readers end silently at a later stream whose start is damaged.
    """

    def __init__(
        self,
        file: IO[bytes],
        make_decompressor: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor],
    ) -> None:
        self._file = file
        self._make_decompressor = make_decompressor
        self._decompressor = make_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)
        while True:
            data = b""
            if self._decompressor.eof:
                data = self._read_start_of_next_stream()
                if not data:
                    return 0
                self._decompressor = self._make_decompressor()
            elif self._decompressor.needs_input:
                data = self._file.read(_READ_BYTES)
                if not data:
                    raise EOFError("it is cut short")
            if content := self._decompressor.decompress(data, len(target)):
                target[: len(content)] = content
                return len(content)

    def _read_start_of_next_stream(self) -> bytes:
        """Skip the NULs that may pad a stream, and return what follows, or b"" at the end."""
        data = self._decompressor.unused_data.lstrip(b"\0")
        while not data:
            block = self._file.read(_READ_BYTES)
            if not block:
                return b""
            data = block.lstrip(b"\0")
        return data

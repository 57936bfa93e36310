"""Writing a new local file, which stays closed between writes so that thousands can be open."""

from __future__ import annotations

import os
import zlib
from typing import Any

from tfbridge.storage.compression import WINDOW_BITS


class Sink:
    """A buffered, optionally compressing writer. `size` counts the bytes before compression."""

    def __init__(self, path: str, compression: str | None = None, buffer: int = 1 << 20) -> None:
        self._path, self._limit = path, buffer
        self._compressor = zlib.compressobj(wbits=WINDOW_BITS[compression]) if compression else None
        self._pending = bytearray()
        self.size = 0
        open(path, "wb").close()

    def write(self, data: Any) -> None:
        self.size += len(data)
        if self._compressor:
            data = self._compressor.compress(data)
        if len(self._pending) + len(data) < self._limit:
            self._pending.extend(data)
        else:
            self._append(data)

    def flush(self) -> None:
        """Write what is pending, which is all that a temporary file needs."""
        self._append(b"")

    def close(self) -> None:
        """Write what is left, and wait until it is on the disk."""
        self._append(self._compressor.flush() if self._compressor else b"", sync=True)
        self._compressor = None

    def _append(self, data: Any, sync: bool = False) -> None:
        try:
            # Not "ab", which would start afresh if somebody had removed the file.
            with open(self._path, "r+b") as file:
                file.seek(0, os.SEEK_END)
                file.write(self._pending)
                file.write(data)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:  # A full disk does not say where it is.
            raise OSError(error.errno, error.strerror, self._path) from None
        self._pending = bytearray()

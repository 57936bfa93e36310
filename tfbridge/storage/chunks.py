"""A remote file as a buffered stream, downloaded a few chunks ahead of its reader."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

from tfbridge.storage.location import BUFFER_BYTES

_MAX_AHEAD = 3
_NO_CHUNK = -2  # Not -1, after which a read of chunk 0 would count as sequential.


def open_chunked(read: Callable[[int, int], bytes], size: int, chunk_bytes: int) -> BinaryIO:
    """Return a seekable file of `size` bytes, which `read(start, end)` supplies."""
    return io.BufferedReader(_ChunkedStream(read, size, chunk_bytes), BUFFER_BYTES)


class _ChunkedStream(io.RawIOBase):
    """A raw stream that downloads further ahead the longer it is read in order."""

    def __init__(self, read: Callable[[int, int], bytes], size: int, chunk_bytes: int) -> None:
        self._read = read
        self._size = size
        self._chunk_bytes = chunk_bytes
        self._position = 0
        self._current_chunk = _NO_CHUNK
        self._num_ahead = 0
        self._downloads: dict[int, Future[bytes]] = {}  # By chunk number.
        self._pool = ThreadPoolExecutor(_MAX_AHEAD + 1, "tfbridge-read")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = (0, self._position, self._size)  # For SEEK_SET, SEEK_CUR and SEEK_END.
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        chunk, offset = divmod(self._position, self._chunk_bytes)
        if chunk != self._current_chunk:
            self._move_to(chunk)
        data = memoryview(self._downloads[chunk].result())[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._downloads = {}
        super().close()

    def _move_to(self, chunk: int) -> None:
        """Start to download this chunk and those ahead of it, and drop the distant ones."""
        if chunk == self._current_chunk + 1:
            self._num_ahead = min(self._num_ahead + 1, _MAX_AHEAD)
        else:
            self._num_ahead = 0
        self._current_chunk = chunk
        self._downloads = {
            number: download
            for number, download in self._downloads.items()
            if chunk - 1 <= number <= chunk + _MAX_AHEAD
        }
        num_chunks = -(-self._size // self._chunk_bytes)  # Rounded up.
        for number in range(chunk, min(chunk + 1 + self._num_ahead, num_chunks)):
            if number not in self._downloads:
                start = number * self._chunk_bytes
                end = min(start + self._chunk_bytes, self._size)
                self._downloads[number] = self._pool.submit(self._read, start, end)

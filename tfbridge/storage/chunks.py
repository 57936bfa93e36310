"""A remote file as a buffered stream, downloaded a few chunks ahead of its reader."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

from tfbridge.storage.location import BUFFER_BYTES

_MAX_AHEAD = 3


def ranged_file(read: Callable[[int, int], bytes], size: int, chunk_bytes: int) -> BinaryIO:
    """A seekable file of `size` bytes, which `read(start, end)` supplies."""
    return io.BufferedReader(_Chunks(read, size, chunk_bytes), BUFFER_BYTES)


class _Chunks(io.RawIOBase):
    """A raw stream that asks for more chunks at once the longer it is read in order."""

    def __init__(self, read: Callable[[int, int], bytes], size: int, chunk_bytes: int) -> None:
        self._read, self._size, self._chunk_bytes = read, size, chunk_bytes
        self._position, self._latest, self._ahead = 0, -2, 0
        self._chunks: dict[int, Future[bytes]] = {}
        self._pool = ThreadPoolExecutor(_MAX_AHEAD + 1, "tfbridge-read")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        number, within = divmod(self._position, self._chunk_bytes)
        if number != self._latest:
            self._move_to(number)
        data = memoryview(self._chunks[number].result())[within : within + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._chunks = {}
        super().close()

    def _move_to(self, number: int) -> None:
        self._ahead = min(self._ahead + 1, _MAX_AHEAD) if number == self._latest + 1 else 0
        self._latest, step = number, self._chunk_bytes
        self._chunks = {n: own for n, own in self._chunks.items() if abs(n - number - 1) <= 2}
        for wanted in range(number, min(number + 1 + self._ahead, -(-self._size // step))):
            if wanted not in self._chunks:
                span = wanted * step, min((wanted + 1) * step, self._size)
                self._chunks[wanted] = self._pool.submit(self._read, *span)

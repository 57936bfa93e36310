"""Append-only bytes, stored once for all the processes of a host that append the same bytes."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Ints
from tfbridge.host.shared_memory import KEY_BYTES, SharedMemory

_HEADER_BYTES = 64  # The memory's key, and then how many bytes follow the header.
_CHUNK_BYTES = 16 << 20


class SharedLog:
    """A sequence of bytes in shared memory.

    Logs of one `name` share memory for as long as they agree, byte for byte. So correctness does
    not depend on the name: a log that differs moves to memory of its own.
    """

    def __init__(self, name: str) -> None:
        self.size = 0
        self._name = name
        self._memory = self._attach(b"")

    def append(self, content: bytes | bytearray | memoryview | Array) -> None:
        """Add the bytes of a contiguous buffer."""
        chunk = np.frombuffer(content, np.uint8).data
        if not _write_or_compare(self._memory, self.size, chunk):
            self._memory = self._branch_off(chunk)
        self.size += len(chunk)

    def adopt(self, size: int) -> bool:
        """Take over `size` bytes that other logs of this name have written, if they have."""
        with self._memory.locked():
            is_there = bool(_size_field(self._memory)[0] >= size)
        if is_there:
            self.size = size
        return is_there

    def data(self) -> memoryview:
        """Return a new read-only mapping of the content."""
        return self._memory.mapped(_HEADER_BYTES + self.size)[_HEADER_BYTES:]

    def digest(self) -> bytes:
        """Return the SHA-256 of the content."""
        digest = hashlib.sha256()
        for chunk in self._chunks():
            digest.update(chunk)
        return digest.digest()

    def _chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, _CHUNK_BYTES):
            yield self._memory.read(_HEADER_BYTES + offset, min(_CHUNK_BYTES, self.size - offset))

    def _branch_off(self, new_chunk: memoryview) -> SharedMemory:
        """Return other memory, which has this log's content followed by `new_chunk`."""
        memory = self._attach(self.digest() + hashlib.sha256(new_chunk).digest())
        offset = 0
        for chunk in self._chunks():
            _write_or_compare(memory, offset, chunk)
            offset += len(chunk)
        _write_or_compare(memory, offset, new_chunk)
        return memory

    def _attach(self, branch_id: bytes) -> SharedMemory:
        key = hashlib.sha256(f"log {self._name}".encode() + branch_id).digest()
        return SharedMemory.attach(key, _HEADER_BYTES, _HEADER_BYTES)

    def __getstate__(self) -> dict[str, Any]:
        # Only a process that is being started is sure to find the memory still there.
        if get_spawning_popen() and self._memory.can_be_found:
            return vars(self)
        return {"name": self._name, "chunks": list(self._chunks())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "chunks" in state:
            SharedLog.__init__(self, state["name"])
            for chunk in state["chunks"]:
                self.append(chunk)
        elif _size_field(state["_memory"])[0] >= state["size"]:
            vars(self).update(state)
        else:
            raise OSError("a worker cannot reach its parent's memory. Start workers with fork.")


def _size_field(memory: SharedMemory) -> Ints:
    """Return a writable view of the header's one number: how many bytes follow the header."""
    return np.frombuffer(memory.data, np.int64, count=1, offset=KEY_BYTES)


def _write_or_compare(memory: SharedMemory, offset: int, chunk: bytes | memoryview) -> bool:
    """Write what the memory lacks of a chunk. Return False if it has other bytes at `offset`."""
    with memory.locked():
        size_field = _size_field(memory)
        num_present = min(int(size_field[0]) - offset, len(chunk))
        if memory.read(_HEADER_BYTES + offset, num_present) != bytes(chunk[:num_present]):
            return False
        memory.write(_HEADER_BYTES + offset + num_present, chunk[num_present:])
        size_field[0] += len(chunk) - num_present
    return True

"""Bytes that grow at their end, held once by all the processes of a host that make the same."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from tfbridge.host import shared_memory

_HEADER = 64  # The memory's key, and then how many bytes it holds.
_STEP = 16 << 20


class SharedLog:
    """A sequence of bytes in shared memory.

    Logs of one `name` share memory for as long as they agree, byte for byte. So nothing rests on
    the name: one that differs moves to memory of its own.
    """

    def __init__(self, name: str) -> None:
        self.size, self._name = 0, name
        self._memory = self._attached(b"")

    def append(self, content: Any) -> None:
        """Add the bytes of any contiguous buffer."""
        chunk = np.frombuffer(content, np.uint8).data
        if not _agrees(self._memory, self.size, chunk):
            fork, at = self._attached(self.digest() + hashlib.sha256(chunk).digest()), 0
            for own in self._chunks():
                _agrees(fork, at, own)
                at += len(own)
            _agrees(fork, at, chunk)
            self._memory = fork
        self.size += len(chunk)

    def data(self) -> memoryview:
        """A new read-only mapping of the content."""
        return self._memory.mapped(_HEADER + self.size)[_HEADER:]

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for chunk in self._chunks():
            digest.update(chunk)
        return digest.digest()

    def _chunks(self) -> Iterator[bytes]:
        for at in range(0, self.size, _STEP):
            yield self._memory.read(_HEADER + at, min(_STEP, self.size - at))

    def _attached(self, mark: bytes) -> shared_memory.SharedMemory:
        key = hashlib.sha256(f"log {self._name}".encode() + mark).digest()
        return shared_memory.SharedMemory.attach(key, _HEADER, _HEADER)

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
        elif _used(state["_memory"])[0] >= state["size"]:
            vars(self).update(state)
        else:
            raise OSError("a worker cannot reach its parent's memory. Start workers with fork.")


def _used(memory: shared_memory.SharedMemory) -> Any:
    return np.frombuffer(memory.data, np.int64, 1, shared_memory.KEY_BYTES)


def _agrees(memory: shared_memory.SharedMemory, at: int, chunk: Any) -> bool:
    """Write what the memory lacks of a chunk, unless it holds other bytes there."""
    with memory.locked():
        used = _used(memory)
        held = min(int(used[0]) - at, len(chunk))
        if memory.read(_HEADER + at, held) != bytes(chunk[:held]):
            return False
        memory.write(_HEADER + at + held, chunk[held:])
        used[0] += len(chunk) - held
    return True

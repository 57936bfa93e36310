"""Reusing the memory of large batches, because new pages cost as much as resizing images does."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Bytes

MIN_POOLED_BYTES = 1 << 18
_MAX_IDLE_BUFFERS = 3
_NO_BUFFER: Bytes = np.empty(0, np.uint8)


class HostMemory:
    """A kind of memory for batches. This is the ordinary kind."""

    def allocate(self, size: int) -> Bytes:
        return np.empty(size, np.uint8)

    def footprint(self, size: int) -> int:
        """Return how many bytes an allocation of this size uses up."""
        return size


PAGEABLE = HostMemory()


class BufferPool:
    """Allocates arrays of like sizes, and reuses the memory once nothing refers to it.

    Any thread may use it.
    """

    def __init__(self, memory: HostMemory = PAGEABLE) -> None:
        self._memory = memory
        self._idle: deque[Bytes] = deque(maxlen=_MAX_IDLE_BUFFERS)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Return an uninitialized array."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < MIN_POOLED_BYTES or dtype == "object":
            return np.empty(shape, dtype)
        buffer = self.take_spare()
        # A larger buffer will do: sizes vary in a mixture, and where records are skipped.
        if len(buffer) < size:
            buffer = self._memory.allocate(size)
        return self.lend(buffer, size).view(dtype).reshape(shape)

    def take_spare(self) -> Bytes:
        """Remove an idle buffer from the pool and return it, or return an empty one."""
        try:
            return self._idle.pop()
        except IndexError:
            return _NO_BUFFER

    def lend(self, buffer: Bytes, size: int) -> Bytes:
        """Return a buffer's first bytes. It joins the pool once no view of them is left."""
        if len(buffer) < MIN_POOLED_BYTES:
            return buffer[:size]
        # Through a memoryview, so that NumPy makes `array` the base of every view, not `buffer`.
        array = np.frombuffer(buffer.data[:size], np.uint8)
        weakref.finalize(array, self._idle.append, buffer)
        return array


# For sizes up to each power of two. Larger arrays get huge pages, which are cheap.
_POOLS_BY_BITS = {bits: BufferPool() for bits in range(MIN_POOLED_BYTES.bit_length(), 23)}


def empty_reused(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return an uninitialized array, for code that belongs to no pass and so has no pool."""
    size = math.prod(shape) * dtype.itemsize
    pool = _POOLS_BY_BITS.get(size.bit_length())
    if pool is None:
        return np.empty(shape, dtype)
    buffer = pool.take_spare()
    if not len(buffer):
        buffer = np.empty(1 << size.bit_length(), np.uint8)
    return pool.lend(buffer, size).view(dtype).reshape(shape)

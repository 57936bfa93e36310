"""Reusing the memory of large batches, because new pages cost as much as resizing images does."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict, deque

import numpy as np

from tfbridge.arrays import Array, Bytes

_MIN_POOLED_BYTES = 1 << 20
_MAX_IDLE_BUFFERS = 3


class BufferPool:
    """Allocates arrays, and reuses their memory once no array, tensor or view refers to it."""

    def __init__(self) -> None:
        self._idle: dict[int, deque[Bytes]] = defaultdict(lambda: deque(maxlen=_MAX_IDLE_BUFFERS))

    def empty(self, shape: tuple[int, ...], dtype: str, number: int = 0) -> Array:
        """Return an uninitialized array.

        `number` says which of a batch's arrays it is. They are pooled separately, because they may
        differ much in size.
        """
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _MIN_POOLED_BYTES or dtype == "object":
            return np.empty(shape, dtype)
        idle = self._idle[number]
        buffer = idle.pop() if idle else None
        # A larger buffer will do: sizes vary in a mixture, and where records are skipped.
        if buffer is None or len(buffer) < size:
            buffer = np.empty(size, np.uint8)
        # Through a memoryview, so that NumPy makes `array` the base of every view, not `buffer`.
        array = np.frombuffer(buffer.data[:size], dtype)
        weakref.finalize(array, idle.append, buffer)
        return array.reshape(shape)

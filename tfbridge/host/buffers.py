"""Reusing the memory of large batches, because fresh pages cost as much as resizing does."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict, deque

import numpy as np

from tfbridge.arrays import Array, Bytes

_MIN_POOLED_BYTES = 1 << 20
_MAX_IDLE = 3


class BufferPool:
    """A source of arrays, whose memory comes back once no array, tensor or view refers to it.

    Each of a batch's arrays is asked for by its `number`, as they may differ much in size.
    """

    def __init__(self) -> None:
        self._idle: dict[int, deque[Bytes]] = defaultdict(lambda: deque(maxlen=_MAX_IDLE))

    def empty(self, shape: tuple[int, ...], dtype: str, number: int = 0) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _MIN_POOLED_BYTES or dtype == "object":
            return np.empty(shape, dtype)
        # Any that is large enough: sizes vary in a mixture, and where records are skipped.
        idle = self._idle[number]
        memory = idle.pop() if idle else None
        memory = np.empty(size, np.uint8) if memory is None or len(memory) < size else memory
        # Through a memoryview, so that NumPy makes `lease` the base of every view, not `memory`.
        lease = np.frombuffer(memory.data[:size], dtype)
        weakref.finalize(lease, idle.append, memory)
        return lease.reshape(shape)

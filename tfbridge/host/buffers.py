"""Reusing the memory of large batches, because fresh pages cost as much as resizing does."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfbridge.arrays import Bytes

_MIN_POOLED_BYTES = 1 << 20
_MAX_IDLE = 3


class BufferPool:
    """A buffer comes back only once no array, tensor or view refers to it any more."""

    def __init__(self) -> None:
        self._idle: dict[int, deque[Bytes]] = {}

    def empty(self, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _MIN_POOLED_BYTES or dtype == "object":
            return np.empty(shape, dtype)
        idle = self._idle.setdefault(size, deque(maxlen=_MAX_IDLE))
        memory = idle.pop() if idle else np.empty(size, np.uint8)
        # Through a memoryview, so that NumPy makes `lease` the base of every view, not `memory`.
        lease = np.frombuffer(memory.data, dtype)
        weakref.finalize(lease, idle.append, memory)
        return lease.reshape(shape)

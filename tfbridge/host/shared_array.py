"""Immutable arrays, stored once for all the processes of a host that build the same array."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from tfbridge.arrays import Array, ImmutableArray
from tfbridge.host.shared_log import SharedLog

MAX_PRIVATE = 1 << 17  # Sharing takes file descriptors, which cost more than this many items.


def make_shared_array(name: str, size: int, chunks: Iterable[Array]) -> ImmutableArray:
    """Join chunks into an array of `size` items. Large, equal arrays of one `name` share memory."""
    if size <= MAX_PRIVATE:
        return _Private(chunks)
    return _Shared(name, chunks)


class _Private:
    """An array in this process's own memory."""

    def __init__(self, chunks: Iterable[Array]) -> None:
        self.values = np.concatenate(list(chunks))


class _Shared:
    """An array in shared memory."""

    def __init__(self, name: str, chunks: Iterable[Array]) -> None:
        self._log = SharedLog(name)
        for chunk in chunks:
            self._log.append(np.ascontiguousarray(chunk))
            self._dtype = chunk.dtype

    @functools.cached_property
    def values(self) -> Array:
        return np.frombuffer(self._log.data(), self._dtype)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "values"}

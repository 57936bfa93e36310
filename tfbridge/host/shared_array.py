"""Arrays that never change, held once by all the processes of a host that make the same."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Held
from tfbridge.host.shared_log import SharedLog

_MAX_PRIVATE = 1 << 17  # Sharing takes file descriptors, which are dearer than this many items.


def hold(name: str, size: int, chunks: Iterable[Array]) -> Held:
    """The array of `size` items that these chunks make. Equal ones of one `name` share memory."""
    return _Private(chunks) if size <= _MAX_PRIVATE else _Shared(name, chunks)


class _Private:
    def __init__(self, chunks: Iterable[Array]) -> None:
        self.values = np.concatenate(list(chunks))


class _Shared:
    def __init__(self, name: str, chunks: Iterable[Array]) -> None:
        self._log = SharedLog(name)
        for chunk in chunks:
            self._log.append(np.ascontiguousarray(chunk))
            self._dtype = chunk.dtype

    @functools.cached_property
    def values(self) -> Array:
        return np.frombuffer(self._log.data(), self._dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {name: own for name, own in vars(self).items() if name != "values"}

"""Immutable arrays, stored once for all the processes of a host that build the same array."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import DTypeLike

from tfbridge.arrays import Array, ImmutableArray
from tfbridge.host.shared_log import SharedLog
from tfbridge.host.shared_memory import KEY_BYTES, SharedFile

_MAX_PRIVATE = 1 << 17  # Sharing takes file descriptors, which cost more than this many items.
_SIZES = " sizes"  # The key of an array that is kept only so that later processes find it.


def make_shared_array(name: str, size: int, chunks: Iterable[Array]) -> ImmutableArray:
    """Join chunks into an array of `size` items. Large, equal arrays of one `name` share memory."""
    if size <= _MAX_PRIVATE:
        return _Private(chunks)
    shared = _Shared(name)
    for chunk in chunks:
        shared.append(chunk)
    return shared


def build_arrays_once(
    name: str,
    size: int,
    dtypes: Mapping[str, DTypeLike],
    build: Callable[[], Iterable[Mapping[str, Array]]],
) -> dict[str, ImmutableArray]:
    """Return flat arrays that one process of the host builds, and that the others then find.

    Args:
        name: decides their content entirely.
        size: about how many items they have. Each process builds small ones for itself.
        dtypes: that of each array, by its key.
        build: yields the next chunk of any of the arrays, by key.
    """
    if size <= _MAX_PRIVATE:
        parts = list(build())
        return {
            key: _Private([np.empty(0, dtype), *_chunks_of(parts, key, dtype)])
            for key, dtype in dtypes.items()
        }
    arrays = {key: _Shared(f"{name} {key}", dtype) for key, dtype in dtypes.items()}
    sizes = _Shared(f"{name} sizes", np.int64)  # Written last, so it shows that all are complete.
    lock_key = hashlib.sha256(f"building {name}".encode()).digest()
    with SharedFile.attach(lock_key, KEY_BYTES, KEY_BYTES).claimed(0):
        is_built = sizes.adopt(len(arrays))
        if not (is_built and all(map(_Shared.adopt, arrays.values(), sizes.values.tolist()))):
            arrays = {key: _Shared(f"{name} {key}", dtype) for key, dtype in dtypes.items()}
            for part in build():
                for key, chunk in part.items():
                    arrays[key].append(chunk.astype(dtypes[key], copy=False))
            if not is_built:
                sizes.append(np.array([len(array.values) for array in arrays.values()]))
    return {**arrays, _SIZES: sizes}


def _chunks_of(parts: Iterable[Mapping[str, Array]], key: str, dtype: DTypeLike) -> list[Array]:
    return [part[key].astype(dtype).ravel() for part in parts if key in part]


class _Private:
    """An array in this process's own memory."""

    def __init__(self, chunks: Iterable[Array]) -> None:
        self.values = np.concatenate(list(chunks))


class _Shared:
    """An array in shared memory."""

    def __init__(self, name: str, dtype: DTypeLike = np.uint8) -> None:
        self._log = SharedLog(name)
        self._dtype = np.dtype(dtype)

    def append(self, chunk: Array) -> None:
        """Add items, before `values` is first used."""
        self._dtype = chunk.dtype
        if chunk.size:
            self._log.append(np.ascontiguousarray(chunk))

    def adopt(self, size: int) -> bool:
        """Take over `size` items that another process has appended, if it has."""
        return self._log.adopt(size * self._dtype.itemsize)

    @functools.cached_property
    def values(self) -> Array:
        return np.frombuffer(self._log.data(), self._dtype)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "values"}

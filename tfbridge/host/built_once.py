"""Arrays that one process of a host builds, and that the others then find in shared memory."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tfbridge.arrays import Array, aligned_size
from tfbridge.host import shared_array
from tfbridge.host.shared_log import SharedLog
from tfbridge.host.shared_memory import KEY_BYTES, SharedFile

# Yields the next chunk of any of the arrays, by key.
Build = Callable[[], Iterable[Mapping[str, Array]]]

_COPIED_BYTES = 4 << 20


class BuiltOnce:
    """Flat, immutable arrays by key.

    Args:
        name: decides their content entirely.
        size: about how many items they have. Each process builds small ones for itself.
        dtypes: that of each array.
        build: is called unless another process has these arrays, or is just building them.
    """

    def __init__(self, name: str, size: int, dtypes: Mapping[str, DTypeLike], build: Build) -> None:
        self._dtypes = dtypes
        self._log: SharedLog | None = None
        if size <= shared_array.MAX_PRIVATE:
            self._arrays = _build_privately(dtypes, build)
            return
        # One log holds the size of each array in bytes, and then the arrays. A log for each would
        # take too many file descriptors, where a Mix has dozens of datasets.
        lock_key = hashlib.sha256(f"building {name}".encode()).digest()
        with SharedFile.attach(lock_key, KEY_BYTES, KEY_BYTES).claimed(0):
            self._log = _find_log(name, len(dtypes)) or _build_log(name, dtypes, build)

    def __getitem__(self, key: str) -> Array:
        return self._arrays[key]

    def __getstate__(self) -> dict[str, Any]:
        if self._log is None:
            return vars(self)
        return {"_dtypes": self._dtypes, "_log": self._log}

    @functools.cached_property
    def _arrays(self) -> dict[str, Array]:
        assert self._log is not None
        data = self._log.data()
        sizes = np.frombuffer(data, np.int64, len(self._dtypes))
        arrays = {}
        start = sizes.nbytes
        for (key, dtype), size in zip(self._dtypes.items(), sizes.tolist()):
            arrays[key] = np.frombuffer(data[start : start + size], np.dtype(dtype))
            start += aligned_size(size)
        return arrays


def _build_privately(dtypes: Mapping[str, DTypeLike], build: Build) -> dict[str, Array]:
    chunks = {key: [np.empty(0, dtype)] for key, dtype in dtypes.items()}
    for part in build():
        for key, chunk in part.items():
            chunks[key].append(chunk.astype(dtypes[key]).ravel())
    return {key: np.concatenate(arrays) for key, arrays in chunks.items()}


def _find_log(name: str, num_arrays: int) -> SharedLog | None:
    """Return the log of this name, if another process has written all of it."""
    log = SharedLog(name)
    if not log.adopt(num_arrays * np.dtype(np.int64).itemsize):
        return None
    sizes = np.frombuffer(log.data(), np.int64).tolist()
    return log if log.adopt(log.size + sum(map(aligned_size, sizes))) else None


def _build_log(name: str, dtypes: Mapping[str, DTypeLike], build: Build) -> SharedLog:
    """Write the log. The arrays grow side by side, so they go through temporary files."""
    with contextlib.ExitStack() as stack:
        files = {key: stack.enter_context(tempfile.TemporaryFile()) for key in dtypes}
        for part in build():
            for key, chunk in part.items():
                files[key].write(np.ascontiguousarray(chunk, dtypes[key]).ravel().data)
        sizes = [file.tell() for file in files.values()]
        log = SharedLog(name)
        log.append(np.array(sizes, np.int64))
        for file, size in zip(files.values(), sizes):
            file.truncate(aligned_size(size))
            file.seek(0)
            while data := file.read(_COPIED_BYTES):
                log.append(data)
            file.close()
    return log

"""Writing a new local file sequentially, as mounted buckets need."""

from __future__ import annotations

import errno
import os
import tempfile
import weakref
import zlib
from collections.abc import Iterable
from typing import Any

from tfbridge.storage.compression import WINDOW_BITS
from tfbridge.storage.descriptors import share_of_descriptors
from tfbridge.storage.mounts import copy_into_place, probe_abilities

_WRITERS_DIVISOR = 4  # All sinks together keep at most a quarter of the limit on open files.

_open_files: weakref.WeakSet[_OpenFile] = weakref.WeakSet()


class Sink:
    """A buffered, optionally compressing writer. `size` counts the bytes before compression.

    Thousands can be in use at once: past a share of the descriptors, they close between writes.
    """

    def __init__(self, path: str, compression: str | None = None, buffer: int = 1 << 20) -> None:
        self._buffer_bytes = buffer
        self._compressor = None
        if compression:
            self._compressor = zlib.compressobj(wbits=WINDOW_BITS[compression])
        self._pending = bytearray()
        self.size = 0
        self._file: _OpenFile | _ReopenedFile
        if len(_open_files) < share_of_descriptors(_WRITERS_DIVISOR):
            self._file = _OpenFile(path)
        else:
            self._file = _ReopenedFile(path)

    def write(self, data: Any) -> None:
        """Add the bytes of any buffer whose items are bytes."""
        self.size += len(data)
        if self._compressor:
            data = self._compressor.compress(data)
        if len(self._pending) + len(data) < self._buffer_bytes:
            self._pending.extend(data)
        else:
            self._file.append((self._pending, data))
            self._pending = bytearray()

    def close(self, is_durable: bool = True) -> None:
        """Write what is left. With `is_durable`, wait until it is on the disk."""
        pieces: list[bytes | bytearray] = [self._pending]
        if self._compressor:
            pieces.append(self._compressor.flush())
        self._pending = bytearray()
        self._compressor = None
        self._file.finish(pieces, is_durable)

    def abandon(self) -> None:
        """Release the file without finishing it. Removing it is left to the caller."""
        self._file.release()


class _OpenFile:
    """A file that stays open until it is finished."""

    def __init__(self, path: str, flags: int = os.O_CREAT | os.O_TRUNC) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_WRONLY | flags, 0o666)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False  # A writer may be closed by an exit handler.
        _open_files.add(self)

    def append(self, pieces: Iterable[bytes | bytearray], is_durable: bool = False) -> None:
        try:
            for piece in pieces:
                if len(piece) == 0:
                    continue
                rest = memoryview(piece).cast("B")
                while rest:
                    count = os.write(self._descriptor, rest)
                    rest = rest[count:]
            if is_durable:
                _sync(self._descriptor)
        except OSError as error:  # Add the path, which the error of a full disk lacks.
            raise OSError(error.errno, error.strerror, self._path) from None

    def finish(self, pieces: Iterable[bytes | bytearray], is_durable: bool) -> None:
        try:
            self.append(pieces, is_durable)
        finally:
            self.release()

    def release(self) -> None:
        _open_files.discard(self)
        self._descriptor = -1
        self._close()


class _ReopenedFile:
    """A file that is opened for each write.

    If its directory allows no appending, it grows in TMPDIR and is copied when it is finished.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        if probe_abilities(os.path.dirname(path)).can_append:
            self._write_path = path
            _OpenFile(path).release()
        else:
            descriptor, self._write_path = tempfile.mkstemp(prefix="tfbridge-")
            os.close(descriptor)
        self.release = weakref.finalize(
            self, _remove_if_temporary, self._write_path, path, os.getpid()
        )

    def append(self, pieces: Iterable[bytes | bytearray], is_durable: bool = False) -> None:
        # Without O_CREAT, which would start afresh if somebody had removed the file.
        _OpenFile(self._write_path, os.O_APPEND).finish(pieces, is_durable)

    def finish(self, pieces: Iterable[bytes | bytearray], is_durable: bool) -> None:
        if self._write_path == self._path:
            self.append(pieces, is_durable)
        else:
            self.append(pieces)
            copy_into_place(self._write_path, self._path)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # A mount that uploads on closing.
            raise


def _remove_if_temporary(write_path: str, path: str, owner_pid: int) -> None:
    if write_path != path and os.getpid() == owner_pid and os.path.exists(write_path):
        os.unlink(write_path)

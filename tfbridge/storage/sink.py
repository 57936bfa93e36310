"""Writing a new local file from start to end, as mounted buckets need."""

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
from tfbridge.storage.mounts import abilities, copy_into_place

_open: weakref.WeakSet[_OpenFile] = weakref.WeakSet()


class Sink:
    """A buffered, optionally compressing writer. `size` counts the bytes before compression.

    Thousands can be in use at once: those past a share of the descriptors stay closed.
    """

    def __init__(self, path: str, compression: str | None = None, buffer: int = 1 << 20) -> None:
        self._limit = buffer
        self._compressor = zlib.compressobj(wbits=WINDOW_BITS[compression]) if compression else None
        self._pending = bytearray()
        self.size = 0
        may_stay_open = len(_open) < share_of_descriptors(4)
        self._file = _OpenFile(path) if may_stay_open else _ClosedFile(path)

    def write(self, data: Any) -> None:
        self.size += len(data)
        if self._compressor:
            data = self._compressor.compress(data)
        if len(self._pending) + len(data) < self._limit:
            self._pending.extend(data)
        else:
            self._file.append((self._pending, data))
            self._pending = bytearray()

    def close(self, is_durable: bool = True) -> None:
        """Write what is left. With `is_durable`, wait until it is on the disk."""
        rest = self._pending, self._compressor.flush() if self._compressor else b""
        self._pending, self._compressor = bytearray(), None
        self._file.finish(rest, is_durable)

    def abandon(self) -> None:
        """Let go of the file, whatever is in it. Removing it is left to the caller."""
        self._file.release()


class _OpenFile:
    """A file that is opened once."""

    def __init__(self, path: str, flags: int = os.O_CREAT | os.O_TRUNC) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_WRONLY | flags, 0o666)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False  # A writer may be closed by an exit handler.
        _open.add(self)

    def append(self, pieces: Iterable[Any], is_synced: bool = False) -> None:
        try:
            for piece in pieces:
                rest = memoryview(piece).cast("B") if len(piece) else b""
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
            if is_synced:
                _sync(self._descriptor)
        except OSError as error:  # A full disk does not say where it is.
            raise OSError(error.errno, error.strerror, self._path) from None

    def finish(self, pieces: Iterable[Any], is_durable: bool) -> None:
        try:
            self.append(pieces, is_durable)
        finally:
            self.release()

    def release(self) -> None:
        _open.discard(self)
        self._descriptor = -1
        self._close()


class _ClosedFile:
    """A file that is opened for each write. Where that will not do, it grows in TMPDIR first."""

    def __init__(self, path: str) -> None:
        self._path = self._growing = path
        if abilities(os.path.dirname(path)).can_append:
            _OpenFile(path).release()
        else:
            descriptor, self._growing = tempfile.mkstemp(prefix="tfbridge-")
            os.close(descriptor)
        self.release = weakref.finalize(self, _remove_spool, self._growing, path, os.getpid())

    def append(self, pieces: Iterable[Any], is_synced: bool = False) -> None:
        # Without O_CREAT, which would start afresh if somebody had removed the file.
        _OpenFile(self._growing, os.O_APPEND).finish(pieces, is_synced)

    def finish(self, pieces: Iterable[Any], is_durable: bool) -> None:
        self.append(pieces, is_durable and self._growing == self._path)
        if self._growing != self._path:
            copy_into_place(self._growing, self._path)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # A mount that uploads on closing.
            raise


def _remove_spool(spool: str, path: str, owner: int) -> None:
    if spool != path and os.getpid() == owner and os.path.exists(spool):
        os.unlink(spool)

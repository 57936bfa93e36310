"""Files on local and mounted file systems."""

from __future__ import annotations

import glob
import io
import os
import pathlib
import stat
from typing import Any, BinaryIO

from tfbridge.errors import ArgumentError, CorruptRecordError
from tfbridge.storage.location import BUFFER_BYTES, CHUNK_BYTES, Glimpse, Location
from tfbridge.storage.mounts import Replacement

# Sidecars and saved states rest on these numbers: never change them.
_NUM_SAMPLES, _SAMPLE_BYTES = 7, 1024
ADVICE_BYTES = 128 << 10  # Linux ignores what one piece of advice asks beyond its read-ahead.


class LocalPath(Location):
    """A local `Location`. Its version is its modification time, in nanoseconds."""

    is_remote = False
    touched = 0  # When its status last changed, which unlike the version cannot be set.

    def __truediv__(self, name: str) -> Location:
        return LocalPath(os.path.join(self, name))

    @property
    def parent(self) -> Location:
        return LocalPath(os.path.dirname(self))

    @property
    def is_pattern(self) -> bool:
        return glob.has_magic(self) and not os.path.exists(self)

    @property
    def reported(self) -> str:
        return str(self)

    def absolute(self) -> Location:
        return self if os.path.isabs(self) else LocalPath(os.getcwd()) / self

    def is_dir(self) -> bool:
        return os.path.isdir(self)

    def found(self) -> Location | None:
        return self if os.path.exists(self) and not self.is_dir() else None

    def pinned(self) -> Location:
        status, path = os.stat(self), LocalPath(self)
        if not stat.S_ISREG(status.st_mode):
            raise ArgumentError(
                f"{self} is not a regular file, so it cannot be indexed; use read_records()"
            )
        path.size, path.version, path.touched = (
            status.st_size,
            status.st_mtime_ns,
            status.st_ctime_ns,
        )
        return path

    def matches(self) -> dict[Location, bool]:
        return {LocalPath(own): os.path.isdir(own) for own in glob.glob(self, recursive=True)}

    def glob(self, pattern: str) -> dict[Location, bool]:
        return (LocalPath(glob.escape(self)) / pattern).matches()

    def entries(self) -> dict[Location, bool]:
        with os.scandir(self) as listing:  # A glob would take an unreadable one for empty.
            return {LocalPath(own.path): own.is_dir() for own in listing if own.name[0] != "."}

    def read_bytes(self) -> bytes:
        with open(self, "rb", buffering=0) as file:
            return file.readall()

    def write_bytes(self, data: bytes) -> None:
        replacement = Replacement(self)
        try:
            pathlib.Path(replacement.temporary).write_bytes(data)
            replacement.publish()
        finally:
            replacement.clear()

    def open(self, chunk_bytes: int = CHUNK_BYTES) -> BinaryIO:
        raw = io.FileIO(str(self)) if self.version is None else _CheckedFile(self)
        return io.BufferedReader(raw, min(chunk_bytes, BUFFER_BYTES))

    def read_into(self, offset: int, into: memoryview) -> None:
        with _CheckedFile(self) as file:
            read_exactly(self, file.fileno(), offset, into)
            self.check(file.fileno())

    def glimpse(self, head_bytes: int, tail_bytes: int) -> Glimpse:
        descriptor = self.descriptor()  # Unchecked: a change would fail every later read.
        try:
            tail = head = os.pread(descriptor, head_bytes, 0)
            if self.size > head_bytes:
                tail = os.pread(descriptor, tail_bytes, max(self.size - tail_bytes, 0))
            middle = _samples(descriptor, self.size, tail_bytes)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self)) from None
        finally:
            os.close(descriptor)
        return Glimpse(head, self.version, tail[-tail_bytes:], middle)

    def descriptor(self) -> int:
        try:
            return os.open(self, os.O_RDONLY)
        except FileNotFoundError:
            raise self.changed(None) from None

    def check(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if status.st_nlink == 0:  # It was removed or replaced, or the file system keeps no count.
            if not os.path.exists(self):
                raise self.changed(None)
            status = os.stat(self)
        if (status.st_size, status.st_mtime_ns) != (self.size, self.version):
            raise self.changed(status.st_size)

    def advise(self, offset: int, size: int) -> None:
        with _CheckedFile(self) as file:
            will_need(file.fileno(), offset, size)


class _CheckedFile(io.FileIO):
    """An open file that is compared with its pinned version after each read."""

    def __init__(self, path: LocalPath) -> None:
        super().__init__(path.descriptor())
        self._path = path

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        self._path.check(self.fileno())
        return count


def _samples(descriptor: int, size: int, end_bytes: int) -> bytes:
    """Read evenly spaced samples from between the ends of a file, or all of that if it is small."""
    between = size - 2 * end_bytes
    if between <= _NUM_SAMPLES * _SAMPLE_BYTES:
        return os.pread(descriptor, between, end_bytes) if between > 0 else b""
    places = (size * number // (_NUM_SAMPLES + 1) for number in range(1, _NUM_SAMPLES + 1))
    starts = (place - place % _SAMPLE_BYTES for place in places)  # Each is within one page.
    return b"".join(os.pread(descriptor, _SAMPLE_BYTES, start) for start in starts)


def will_need(descriptor: int, offset: int, size: int) -> None:
    """Have the system start to read these bytes into the page cache, where it takes such advice."""
    for at in range(0, size if hasattr(os, "posix_fadvise") else 0, ADVICE_BYTES):
        own = min(size - at, ADVICE_BYTES)
        os.posix_fadvise(descriptor, offset + at, own, os.POSIX_FADV_WILLNEED)


def read_exactly(path: str, descriptor: int, offset: int, into: memoryview) -> None:
    """Fill `into` from a descriptor, whose position stays as it is. Errors name `path`."""
    while into:
        try:
            count = os.preadv(descriptor, [into], offset)
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror} at byte offset {offset}", path) from None
        if count == 0:
            raise CorruptRecordError(
                f"{path} has changed since the dataset was created: it now ends before byte "
                f"offset {offset}. Restore the file, and create the dataset again."
            )
        into, offset = into[count:], offset + count

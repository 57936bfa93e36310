"""Files on local and mounted file systems.

A pinned path carries the size and modification time that its file had. Reads through it raise if
those have changed.
"""

from __future__ import annotations

import glob
import io
import os
import pathlib
import stat
from typing import Any, BinaryIO

from tfbridge.errors import ArgumentError, CorruptRecordError
from tfbridge.storage.location import BUFFER_BYTES, CHUNK_BYTES, FileSamples, Location
from tfbridge.storage.mounts import Replacement

# Stored indexes and saved states depend on these two numbers: never change them.
_NUM_SAMPLES = 7
_SAMPLE_BYTES = 1024

ADVICE_BYTES = 128 << 10  # Linux ignores what one posix_fadvise call asks beyond its read-ahead.


class LocalPath(Location):
    """A local `Location`. Its version is its modification time, in nanoseconds."""

    is_remote = False
    touched = 0  # Its ctime in nanoseconds, which unlike the modification time cannot be set.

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
        if os.path.isabs(self):
            return self
        return LocalPath(os.getcwd()) / self

    def is_dir(self) -> bool:
        return os.path.isdir(self)

    def found(self) -> Location | None:
        if os.path.exists(self) and not self.is_dir():
            return self
        return None

    def pinned(self) -> Location:
        status = os.stat(self)
        if not stat.S_ISREG(status.st_mode):
            raise ArgumentError(
                f"{self} is not a regular file, so it cannot be indexed; use read_records()"
            )
        path = LocalPath(self)
        path.size = status.st_size
        path.version = status.st_mtime_ns
        path.touched = status.st_ctime_ns
        return path

    def matches(self) -> dict[Location, bool]:
        return {LocalPath(path): os.path.isdir(path) for path in glob.glob(self, recursive=True)}

    def glob(self, pattern: str) -> dict[Location, bool]:
        return (LocalPath(glob.escape(self)) / pattern).matches()

    def entries(self) -> dict[Location, bool]:
        with os.scandir(self) as entries:  # A glob would take an unreadable directory for empty.
            return {
                LocalPath(entry.path): entry.is_dir() for entry in entries if entry.name[0] != "."
            }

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
        is_pinned = self.version is not None
        raw = _CheckedFile(self) if is_pinned else io.FileIO(str(self))
        return io.BufferedReader(raw, min(chunk_bytes, BUFFER_BYTES))

    def read_into(self, offset: int, into: memoryview) -> None:
        with _CheckedFile(self) as file:
            read_exactly(self, file.fileno(), offset, into)
            self.check(file.fileno())

    def read_samples(self, head_bytes: int, tail_bytes: int) -> FileSamples:
        descriptor = self.descriptor()  # Unchecked: a change would fail every later read.
        try:
            head = os.pread(descriptor, head_bytes, 0)
            tail = head
            if self.size > head_bytes:
                tail = os.pread(descriptor, tail_bytes, max(self.size - tail_bytes, 0))
            middle = _read_middle_samples(descriptor, self.size, tail_bytes)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self)) from None
        finally:
            os.close(descriptor)
        return FileSamples(head, self.version, tail[-tail_bytes:], middle)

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
        if status.st_size != self.size or status.st_mtime_ns != self.version:
            raise self.changed(status.st_size)

    def advise(self, offset: int, size: int) -> None:
        with _CheckedFile(self) as file:
            advise_readahead(file.fileno(), offset, size)


class _CheckedFile(io.FileIO):
    """An open file that is compared with its pinned version after each read."""

    def __init__(self, path: LocalPath) -> None:
        super().__init__(path.descriptor())
        self._path = path

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        self._path.check(self.fileno())
        return count


def _read_middle_samples(descriptor: int, size: int, end_bytes: int) -> bytes:
    """Read evenly spaced samples from the middle of a file, or all of the middle if it is small.

    The middle is what lies between the first and the last `end_bytes`.
    """
    middle_bytes = size - 2 * end_bytes
    if middle_bytes <= 0:
        return b""
    if middle_bytes <= _NUM_SAMPLES * _SAMPLE_BYTES:
        return os.pread(descriptor, middle_bytes, end_bytes)
    samples = []
    for number in range(1, _NUM_SAMPLES + 1):
        offset = size * number // (_NUM_SAMPLES + 1)
        offset -= offset % _SAMPLE_BYTES  # So that the sample is within one page.
        samples.append(os.pread(descriptor, _SAMPLE_BYTES, offset))
    return b"".join(samples)


def advise_readahead(descriptor: int, offset: int, size: int) -> None:
    """Ask the system to start reading these bytes into the page cache, if it takes such advice."""
    if not hasattr(os, "posix_fadvise"):
        return
    for start in range(0, size, ADVICE_BYTES):
        length = min(size - start, ADVICE_BYTES)
        os.posix_fadvise(descriptor, offset + start, length, os.POSIX_FADV_WILLNEED)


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
        into = into[count:]
        offset += count

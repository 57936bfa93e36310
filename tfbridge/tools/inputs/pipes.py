"""Finding and opening the tools' inputs: files, URLs, standard input and named pipes.

An input is passed around as its name, which messages show. Subclasses of `str` carry what else is
needed to open it. A pipe keeps its start, so that its format can be detected before it is read.
"""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

from tfbridge.errors import ArgumentError, InputError
from tfbridge.storage.discovery import Paths, find_sources, locate, locate_all, open_file
from tfbridge.storage.location import Location

_STANDARD_INPUT = "standard input"
_KEPT_BYTES = 16 << 20  # Detecting a file's format reads less than half of this.
_COPY_BYTES = 1 << 20


class Pipe(str):
    """The name of an input that can be read only once.

    It can be opened again and again, until more than `_KEPT_BYTES` have been read from it.
    """

    _file: IO[bytes] | None = None
    _kept_start: bytearray
    _bytes_read: int

    def open(self, is_seekable: bool = True) -> IO[bytes]:
        """Return a file that reads from the start, and can go back while that start is kept.

        It cannot seek to its end, so pass `is_seekable=False` for a reader that would try.
        """
        if self._file is None:
            if self == _STANDARD_INPUT:
                self._file = sys.stdin.buffer
            else:
                self._file = open_file(self)
            self._kept_start = bytearray()
            self._bytes_read = 0
        return io.BufferedReader(_PipeReader(self, is_seekable))

    def read_at(self, position: int, size: int) -> bytes:
        """Return up to `size` bytes, from the start that is kept or from where the pipe is."""
        if position < len(self._kept_start):
            return bytes(self._kept_start[position : position + size])
        if position != self._bytes_read or self._file is None:
            raise InputError(f"{self} would have to be read twice. Save it as a file first.")
        data = self._file.read(size)
        self._bytes_read += len(data)
        if self._bytes_read <= _KEPT_BYTES:
            self._kept_start += data
        else:
            self._kept_start.clear()
        return data


class _PipeReader(io.RawIOBase):
    """A raw file with its own position in a `Pipe`."""

    def __init__(self, pipe: Pipe, is_seekable: bool) -> None:
        self._pipe = pipe
        self._position = 0
        self._is_seekable = is_seekable

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._is_seekable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = (0, self._position)  # For SEEK_SET and SEEK_CUR. The end is not known.
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)
        data = self._pipe.read_at(self._position, len(target))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


class _CopiedInput(str):
    """The name of an input that is read from a local copy."""

    copy_path: str


def locate_input(name: str) -> Location:
    """Return where an input is read from. It must not be a `Pipe`."""
    if isinstance(name, _CopiedInput):
        return locate(name.copy_path)
    return locate(name)


def open_input(name: str) -> IO[bytes]:
    """Open a local file, a URL or a `Pipe` for reading."""
    if isinstance(name, Pipe):
        return name.open()
    return locate_input(name).open()


@contextlib.contextmanager
def as_file(name: str, must_be_local: bool = False) -> Iterator[str]:
    """Provide an input that can be read in any order, from a temporary copy if it needs one."""
    needs_copy = isinstance(name, Pipe) or (must_be_local and locate(name).is_remote)
    if not needs_copy:
        yield name
        return
    with tempfile.NamedTemporaryFile(prefix="tfbridge-") as file:
        with open_input(name) as source:
            shutil.copyfileobj(source, file, _COPY_BYTES)
        file.flush()
        copied = _CopiedInput(name)
        copied.copy_path = file.name
        yield copied


def require_one_standard_input(names: Sequence[str]) -> None:
    """Raise if "-" is among the names more than once."""
    if names.count("-") > 1:
        raise ArgumentError('standard input can be read once only: give "-" once')


def find_inputs(inputs: Paths, with_markers: bool = False) -> list[str]:
    """Return the files that some paths name, with a `Pipe` for "-" and for each named pipe.

    `with_markers` is passed to `find_sources`, which expands directories and globs.
    """
    names = locate_all(inputs)
    require_one_standard_input(names)
    found: list[str] = []
    for name in names:
        if name == "-":
            found.append(Pipe(_STANDARD_INPUT))
            continue
        for path in find_sources(name, with_markers):
            if path.is_remote or os.path.isfile(path):
                found.append(path)
            else:
                found.append(Pipe(path))
    return found

"""Standard input and named pipes, as inputs whose start can be read more than once."""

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
from tfbridge.storage.discovery import Paths, find_sources, listed, locate, open_file
from tfbridge.storage.location import Location

_STANDARD_INPUT = "standard input"
_KEPT_BYTES = 16 << 20  # Telling a file's format reads less than half of this.


class Pipe(str):
    """The name of an input that cannot be read again, which keeps its start so that it can."""

    _file: IO[bytes] | None = None
    _start: bytearray
    _taken: int

    def open(self, is_seekable: bool = True) -> IO[bytes]:
        """A file that reads from the start, and can go back until it has passed what is kept.

        It cannot find its end, so it must not be `is_seekable` for a reader that would try.
        """
        if self._file is None:
            self._file = sys.stdin.buffer if self == _STANDARD_INPUT else open_file(self)
            self._start, self._taken = bytearray(), 0
        return io.BufferedReader(_Reader(self, is_seekable))

    def read_at(self, position: int, size: int) -> bytes:
        """Return up to `size` bytes, from the start that is kept or from where the pipe is."""
        if position < len(self._start):
            return bytes(self._start[position : position + size])
        if position != self._taken or self._file is None:
            raise InputError(f"{self} would have to be read twice. Save it as a file first.")
        data = self._file.read(size)
        self._taken += len(data)
        if self._taken <= _KEPT_BYTES:
            self._start += data
        else:
            self._start.clear()
        return data


class _Reader(io.RawIOBase):
    def __init__(self, pipe: Pipe, is_seekable: bool) -> None:
        self._pipe, self._position = pipe, 0
        self._is_seekable = is_seekable

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._is_seekable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._pipe.read_at(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Copy(str):
    """The name of an input, which is read from the local file at `path`."""

    path: str


def stored_at(name: str) -> Location:
    """Where an input that is no `Pipe` is read from."""
    return locate(name.path if isinstance(name, _Copy) else name)


def open_input(name: str) -> IO[bytes]:
    """Open a local file, a URL or a `Pipe` for reading."""
    return (name if isinstance(name, Pipe) else stored_at(name)).open()


@contextlib.contextmanager
def as_file(name: str, must_be_local: bool = False) -> Iterator[str]:
    """Give an input that can be read in any order, from a temporary copy if it needs one."""
    if not (isinstance(name, Pipe) or (must_be_local and locate(name).is_remote)):
        yield name
        return
    with tempfile.NamedTemporaryFile(prefix="tfbridge-") as file:
        with open_input(name) as source:
            shutil.copyfileobj(source, file, 1 << 20)
        file.flush()
        copy = _Copy(name)
        copy.path = file.name
        yield copy


def require_one_standard_input(names: Sequence[str]) -> None:
    """Raise if "-" is among the names more than once."""
    if names.count("-") > 1:
        raise ArgumentError('standard input can be read once only: give "-" once')


def find_inputs(inputs: Paths, with_markers: bool = False) -> list[str]:
    """The files of `find_sources`, with a `Pipe` for "-" and for each named pipe."""
    names, found = listed(inputs), list[str]()
    require_one_standard_input(names)
    for name in names:
        if name == "-":
            found.append(Pipe(_STANDARD_INPUT))
        else:
            files = find_sources(name, with_markers)
            found += [own if own.is_remote or os.path.isfile(own) else Pipe(own) for own in files]
    return found

"""Locks on files and directories, which exclude other threads as well as other processes."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator

_POLL_SECONDS = 0.02
# Each race that is lost is another's whole turn, so this many mean that inode numbers are unstable.
_RACES = 100


def open_file(path: str | os.PathLike[str]) -> int:
    """A descriptor by which a file can be locked. The file is made if it is missing."""
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)


def open_directory(path: str) -> int:
    """The same for a directory."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path)
    return os.open(path, os.O_RDONLY)


@contextlib.contextmanager
def locked(descriptor: int, waits: bool = True) -> Iterator[int]:
    """A block that holds the lock of an open file, and closes it at the end."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A fork may hold a copy of the descriptor.
    finally:
        os.close(descriptor)


def claim(path: str, opened: Callable[[str], int], patience: float = 0) -> contextlib.ExitStack:
    """The lock of a path that its holder may remove, held until the result is closed.

    Raises BlockingIOError if another keeps it for `patience` seconds, and any other OSError where
    there are no locks.
    """
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return _claim_now(path, opened)
        time.sleep(_POLL_SECONDS)
    return _claim_now(path, opened)


def _claim_now(path: str, opened: Callable[[str], int]) -> contextlib.ExitStack:
    for _ in range(_RACES):
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as held:
            descriptor = held.enter_context(locked(opened(path), waits=False))
            # What the last holder removed after we opened it can be locked, but excludes nobody.
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return held.pop_all()
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK), path)

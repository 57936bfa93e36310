"""Locks on files and directories, which exclude other threads as well as other processes."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator

_POLL_SECONDS = 0.02
# To lose a race, another process must take the lock and finish with it. So this many lost races
# mean that the file system's inode numbers are unstable.
_MAX_LOST_RACES = 100


def open_file(path: str | os.PathLike[str]) -> int:
    """Return a descriptor by which a file can be locked. Create the file if it is missing."""
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)


def open_directory(path: str) -> int:
    """Return a descriptor by which a directory can be locked. Create it if it is missing."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path)
    return os.open(path, os.O_RDONLY)


@contextlib.contextmanager
def locked(descriptor: int, blocking: bool = True) -> Iterator[int]:
    """Hold the lock of an open file for a block, and close the file at the end."""
    operation = fcntl.LOCK_EX
    if not blocking:
        operation |= fcntl.LOCK_NB
    try:
        fcntl.flock(descriptor, operation)
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A fork may hold a copy of the descriptor.
    finally:
        os.close(descriptor)


def acquire(path: str, open_path: Callable[[str], int], timeout: float = 0) -> contextlib.ExitStack:
    """Lock a path that the lock's holder may remove. The lock is held until the result is closed.

    `open_path` is a function such as `open_file`. Raises BlockingIOError if another holder keeps
    the lock for `timeout` seconds, and any other OSError where the file system has no locks.
    """
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return _lock_without_waiting(path, open_path)
        time.sleep(_POLL_SECONDS)
    return _lock_without_waiting(path, open_path)


def _lock_without_waiting(path: str, open_path: Callable[[str], int]) -> contextlib.ExitStack:
    for _ in range(_MAX_LOST_RACES):
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
            descriptor = stack.enter_context(locked(open_path(path), blocking=False))
            # What the last holder removed after we opened it can be locked, but excludes nobody.
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return stack.pop_all()
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK), path)

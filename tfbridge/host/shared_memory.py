"""Memory that unrelated processes of one user find by a key, and that ends with the last of them.

A named file in /dev/shm would outlive a killed job, and Docker gives that directory 64 MB. So the
memory has no name: each holder leaves an empty marker that says where in /proc to find it.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import socket
import stat
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

Shared = TypeVar("Shared", bound="SharedMemory")

KEY_BYTES = 32  # The memory starts with its key.
_POLL_SECONDS = 0.005

# File locks are held by a process, so it needs one object for each file, and a lock for threads.
_attached: weakref.WeakValueDictionary[bytes, SharedMemory] = weakref.WeakValueDictionary()
_thread_lock = threading.RLock()


def _renew_thread_lock() -> None:
    global _thread_lock
    _thread_lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_thread_lock)


class SharedMemory:
    """One process's hold on the memory of a key, which is mapped as `data`."""

    def __init__(self, key: bytes, size: int, reserved: int) -> None:
        self._recipe = key, size, reserved
        with _markers() as directory:
            found = None if directory is None else _find(directory, key)
            self._descriptor = self._create(key, size, reserved) if found is None else found
            marker = None
            if directory is not None:
                inode = os.fstat(self._descriptor).st_ino
                marker = directory / f"{key.hex()}.{os.getpid()}.{self._descriptor}.{inode}"
                marker.touch()
        self.can_be_found = marker is not None and os.path.isdir("/proc/self/fd")
        weakref.finalize(self, _release, self._descriptor, marker, os.getpid())
        self.data = memoryview(mmap.mmap(self._descriptor, size))

    @classmethod
    def attach(cls: type[Shared], key: bytes, size: int, reserved: int) -> Shared:
        """The memory of this key, which is made, and zero, if no process holds it.

        Its first `reserved` bytes exist; `write` any others before reading.
        """
        with _thread_lock:
            memory: Any = _attached.get(key) or cls(key, size, reserved)
            _attached[key] = memory
            return memory  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[object, ...]:
        return self.attach, self._recipe

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A block that excludes other threads and processes. A killed holder's lock is released."""
        with _thread_lock:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def read(self, offset: int, size: int) -> bytes:
        """Bytes that were written, which may lie beyond the mapped `data`."""
        return os.pread(self._descriptor, size, offset)

    def mapped(self, size: int) -> memoryview:
        """The first `size` bytes, read-only. They must exist, and may lie beyond `data`."""
        return memoryview(mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ))

    def write(self, offset: int, content: Any) -> None:
        """Store bytes. Where memory runs out this raises, while `data` would give a bus error."""
        _write(self._descriptor, offset, content)

    def _create(self, key: bytes, size: int, reserved: int) -> int:
        descriptor = self._new_file()
        try:
            os.ftruncate(descriptor, size)
            _write(descriptor, 0, key.ljust(reserved, b"\0"))
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def _new_file(self) -> int:
        if hasattr(os, "memfd_create"):
            return os.memfd_create("tfbridge-cache")
        return _nameless("/dev/shm" if os.path.isdir("/dev/shm") else None)


class SharedFile(SharedMemory):
    """The same in the temporary directory, for what may not fit in memory."""

    @property
    def descriptor(self) -> int:
        return self._descriptor

    @contextlib.contextmanager
    def claimed(self, offset: int) -> Iterator[None]:
        """A block that no other process is in for the same `offset`. It excludes no thread."""
        while True:
            # Not a waiting lock, which takes the threads of two processes for a deadlock.
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
                break
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, offset)

    def _new_file(self) -> int:
        return _nameless(None)


def _nameless(directory: str | None) -> int:
    with tempfile.TemporaryFile(dir=directory, prefix="tfbridge-") as file:
        return os.dup(file.fileno())


def _write(descriptor: int, offset: int, content: Any) -> None:
    rest = memoryview(content)
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[count:], offset + count


def _find(directory: Path, key: bytes) -> int | None:
    """A descriptor of this key's memory, or None. It clears the markers of killed processes."""
    for marker in directory.glob("*.*.*.*"):
        name, pid, number, inode = marker.name.split(".")
        link = f"/proc/{pid}/fd/{number}"
        with contextlib.suppress(OSError):
            if os.stat(link).st_ino == int(inode):
                if name != key.hex():
                    continue
                with open(link, "r+b", buffering=0) as file:
                    if file.read(KEY_BYTES) == key:
                        return os.dup(file.fileno())
        marker.unlink(missing_ok=True)
    return None


@contextlib.contextmanager
def _markers() -> Iterator[Path | None]:
    directory = Path(tempfile.gettempdir(), f"tfbridge-{os.getuid()}-{socket.gethostname()}")
    with contextlib.ExitStack() as held:
        try:
            directory.mkdir(0o700, exist_ok=True)
            status = directory.lstat()
            if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
                raise PermissionError(f"{directory} is not this user's")
            fcntl.lockf(held.enter_context(open(directory / "lock", "ab")), fcntl.LOCK_EX)
        except OSError as error:
            warnings.warn(
                f"each rank will keep a cache of its own ({error}). Point TMPDIR at a local "
                "directory that the ranks share.",
                stacklevel=1,
            )
            yield None
        else:
            yield directory


def _release(descriptor: int, marker: Path | None, owner: int) -> None:
    if marker is not None and os.getpid() == owner:
        marker.unlink(missing_ok=True)
    os.close(descriptor)

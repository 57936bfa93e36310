"""Memory that unrelated processes of one user find by a key, and that ends with the last of them.

A named file in /dev/shm would outlive a killed job, and Docker gives that directory 64 MB. So the
memory is an anonymous file. Each process that has it open leaves a marker: an empty file named
KEY.PID.DESCRIPTOR.INODE, from which the others can open it through /proc.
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
from typing import Any, TypeVar, cast

Self = TypeVar("Self", bound="SharedMemory")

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
    """One process's handle on the memory of a key, which is mapped as `data`. Use `attach`."""

    def __init__(self, key: bytes, size: int, reserved: int) -> None:
        self._recipe = (key, size, reserved)  # The arguments of `attach`.
        with _lock_marker_directory() as directory:
            descriptor = None
            if directory is not None:
                descriptor = _open_existing(directory, key)
            if descriptor is None:
                descriptor = self._create(key, size, reserved)
            self._descriptor = descriptor
            marker = None
            if directory is not None:
                marker = _leave_marker(directory, key, descriptor)
        self.can_be_found = marker is not None and os.path.isdir("/proc/self/fd")
        weakref.finalize(self, _release, descriptor, marker, os.getpid())
        self.data = memoryview(mmap.mmap(descriptor, size))

    @classmethod
    def attach(cls: type[Self], key: bytes, size: int, reserved: int) -> Self:
        """Return the memory of this key. If no process has it, create it, filled with zeros.

        Only its first `reserved` bytes are allocated. `write` any others before reading them.
        """
        with _thread_lock:
            memory = _attached.get(key)
            if memory is None:
                memory = cls(key, size, reserved)
            _attached[key] = memory
            return cast(Self, memory)

    def __reduce__(self) -> tuple[object, ...]:
        return self.attach, self._recipe

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Exclude other threads and processes for a block. A killed holder's lock is released."""
        with _thread_lock:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def read(self, offset: int, size: int) -> bytes:
        """Read bytes that were written. They may lie beyond the mapped `data`."""
        return os.pread(self._descriptor, size, offset)

    def mapped(self, size: int) -> memoryview:
        """Map the first `size` bytes, read-only. They must exist, and may lie beyond `data`."""
        return memoryview(mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ))

    def write(self, offset: int, content: Any) -> None:
        """Store any buffer. Where memory runs out this raises, while `data` gives a bus error."""
        _write_all(self._descriptor, offset, memoryview(content))

    def _create(self, key: bytes, size: int, reserved: int) -> int:
        """Create the memory, and return its descriptor."""
        descriptor = self._new_file()
        try:
            os.ftruncate(descriptor, size)
            _write_all(descriptor, 0, memoryview(key.ljust(reserved, b"\0")))
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def _new_file(self) -> int:
        if hasattr(os, "memfd_create"):
            return os.memfd_create("tfbridge-cache")
        if os.path.isdir("/dev/shm"):
            return _create_anonymous_file("/dev/shm")
        return _create_anonymous_file()


class SharedFile(SharedMemory):
    """A `SharedMemory` that is kept in the temporary directory, for what may not fit in memory."""

    @property
    def descriptor(self) -> int:
        return self._descriptor

    @contextlib.contextmanager
    def claimed(self, offset: int) -> Iterator[None]:
        """Lock the byte at `offset` for a block. That excludes other processes, but no thread."""
        while True:
            # Poll, because a blocking lock takes the threads of two processes for a deadlock.
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
                break
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, offset)

    def _new_file(self) -> int:
        return _create_anonymous_file()


def _create_anonymous_file(directory: str | None = None) -> int:
    """Return the descriptor of a new file without a name, by default in the temporary directory."""
    with tempfile.TemporaryFile(dir=directory, prefix="tfbridge-") as file:
        return os.dup(file.fileno())


def _write_all(descriptor: int, offset: int, data: memoryview) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data = data[count:]
        offset += count


def _leave_marker(directory: Path, key: bytes, descriptor: int) -> Path:
    inode = os.fstat(descriptor).st_ino
    marker = directory / f"{key.hex()}.{os.getpid()}.{descriptor}.{inode}"
    marker.touch()
    return marker


def _open_existing(directory: Path, key: bytes) -> int | None:
    """Return a descriptor of this key's memory, or None. Remove the markers of killed processes."""
    for marker in directory.glob("*.*.*.*"):
        hex_key, pid, descriptor, inode = marker.name.split(".")
        link = f"/proc/{pid}/fd/{descriptor}"
        with contextlib.suppress(OSError):
            if os.stat(link).st_ino == int(inode):
                if hex_key != key.hex():
                    continue  # The marker is valid, but for other memory.
                with open(link, "r+b", buffering=0) as file:
                    if file.read(KEY_BYTES) == key:
                        return os.dup(file.fileno())
        marker.unlink(missing_ok=True)
    return None


@contextlib.contextmanager
def _lock_marker_directory() -> Iterator[Path | None]:
    """Lock and yield the directory of this user's markers. If that fails, warn and yield None."""
    directory = Path(tempfile.gettempdir(), f"tfbridge-{os.getuid()}-{socket.gethostname()}")
    with contextlib.ExitStack() as stack:
        try:
            directory.mkdir(0o700, exist_ok=True)
            status = directory.lstat()
            if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
                raise PermissionError(f"{directory} is not this user's")
            lock_file = stack.enter_context(open(directory / "lock", "ab"))
            fcntl.lockf(lock_file, fcntl.LOCK_EX)
        except OSError as error:
            warnings.warn(
                f"each rank will keep a cache of its own ({error}). Point TMPDIR at a local "
                "directory that the ranks share.",
                stacklevel=1,
            )
            yield None
        else:
            yield directory


def _release(descriptor: int, marker: Path | None, owner_pid: int) -> None:
    """Close the memory. A forked child leaves its parent's marker alone."""
    if marker is not None and os.getpid() == owner_pid:
        marker.unlink(missing_ok=True)
    os.close(descriptor)

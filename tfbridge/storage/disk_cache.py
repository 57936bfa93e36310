"""Chunks of remote files on a local disk, which ranks and jobs share.

Everything is in one directory, v1: a file for each chunk, named by a hash of what it is, a file
that counts their bytes, and locks. A chunk appears by a rename, and is checked by its size.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from tfbridge.storage.location import CHUNK_BYTES

Download = Callable[[int, int], bytes]

_EMPTIED_TO = 0.9


class DiskCache(NamedTuple):
    """A directory that keeps up to `limit` bytes of downloads."""

    directory: Path
    limit: int

    def read(self, identity: bytes, size: int, download: Download, start: int, end: int) -> bytes:
        """Bytes `start` to `end` of a file, from kept chunks or from `download`."""
        pieces = []
        for first in range(start - start % CHUNK_BYTES, min(end, size), CHUNK_BYTES):
            span = first, min(first + CHUNK_BYTES, size)
            name = hashlib.sha256(identity + repr(span).encode()).hexdigest()[:32]
            wanted = slice(max(start - first, 0), min(end, span[1]) - first)
            pieces.append(self._piece(name, span, wanted, download))
        return b"".join(pieces)

    @property
    def _root(self) -> Path:
        return self.directory / "v1"

    def _piece(self, name: str, span: tuple[int, int], wanted: slice, download: Download) -> bytes:
        path, size = self._root / f"{name}.chunk", span[1] - span[0]
        if (kept := _kept(path, size, wanted)) is not None:
            return kept
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):  # A lock only saves a download.
                self._root.mkdir(parents=True, exist_ok=True)
                held.enter_context(_locked(self._root / f"{name[:2]}.lock"))
            if (kept := _kept(path, size, wanted)) is not None:
                return kept
            data = download(*span)
            try:
                self._keep(path, data)
            except OSError as error:
                message = f"cannot keep downloads in {self.directory}: {error.strerror}"
                warnings.warn(f"{message}. Choose another disk_cache_dir.", stacklevel=1)
            return data[wanted]

    def _keep(self, path: Path, data: bytes) -> None:
        if len(data) > self.limit:
            return
        unfinished = path.with_suffix(f".{os.urandom(4).hex()}.chunk")
        # Counted first, so that a kill leaves the count too high, which the next eviction mends.
        with _locked(self._root / "used") as counter:
            stored = counter.read()
            used = int(stored) if stored.isdigit() else self.limit
            if used + len(data) > self.limit:
                used = self._evict(min(int(self.limit * _EMPTIED_TO), self.limit - len(data)))
            counter.seek(0)
            counter.write(b"%020d" % (used + len(data)))
            with open(unfinished, "wb") as file:
                file.truncate(len(data))
        try:
            with contextlib.suppress(FileNotFoundError):  # It was evicted already.
                with open(unfinished, "r+b") as file:
                    file.write(data)
                # An eviction would miss a chunk that changed its name during the scan.
                with _locked(self._root / "used"):
                    unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _evict(self, target: int) -> int:
        """Remove the chunks that were used longest ago, and return the bytes that are left."""
        chunks = []
        for path in self._root.glob("*.chunk"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                chunks.append((status.st_mtime_ns, status.st_size, path))
        used = sum(size for _, size, _ in chunks)
        for _, size, path in sorted(chunks):
            if used <= target:
                break
            path.unlink(missing_ok=True)
            used -= size
        return used


def _kept(path: Path, size: int, wanted: slice) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != size:
                return None
            data = os.pread(file.fileno(), wanted.stop - wanted.start, wanted.start)
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
            return data if len(data) == wanted.stop - wanted.start else None
    except OSError:
        return None


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[IO[bytes]]:
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A fork may hold a copy of the descriptor.

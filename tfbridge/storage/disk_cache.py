"""Chunks of remote files on a local disk, which ranks and jobs share.

Everything is in one directory, v2: a file for each chunk, named by a hash of what it is, a file
that counts their bytes, and locks. A chunk appears by a rename. It ends with a CRC-32C of each of
its blocks, so that one which a crash or the disk has damaged is downloaded again.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import google_crc32c

from tfbridge.storage import locks
from tfbridge.storage.location import CHUNK_BYTES

Download = Callable[[int, int], bytes]
Span = tuple[int, int]

_EMPTIED_TO, _BLOCK_BYTES = 0.9, 1 << 15


class DiskCache(NamedTuple):
    """A directory that keeps up to `limit` bytes of downloads."""

    directory: Path
    limit: int

    def read(self, identity: bytes, size: int, download: Download, start: int, end: int) -> bytes:
        """Bytes `start` to `end` of a file, from kept chunks or from `download`."""
        pieces = []
        for path, span in self._chunks(identity, size, start, end):
            wanted = slice(max(start - span[0], 0), min(end, span[1]) - span[0])
            pieces.append(self._piece(path, span, wanted, download))
        return b"".join(pieces)

    def evict(self, identity: bytes, size: int, start: int, end: int) -> bool:
        """Remove the chunks that hold these bytes of a file, and say whether there were any."""
        is_removed = False
        for path, _ in self._chunks(identity, size, start, end):
            with contextlib.suppress(OSError):
                path.unlink()
                is_removed = True
        return is_removed

    @property
    def _root(self) -> Path:
        return self.directory / "v2"

    def _chunks(
        self, identity: bytes, size: int, start: int, end: int
    ) -> Iterator[tuple[Path, Span]]:
        for first in range(start - start % CHUNK_BYTES, min(end, size), CHUNK_BYTES):
            span = first, min(first + CHUNK_BYTES, size)
            name = hashlib.sha256(identity + repr(span).encode()).hexdigest()[:32]
            yield self._root / f"{name}.chunk", span

    def _piece(self, path: Path, span: Span, wanted: slice, download: Download) -> bytes:
        size = span[1] - span[0]
        if (kept := _kept(path, size, wanted)) is not None:
            return kept
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):  # A lock only saves a download.
                self._root.mkdir(parents=True, exist_ok=True)
                held.enter_context(_locked(self._root / f"{path.name[:2]}.lock"))
            if (kept := _kept(path, size, wanted)) is not None:
                return kept
            data = download(*span)
            try:
                self._keep(path, data + _checksums(data))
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
                used = self._shrink(min(int(self.limit * _EMPTIED_TO), self.limit - len(data)))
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

    def _shrink(self, target: int) -> int:
        """Remove the chunks that were used longest ago, and return the bytes that are left."""
        chunks = []
        for path in self.directory.glob("v[12]/*.chunk"):  # Those of v1 had no checksums.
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
            first, stop = wanted.start // _BLOCK_BYTES, -(-wanted.stop // _BLOCK_BYTES)
            start, end = first * _BLOCK_BYTES, min(stop * _BLOCK_BYTES, size)
            data = os.pread(file.fileno(), end - start, start)
            stored = os.pread(file.fileno(), 4 * (stop - first), size + 4 * first)
            if len(data) < end - start or stored != _checksums(data):
                return None
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
            return data[wanted.start - start : wanted.stop - start]
    except OSError:
        return None


def _checksums(data: bytes) -> bytes:
    blocks = (data[at : at + _BLOCK_BYTES] for at in range(0, len(data), _BLOCK_BYTES))
    return b"".join(google_crc32c.value(block).to_bytes(4, "little") for block in blocks)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[IO[bytes]]:
    with locks.locked(locks.open_file(path)) as held, open(held, "r+b", 0, closefd=False) as file:
        yield file

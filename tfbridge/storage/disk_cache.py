"""Caching chunks of remote files on a local disk, which ranks and jobs share.

Everything is in one directory, v2: a file for each chunk, named by a hash of its file's identity
and its span, a file that counts their bytes, and locks. A chunk appears by a rename. It ends with a
CRC-32C of each of its blocks, so that one which a crash or the disk damaged is downloaded again.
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

Download = Callable[[int, int], bytes]  # Returns the bytes from a start to an end.
Span = tuple[int, int]  # A start and an end. Its repr is part of a chunk's name.

_SHRINK_TO_FRACTION = 0.9
_BLOCK_BYTES = 1 << 15
_CHECKSUM_BYTES = 4


class DiskCache(NamedTuple):
    """A directory that keeps up to `limit` bytes of downloads.

    Its methods know a file by its `size` and by an `identity` that differs between versions.
    """

    directory: Path
    limit: int

    def read(self, identity: bytes, size: int, download: Download, start: int, end: int) -> bytes:
        """Return bytes `start` to `end` of a file, from cached chunks or from `download`."""
        pieces = []
        for path, span in self._chunks(identity, size, start, end):
            chunk_start, chunk_end = span
            wanted = slice(max(start - chunk_start, 0), min(end, chunk_end) - chunk_start)
            pieces.append(self._read_or_download(path, span, wanted, download))
        return b"".join(pieces)

    def evict(self, identity: bytes, size: int, start: int, end: int) -> bool:
        """Remove the chunks that hold these bytes of a file. Return whether there were any."""
        is_removed = False
        for path, _ in self._chunks(identity, size, start, end):
            with contextlib.suppress(OSError):
                path.unlink()
                is_removed = True
        return is_removed

    @property
    def _root(self) -> Path:
        return self.directory / "v2"

    @property
    def _counter_path(self) -> Path:
        """The file that counts the chunks' bytes. Its lock is held during an eviction."""
        return self._root / "used"

    def _chunks(
        self, identity: bytes, size: int, start: int, end: int
    ) -> Iterator[tuple[Path, Span]]:
        """Yield the path and the span of each chunk that holds some of these bytes."""
        for chunk_start in range(start - start % CHUNK_BYTES, min(end, size), CHUNK_BYTES):
            span = (chunk_start, min(chunk_start + CHUNK_BYTES, size))
            name = hashlib.sha256(identity + repr(span).encode()).hexdigest()[:32]
            yield self._root / f"{name}.chunk", span

    def _read_or_download(self, path: Path, span: Span, wanted: slice, download: Download) -> bytes:
        """Return the `wanted` part of a chunk. If it is not cached, download and store it all."""
        start, end = span
        cached = _read_chunk(path, end - start, wanted)
        if cached is not None:
            return cached
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # A lock only saves a download.
                self._root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_open_locked(self._root / f"{path.name[:2]}.lock"))
            cached = _read_chunk(path, end - start, wanted)  # The last holder may have stored it.
            if cached is not None:
                return cached
            data = download(start, end)
            try:
                self._store(path, data + _checksums(data))
            except OSError as error:
                message = f"cannot keep downloads in {self.directory}: {error.strerror}"
                warnings.warn(f"{message}. Choose another disk_cache_dir.", stacklevel=1)
            return data[wanted]

    def _store(self, path: Path, data: bytes) -> None:
        if len(data) > self.limit:
            return
        unfinished = path.with_suffix(f".{os.urandom(4).hex()}.chunk")
        self._reserve(unfinished, len(data))
        try:
            with contextlib.suppress(FileNotFoundError):  # It was evicted already.
                with open(unfinished, "r+b") as file:
                    file.write(data)
                # An eviction would miss a chunk that changed its name during the scan.
                with _open_locked(self._counter_path):
                    unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _reserve(self, path: Path, size: int) -> None:
        """Make room for `size` bytes, count them, and create a file of that size."""
        with _open_locked(self._counter_path) as counter:
            text = counter.read()
            # Without a valid count, take the cache for full, so that it is counted again.
            used = int(text) if text.isdigit() else self.limit
            if used + size > self.limit:
                used = self._shrink(min(int(self.limit * _SHRINK_TO_FRACTION), self.limit - size))
            # Count first, so that a kill leaves the count too high, which the next eviction mends.
            counter.seek(0)
            counter.write(b"%020d" % (used + size))
            with open(path, "wb") as file:
                file.truncate(size)

    def _shrink(self, target: int) -> int:
        """Remove the least recently used chunks down to `target` bytes. Return the bytes left."""
        chunks = []
        for path in self.directory.glob("v[12]/*.chunk"):  # Those of v1 have no checksums.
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


def _read_chunk(path: Path, size: int, wanted: slice) -> bytes | None:
    """Read the `wanted` part of a chunk of `size` bytes. Return None if missing or damaged."""
    first_block = wanted.start // _BLOCK_BYTES
    stop_block = -(-wanted.stop // _BLOCK_BYTES)  # Rounded up.
    start = first_block * _BLOCK_BYTES
    end = min(stop_block * _BLOCK_BYTES, size)
    checksums_start = size + _CHECKSUM_BYTES * first_block
    checksums_size = _CHECKSUM_BYTES * (stop_block - first_block)
    try:
        with open(path, "rb", buffering=0) as file:
            data = os.pread(file.fileno(), end - start, start)
            stored_checksums = os.pread(file.fileno(), checksums_size, checksums_start)
            if len(data) < end - start or stored_checksums != _checksums(data):
                return None
            with contextlib.suppress(OSError):
                os.utime(file.fileno())  # Marks it as recently used.
            return data[wanted.start - start : wanted.stop - start]
    except OSError:
        return None


def _checksums(data: bytes) -> bytes:
    blocks = (data[start : start + _BLOCK_BYTES] for start in range(0, len(data), _BLOCK_BYTES))
    return b"".join(
        google_crc32c.value(block).to_bytes(_CHECKSUM_BYTES, "little") for block in blocks
    )


@contextlib.contextmanager
def _open_locked(path: Path) -> Iterator[IO[bytes]]:
    """Open a file for reading and writing, creating it if need be, and lock it for a block."""
    descriptor = locks.open_file(path)
    with locks.locked(descriptor), open(descriptor, "r+b", buffering=0, closefd=False) as file:
        yield file

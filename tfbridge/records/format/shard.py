"""One file as it was when first seen, and reading it only as long as it stays so."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import stat
import struct
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import BinaryIO

from tfbridge.errors import ArgumentError, CorruptRecordError
from tfbridge.records.format.sniffing import SNIFF_SIZE, detect_compression
from tfbridge.storage.compression import Inflater
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.files import existing, ranged_file
from tfbridge.storage.remote import CONNECTIONS, Url

_END_SIZE = 4096
_STEP = 256  # Every rank opens every shard, so it reads as little of each as it can.


@dataclass(frozen=True)
class Shard:
    path: str
    size: int
    modified_ns: int
    compression: str | None
    fingerprint: bytes
    opening_digest: bytes  # Of the first uncompressed bytes, which copies have in common.
    disk_cache: DiskCache | None = field(default=None, compare=False)

    @classmethod
    def at(cls, path: str, disk_cache: DiskCache | None = None) -> Shard:
        # The identity has no path, so that hosts that mount the file elsewhere share an index.
        if isinstance(path, Url):
            path = url = existing(path)
            size, modified_ns = url.size or 0, 0
            file = ranged_file(
                functools.partial(url.read, is_checked=False), size, _END_SIZE + _STEP
            )
        else:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise ArgumentError(
                    f"{path} is not a regular file, so it cannot be indexed; use read_records()"
                )
            size, modified_ns = status.st_size, status.st_mtime_ns
            file = open(path, "rb", buffering=0)  # noqa: SIM115
        with file:
            head = file.read(_END_SIZE)
            if isinstance(path, Url):
                tail = path.version.encode()
            else:
                tail = os.pread(file.fileno(), _END_SIZE, max(size - _END_SIZE, 0))
            compression = detect_compression(path, head[:SNIFF_SIZE])
            opening = _inflated_head(file, compression) if compression else head
        fingerprint = hashlib.sha256(struct.pack("<Qq", size, modified_ns) + head + tail).digest()
        digest = hashlib.sha256(opening).digest()
        return cls(path, size, modified_ns, compression, fingerprint[:16], digest, disk_cache)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, Url)

    @contextlib.contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """The stored bytes. What was read is known to be this version's only after the block."""
        with self.open() as file:
            self.check_file(file)
            try:
                yield file
            except (CorruptRecordError, zlib.error):
                self.check_file(file)  # A change is the likelier cause.
                raise
            self.check_file(file)

    def open(self) -> BinaryIO:
        if self.is_remote:
            return ranged_file(self.download, self.size)
        return os.fdopen(self.descriptor(), "rb", 1 << 16)

    def descriptor(self) -> int:
        try:
            return os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            raise self._changed("is gone") from None

    def download(self, start: int, end: int) -> bytes:
        assert isinstance(self.path, Url)
        if self.disk_cache is None:
            return self.path.read(start, end)
        identity = self.fingerprint + self.path.encode(errors="surrogateescape")
        return self.disk_cache.read(identity, self.size, self.path.read, start, end)

    def check_file(self, file: BinaryIO) -> None:
        if not self.is_remote:  # Each download is checked.
            self.check_unchanged(file.fileno())

    def check_unchanged(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if status.st_nlink == 0:  # It was removed or replaced, or the file system keeps no count.
            if not os.path.exists(self.path):
                raise self._changed("is gone")
            status = os.stat(self.path)
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise self._changed(f"has {status.st_size}")

    def _changed(self, now: str) -> CorruptRecordError:
        return CorruptRecordError(
            f"{self.path} has changed since the dataset was created (it had {self.size} "
            f"bytes, and {now}). Create the dataset again once nothing writes to the file."
        )


def shards_at(paths: Sequence[str], disk_cache: DiskCache | None = None) -> list[Shard]:
    if not any(isinstance(path, Url) for path in paths):
        return [Shard.at(path) for path in paths]
    with ThreadPoolExecutor(CONNECTIONS, "tfbridge-open") as pool:
        return list(pool.map(lambda path: Shard.at(path, disk_cache), paths))


def _inflated_head(file: BinaryIO, compression: str) -> bytes:
    file.seek(0)
    try:
        inflater = Inflater(file, compression, _STEP)
        return io.BufferedReader(inflater, _END_SIZE).read(_END_SIZE)
    except (zlib.error, CorruptRecordError):
        return b""  # Scanning reports it, with its place.

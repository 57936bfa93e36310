"""One TFRecord file as it was when first seen, which is read only as long as it stays so."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
import struct
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any, BinaryIO

from tfbridge.errors import CorruptRecordError, StorageError
from tfbridge.records.format.sniffing import SNIFF_SIZE, detect_compression
from tfbridge.storage.compression import inflated
from tfbridge.storage.discovery import locate
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.location import CHUNK_BYTES, Location, any_remote, each

_END_SIZE = 4096
_STEP = 256  # Every rank opens every shard, so it reads as little of each as it can.


@dataclass(frozen=True)
class Shard:
    """A pinned file, with its compression and the digests by which it is recognised."""

    path: Location
    compression: str | None
    fingerprint: bytes  # Names its index. Without the path, so that other mounts share that.
    opening_digest: bytes  # Of the first uncompressed bytes, which copies have in common.

    @classmethod
    def at(cls, name: str, disk_cache: DiskCache | None = None) -> Shard:
        path = locate(name).pinned()
        with path.open(_END_SIZE + _STEP, is_checked=False) as file:
            opening = head = file.read(_END_SIZE)
            if compression := detect_compression(path, head[:SNIFF_SIZE]):
                opening = _inflated_head(path, file, compression)
        time, tail = path.stamp(_END_SIZE)
        fingerprint = hashlib.sha256(struct.pack("<Qq", path.size, time) + head + tail).digest()[
            :16
        ]
        digest = hashlib.sha256(opening).digest()
        return cls(path.cached(disk_cache, fingerprint), compression, fingerprint, digest)

    @property
    def size(self) -> int:
        """The stored size, in bytes."""
        return self.path.size

    def open(self, chunk_bytes: int = CHUNK_BYTES, is_lenient: bool = False) -> BinaryIO:
        """A file of the uncompressed bytes. With `is_lenient`, a damaged stream just ends."""
        return inflated(self.path, self.path.open(chunk_bytes), self.compression, is_lenient)

    def inflate_into(self, spool: IO[bytes], is_lenient: bool) -> str | None:
        """Decompress into a temporary file, and return the damage that ended that, if any."""
        file: Any = self.open(is_lenient=is_lenient)
        try:
            with file:
                shutil.copyfileobj(file, spool)
                spool.flush()
        except StorageError:
            raise
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror} while decompressing {self.path} into "
                f"{tempfile.gettempdir()} (TMPDIR chooses that directory)",
            ) from None
        return file.raw.failure  # type: ignore[no-any-return]


def shards_at(paths: Sequence[Location], disk_cache: DiskCache | None = None) -> list[Shard]:
    """The `Shard` of each file. Remote ones are opened many at a time."""
    return each(lambda path: Shard.at(path, disk_cache), paths, any_remote(paths))


def _inflated_head(path: str, file: BinaryIO, compression: str) -> bytes:
    file.seek(0)
    with contextlib.suppress(CorruptRecordError):  # Scanning reports it, with its place.
        return inflated(path, file, compression, False, _STEP, _END_SIZE).read(_END_SIZE)
    return b""

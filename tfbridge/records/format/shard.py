"""One TFRecord file as it was when first seen, which is read only as long as it stays so."""

from __future__ import annotations

import contextlib
import hashlib
import resource
import shutil
import struct
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, BinaryIO

from tfbridge.errors import CorruptRecordError, StorageError
from tfbridge.records.format import framing
from tfbridge.records.format.sniffing import SNIFF_SIZE, detect_compression
from tfbridge.storage.compression import WINDOW_BITS, inflated
from tfbridge.storage.discovery import locate
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import CHUNK_BYTES, Location, any_remote, each

_END_SIZE = 4096
_STEP = 256  # Every rank opens every shard, so it reads as little of each as it can.
_STAMP = struct.Struct("<Qq")
# Threads only slow the opening of cached files. So a few are always opened in turn, and timed.
_LOT, _SLOW_LOT, _SLOW_SECONDS = 64, 4096, 2e-4


@dataclass(frozen=True)
class Shard:
    """A pinned file, with its compression and the digests by which it is recognised."""

    path: Location
    compression: str | None
    fingerprint: bytes  # Names its index. Without the path, so that other mounts share that.
    opening_digest: bytes  # Of the first uncompressed bytes, which copies have in common.
    is_one_record: bool = False  # And plain, so that its first header is all the index it needs.

    @classmethod
    def at(cls, name: str, disk_cache: DiskCache | None = None) -> Shard:
        path = (name if type(name) is LocalPath else locate(name)).pinned()
        start, modified, tail = path.glimpse(_END_SIZE + _STEP, _END_SIZE)
        opening = head = start[:_END_SIZE]
        length = framing.HEADER.unpack_from(head)[0] if framing.starts_with_header(head) else None
        if compression := detect_compression(path, head[:SNIFF_SIZE]) if length is None else None:
            opening = _inflated_head(path, start, compression)
        fingerprint = hashlib.sha256(_STAMP.pack(path.size, modified) + head + tail).digest()[:16]
        digest, is_one = hashlib.sha256(opening).digest(), length == path.size - framing.OVERHEAD
        return cls(path.cached(disk_cache, fingerprint), compression, fingerprint, digest, is_one)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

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
        with spooling(self.path), file:
            shutil.copyfileobj(file, spool)
            spool.flush()
        return file.raw.failure  # type: ignore[no-any-return]


@contextlib.contextmanager
def spooling(path: str) -> Iterator[None]:
    """A block that decompresses a file into the temporary directory, and says so if that fails."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise OSError(
            error.errno,
            f"{error.strerror} while decompressing {path} into "
            f"{tempfile.gettempdir()} (TMPDIR chooses that directory)",
        ) from None


def shards_at(paths: Sequence[Location], disk_cache: DiskCache | None = None) -> list[Shard]:
    """The `Shard` of each file. They are opened many at a time once storage keeps us waiting."""
    shards: list[Shard] = []
    is_slow = is_remote = any_remote(paths)
    while len(shards) < len(paths):
        some = paths[len(shards) : len(shards) + (_SLOW_LOT if is_slow else _LOT)]
        begun, waits = time.monotonic(), _waits()
        shards += each(lambda path: Shard.at(path, disk_cache), some, is_slow)
        # A busy processor is slow too, but threads would not help.
        has_waited = time.monotonic() - begun > _SLOW_SECONDS * _LOT and _waits() - waits > _LOT / 2
        is_slow = is_remote if is_slow else has_waited
    return shards


def _waits() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def _inflated_head(path: Location, start: bytes, compression: str) -> bytes:
    """The first uncompressed bytes of a file, for which its `start` is usually enough."""
    with contextlib.suppress(zlib.error):
        member = zlib.decompressobj(WINDOW_BITS[compression])
        head = member.decompress(start, _END_SIZE)
        is_all = member.eof and not member.unused_data and len(start) == path.size
        if len(head) == _END_SIZE or is_all:
            return head
    # Scanning reports any damage, with its place.
    with contextlib.suppress(CorruptRecordError), path.open(len(start)) as file:
        return inflated(path, file, compression, False, _STEP, _END_SIZE).read(_END_SIZE)
    return b""

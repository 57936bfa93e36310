"""One TFRecord file as it was when first seen, which is read only as long as it stays so."""

from __future__ import annotations

import contextlib
import hashlib
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, BinaryIO, NamedTuple

from tfbridge.errors import CorruptRecordError, StorageError
from tfbridge.records.format import framing
from tfbridge.records.format.sniffing import SNIFF_SIZE, detect_compression
from tfbridge.storage.compression import WINDOW_BITS, inflated
from tfbridge.storage.discovery import locate
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import CHUNK_BYTES, Location, each_as_suits

_END_SIZE = 4096
_STEP = 256  # Every rank opens every shard, so it reads as little of each as it can.
_STAMP = struct.Struct("<Qq")


class Shard(NamedTuple):
    """A pinned file, with its compression and the digests by which it is recognised."""

    path: Location
    compression: str | None
    fingerprint: bytes  # Names its index. Without the path, so that other mounts share that.
    opening_digest: bytes  # Of the first uncompressed bytes, which copies have in common.
    is_one_record: bool = False  # And plain, so that its first header is all the index it needs.
    samples: bytes = b""  # A digest of parts from across a local file, which copies share.
    ends_fingerprint: bytes = b""  # The `fingerprint` of version 0.1, which saw only the ends.

    @classmethod
    def at(cls, name: str, disk_cache: DiskCache | None = None) -> Shard:
        path = (name if type(name) is LocalPath else locate(name)).pinned()
        start, modified, tail, middle = path.glimpse(_END_SIZE + _STEP, _END_SIZE)
        opening = head = start[:_END_SIZE]
        compression, is_one = None, False
        if framing.starts_with_header(head):
            is_one = framing.is_only_frame(head, path.size)
        elif compression := detect_compression(path, head[:SNIFF_SIZE]):
            opening = _inflated_head(path, start, compression)
        hashed = hashlib.sha256(_STAMP.pack(path.size, modified) + head + tail)
        ends_fingerprint = hashed.digest()[:16]
        has_samples = not path.is_remote and len(opening) == _END_SIZE  # Or that is all of it.
        samples = hashlib.sha256(middle + tail).digest()[:16] if has_samples or middle else b""
        if middle:
            hashed.update(samples)
        fingerprint = hashed.digest()[:16]
        digest = hashlib.sha256(opening).digest()
        path = path.cached(disk_cache, fingerprint)
        return cls(path, compression, fingerprint, digest, is_one, samples, ends_fingerprint)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    @property
    def size(self) -> int:
        """The stored size, in bytes."""
        return self.path.size

    def known_by_ends(self) -> Shard:
        """The same shard, under the fingerprint by which version 0.1 named its sidecars."""
        return self._replace(fingerprint=self.ends_fingerprint)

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
    """The `Shard` of each file."""
    return each_as_suits(lambda path: Shard.at(path, disk_cache), paths)


def _inflated_head(path: Location, start: bytes, compression: str) -> bytes:
    """The first uncompressed bytes of a file, for which its `start` is usually enough."""
    member = zlib.decompressobj(WINDOW_BITS[compression])
    try:
        head = member.decompress(start, _END_SIZE)
    except zlib.error:
        head = b""
    if len(head) == _END_SIZE or (
        member.eof and not member.unused_data and len(start) == path.size
    ):
        return head
    # Scanning reports any damage, with its place.
    with contextlib.suppress(CorruptRecordError), path.open(len(start)) as file:
        return inflated(path, file, compression, False, _STEP, _END_SIZE).read(_END_SIZE)
    return b""

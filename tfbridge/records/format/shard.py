"""Identifying a TFRecord file from a little of its content, and reading it.

A shard's path is *pinned* to the size and version that the file had when it was first seen. Reads
through it raise if the file has changed since.
"""

from __future__ import annotations

import contextlib
import hashlib
import shutil
import struct
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, Protocol

from tfbridge.errors import CorruptRecordError, StorageError
from tfbridge.records.format import framing
from tfbridge.records.format.sniffing import SNIFF_SIZE, detect_compression
from tfbridge.storage.compression import WINDOW_BITS, open_decompressed
from tfbridge.storage.discovery import locate
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import CHUNK_BYTES, Location, map_threaded_if_slow

# Every rank opens every shard, so it reads as little of each as it can.
_END_BYTES = 4096  # So much of each end is hashed.
_READ_STEP = 256  # A compressed start is read on by so much at a time.
_SIZE_AND_TIME = struct.Struct("<Qq")
_HASH_BYTES = 16


class Writable(Protocol):
    """A file that is open for writing bytes."""

    def write(self, data: bytes, /) -> object: ...

    def flush(self) -> object: ...


class Shard(NamedTuple):
    """A pinned file, with its compression and the digests by which it is recognised."""

    path: Location
    compression: str | None
    fingerprint: bytes  # Names its index. Without the path, so that other mounts share that.
    opening_digest: bytes  # Of the first uncompressed bytes, which copies have in common.
    is_one_record: bool = False  # And uncompressed, so that its header is all the index it needs.
    samples: bytes = b""  # A digest of parts from across a local file, which copies share.
    ends_fingerprint: bytes = b""  # The `fingerprint` of version 0.1, which saw only the ends.

    @classmethod
    def at(cls, name: str, disk_cache: DiskCache | None = None) -> Shard:
        """Pin the file of this name, and identify it."""
        location = name if type(name) is LocalPath else locate(name)
        path = location.pinned()
        start, modified, tail, middle = path.read_samples(_END_BYTES + _READ_STEP, _END_BYTES)
        head = start[:_END_BYTES]
        uncompressed_head = head
        compression = None
        is_one_record = False
        if framing.starts_with_header(head):
            is_one_record = framing.is_only_frame(head, path.size)
        elif compression := detect_compression(path, head[:SNIFF_SIZE]):
            uncompressed_head = _decompress_head(path, start, compression)

        samples = b""
        # A shorter head is all of the content, which `opening_digest` then covers.
        is_long_local = not path.is_remote and len(uncompressed_head) == _END_BYTES
        if is_long_local or middle:
            samples = hashlib.sha256(middle + tail).digest()[:_HASH_BYTES]
        hasher = hashlib.sha256(_SIZE_AND_TIME.pack(path.size, modified) + head + tail)
        ends_fingerprint = hasher.digest()[:_HASH_BYTES]
        if middle:
            hasher.update(samples)
        fingerprint = hasher.digest()[:_HASH_BYTES]
        return cls(
            path=path.cached(disk_cache, fingerprint),
            compression=compression,
            fingerprint=fingerprint,
            opening_digest=hashlib.sha256(uncompressed_head).digest(),
            is_one_record=is_one_record,
            samples=samples,
            ends_fingerprint=ends_fingerprint,
        )

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    @property
    def size(self) -> int:
        """The stored size, in bytes."""
        return self.path.size

    def with_old_fingerprint(self) -> Shard:
        """Return the same shard, under the fingerprint by which version 0.1 named its sidecars."""
        return self._replace(fingerprint=self.ends_fingerprint)

    def open(self, chunk_bytes: int = CHUNK_BYTES, is_lenient: bool = False) -> BinaryIO:
        """Open the uncompressed bytes. With `is_lenient`, a damaged stream just ends."""
        return open_decompressed(
            self.path, self.path.open(chunk_bytes), self.compression, is_lenient
        )

    def inflate_into(self, spool: Writable, is_lenient: bool) -> str | None:
        """Decompress into a temporary file. Return the damage that ended that early, or None."""
        file: Any = self.open(is_lenient=is_lenient)  # `BinaryIO` does not declare `raw`.
        with explain_spool_errors(self.path), file:
            shutil.copyfileobj(file, spool)
            spool.flush()
        failure: str | None = file.raw.failure
        return failure


@contextlib.contextmanager
def explain_spool_errors(path: str) -> Iterator[None]:
    """Add to a local `OSError` that `path` was being decompressed into the temporary directory."""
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
    """Return the `Shard` of each file, using threads where the storage is slow."""
    return map_threaded_if_slow(lambda path: Shard.at(path, disk_cache), paths)


def _decompress_head(path: Location, start: bytes, compression: str) -> bytes:
    """Return the first uncompressed bytes of a file, for which its `start` is usually enough."""
    decompressor = zlib.decompressobj(WINDOW_BITS[compression])
    try:
        head = decompressor.decompress(start, _END_BYTES)
    except zlib.error:
        head = b""
    is_whole_file = decompressor.eof and not decompressor.unused_data and len(start) == path.size
    if len(head) == _END_BYTES or is_whole_file:
        return head
    # Scanning reports any damage, with its location.
    with contextlib.suppress(CorruptRecordError), path.open(len(start)) as file:
        stream = open_decompressed(
            path, file, compression, read_size=_READ_STEP, buffer_size=_END_BYTES
        )
        return stream.read(_END_BYTES)
    return b""

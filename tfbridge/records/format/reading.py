"""Reading TFRecord files from start to end, with no index."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from tfbridge.records.format.sniffing import SNIFF_SIZE, detect_compression, find_shards
from tfbridge.records.format.walking import checked_payload, walk
from tfbridge.storage.compression import open_decompressed
from tfbridge.storage.discovery import Paths
from tfbridge.storage.location import CHUNK_BYTES, Location


def read_records(
    paths: Paths, *, storage_options: Mapping[str, Any] | None = None
) -> Iterator[bytes]:
    """Yield every payload in file order, checking both CRCs.

    gzip and zlib are recognised from the content.

    Args:
        paths: a file, a directory, a glob, "name@N", an fsspec URL or a list of those.
        storage_options: for fsspec, such as an endpoint or credentials.
    """
    files = find_shards(paths, storage_options)
    return (payload for path in files for payload in read_file(path))


def read_file(path: Location, chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
    """Yield the checked payloads of one file, which may be a pipe."""
    with path.open(chunk_bytes) as file:
        # A pipe cannot seek back. The file is buffered, which `BinaryIO` does not declare.
        head = file.peek(SNIFF_SIZE)[:SNIFF_SIZE]  # type: ignore[attr-defined]
        yield from payloads(path, file, head)


def payloads(path: str, file: BinaryIO, head: bytes) -> Iterator[bytes]:
    """Yield the checked payloads of an open file, whose first bytes are also given as `head`."""
    compression = detect_compression(path, head)
    uncompressed = open_decompressed(path, file, compression)
    return walk(path, uncompressed, checked_payload, is_compressed=bool(compression))

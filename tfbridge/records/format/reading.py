"""Reading files from start to end, with no index."""

from __future__ import annotations

import io
import os
import stat
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from tfbridge import limits
from tfbridge.errors import CorruptRecordError, place
from tfbridge.records.format import framing
from tfbridge.records.format.finding import find_shards
from tfbridge.records.format.framing import FOOTER, HEADER, OVERHEAD
from tfbridge.records.format.sniffing import SNIFF_SIZE, detect_compression, refuse_foreign
from tfbridge.storage.compression import Inflater
from tfbridge.storage.discovery import Paths
from tfbridge.storage.files import CHUNK_BYTES, file_size, open_file
from tfbridge.storage.remote import Url

_BUFFER_SIZE = 1 << 16


def read_records(
    paths: Paths, *, storage_options: Mapping[str, Any] | None = None
) -> Iterator[bytes]:
    """Yield every payload in file order, checking both CRCs.

    `paths` is a file, a directory, a glob, "name@N", an fsspec URL or a list of those. gzip and
    zlib are recognised from the content.
    """
    files = find_shards(paths, storage_options)
    return (payload for path in files for payload in read_file(path))


def read_file(path: str, chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
    with open_file(path, chunk_bytes) as file:
        compression = detect_compression(path, file.peek(SNIFF_SIZE)[:SNIFF_SIZE])  # type: ignore[attr-defined]
        is_regular = isinstance(path, Url) or stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        size = file_size(path) if is_regular and not compression else None
        yield from payloads(path, file, compression, size)


def payloads(
    path: str, file: BinaryIO, compression: str | None, size: int | None = None
) -> Iterator[bytes]:
    record = offset = 0

    def damaged(problem: str) -> CorruptRecordError:
        return CorruptRecordError(f"{place(path, record, offset, bool(compression))}: {problem}")

    try:
        if compression:
            file = io.BufferedReader(Inflater(file, compression), _BUFFER_SIZE)
        while header := file.read(HEADER.size):
            if problem := framing.header_problem(header):
                if record == 0:
                    refuse_foreign(path, header + file.read(SNIFF_SIZE))
                raise damaged(problem)
            length = HEADER.unpack(header)[0]
            if size is not None and offset + length + OVERHEAD > size:
                raise damaged(framing.cut_short(length + FOOTER.size, size - offset - HEADER.size))
            if length > limits.current["record_bytes"]:
                raise damaged(str(limits.refusal("record_bytes", f"a header that claims {length}")))
            payload, footer = file.read(length), file.read(FOOTER.size)
            if len(footer) < FOOTER.size:
                raise damaged(framing.cut_short(length + FOOTER.size, len(payload) + len(footer)))
            if problem := framing.payload_problem(payload, footer):
                raise damaged(problem)
            yield payload
            record += 1
            offset += length + OVERHEAD
    except limits.Exceeded as error:
        raise damaged(str(error)) from None
    except zlib.error as error:
        raise damaged(f"the {compression} stream is damaged ({error}). {framing.RESTORE}") from None

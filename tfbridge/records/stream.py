"""Reading files from start to end, with no index."""

from __future__ import annotations

import io
import os
import stat
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from tfbridge.errors import CorruptRecordError, place
from tfbridge.records import framing
from tfbridge.records.compression import Inflater
from tfbridge.records.discovery import Paths, find_files
from tfbridge.records.framing import FOOTER, HEADER, OVERHEAD
from tfbridge.records.sniffing import SNIFF_SIZE, detect_compression, refuse_foreign

# Protobuf's own limit. It stands in for the file's size where that bounds nothing.
MAX_STREAMED_RECORD = 2**31
_BUFFER_SIZE = 1 << 16


def read_records(paths: Paths) -> Iterator[bytes]:
    """Yield every payload in file order, checking both CRCs.

    `paths` is a file, a directory, a glob, "name@N" or a list of those. gzip and zlib are
    recognised from the content.
    """
    files = find_files(paths)
    return (payload for path in files for payload in read_file(path))


def read_file(path: str) -> Iterator[bytes]:
    with open(path, "rb", buffering=_BUFFER_SIZE) as file:
        compression = detect_compression(path, file.peek(SNIFF_SIZE)[:SNIFF_SIZE])  # type: ignore[attr-defined]
        status = os.fstat(file.fileno())
        is_sized = stat.S_ISREG(status.st_mode) and not compression
        yield from payloads(path, file, compression, status.st_size if is_sized else None)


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
            if size is None and length > MAX_STREAMED_RECORD:
                raise damaged(
                    f"expected a record of at most 2 GiB, found a header that claims {length} "
                    f"bytes. {framing.RESTORE}"
                )
            if size is not None and offset + length + OVERHEAD > size:
                raise damaged(framing.cut_short(length + FOOTER.size, size - offset - HEADER.size))
            payload, footer = file.read(length), file.read(FOOTER.size)
            if len(footer) < FOOTER.size:
                raise damaged(framing.cut_short(length + FOOTER.size, len(payload) + len(footer)))
            if problem := framing.payload_problem(payload, footer):
                raise damaged(problem)
            yield payload
            record += 1
            offset += length + OVERHEAD
    except zlib.error as error:
        raise damaged(f"the {compression} stream is damaged ({error}). {framing.RESTORE}") from None

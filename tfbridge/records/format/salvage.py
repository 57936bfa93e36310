"""Walking a damaged file, and finding the next valid frame after each damaged place."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from tfbridge import limits
from tfbridge.errors import CorruptRecordError
from tfbridge.records.format import framing
from tfbridge.records.format.framing import FOOTER, HEADER, OVERHEAD
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.sniffing import SNIFF_SIZE, refuse_foreign
from tfbridge.storage.compression import Inflater

_SEARCH_BYTES = 1 << 20

Stretch = tuple[int, int, "str | None"]  # A start, an end, and what is wrong between them.


def walk(shard: Shard) -> Iterator[Stretch]:
    """Cover the uncompressed bytes with records and damaged stretches."""
    with shard.opened() as file, contextlib.ExitStack() as held:
        if shard.compression:
            spool = held.enter_context(tempfile.TemporaryFile(prefix="tfbridge-"))
            cut = _inflate(shard.path, file, shard.compression, spool)
            yield from _stretches(shard.path, spool, cut)
        else:
            yield from _stretches(shard.path, file, None)


def _inflate(path: str, file: Any, compression: str, spool: IO[bytes]) -> str | None:
    """Decompress as far as the stream allows, and say what stopped it."""
    source = Inflater(file, compression, is_lenient=True)
    try:
        while data := source.read(1 << 16):
            spool.write(data)
    except limits.Exceeded as error:
        raise CorruptRecordError(f"{path}: {error}") from None
    if source.failure is None:
        return None
    return (
        f"the {compression} stream is damaged ({source.failure}), and nothing after it is readable."
    )


def _stretches(path: str, file: IO[bytes], cut: str | None) -> Iterator[Stretch]:
    size, offset = file.seek(0, os.SEEK_END), 0
    file.seek(0)
    if not framing.starts_with_header(head := file.read(SNIFF_SIZE)):
        refuse_foreign(path, head)
    while offset < size:
        file.seek(offset)
        header = file.read(HEADER.size)
        problem = framing.header_problem(header)
        length = 0 if problem else HEADER.unpack(header)[0]
        end = offset + length + OVERHEAD
        if end > size and cut:
            break
        if problem is None and end > size:
            problem = framing.cut_short(length + FOOTER.size, size - offset - HEADER.size)
        if problem is None and length > limits.current["record_bytes"]:
            problem = str(limits.refusal("record_bytes", length))
        problem = problem or framing.payload_problem(file.read(length), file.read(FOOTER.size))
        # Bytes may have been lost or added, so a damaged record's length is not taken on trust.
        is_trusted = problem is None or (length and _is_boundary(file, end, size))
        end = end if is_trusted else _next_header(file, offset + 1, size)
        yield offset, end, problem
        offset = end
    if cut:
        yield offset, size, f"{cut} {framing.RESTORE}"


def _is_boundary(file: IO[bytes], offset: int, size: int) -> bool:
    return offset <= size and (offset == size or _header_at(file, offset))


def _header_at(file: IO[bytes], offset: int) -> bool:
    file.seek(offset)
    return framing.starts_with_header(file.read(HEADER.size))


def _next_header(file: IO[bytes], start: int, size: int) -> int:
    for first in range(start, size, _SEARCH_BYTES):
        file.seek(first)
        data = file.read(_SEARCH_BYTES + HEADER.size - 1)
        if len(data) < HEADER.size:
            break
        words = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))
        # Only where a length under 4 GiB is followed by a CRC that is not zero.
        for at in np.flatnonzero((words[4:-4] == 0) & (words[8:] != 0)).tolist():
            if framing.starts_with_header(data[at : at + HEADER.size]):
                return int(first + at)
    return size

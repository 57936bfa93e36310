"""Walking a damaged file, and finding the next valid frame after each damaged place."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from tfbridge.errors import RESTORE, DamagedFile
from tfbridge.records.format import framing, walking
from tfbridge.records.format.framing import HEADER, OVERHEAD
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.walking import checked_payload

_SEARCH_BYTES = 1 << 20

Segment = tuple[int, int, "str | None"]  # A start, an end, and what is wrong between them.


def walk(shard: Shard) -> Iterator[Segment]:
    """Yield the records and the damaged stretches that together cover the uncompressed bytes."""
    return (segment[:3] for segment in walk_with_payloads(shard))


def walk_with_payloads(shard: Shard) -> Iterator[tuple[int, int, str | None, bytes | None]]:
    """`walk`, with the payload of each record."""
    with _spool() if shard.compression else shard.open() as file:
        cut = shard.inflate_into(file, is_lenient=True) if shard.compression else None
        size, offset = file.seek(0, os.SEEK_END), 0
        while offset < size:
            try:
                for payload in walking.walk(shard.path, file, checked_payload, offset=offset):
                    start, offset = offset, offset + len(payload) + OVERHEAD
                    yield start, offset, None, payload
            except DamagedFile as damage:
                end = offset + damage.length + OVERHEAD
                if end > size and cut:
                    break
                # Bytes may have been lost or added, so the length is not taken on trust.
                if not (damage.length and _is_boundary(file, end, size)):
                    end = _next_header(file, offset + 1, size)
                yield offset, end, damage.problem, None
                offset = end
        if cut:
            yield offset, size, f"{cut}, and nothing after it is readable. {RESTORE}", None


@contextlib.contextmanager
def _spool() -> Iterator[IO[bytes]]:
    file = tempfile.TemporaryFile(prefix="tfbridge-")  # noqa: SIM115
    try:
        yield file
    finally:
        with contextlib.suppress(OSError):  # On a full disk it would hide the error that says so.
            file.close()


def _is_boundary(file: IO[bytes], offset: int, size: int) -> bool:
    file.seek(min(offset, size))
    return offset == size or framing.starts_with_header(file.read(HEADER.size))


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

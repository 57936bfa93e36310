"""Reading what is left of a damaged file, by finding the next valid frame after each damage."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Optional

import numpy as np

from tfbridge.errors import RESTORE, DamagedFile
from tfbridge.records.format import framing, walking
from tfbridge.records.format.framing import HEADER, OVERHEAD
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.walking import checked_payload

_SEARCH_BYTES = 1 << 20

# A start, an end, and what is wrong between them. That is None for an intact record.
Segment = tuple[int, int, Optional[str]]
SegmentWithPayload = tuple[int, int, Optional[str], Optional[bytes]]


def walk(shard: Shard) -> Iterator[Segment]:
    """Yield the records and the damaged regions that together cover the uncompressed bytes."""
    return ((start, end, problem) for start, end, problem, _ in walk_with_payloads(shard))


def walk_with_payloads(shard: Shard) -> Iterator[SegmentWithPayload]:
    """Yield what `walk` does, with the payload of each intact record."""
    with _open_seekable(shard) as (file, stream_damage):
        size = file.seek(0, os.SEEK_END)
        offset = 0
        while offset < size:
            try:
                for payload in walking.walk(shard.path, file, checked_payload, offset=offset):
                    start = offset
                    offset += len(payload) + OVERHEAD
                    yield start, offset, None, payload
            except DamagedFile as damage:
                end = offset + damage.length + OVERHEAD
                if end > size and stream_damage:
                    break  # That is what cut this frame short.
                # Bytes may have been lost or added, so the length is not taken on trust.
                if not (damage.length and _is_frame_boundary(file, end, size)):
                    end = _find_next_header(file, offset + 1, size)
                yield offset, end, damage.problem, None
                offset = end
        if stream_damage:
            problem = f"{stream_damage}, and nothing after it is readable. {RESTORE}"
            yield offset, size, problem, None


@contextlib.contextmanager
def _open_seekable(shard: Shard) -> Iterator[tuple[IO[bytes], str | None]]:
    """Open a shard's uncompressed bytes. Also yield any damage that ended their decompression."""
    if not shard.compression:
        with shard.open() as file:
            yield file, None
        return
    spool = tempfile.TemporaryFile(prefix="tfbridge-")  # noqa: SIM115
    try:
        yield spool, shard.inflate_into(spool, is_lenient=True)
    finally:
        with contextlib.suppress(OSError):  # On a full disk it would hide the error that says so.
            spool.close()


def _is_frame_boundary(file: IO[bytes], offset: int, size: int) -> bool:
    file.seek(min(offset, size))
    return offset == size or framing.starts_with_header(file.read(HEADER.size))


def _find_next_header(file: IO[bytes], start: int, size: int) -> int:
    """Return the offset of the first valid header from `start` on, or `size` if there is none."""
    for block_start in range(start, size, _SEARCH_BYTES):
        file.seek(block_start)
        block = file.read(_SEARCH_BYTES + HEADER.size - 1)
        if len(block) < HEADER.size:
            break
        words = np.ndarray(len(block) - 3, "<u4", block, strides=(1,))  # One at every byte.
        length_upper_halves = words[4:-4]
        crcs = words[8:]
        # Look only where a length under 4 GiB is followed by a CRC that is not zero.
        candidates = np.flatnonzero((length_upper_halves == 0) & (crcs != 0))
        for offset in candidates.tolist():
            if framing.starts_with_header(block[offset : offset + HEADER.size]):
                return int(block_start + offset)
    return size

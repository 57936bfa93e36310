"""Checking every CRC, and going on past damage to find the rest."""

from __future__ import annotations

import os
import tempfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from tfbridge.errors import CorruptRecordError, place
from tfbridge.records import framing
from tfbridge.records.compression import Inflater
from tfbridge.records.discovery import Paths, find_files
from tfbridge.records.framing import FOOTER, HEADER, OVERHEAD
from tfbridge.records.index import Shard
from tfbridge.records.sniffing import SNIFF_SIZE, refuse_foreign
from tfbridge.tools.blocks import frame_blocks
from tfbridge.tools.common import Report, progress

_SEARCH_BYTES = 1 << 20


def verify_records(paths: Paths) -> Report:
    """Return the number of `files` and intact `records`, and each place of `damage`.

    Record numbers after a damaged length count the unreadable stretch as one record.
    """
    files = find_files(paths)
    report: Report = {"files": len(files), "records": 0, "damage": []}
    sizes = [os.path.getsize(path) if os.path.exists(path) else 0 for path in files]
    with progress("Verifying", sum(sizes), "B") as bar:
        for path, size in zip(files, sizes):
            done = bar.n + size
            try:
                _verify(Shard.at(path), report, bar)
            except (CorruptRecordError, OSError) as error:
                report["damage"].append(
                    {"path": path, "record": 0, "offset": 0, "message": str(error)}
                )
            bar.update(done - bar.n)
    return report


def _verify(shard: Shard, report: Report, bar: Any) -> None:
    try:
        count = 0
        for frames in frame_blocks(shard):
            count += len(frames.starts)
            bar.update(0 if shard.compression else len(frames.buffer))
        report["records"] += count
        return
    except CorruptRecordError as error:
        first_error = error
    known = len(report["damage"])
    with open(shard.path, "rb") as file, tempfile.TemporaryFile() as spool:
        cut = _inflate(file, shard.compression, spool) if shard.compression else None
        for record, offset, problem in _frames(
            shard.path, spool if shard.compression else file, cut
        ):
            if problem is None:
                report["records"] += 1
                continue
            message = f"{place(shard.path, record, offset, bool(shard.compression))}: {problem}"
            report["damage"].append(
                {"path": shard.path, "record": record, "offset": offset, "message": message}
            )
    if len(report["damage"]) == known:  # The file changed under us.
        raise first_error


def _inflate(file: Any, compression: str, spool: IO[bytes]) -> str | None:
    """Decompress as far as the stream allows, and say what stopped it."""
    source = Inflater(file, compression)
    try:
        while data := source.read(1 << 14):
            spool.write(data)
    except zlib.error as error:
        return f"the {compression} stream is damaged ({error}), and nothing after it is readable."
    return None


def _frames(path: str, file: IO[bytes], cut: str | None) -> Iterator[tuple[int, int, str | None]]:
    size, record, offset = file.seek(0, os.SEEK_END), 0, 0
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
        problem = problem or framing.payload_problem(file.read(length), file.read(FOOTER.size))
        yield record, offset, problem
        # Bytes may have been lost or added, so a damaged record's length is not taken on trust.
        is_trusted = problem is None or (length and _is_boundary(file, end, size))
        record, offset = record + 1, end if is_trusted else _next_header(file, offset + 1, size)
    if cut:
        yield record, offset, f"{cut} {framing.RESTORE}"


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

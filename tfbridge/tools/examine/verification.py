"""Checking every CRC, and going on past damage to find the rest."""

from __future__ import annotations

from typing import Any

from tfbridge.errors import ArgumentError, CorruptRecordError, place
from tfbridge.records.format import salvage
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.sniffing import find_shards
from tfbridge.storage.discovery import Paths
from tfbridge.storage.location import Location
from tfbridge.tools.blocks import frame_blocks
from tfbridge.tools.common import Report, progress


def verify_records(paths: Paths) -> Report:
    """Check both CRCs of every record, and list each damaged place.

    Record numbers after a damaged length count the unreadable stretch as one record.

    Args:
        paths: a file, directory, glob, "name@N" or fsspec URL, or a list of those.

    Returns:
        A dict.

        `files`: the number of files.
        `records`: the number of intact records.
        `damage`: for each damaged place, the file's `path`, the number of the `record` in that
            file from 0, its `offset` in uncompressed bytes, and a `message` that says what is
            wrong. A file that cannot be read is listed with a record and an offset of 0.
    """
    files = find_shards(paths)
    report: Report = {"files": len(files), "records": 0, "damage": []}
    sizes = [_size(path) for path in files]
    with progress("Verifying", sum(sizes), "B") as bar:
        for path, size in zip(files, sizes):
            done = bar.n + size
            try:
                _verify(Shard.at(path), report, bar)
            except (CorruptRecordError, OSError) as error:
                report["damage"].append(
                    {"path": path.reported, "record": 0, "offset": 0, "message": str(error)}
                )
            bar.update(done - bar.n)
    return report


def _size(path: Location) -> int:
    try:
        return path.pinned().size
    except (OSError, ArgumentError):
        return 0


def _verify(shard: Shard, report: Report, bar: Any) -> None:
    """Add a shard's intact records and damaged places to the report.

    Only a shard that fails the quick check by blocks is walked one record at a time.
    """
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
    for record, (offset, _, problem) in enumerate(salvage.walk(shard)):
        if problem is None:
            report["records"] += 1
            continue
        message = f"{place(shard.path, record, offset, bool(shard.compression))}: {problem}"
        report["damage"].append(
            {"path": shard.path.reported, "record": record, "offset": offset, "message": message}
        )
    if len(report["damage"]) == known:  # The file changed under us.
        raise first_error

"""Checking every CRC, and going on past damage to find the rest."""

from __future__ import annotations

import warnings
from typing import Any

from tfbridge.errors import (
    ArgumentError,
    CorruptRecordError,
    DamagedFile,
    ForeignFile,
    describe_record,
)
from tfbridge.records.format import salvage
from tfbridge.records.format.framing import OVERHEAD
from tfbridge.records.format.reading import read_file
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.sniffing import find_shards
from tfbridge.storage.discovery import Paths
from tfbridge.storage.location import Location
from tfbridge.storage.naming.listing import Listing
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
            wrong. What a failed download left has a record and an offset of 0.
        `unchecked`: only if there are any, the `path` and a `message` of each file that is of
            another kind, or that the machine or the store failed to read. That is a warning too.
        `passed_over`: only if there are any, the markers, sidecars and subdirectories that a
            directory holds or a glob matches beside the files.
    """
    files = find_shards(paths, listing=(listing := Listing()))
    report: Report = {"files": len(files), "records": 0, "damage": []}
    sizes, unchecked = [_size(path) for path in files], []
    with progress("Verifying", sum(sizes), "B") as bar:
        for path, size in zip(files, sizes):
            done = bar.n + size
            try:
                _verify(Shard.at(path), report, bar)
            except (ForeignFile, OSError) as error:
                message = str(error) if path in str(error) else f"{path}: {error}"
                unchecked.append({"path": path.reported, "message": message})
            except CorruptRecordError as error:
                report["damage"].append(_damage(path, 0, 0, str(error)))
            bar.update(done - bar.n)
    if unchecked:  # A caller that looks only at `damage` must not take these for sound.
        report["unchecked"] = unchecked
        warnings.warn(
            f"{len(unchecked):,} file(s) could not be checked, such as {unchecked[0]['path']}",
            stacklevel=2,
        )
    if passed_over := listing.passed_over:
        report["passed_over"] = passed_over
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
    except ForeignFile:
        raise
    except CorruptRecordError as error:
        first_error = error
    known = len(report["damage"])
    try:
        _list_damage(shard, report)
    except OSError:
        if shard.compression:  # There may be no room to decompress it.
            _list_first_damage(shard, report)
        raise
    if len(report["damage"]) == known:  # The file changed under us.
        raise first_error


def _list_damage(shard: Shard, report: Report) -> None:
    for record, (offset, _, problem) in enumerate(salvage.walk(shard)):
        if problem is None:
            report["records"] += 1
            continue
        message = (
            f"{describe_record(shard.path, record, offset, bool(shard.compression))}: {problem}"
        )
        report["damage"].append(_damage(shard.path, record, offset, message))


def _list_first_damage(shard: Shard, report: Report) -> None:
    record = offset = 0
    try:
        for payload in read_file(shard.path):
            record, offset = record + 1, offset + len(payload) + OVERHEAD
    except DamagedFile as error:
        report["records"] += record
        report["damage"].append(_damage(shard.path, record, offset, str(error)))


def _damage(path: Location, record: int, offset: int, message: str) -> Report:
    return {"path": path.reported, "record": record, "offset": offset, "message": message}

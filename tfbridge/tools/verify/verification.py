"""Checking every CRC, and going on past damage to find the rest."""

from __future__ import annotations

import warnings

from tqdm import tqdm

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

    Record numbers after a damaged length count the unreadable bytes as one record.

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
    listing = Listing()
    files = find_shards(paths, listing=listing)
    sizes = [_size_or_zero(path) for path in files]
    report: Report = {"files": len(files), "records": 0, "damage": []}
    unchecked = []
    with progress("Verifying", sum(sizes), "B") as bar:
        for path, size in zip(files, sizes):
            position_after = bar.n + size
            try:
                _verify_shard(Shard.at(path), report, bar)
            except ForeignFile as error:  # Its message starts with the path.
                unchecked.append({"path": path.reported, "message": str(error)})
            except OSError as error:
                unchecked.append(
                    {"path": path.reported, "message": _message_with_path(error, path)}
                )
            except CorruptRecordError as error:
                _add_damage(report, path, record=0, offset=0, message=str(error))
            bar.update(position_after - bar.n)
    if unchecked:  # A caller that looks only at `damage` must not take these for intact.
        report["unchecked"] = unchecked
        warnings.warn(
            f"{len(unchecked):,} file(s) could not be checked, such as {unchecked[0]['path']}",
            stacklevel=2,
        )
    if passed_over := listing.passed_over:
        report["passed_over"] = passed_over
    return report


def _size_or_zero(path: Location) -> int:
    try:
        return path.pinned().size
    except (OSError, ArgumentError):
        return 0


def _message_with_path(error: OSError, path: Location) -> str:
    """Return an error's message, with the path in front unless the message has it already."""
    # Neither the type nor `filename` tells: a failed decompression is a plain OSError that has the
    # path only in its text, and a `filename` is printed with escapes.
    message = str(error)
    if path in message:
        return message
    return f"{path}: {message}"


def _verify_shard(shard: Shard, report: Report, bar: tqdm) -> None:
    """Add a shard's intact records and damaged places to the report.

    Only a shard that fails the quick check by blocks is walked one record at a time.
    """
    try:
        report["records"] += _count_checked_records(shard, bar)
        return
    except ForeignFile:
        raise
    except CorruptRecordError as error:
        first_error = error

    num_damaged_before = len(report["damage"])
    try:
        _list_all_damage(shard, report)
    except OSError:
        if shard.compression:  # There may be no room to decompress it.
            _list_first_damage(shard, report)
        raise
    if len(report["damage"]) == num_damaged_before:  # The file changed between the two readings.
        raise first_error


def _count_checked_records(shard: Shard, bar: tqdm) -> int:
    """Return the number of a shard's records, or raise at the first damage."""
    count = 0
    for frames in frame_blocks(shard):
        count += len(frames.starts)
        num_stored_bytes = 0 if shard.compression else len(frames.buffer)  # 0 for unknown.
        bar.update(num_stored_bytes)
    return count


def _list_all_damage(shard: Shard, report: Report) -> None:
    for record, (offset, _, problem) in enumerate(salvage.walk(shard)):
        if problem is None:
            report["records"] += 1
        else:
            place = describe_record(shard.path, record, offset, bool(shard.compression))
            _add_damage(report, shard.path, record, offset, f"{place}: {problem}")


def _list_first_damage(shard: Shard, report: Report) -> None:
    record = 0
    offset = 0
    try:
        for payload in read_file(shard.path):
            record += 1
            offset += len(payload) + OVERHEAD
    except DamagedFile as error:
        report["records"] += record
        _add_damage(report, shard.path, record, offset, str(error))


def _add_damage(report: Report, path: Location, record: int, offset: int, message: str) -> None:
    damage = {"path": path.reported, "record": record, "offset": offset, "message": message}
    report["damage"].append(damage)

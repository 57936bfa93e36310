"""Telling from a file's first bytes whether it holds TFRecords, and how it is compressed.

A search for shards *passes over* some files and directories by their names. This module also warns
if those turn out to hold records.
"""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from tfbridge.errors import ArgumentError, TFBridgeError
from tfbridge.records.format import foreign, framing
from tfbridge.storage.discovery import Paths, find_files
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import Location, any_remote, map_maybe_threaded
from tfbridge.storage.naming import sidecars
from tfbridge.storage.naming.listing import Listing
from tfbridge.storage.naming.shard_sets import PASS_A_LIST

SNIFF_SIZE = 512

# Each shard may have a sidecar, so only some of what is passed over is opened.
_MAX_OPENED = 32
_MAX_OPENED_ALIKE = 2
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_OR_ZLIB_BITS = 32 + zlib.MAX_WBITS


def find_shards(
    paths: Paths, storage_options: Mapping[str, Any] | None = None, listing: Listing | None = None
) -> list[Location]:
    """Return what `find_files` finds. Warn or raise if it passes over records, or joins splits."""
    if listing is None:
        listing = Listing()
    files = find_files(paths, listing, storage_options)
    warning_messages = [
        *listing.warning_messages,
        _check_passed_files(listing),
        _check_passed_directories(listing),
    ]
    for remark in warning_messages:
        if remark is not None:
            warnings.warn(remark, stacklevel=2)
    return files


def detect_compression(path: str, head: bytes) -> str | None:
    """Return "gzip", "zlib" or None. Raise if the file is recognisably no TFRecord file."""
    # A record's length can begin like either magic number, so a valid header decides first.
    if framing.starts_with_header(head):
        return None
    if head.startswith(_GZIP_MAGIC):
        return "gzip"
    if _starts_like_zlib(head):
        if head[:2].isascii():  # Some text starts like zlib.
            foreign.refuse_foreign_file(path, head)
        return "zlib"
    foreign.refuse_foreign_file(path, head)
    return None


def _starts_like_zlib(head: bytes) -> bool:
    """Check the two bytes of a zlib header, as RFC 1950 defines them."""
    if len(head) < 2:
        return False
    is_deflate = head[0] & 0x8F == 8  # With a window of 32 KiB at most.
    return is_deflate and int.from_bytes(head[:2], "big") % 31 == 0


def starts_with_record(head: bytes) -> bool:
    """Return whether a file that starts with `head` is a TFRecord file, compressed or not."""
    if framing.starts_with_header(head):
        return True
    try:
        start = zlib.decompressobj(_GZIP_OR_ZLIB_BITS).decompress(head, framing.HEADER.size)
    except zlib.error:
        return False
    return framing.starts_with_header(start)


def holds_records(path: Location) -> bool:
    """Return whether a file starts with a record. A spec file's single record does not count."""
    with contextlib.suppress(OSError, TFBridgeError):
        path = path.pinned()
        if path.size < framing.HEADER.size:
            return False
        with path.open(SNIFF_SIZE) as file:
            head = file.read(SNIFF_SIZE)
        if not framing.starts_with_header(head):
            return starts_with_record(head)
        is_spec = framing.is_only_frame(head, path.size) and path.endswith(sidecars.SPEC_SUFFIX)
        return not is_spec
    return False


def _check_passed_files(listing: Listing) -> str | None:
    """Return a warning if files that are passed over hold records."""
    groups = defaultdict(list)
    for path in listing.ignored_files:
        groups[_name_pattern(path)].append(path)
    sample = [path for group in groups.values() for path in group[:_MAX_OPENED_ALIKE]]
    sample = sample[:_MAX_OPENED]
    has_records = map_maybe_threaded(holds_records, sample, any_remote(sample))
    found = list(itertools.compress(sample, has_records))
    if not found:
        return None
    others = ", as do others" if len(found) > 1 else ""
    return (
        f"{min(found)} holds records{others}, but it is passed over as a marker, a sidecar or "
        "a job's unfinished output. To read it, name it as well."
    )


def _name_pattern(path: str) -> str:
    """Return the part of a file's name that others of its kind have in common."""
    name = path.rpartition("/")[2]
    if not name.startswith("_"):
        return name[-4:]  # Sidecars are told apart by their ends, and markers by their starts.
    if sidecars.is_marker(name):
        return name[:4]
    return name


def _check_passed_directories(listing: Listing) -> str | None:
    """Return a warning if a directory that is not searched may hold records.

    Where it certainly holds finished ones, a strict listing raises instead.
    """
    directory = next(filter(_may_hold_records, sorted(listing.ignored_directories)), None)
    if directory is None:
        return None
    is_unfinished = sidecars.is_work_directory(directory.name)
    verb = "may hold" if directory.is_remote else "holds"
    content = "records"
    if is_unfinished:
        content = "the unfinished output of a job, whose data may be incomplete,"
    problem = (
        f"{directory} {verb} {content} but is not searched. To read it, add the glob "
        f'"{os.path.join(glob.escape(directory), "**")}". To leave it out on purpose, '
        "choose the shards with a glob that does not match it."
    )
    is_certain = not (directory.is_remote or is_unfinished)
    if listing.is_strict and is_certain:
        raise ArgumentError(f"{problem} Or {PASS_A_LIST}.")
    if listing.for_joining and is_certain:
        raise ArgumentError(problem)
    return problem


def _may_hold_records(directory: Location) -> bool:
    if directory.is_remote:  # To look into it would be to list all of it.
        return not sidecars.is_auxiliary_directory(directory.name)
    return any(map(holds_records, _sample_files(directory)))


def _sample_files(root: str) -> Iterator[Location]:
    """Yield a few files from a local directory and from those below it, however much they hold."""
    directories = [root]  # It grows during the loop, for a search that goes breadth first.
    for directory in itertools.islice(directories, _MAX_OPENED):
        with contextlib.suppress(OSError), os.scandir(directory) as entries:
            visible = (entry for entry in entries if not entry.name.startswith("."))
            first_entries = itertools.islice(visible, _MAX_OPENED)
            is_directory = {entry.path: entry.is_dir() for entry in first_entries}
            directories += [path for path in is_directory if is_directory[path]]
            files = [path for path in is_directory if not is_directory[path]]
            possible_shards = sidecars.classify_files(files, True)[0]
            yield from map(LocalPath, possible_shards[: 2 * _MAX_OPENED_ALIKE])

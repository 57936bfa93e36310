"""Which files are TFRecords, and how they are compressed, judged by their first bytes."""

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
from tfbridge.storage.location import Location, any_remote, each
from tfbridge.storage.naming import sidecars
from tfbridge.storage.naming.listing import Listing
from tfbridge.storage.naming.shard_sets import AS_MEANT

SNIFF_SIZE = 512

# Each shard may have a sidecar, so only some of what is passed over is opened.
_MAX_OPENED, _MAX_OPENED_ALIKE = 32, 2
_EITHER_WRAPPER = 32 + zlib.MAX_WBITS


def find_shards(
    paths: Paths, storage_options: Mapping[str, Any] | None = None, listing: Listing | None = None
) -> list[Location]:
    """`find_files`, with a warning or an error where records are passed over or splits joined."""
    files = find_files(paths, listing := listing or Listing(), storage_options)
    for remark in *listing.remarks, *_of_files(listing), *_of_directories(listing):
        warnings.warn(remark, stacklevel=2)
    return files


def detect_compression(path: str, head: bytes) -> str | None:
    """Return "gzip", "zlib" or None."""
    # A record's length can begin like either magic number, so a valid header decides first.
    if framing.starts_with_header(head):
        return None
    if head.startswith(b"\x1f\x8b"):
        return "gzip"
    if len(head) >= 2 and head[0] & 0x8F == 8 and (head[0] << 8 | head[1]) % 31 == 0:
        if head[:2].isascii():  # Some text starts like zlib.
            foreign.refuse(path, head)
        return "zlib"
    foreign.refuse(path, head)
    return None


def starts_with_record(head: bytes) -> bool:
    """Return whether a file that starts with `head` is a TFRecord file, compressed or not."""
    if framing.starts_with_header(head):
        return True
    try:
        start = zlib.decompressobj(_EITHER_WRAPPER).decompress(head, framing.HEADER.size)
    except zlib.error:
        return False
    return framing.starts_with_header(start)


def _of_files(listing: Listing) -> Iterator[str]:
    """The warning, if files that are passed over hold records."""
    alike = defaultdict(list)
    for path in listing.passed_files:
        name = path.rpartition("/")[2]
        if name[0] != "_":
            alike[name[-4:]].append(path)  # Sidecars differ in their ends, markers in their starts.
        else:
            alike[name[:4] if sidecars.is_marker(name) else name].append(path)
    some = [path for own in alike.values() for path in own[:_MAX_OPENED_ALIKE]][:_MAX_OPENED]
    if found := list(itertools.compress(some, each(holds_records, some, any_remote(some)))):
        others = ", as do others" if len(found) > 1 else ""
        yield (
            f"{min(found)} holds records{others}, but it is passed over as a marker, a sidecar or "
            "a job's unfinished output. To read it, name it as well."
        )


def _of_directories(listing: Listing) -> Iterator[str]:
    """The warning, if directories that are not searched may hold records. It may raise."""
    for directory in sorted(listing.passed_directories):
        if directory.is_remote and sidecars.is_aside(directory.name):
            continue
        # To look into a remote one would be to list all of it.
        if directory.is_remote or any(map(holds_records, _some_files(directory))):
            holds = "may hold" if directory.is_remote else "holds"
            if sidecars.is_work_directory(directory.name):
                holds = f"{holds} the unfinished output of a job, whose data may be incomplete,"
            else:
                holds = f"{holds} records"
            problem = (
                f"{directory} {holds} but is not searched. To read it, add the glob "
                f'"{os.path.join(glob.escape(directory), "**")}". To leave it out on purpose, '
                "choose the shards with a glob that does not match it."
            )
            is_certain = not (directory.is_remote or sidecars.is_work_directory(directory.name))
            if listing.is_strict and is_certain:
                raise ArgumentError(f"{problem} Or {AS_MEANT}.")
            if listing.for_joining and is_certain:
                raise ArgumentError(problem)
            yield problem
            return


def _some_files(directory: str) -> Iterator[Location]:
    """A few files from a local directory and from those below it, however much they hold."""
    pending = [directory]
    for own in itertools.islice(pending, _MAX_OPENED):
        with contextlib.suppress(OSError), os.scandir(own) as entries:
            shown = (entry for entry in entries if entry.name[0] != ".")
            first = {entry.path: entry.is_dir() for entry in itertools.islice(shown, _MAX_OPENED)}
            pending += [path for path in first if first[path]]
            files = sidecars.sift([path for path in first if not first[path]], True)[0]
            yield from map(LocalPath, files[: 2 * _MAX_OPENED_ALIKE])


def holds_records(path: Location) -> bool:
    """Whether a file starts with a record, other than the single one of a spec."""
    with contextlib.suppress(OSError, TFBridgeError):
        if (path := path.pinned()).size < framing.HEADER.size:
            return False
        with path.open(SNIFF_SIZE) as file:
            head = file.read(SNIFF_SIZE)
        if not framing.starts_with_header(head):
            return starts_with_record(head)
        is_single = framing.is_only_frame(head, path.size)
        return not (is_single and path.endswith(sidecars.SPEC_SUFFIX))
    return False

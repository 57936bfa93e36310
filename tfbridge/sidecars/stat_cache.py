"""Caching the `Shard`s of very many local files by size and times, to avoid reopening them.

The cache of one list of paths is a file with a `_ROW` for each, and then a CRC-32. It may be
deleted at any time, and is in a directory that is named for the version of its format.
"""

from __future__ import annotations

import contextlib
import hashlib
import struct
from collections.abc import Sequence
from typing import cast

from tfbridge.records.format.checksums import with_checksum, without_checksum
from tfbridge.records.format.shard import Shard, shards_at
from tfbridge.sidecars.index_cache import MANY_SHARDS
from tfbridge.sidecars.user_cache import user_cache
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import Location, any_remote, map_threaded_if_slow

# A file's `_status`, the number of its compression, and then the later fields of its `Shard`.
_ROW = struct.Struct("<qqqB16s32s?16s16s")
_COMPRESSIONS = (None, "gzip", "zlib")
_NO_SAMPLES = bytes(16)  # What packing makes of b"".


def identify_shards(paths: Sequence[Location], disk_cache: DiskCache | None) -> list[Shard]:
    """Return the `Shard` of each file. Of very many local ones, open only those that changed."""
    if len(paths) < MANY_SHARDS or any_remote(paths):
        return shards_at(paths, disk_cache)
    name = hashlib.sha256("\0".join(paths).encode(errors="surrogatepass")).hexdigest()[:32]
    cache_file = user_cache() / "rosters" / "v2" / name
    by_number = _find_unchanged(paths, _read_rows(cache_file, len(paths)))
    changed = [number for number in range(len(paths)) if number not in by_number]
    by_number.update(zip(changed, shards_at([paths[number] for number in changed])))
    shards = [by_number[number] for number in range(len(paths))]
    if changed:
        rows = b"".join(map(_pack_row, shards))
        with contextlib.suppress(OSError):  # It only saves time.
            cache_file.write_bytes(with_checksum(rows))
    return shards


def _read_rows(cache_file: Location, count: int) -> bytes:
    """Return the rows of a cache file, or b"" unless it is intact and has `count` of them."""
    with contextlib.suppress(OSError):
        rows = without_checksum(cache_file.read_bytes())
        if len(rows) == count * _ROW.size:
            return bytes(rows)
    return b""


def _find_unchanged(paths: Sequence[Location], rows: bytes) -> dict[int, Shard]:
    """Return the `Shard` of each file whose status is that of its row, by the file's number."""
    if not rows:
        return {}
    pinned = map_threaded_if_slow(lambda path: path.pinned(), paths)
    unchanged = {}
    for number, (path, row) in enumerate(zip(pinned, _ROW.iter_unpack(rows))):
        size, version, touched, compression_number, *fields = row
        if (size, version, touched) != _status(path):
            continue
        shard = Shard(path, _COMPRESSIONS[compression_number], *fields)
        if shard.samples == _NO_SAMPLES:
            shard = shard._replace(samples=b"")
        unchanged[number] = shard
    return unchanged


def _pack_row(shard: Shard) -> bytes:
    path, compression, *fields = shard
    return _ROW.pack(*_status(path), _COMPRESSIONS.index(compression), *fields)


def _status(path: Location) -> tuple[int, int, int]:
    """Return a pinned local file's size, and when its content and its status last changed."""
    return path.size, path.version, cast(LocalPath, path).touched

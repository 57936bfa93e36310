"""What opening very many local files found, so that next time a look at their status will do.

A roster is disposable: a `_ROW` for each file, then a CRC-32, in a directory named for its version.
"""

from __future__ import annotations

import contextlib
import hashlib
import struct
from collections.abc import Sequence
from typing import Any

from tfbridge.records.format.checksums import with_checksum, without_checksum
from tfbridge.records.format.shard import Shard, shards_at
from tfbridge.sidecars.index_cache import MANY
from tfbridge.sidecars.user_cache import user_cache
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.location import Location, any_remote, each_as_suits

# The size and both times of a file, then the rest of its `Shard`.
_ROW = struct.Struct("<qqqB16s32s?16s16s")
_NO_SAMPLES = bytes(16)
_COMPRESSIONS = None, "gzip", "zlib"


def remembered_shards(paths: Sequence[Location], disk_cache: DiskCache | None) -> list[Shard]:
    """`shards_at`, which of very many local files opens only those that have been touched."""
    if len(paths) < MANY or any_remote(paths):
        return shards_at(paths, disk_cache)
    name = hashlib.sha256("\0".join(paths).encode(errors="surrogatepass")).hexdigest()[:32]
    roster = user_cache() / "rosters" / "v2" / name
    shards = _untouched(paths, _rows_in(roster, len(paths)))
    if touched := [number for number, shard in enumerate(shards) if shard is None]:
        for number, shard in zip(touched, shards_at([paths[number] for number in touched])):
            shards[number] = shard
        rows = b"".join(map(_row, shards))
        with contextlib.suppress(OSError):  # It only saves time.
            roster.write_bytes(with_checksum(rows))
    return shards


def _rows_in(roster: Location, count: int) -> bytes:
    with contextlib.suppress(OSError):
        if len(rows := without_checksum(roster.read_bytes())) == count * _ROW.size:
            return bytes(rows)
    return b""


def _untouched(paths: Sequence[Location], rows: bytes) -> list[Any]:
    """The `Shard` of each file whose status is that of its row, and None for the others."""
    if not rows:
        return [None] * len(paths)
    pinned = each_as_suits(lambda path: path.pinned(), paths)
    return [
        _shard(path, *row[3:]) if row[:3] == _status(path) else None
        for path, row in zip(pinned, _ROW.iter_unpack(rows))
    ]


def _shard(path: Location, compression: int, *fields: Any) -> Shard:
    shard = Shard(path, _COMPRESSIONS[compression], *fields)
    return shard._replace(samples=b"") if shard.samples == _NO_SAMPLES else shard


def _row(shard: Shard) -> bytes:
    return _ROW.pack(*_status(shard.path), _COMPRESSIONS.index(shard.compression), *shard[2:])


def _status(path: Any) -> tuple[int, int, int]:
    return path.size, path.version, path.touched

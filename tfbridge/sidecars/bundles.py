"""Storing the indexes of very many small shards in 256 files, the *bundles* (see docs/files.md).

A bundle has a preamble, the sorted keys of its entries, the bounds of those, the entries, and a
checksum. An entry is what an index's own file would hold. Its key is a hash of that file's name.
"""

from __future__ import annotations

import bisect
import hashlib
import os
import struct
from collections.abc import Mapping

import numpy as np

from tfbridge.arrays import run_bounds
from tfbridge.errors import StorageError
from tfbridge.records.format.checksums import with_checksum, without_checksum
from tfbridge.records.format.shard import Shard
from tfbridge.storage.discovery import INDEX_SUFFIX
from tfbridge.storage.location import Location

_MAGIC = b"TFBUNDLE"
_VERSION = 1
_PREAMBLE = struct.Struct("<8sII")  # The magic, the version and the number of entries.
_WORD_BYTES = 8  # Of a key, and of a bound.


class Bundles:
    """The bundles of the indexes with one `tag` in a directory. Each is read once, when needed."""

    def __init__(self, directory: Location, tag: str) -> None:
        self._directory = directory
        self._tag = tag
        self._loaded: dict[int, _Bundle] = {}

    def __reduce__(self) -> tuple[type[Bundles], tuple[Location, str]]:
        return Bundles, (self._directory, self._tag)

    def path(self, number: int) -> Location:
        return self._directory / f"bundle-{number:02x}{self._tag}{INDEX_SUFFIX}"

    def find(self, number: int, name: str) -> bytes | None:
        """Return the index of this name in a bundle, or None."""
        bundle = self._loaded.get(number)
        if bundle is None:
            bundle = self._load(number)
        return bundle.find(_key_of(name))

    def forget(self, number: int) -> None:
        """Read a bundle again when it is next needed."""
        self._loaded.pop(number, None)

    def add(self, number: int, indexes: Mapping[str, bytes]) -> None:
        """Store indexes, by their names, beside those that a bundle has."""
        entries = self._load(number).entries()
        for name, index in indexes.items():
            entries[_key_of(name)] = index
        data = _serialize(entries)
        self.path(number).write_bytes(data)
        self._loaded[number] = _Bundle(data)

    def _load(self, number: int) -> _Bundle:
        try:
            data = self.path(number).read_bytes()
        except StorageError:
            raise
        except OSError:
            data = b""
        bundle = _Bundle(data)
        self._loaded[number] = bundle
        return bundle


def bundle_of(shard: Shard) -> int:
    """Return the number of the bundle in which a shard's index belongs."""
    return shard.fingerprint[0]


class _Bundle:
    """A bundle that has been read. One that is damaged, or of another version, is empty."""

    def __init__(self, data: bytes) -> None:
        body = bytes(without_checksum(data))
        count = _count_entries(body)
        entries_start = _entries_start(count)
        table = body[_PREAMBLE.size : entries_start] if count else b""
        words = np.frombuffer(table, "<u8").astype("u8")
        # As memoryviews, whose items are Python's ints.
        self._keys = words[:count].data
        self._bounds = words[count:].data
        self._entries = body[entries_start:]

    def find(self, key: int) -> bytes | None:
        position = bisect.bisect_left(self._keys, key)
        if position < len(self._keys) and self._keys[position] == key:
            return self._entry_at(position)
        return None

    def entries(self) -> dict[int, bytes]:
        return {key: self._entry_at(position) for position, key in enumerate(self._keys)}

    def _entry_at(self, position: int) -> bytes:
        return self._entries[self._bounds[position] : self._bounds[position + 1]]


def _serialize(entries: dict[int, bytes]) -> bytes:
    keys = sorted(entries)
    indexes = [entries[key] for key in keys]
    bounds = run_bounds(list(map(len, indexes)))
    preamble = _PREAMBLE.pack(_MAGIC, _VERSION, len(keys))
    table = np.array(keys, "<u8").tobytes() + bounds.astype("<u8").tobytes()
    return with_checksum(b"".join([preamble, table, *indexes]))


def _count_entries(body: bytes) -> int:
    """Return the number of entries that the preamble gives, or 0 if it is not valid."""
    if len(body) <= _PREAMBLE.size:
        return 0
    magic, version, count = _PREAMBLE.unpack_from(body)
    if (magic, version) != (_MAGIC, _VERSION) or _entries_start(count) > len(body):
        return 0
    return int(count)


def _entries_start(count: int) -> int:
    num_bounds = count + 1
    return _PREAMBLE.size + _WORD_BYTES * (count + num_bounds)


def _key_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:_WORD_BYTES], "little")

"""The indexes of very many small files, kept in 256 bundles (see docs/files.md)."""

from __future__ import annotations

import bisect
import hashlib
import os
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfbridge.arrays import run_bounds
from tfbridge.errors import StorageError
from tfbridge.records.format.checksums import with_checksum, without_checksum
from tfbridge.records.format.shard import Shard
from tfbridge.storage.discovery import INDEX_SUFFIX
from tfbridge.storage.location import Location

_MAGIC, _VERSION = b"TFBUNDLE", 1
_PREAMBLE = struct.Struct("<8sII")


class Bundles:
    """The bundles of one kind of index in a directory. Each is read once, when it is needed.

    An entry is what the index's own file would hold, and is found by that file's name.
    """

    def __init__(self, directory: Location, tag: str) -> None:
        self._directory, self._tag = directory, tag
        self._read: dict[int, _Bundle] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Bundles, (self._directory, self._tag)

    def path(self, number: int) -> Location:
        return self._directory / f"bundle-{number:02x}{self._tag}{INDEX_SUFFIX}"

    def find(self, number: int, name: str) -> bytes | None:
        return (self._read.get(number) or self._load(number)).find(_key(name))

    def forget(self, number: int) -> None:
        self._read.pop(number, None)

    def add(self, number: int, indexes: Mapping[str, bytes]) -> None:
        """Store indexes, by their names, beside those that a bundle has."""
        entries = {**self._load(number).entries(), **{_key(n): own for n, own in indexes.items()}}
        keys = sorted(entries)
        stored = [entries[key] for key in keys]
        cuts = run_bounds(list(map(len, stored)))
        columns = np.array(keys, "<u8").tobytes(), cuts.astype("<u8").tobytes()
        body = b"".join([_PREAMBLE.pack(_MAGIC, _VERSION, len(keys)), *columns, *stored])
        self.path(number).write_bytes(data := with_checksum(body))
        self._read[number] = _Bundle(data)

    def _load(self, number: int) -> _Bundle:
        try:
            data = self.path(number).read_bytes()
        except StorageError:
            raise
        except OSError:
            data = b""
        self._read[number] = bundle = _Bundle(data)
        return bundle


def bundle_of(shard: Shard) -> int:
    """The number of the bundle in which a shard's index belongs."""
    return shard.fingerprint[0]


class _Bundle:
    """A stored bundle. One that is damaged, or of another version, is empty."""

    def __init__(self, data: bytes) -> None:
        body, count = bytes(without_checksum(data)), 0
        if len(body) > _PREAMBLE.size:
            magic, version, claimed = _PREAMBLE.unpack_from(body)
            if (magic, version) == (_MAGIC, _VERSION) and 16 * claimed + 24 <= len(body):
                count = claimed
        end = _PREAMBLE.size + 16 * count + 8
        numbers = np.frombuffer(body[_PREAMBLE.size : end] if count else b"", "<u8").astype("u8")
        self._keys, self._cuts, self._data = numbers[:count].data, numbers[count:].data, body[end:]

    def find(self, key: int) -> bytes | None:
        at = bisect.bisect_left(self._keys, key)
        return self._entry(at) if at < len(self._keys) and self._keys[at] == key else None

    def entries(self) -> dict[int, bytes]:
        return {key: self._entry(at) for at, key in enumerate(self._keys)}

    def _entry(self, at: int) -> bytes:
        return self._data[self._cuts[at] : self._cuts[at + 1]]


def _key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:8], "little")

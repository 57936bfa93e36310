"""Many files seen as one numbered sequence of records."""

from __future__ import annotations

import functools
import hashlib
import os
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.errors import CorruptRecordError, RowError, TFBridgeError, place
from tfbridge.host import shared_memory
from tfbridge.records.format.finding import find_shards
from tfbridge.records.format.index_store import Extent, IndexStore
from tfbridge.records.format.shard import shards_at
from tfbridge.storage.discovery import Paths
from tfbridge.storage.disk_cache import DiskCache

_MAX_PRIVATE_RECORDS = 1 << 17
_NARROW_BYTES = 1 << 32


class Stretch(NamedTuple):
    """Some records of a file, whose number of records is on record in `listed_in`."""

    path: str
    records: range
    num_records: int
    listed_in: str

    def miscounted(self, found: object) -> CorruptRecordError:
        return CorruptRecordError(
            f"{self.path}: expected {self.num_records} records, as {self.listed_in} says, "
            f"found {found}. Copy both files again, from one preparation of the dataset."
        )


class Stretches(tuple[Stretch, ...]):
    """Takes the place of paths."""


class Access(NamedTuple):
    """With `salvages`, each damaged place in a file counts as a record that cannot be read.

    With `is_sequential`, nothing needs offsets where metadata gives the counts.
    """

    storage_options: Mapping[str, Any] | None = None
    disk_cache: DiskCache | None = None
    salvages: bool = False
    is_sequential: bool = False


class Catalog:
    """It holds no file open, so that it can be forked and pickled.

    Shard s has the records from `first_records[s]`, which are `stretches[s].records` of its file.
    Only counts are learned at the start. A shard's offsets are loaded when they are first needed,
    into memory that the host's processes share.
    """

    def __init__(
        self,
        paths: Paths | Stretches,
        index_dir: str | os.PathLike[str] | None = None,
        access: Access = Access(),  # noqa: B008
    ) -> None:
        listed = paths if isinstance(paths, Stretches) else ()
        files = [s.path for s in listed] or find_shards(cast(Paths, paths), access.storage_options)
        self.shards = shards = shards_at(files, access.disk_cache)
        self.salvages, self.is_remote = access.salvages, any(shard.is_remote for shard in shards)
        self._store = IndexStore(index_dir, access.salvages, access.storage_options)
        # Metadata that gives the counts spares a download of everything.
        self.is_indexed = (
            not (listed and self.is_remote and access.is_sequential) or access.salvages
        )
        self.is_indexed |= any(shard.compression for shard in shards)
        if self.is_indexed:
            self._extents = self._store.extents(shards)
        else:
            self._extents = [Extent(own.num_records, s.size) for own, s in zip(listed, shards)]
        self.stretches = listed or [
            Stretch(shard.path, range(count), count, "its index")
            for shard, (count, _) in zip(shards, self._extents)
        ]
        for stretch, (count, _) in zip(self.stretches, self._extents):
            if count != stretch.num_records:
                raise stretch.miscounted(count)
        self.first_records = np.cumsum([0, *(len(own.records) for own in self.stretches)])
        self.num_records = int(self.first_records[-1])
        self.num_bytes = sum(  # Of a slice, an estimate.
            size * len(own.records) // max(count, 1)
            for own, (count, size) in zip(self.stretches, self._extents)
        )

        is_narrow = all(size < _NARROW_BYTES for _, size in self._extents)
        self._dtype, entries = (
            np.dtype("u4" if is_narrow else "i8"),
            2 * len(shards) + self.num_records,
        )
        self._private: Ints | None = None
        self._shared: shared_memory.SharedMemory | None = None
        if self.num_records <= _MAX_PRIVATE_RECORDS and not self.is_remote:
            self._private = np.zeros(entries, self._dtype)
            self._load(np.arange(len(shards)))
        else:
            key, start = hashlib.sha256(self.identity.encode()).digest(), shared_memory.KEY_BYTES
            size, flags = (start + n * self._dtype.itemsize for n in (entries, len(shards)))
            self._shared = shared_memory.attach(key, size, flags)

    @property
    def identity(self) -> str:
        """Changes with the files, even where `digest` does not."""
        files = [(s.fingerprint, own.records) for s, own in zip(self.shards, self.stretches)]
        return repr((files, self.salvages))

    @property
    def inflated_bytes(self) -> int:
        """The size of the compressed shards once decompressed."""
        return sum(
            size for shard, (_, size) in zip(self.shards, self._extents) if shard.compression
        )

    @functools.cached_property
    def digest(self) -> str:
        """Tells datasets apart, whatever their paths, times and compression.

        Saved states hold it: never change how it is computed.
        """
        digest = hashlib.sha256()
        for shard, stretch, (_, size) in zip(self.shards, self.stretches, self._extents):
            if records := stretch.records:
                digest.update(struct.pack("<QQ", len(records), size) + shard.opening_digest)
                digest.update(struct.pack("<Q", records.start) if records.start else b"")
        return digest.hexdigest()[:32]

    def shards_of(self, records: Any) -> Any:
        return np.searchsorted(self.first_records, records, "right") - 1

    def spans(self, records: Ints) -> tuple[Ints, Ints, Ints]:
        """Each record's shard, and its start and end in that file's uncompressed bytes."""
        shards, table = self.shards_of(records), self.table()
        if not (is_loaded := table[shards]).all():
            self._load(np.unique(shards[is_loaded == 0]))
        places = records + shards + len(self.shards)
        return shards, table[places].astype(np.int64), table[places + 1].astype(np.int64)

    def located(self, failure: RowError, records: Ints) -> TFBridgeError:
        """The error about one row of `records`, with that record's place in front."""
        record = int(records[failure.row])
        error = type(failure.error)(f"{self.describe(record)}: {failure.error}")
        if isinstance(error, CorruptRecordError):
            error._record = record
        return error

    def describe(self, record: int) -> str:
        (number,), (offset,), _ = self.spans(np.array([record]))
        shard, within = self.shards[number], int(record - self.first_records[number])
        return place(
            shard.path, self.stretches[number].records[within], offset, bool(shard.compression)
        )

    def table(self) -> Ints:
        """For each shard whether it is loaded, and then each shard's offsets and its end."""
        if self._shared is None:
            return cast(Ints, self._private)
        return np.frombuffer(self._shared.data, self._dtype, offset=shared_memory.KEY_BYTES)

    def _load(self, numbers: Ints) -> None:
        table = self.table()
        for number in numbers.tolist():
            offsets, stretch = self._store.offsets(self.shards[number]), self.stretches[number]
            if len(offsets) - 1 != stretch.num_records:
                raise stretch.miscounted(len(offsets) - 1)
            own = offsets[stretch.records.start : stretch.records.stop + 1]
            at = int(len(self.shards) + number + self.first_records[number])
            if self._shared is None:
                table[at : at + len(own)], table[number] = own, 1
            else:
                start = shared_memory.KEY_BYTES + at * self._dtype.itemsize
                self._shared.write(start, own.astype(self._dtype).tobytes())
                with self._shared.locked():  # Makes the offsets visible before their flag.
                    table[number] = 1

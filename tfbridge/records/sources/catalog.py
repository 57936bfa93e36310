"""Many files seen as one numbered sequence of records."""

from __future__ import annotations

import functools
import hashlib
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from tfbridge import moved
from tfbridge.arrays import Ints, run_bounds, run_index
from tfbridge.errors import CorruptRecordError, describe_record
from tfbridge.host import shared_memory
from tfbridge.records.format.payloads import readable_sizes
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.sniffing import find_shards
from tfbridge.records.sources.offset_index import Extent, OffsetIndex
from tfbridge.sidecars.stat_cache import identify_shards
from tfbridge.sidecars.store import sidecar_directories
from tfbridge.storage.discovery import Path, Paths
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.location import Location, any_remote
from tfbridge.storage.naming.listing import Listing

_MAX_PRIVATE_RECORDS = 1 << 17  # The offsets of more are shared between processes.
_UINT32_LIMIT = 1 << 32
_MAX_LOADED_FOR_SIZES = 16
_SMALL_RECORD_BYTES = 4096


class ShardSlice(NamedTuple):
    """Some `records` of a file that has `num_records` in all, according to `listed_in`."""

    path: Location
    records: range
    num_records: int
    listed_in: str

    def wrong_count_error(self, found: object) -> CorruptRecordError:
        """Return the error for a file in which another number of records was found."""
        return CorruptRecordError(
            f"{self.path}: expected {self.num_records} records, as {self.listed_in} says, "
            f"found {found}. Copy both files again, from one preparation of the dataset."
        )


class ShardSlices(tuple[ShardSlice, ...]):
    """The parts of files that metadata selects, which a `Catalog` takes in place of paths."""


class RecordIndex(Protocol):
    """Tells a catalog where the records of its shards are."""

    @property
    def directories(self) -> Sequence[Location]:
        """Where the dataset's sidecars are kept."""

    def extents(self, shards: Sequence[Shard]) -> list[Extent]:
        """Return the size of each shard."""

    def offsets(self, shard: Shard) -> Ints:
        """Return where each record of a shard starts, and then where the last one ends."""


class Catalog:
    """The shards of a dataset, and where each record is. It holds no file open.

    Shard s has the records from `first_records[s]` on, and `stretches[s]` is the `ShardSlice` that
    says which records of its file those are. Only counts are learned at the start. A shard's
    offsets are loaded when they are first needed, into memory that the host's processes share.

    With `salvages`, each damaged region of a file counts as a record that cannot be read. With
    `is_sequential`, nothing needs offsets where metadata gives the counts. `index` replaces the
    usual `OffsetIndex`. Users' pickles fix the names of the attributes.
    """

    def __init__(
        self,
        paths: Paths | ShardSlices,
        index_dir: Path | None = None,
        storage_options: Mapping[str, Any] | None = None,
        disk_cache: DiskCache | None = None,
        salvages: bool = False,
        is_sequential: bool = False,
        index: RecordIndex | None = None,
    ) -> None:
        listed = paths if isinstance(paths, ShardSlices) else ()
        if listed:
            files = [part.path for part in listed]
        else:
            files = find_shards(cast(Paths, paths), storage_options, Listing(for_dataset=True))
        self.shards = identify_shards(files, disk_cache)
        self.salvages = salvages
        self.disk_cache = disk_cache
        self.is_remote = any_remote(files)
        is_compressed = any(shard.compression for shard in self.shards)
        self.can_seek = not (self.is_remote or is_compressed)  # Cheaply, that is.
        self.index = index or OffsetIndex(sidecar_directories(index_dir, storage_options), salvages)

        # Metadata that gives the counts spares a download of everything.
        counts_suffice = bool(listed) and self.is_remote and is_sequential
        self.is_indexed = not counts_suffice or salvages or is_compressed
        if self.is_indexed:
            extents = self.index.extents(self.shards)
        else:
            extents = [
                Extent(part.num_records, shard.size) for part, shard in zip(listed, self.shards)
            ]
        self.stretches: Sequence[ShardSlice] = listed or _whole_slices(self.shards, extents)
        for part, extent in zip(self.stretches, extents):
            if extent.num_records != part.num_records:
                raise part.wrong_count_error(extent.num_records)

        self._file_bytes = [extent.num_bytes for extent in extents]  # Uncompressed.
        self._mean_sizes: Ints = np.array(
            [extent.num_bytes // max(extent.num_records, 1) for extent in extents]
        )
        self.first_records = run_bounds([len(part.records) for part in self.stretches])
        self.num_records = int(self.first_records[-1])
        self.num_bytes = sum(  # Of a slice, an estimate.
            size * len(part.records) // max(part.num_records, 1)
            for part, size in zip(self.stretches, self._file_bytes)
        )
        self._dtype = np.dtype("u4" if max(self._file_bytes) < _UINT32_LIMIT else "i8")
        # The `table` is in one of these.
        self._private: Ints | None = None
        self._shared: shared_memory.SharedMemory | None = None
        self._create_table(extents)

    @property
    def identity(self) -> str:
        """A name for these very files, which changes with them even where `digest` does not."""
        files = [
            (shard.fingerprint, part.records) for shard, part in zip(self.shards, self.stretches)
        ]
        return repr((files, self.salvages))

    @functools.cached_property
    def inflated_bounds(self) -> Ints:
        """The `run_bounds` of the compressed shards once decompressed. The others take no room."""
        shard_sizes = zip(self.shards, self._file_bytes)
        return run_bounds([size if shard.compression else 0 for shard, size in shard_sizes])

    @property
    def inflated_bytes(self) -> int:
        """The size of the compressed shards once decompressed."""
        return int(self.inflated_bounds[-1])

    @functools.cached_property
    def spool(self) -> shared_memory.SharedFile:
        """The temporary file in which the host's processes keep the decompressed shards."""
        key = hashlib.sha256(b"spool" + self.identity.encode()).digest()
        size = shared_memory.KEY_BYTES + len(self.shards)
        return shared_memory.SharedFile.attach(key, size, size)

    @property
    def digest(self) -> str:
        """A hash that tells datasets apart, whatever their paths, times and compression.

        Saved states hold it: never change how it is computed.
        """
        digest = hashlib.sha256()
        for shard, part, size in zip(self.shards, self.stretches, self._file_bytes):
            if not part.records:
                continue
            digest.update(struct.pack("<QQ", len(part.records), size) + shard.opening_digest)
            if part.records.start:
                digest.update(struct.pack("<Q", part.records.start))
        return digest.hexdigest()[:32]

    @property
    def samples(self) -> str:
        """A hash of how the files are stored, then a colon, then one of samples from across them.

        Saved states hold it. The second part can be compared only where the first is the same.
        It is empty if the files are remote, or so small that `digest` covers them.
        """
        if not any(shard.samples for shard in self.shards):
            return ""
        storage = hashlib.sha256()
        content = hashlib.sha256()
        for shard, part in zip(self.shards, self.stretches):
            if part.records:
                storage.update(struct.pack("<Q?", shard.size, bool(shard.samples)))
                storage.update((shard.compression or "").encode())
                content.update(shard.samples)
        return f"{storage.hexdigest()[:16]}:{content.hexdigest()[:16]}"

    def spans(self, records: Ints) -> tuple[Ints, Ints, Ints]:
        """Return each record's shard, and its start and end in that file's uncompressed bytes."""
        shards = run_index(self.first_records, records)
        table = self.table()
        largest_frames = table[shards]
        if not largest_frames.all():
            for number in np.unique(shards[largest_frames == 0]).tolist():
                self._load_offsets(number)
        # Each earlier shard has one entry more than it has records.
        entries = records + shards + len(self.shards)
        return shards, table[entries].astype(np.int64), table[entries + 1].astype(np.int64)

    def sizes(self, records: Ints) -> Ints:
        """Return about how many bytes it takes to read each record.

        If all records are small, each gets the dataset's mean. If many indexes would have to be
        loaded first, each gets its shard's mean.
        """
        largest_frames = self.table()[: len(self.shards)]
        if not largest_frames.all():
            shards: Ints = run_index(self.first_records, records)
            unloaded = np.unique(shards[largest_frames[shards] == 0])
            if len(unloaded) > _MAX_LOADED_FOR_SIZES or not self.is_indexed:
                return self._mean_sizes[shards]
        elif largest_frames.max() <= _SMALL_RECORD_BYTES:
            return np.broadcast_to(self.num_bytes // self.num_records, len(records))
        _, starts, ends = self.spans(records)
        return readable_sizes(ends - starts)

    def mean_size(self, record: int) -> int:
        """Return the mean bytes of the records in the same shard as this one."""
        return int(self._mean_sizes[run_index(self.first_records, record)])

    def evict(self, records: Ints) -> bool:
        """Drop the cached downloads of records that seem damaged. Return whether there were any."""
        if not self.disk_cache:
            return False
        shards, starts, ends = self.spans(records)
        has_evicted = False
        for number, start, end in zip(shards.tolist(), starts.tolist(), ends.tolist()):
            shard = self.shards[number]
            if not shard.compression and shard.path.evict(start, end):
                has_evicted = True
        return has_evicted

    def describe(self, record: int) -> str:
        """Say where a record is: its file, its number there and its byte offset."""
        (number,), (offset,), _ = self.spans(np.array([record]))
        shard = self.shards[number]
        record_in_file = self.stretches[number].records[int(record - self.first_records[number])]
        return describe_record(shard.path, record_in_file, offset, bool(shard.compression))

    def table(self) -> Ints:
        """Return the table of offsets.

        It starts with the size of each shard's largest frame, which is 0 until the shard's offsets
        are loaded. Then come, for each shard, the offsets of its records and the end of the last.
        """
        if self._shared is None:
            assert self._private is not None
            return self._private
        return np.frombuffer(self._shared.data, self._dtype, offset=shared_memory.KEY_BYTES)

    def _create_table(self, extents: list[Extent]) -> None:
        num_shards = len(self.shards)
        num_entries = 2 * num_shards + self.num_records
        if all(part.num_records == len(part.records) == 1 for part in self.stretches):
            # Each file is one frame, which ends at the file's size.
            self._private = np.zeros(num_entries, self._dtype)
            self._private[:num_shards] = self._file_bytes
            self._private[num_shards + 1 :: 2] = self._file_bytes
        elif self.num_records <= _MAX_PRIVATE_RECORDS and not self.is_remote:
            self._private = np.zeros(num_entries, self._dtype)
            for number, extent in enumerate(extents):
                self._load_offsets(number, extent.offsets)
        else:
            key = hashlib.sha256(self.identity.encode()).digest()
            size = self._shared_offset(num_entries)
            offsets_start = self._shared_offset(num_shards)
            self._shared = shared_memory.SharedMemory.attach(key, size, offsets_start)

    def _load_offsets(self, number: int, offsets: Ints | None = None) -> None:
        """Enter a shard's offsets in the table. Those of its whole file may be given."""
        table = self.table()
        part = self.stretches[number]
        if offsets is None:
            offsets = self.index.offsets(self.shards[number])
        if len(offsets) - 1 != part.num_records:
            raise part.wrong_count_error(len(offsets) - 1)
        offsets = offsets[part.records.start : part.records.stop + 1]
        first_entry = int(len(self.shards) + number + self.first_records[number])
        largest_frame = np.diff(offsets).max(initial=1)
        if self._shared is None:
            table[first_entry : first_entry + len(offsets)] = offsets
            table[number] = largest_frame
        else:
            data = offsets.astype(self._dtype).tobytes()
            self._shared.write(self._shared_offset(first_entry), data)
            with self._shared.locked():  # Makes the offsets visible before they count as loaded.
                table[number] = largest_frame

    def _shared_offset(self, entry: int) -> int:
        """Return the byte at which an entry of the table is in shared memory."""
        return shared_memory.KEY_BYTES + entry * self._dtype.itemsize


def _whole_slices(shards: list[Shard], extents: list[Extent]) -> list[ShardSlice]:
    return [
        ShardSlice(shard.path, range(extent.num_records), extent.num_records, "its index")
        for shard, extent in zip(shards, extents)
    ]


moved.keep_old_names(__name__)

"""Many files seen as one numbered sequence of records."""

from __future__ import annotations

import functools
import hashlib
import os
import struct
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tfbridge.errors import CorruptRecordError, RowError, TFBridgeError, place
from tfbridge.records.discovery import Paths, find_files
from tfbridge.records.index import Shard
from tfbridge.records.index_store import load_offsets


class Stretch(NamedTuple):
    """Some records of a file, whose number of records is on record in `listed_in`."""

    path: str
    records: range
    num_records: int
    listed_in: str


class Stretches(tuple[Stretch, ...]):
    """Takes the place of paths."""


class Catalog:
    """Plain data, with nothing open, so that it can be forked and pickled.

    Offsets count through all files' uncompressed bytes laid end to end: record r is
    `offsets[r]` to `offsets[r + 1]`, and shard s starts at `first_records[s]` and `bases[s]`.
    Of a stretch, `skipped_records[s]` and `skipped_bytes[s]` come before that in the file.
    """

    def __init__(
        self, paths: Paths | Stretches, index_dir: str | os.PathLike[str] | None = None
    ) -> None:
        stretches = paths if isinstance(paths, Stretches) else ()
        files = [part.path for part in stretches] or find_files(cast(Paths, paths))
        self.shards = [Shard.at(path) for path in files]
        per_shard = load_offsets(self.shards, index_dir)
        self.skipped_records = np.zeros(len(files), np.int64)
        for number, stretch in enumerate(stretches):
            per_shard[number] = _within(stretch, per_shard[number])
            self.skipped_records[number] = stretch.records.start
        self.skipped_bytes = np.array([offsets[0] for offsets in per_shard], np.int64)
        self.first_records = np.cumsum([0] + [len(offsets) - 1 for offsets in per_shard])
        self.bases = np.cumsum([0] + [int(offsets[-1] - offsets[0]) for offsets in per_shard])
        self.num_records = int(self.first_records[-1])
        self.offsets = np.empty(self.num_records + 1, np.int64)
        for offsets, first, base in zip(per_shard, self.first_records, self.bases):
            np.add(offsets, base - offsets[0], out=self.offsets[first : first + len(offsets)])

    @property
    def identity(self) -> str:
        """Changes with the files, even where `digest` does not."""
        files = [shard.fingerprint for shard in self.shards]
        return repr((files, self.skipped_records.tolist(), self.first_records.tolist()))

    @property
    def inflated_bytes(self) -> int:
        """The size of the compressed shards once decompressed."""
        sizes = np.diff(self.bases).tolist()
        return sum(size for shard, size in zip(self.shards, sizes) if shard.compression)

    @functools.cached_property
    def digest(self) -> str:
        """Tells datasets apart, whatever their paths, times and compression.

        Saved states hold it: never change how it is computed.
        """
        digest = hashlib.sha256()
        counts, sizes = np.diff(self.first_records).tolist(), np.diff(self.bases).tolist()
        for shard, count, size, skipped in zip(self.shards, counts, sizes, self.skipped_records):
            if count:
                digest.update(struct.pack("<QQ", count, size) + shard.opening_digest)
                digest.update(struct.pack("<Q", skipped) if skipped else b"")
        return digest.hexdigest()[:32]

    def located(self, failure: RowError, records: NDArray[np.int64]) -> TFBridgeError:
        """The error about one row of `records`, with that record's place in front."""
        return type(failure.error)(f"{self.describe(int(records[failure.row]))}: {failure.error}")

    def describe(self, record: int) -> str:
        number = int(np.searchsorted(self.first_records, record, "right")) - 1
        shard = self.shards[number]
        offset = int(self.offsets[record] - self.bases[number] + self.skipped_bytes[number])
        within = int(record - self.first_records[number] + self.skipped_records[number])
        return place(shard.path, within, offset, bool(shard.compression))


def _within(stretch: Stretch, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    if len(offsets) - 1 != stretch.num_records:
        raise CorruptRecordError(
            f"{stretch.path}: expected {stretch.num_records} records, as {stretch.listed_in} says, "
            f"found {len(offsets) - 1}. Copy both files again, from one preparation of the dataset."
        )
    return offsets[stretch.records.start : stretch.records.stop + 1]

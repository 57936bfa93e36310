"""Many files seen as one numbered sequence of records."""

from __future__ import annotations

import functools
import hashlib
import os
import struct

import numpy as np
from numpy.typing import NDArray

from tfbridge.errors import RowError, TFBridgeError, place
from tfbridge.records.discovery import Paths, find_files
from tfbridge.records.index import Shard
from tfbridge.records.index_store import load_offsets


class Catalog:
    """Plain data, with nothing open, so that it can be forked and pickled.

    Offsets count through all files' uncompressed bytes laid end to end: record r is
    `offsets[r]` to `offsets[r + 1]`, and shard s starts at `first_records[s]` and `bases[s]`.
    """

    def __init__(self, paths: Paths, index_dir: str | os.PathLike[str] | None = None) -> None:
        self.shards = [Shard.at(path) for path in find_files(paths)]
        per_shard = load_offsets(self.shards, index_dir)
        self.first_records = np.cumsum([0] + [len(offsets) - 1 for offsets in per_shard])
        self.bases = np.cumsum([0] + [int(offsets[-1]) for offsets in per_shard])
        self.num_records = int(self.first_records[-1])
        self.offsets = np.empty(self.num_records + 1, np.int64)
        for offsets, first, base in zip(per_shard, self.first_records, self.bases):
            np.add(offsets, base, out=self.offsets[first : first + len(offsets)])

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
        for shard, count, size in zip(self.shards, counts, sizes):
            if count:
                digest.update(struct.pack("<QQ", count, size) + shard.opening_digest)
        return digest.hexdigest()[:32]

    def located(self, failure: RowError, records: NDArray[np.int64]) -> TFBridgeError:
        """The error about one row of `records`, with that record's place in front."""
        return type(failure.error)(f"{self.describe(int(records[failure.row]))}: {failure.error}")

    def describe(self, record: int) -> str:
        number = int(np.searchsorted(self.first_records, record, "right")) - 1
        shard = self.shards[number]
        offset = int(self.offsets[record] - self.bases[number])
        within = int(record - self.first_records[number])
        return place(shard.path, within, offset, bool(shard.compression))

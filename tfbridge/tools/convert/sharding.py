"""Writing framed records to shards, in their order or shuffled, in bounded memory.

To shuffle, each record gets a random key, and the records are sorted by key, on disk if need be.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Bytes, Ints, UInts, part_sizes, run_bounds
from tfbridge.backends.selection import Backend, backend_for
from tfbridge.plan.hashing import hash_with_key
from tfbridge.records.format.framing import OVERHEAD
from tfbridge.records.format.payloads import Payloads
from tfbridge.storage.sink import Sink
from tfbridge.storage.staging import OutputSet
from tfbridge.tools.blocks import frames_block, write_blocks
from tfbridge.writing.shard_files import FilledShards

_BUFFERED_BYTES = 32 << 20  # What a sort keeps in memory.
_BUCKET_BITS = 8  # How many bits of a key choose its bucket.
_KEY_BITS = 64


class Sharding(NamedTuple):
    """How records become shards: `num_shards` equal ones, or else ones of up to `max_bytes`."""

    num_shards: int | None
    max_bytes: int
    compression: str | None
    shuffle_key: np.uint64 | None  # None keeps the order.

    def write(self, batches: Iterator[Payloads], num_records: int | None, output: OutputSet) -> int:
        """Stage the shards, and return their number. `num_records` is None if it is not known."""
        needs_count = self.num_shards is not None and num_records is None
        if self.shuffle_key is not None or needs_count:
            batches, num_records = self._buffer_all(batches, output)
        if self.num_shards is None or num_records is None:
            return self._write_by_size(batches, output)
        shard_sizes = part_sizes(num_records, self.num_shards)
        write_blocks(map(frames_block, batches), shard_sizes, output, self.compression)
        return self.num_shards

    def _buffer_all(
        self, batches: Iterator[Payloads], output: OutputSet
    ) -> tuple[Iterator[Payloads], int]:
        """Read all the records. Return them again, shuffled if that is wanted, with their count."""
        path = output.scratch("pile")
        store: _SpillFile | _ExternalSorter
        if self.shuffle_key is None:
            store = _SpillFile(path)
            chunks = _assign_keys(batches, np.uint64(0))  # The keys go unused.
        else:
            store = _ExternalSorter(path, _KEY_BITS)
            chunks = _assign_keys(batches, self.shuffle_key)
        num_records = sum(map(store.add, chunks))
        stored = (Payloads.framed(chunk.data, run_bounds(chunk.sizes)) for chunk in store.drain())
        return stored, num_records

    def _write_by_size(self, batches: Iterator[Payloads], output: OutputSet) -> int:
        """Fill one shard after another up to `max_bytes`, and return their number."""
        shards = FilledShards(lambda number: output.sink(number, self.compression), self.max_bytes)
        for frames in batches:
            shards.add_frames(frames)
        shards.close()
        return len(shards.lengths)


class _Chunk(NamedTuple):
    """Framed records end to end in `data`, with a random key and a size for each."""

    keys: UInts
    sizes: Ints
    data: Bytes


def _assign_keys(batches: Iterable[Payloads], shuffle_key: np.uint64) -> Iterator[_Chunk]:
    """Give each record a key by its number, so that the order does not depend on the batches."""
    first_record = 0
    for buffer, starts, ends in batches:
        keys = hash_with_key(shuffle_key, np.arange(first_record, first_record + len(starts)))
        yield _Chunk(keys, ends - starts + OVERHEAD, buffer)
        first_record += len(starts)


class _SpillFile:
    """A temporary file of chunks. Each is stored as two counts, and then its three arrays."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._sink = Sink(path, buffer=0)

    def add(self, chunk: _Chunk) -> int:
        """Append a chunk, and return its number of records."""
        header = np.array([len(chunk.keys), len(chunk.data)], np.int64)
        self._sink.write(b"".join([array.data for array in (header, *chunk)]))
        return len(chunk.keys)

    def drain(self) -> Iterator[_Chunk]:
        """Yield the chunks in the order in which they were added, and then remove the file."""
        self._sink.close(is_durable=False)
        with open(self._path, "rb") as file:
            while len(header := np.fromfile(file, np.int64, 2)):
                num_records, num_bytes = header
                keys = np.fromfile(file, np.uint64, num_records)
                sizes = np.fromfile(file, np.int64, num_records)
                yield _Chunk(keys, sizes, np.fromfile(file, np.uint8, num_bytes))
        os.unlink(self._path)


class _ExternalSorter:
    """Sorts records by keys that differ only in their lowest `key_bits`, in bounded memory.

    If the records do not fit in memory, the highest of those bits divide them among buckets on
    disk. Each bucket is then sorted in the same way.
    """

    def __init__(self, path: str, key_bits: int) -> None:
        self._path = path
        self._bits_left = key_bits - _BUCKET_BITS  # Those below the bucket's number.
        self._buffered: list[_Chunk] = []
        self._buffered_bytes = 0
        self._buckets: dict[int, _SpillFile] = {}

    def add(self, chunk: _Chunk) -> int:
        """Add a chunk, and return its number of records."""
        if self._buffered_bytes + len(chunk.data) > _BUFFERED_BYTES and self._buffered:
            self._spill()
        self._buffered.append(chunk)
        self._buffered_bytes += sum(array.nbytes for array in chunk)
        return len(chunk.keys)

    def drain(self) -> Iterator[_Chunk]:
        """Yield all the records in the order of their keys."""
        if self._buckets:
            self._spill()
        elif self._buffered:
            yield self._pop_sorted()
        for number, bucket in sorted(self._buckets.items()):
            sorter = _ExternalSorter(f"{self._path}-{number}", self._bits_left)
            for chunk in bucket.drain():
                sorter.add(chunk)
            yield from sorter.drain()

    def _spill(self) -> None:
        """Move the records that are in memory to their buckets."""
        keys, sizes, data = self._pop_sorted()
        bounds = run_bounds(sizes)
        bucket_of_record = (keys >> np.uint64(self._bits_left)) & np.uint64(2**_BUCKET_BITS - 1)
        numbers, first_records = np.unique(bucket_of_record, return_index=True)
        starts = first_records.tolist()
        stops = [*starts[1:], len(keys)]
        for number, start, stop in zip(numbers.tolist(), starts, stops):
            if number not in self._buckets:
                self._buckets[number] = _SpillFile(f"{self._path}-{number}")
            frames = data[bounds[start] : bounds[stop]]
            self._buckets[number].add(_Chunk(keys[start:stop], sizes[start:stop], frames))

    def _pop_sorted(self) -> _Chunk:
        """Remove the records that are in memory, and return them in the order of their keys."""
        keys, sizes, data = map(np.concatenate, zip(*self._buffered))
        self._buffered = []
        self._buffered_bytes = 0
        order = np.argsort(keys)
        bounds = run_bounds(sizes)
        spans = np.stack([bounds[:-1][order], bounds[1:][order]], axis=1)
        join = Backend(backend_for(len(data))).joiner()
        sorted_data, _ = join(data, spans, np.array([len(spans)]))
        return _Chunk(keys[order], sizes[order], sorted_data)

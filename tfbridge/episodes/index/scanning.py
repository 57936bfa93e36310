"""Building a shard's frame index, in one pass that also checks each episode.

`schema` defines the entries, cells and heaps that an index consists of.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np

from tfbridge.arrays import Array, Bytes, Ints, run_bounds, split_runs
from tfbridge.backends.protocols import Parser
from tfbridge.backends.python.reference import refuse_long_lists
from tfbridge.episodes.index.file_format import DAMAGED, FrameIndex, IndexHeader
from tfbridge.episodes.index.schema import (
    ARRAY,
    CELL,
    ENCODED,
    IN_HEAP,
    PACKED,
    SMALL_BYTES,
    TEXT,
    IndexColumn,
    num_elements,
)
from tfbridge.episodes.index.values import pack_array
from tfbridge.errors import CorruptRecordError, FeatureError, RowError, describe_record
from tfbridge.example import decode, wire
from tfbridge.features.fields import ImageCodecs, Parsed
from tfbridge.images.codecs.decode import decode_as, decode_with
from tfbridge.records.format import salvage
from tfbridge.records.format.framing import OVERHEAD
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.walking import checked_payload, walk
from tfbridge.tfds.leaves import METADATA_MISMATCH, stored_dtype

_VARINT_BYTES_AT_ONCE = 1 << 20
_FLOAT_BYTES = 4
_VALUES_FIELD = 1  # Of a FloatList or an Int64List.


class _IndexedEpisode(NamedTuple):
    num_steps: int
    entries: list[Array]  # For each column.
    heap: bytes


def scan(
    shard: Shard, columns: Sequence[IndexColumn], parser: Parser, is_damaged: bool
) -> FrameIndex:
    """Build a shard's index. With `is_damaged`, each damaged part is an episode without steps."""
    damaged_episode = _damaged_episode(columns)
    read_records = _salvage_records if is_damaged else _read_intact_records
    offsets = [0]
    episodes: list[_IndexedEpisode] = []
    with contextlib.closing(read_records(shard)) as records:
        for size, payload in records:
            episode = damaged_episode
            try:
                if payload is not None:
                    episode = _index_episode(payload, columns, parser)
            except RowError as failure:
                if not (is_damaged and isinstance(failure.error, CorruptRecordError)):
                    location = describe_record(
                        shard.path, len(episodes), offsets[-1], bool(shard.compression)
                    )
                    raise failure.at(location) from None
            episodes.append(episode)
            offsets.append(offsets[-1] + size)
    return _join_episodes(episodes, offsets, columns)


def _damaged_episode(columns: Sequence[IndexColumn]) -> _IndexedEpisode:
    """Return an episode with no steps, and with zeros for the features of a whole episode."""
    entries = [np.zeros(0 if column.is_per_step else 1, column.entry_dtype) for column in columns]
    return _IndexedEpisode(DAMAGED, entries, b"")


def _join_episodes(
    episodes: Sequence[_IndexedEpisode], offsets: Sequence[int], columns: Sequence[IndexColumn]
) -> FrameIndex:
    heaps = [episode.heap for episode in episodes]
    header = IndexHeader(
        offsets=np.array(offsets),
        steps=np.array([episode.num_steps for episode in episodes], np.int64),
        heap_bounds=run_bounds([len(heap) for heap in heaps]),
    )
    entries = {}
    for number, column in enumerate(columns):
        parts = [episode.entries[number] for episode in episodes]
        entries[column.key] = np.concatenate([np.zeros(0, column.entry_dtype), *parts])
    return FrameIndex(header, entries, np.frombuffer(b"".join(heaps), np.uint8))


def _read_intact_records(shard: Shard) -> Generator[tuple[int, bytes | None], None, None]:
    """Yield the stored size and the payload of each record, or raise at a damaged one."""
    with shard.open() as file:
        for payload in walk(shard.path, file, checked_payload, bool(shard.compression)):
            yield len(payload) + OVERHEAD, payload


def _salvage_records(shard: Shard) -> Generator[tuple[int, bytes | None], None, None]:
    """Yield the stored size and the payload of each record, with None for a damaged part."""
    for start, end, _, payload in salvage.walk_with_payloads(shard):
        yield end - start, payload


def _index_episode(
    payload: bytes, columns: Sequence[IndexColumn], parser: Parser
) -> _IndexedEpisode:
    """Return what the index holds of one record, or raise `RowError`."""
    if len(payload) >= IN_HEAP:
        raise RowError(0, _too_large(f"{len(payload)} bytes"))
    indexer = _RecordIndexer(payload, _parse(payload, columns, parser))
    entries = [indexer.entries(column) for column in columns]
    first = next(number for number, column in enumerate(columns) if column.is_per_step)
    num_steps = len(entries[first])
    for column, count in zip(columns, map(len, entries)):
        if column.is_per_step and count != num_steps:
            expected = f"{num_steps} steps, as {columns[first].key!r} has"
            raise _mismatch(column, f"expected {expected}, found {count}")
        if not column.is_per_step and count != 1:
            raise _mismatch(column, f"expected one value, found {count}")
    return _IndexedEpisode(num_steps, entries, indexer.heap.data())


def _parse(payload: bytes, columns: Sequence[IndexColumn], parser: Parser) -> Parsed:
    """Parse a record, except for its `PACKED` columns, which are large and need no decoding."""
    payloads = Payloads.joined([payload])
    refuse_long_lists(payloads)
    leaves = [column.leaf for column in columns if column.kind != PACKED]
    specs = {key: spec for leaf in leaves for key, spec in leaf.specs.items()}
    return Parsed(
        payloads,
        payloads.buffer.data,
        parser.parse(payloads, specs, False),
        {},
        codecs=ImageCodecs(decode_with, decode_as),
    )


class HeapBuilder:
    """Collects one episode's small values. Equal ones are held once."""

    def __init__(self) -> None:
        self._offsets: dict[bytes, int] = {}
        self._size = 0

    def add_all(self, values: Sequence[bytes]) -> Array:
        """Add these values, and return a cell for each."""
        return np.array([(self._add(value) | IN_HEAP, len(value), 0) for value in values], CELL)

    def data(self) -> bytes:
        return b"".join(self._offsets)

    def _add(self, value: bytes) -> int:
        offset = self._offsets.get(value)
        if offset is None:
            offset = self._size
            self._offsets[value] = offset
            self._size += len(value)
            if self._size >= IN_HEAP:
                raise RowError(0, _too_large("more in small values"))
        return offset


class _RecordIndexer:
    """Makes the entries of one record's columns, and collects its small values in `heap`."""

    def __init__(self, payload: bytes, parsed: Parsed) -> None:
        self._payload = payload
        self._parsed = parsed
        self.heap = HeapBuilder()

    def entries(self, column: IndexColumn) -> Array:
        """Return a column's entries, or raise `RowError`."""
        if column.kind == PACKED:
            return self._cells_in_shard(self._packed_spans(column))
        if column.kind in (ENCODED, TEXT):
            return self._string_cells(column)

        values, lengths, _ = column.leaf.read(self._parsed)
        if column.is_per_step:
            lengths = lengths[1:]  # What remains is that of a list within each value, if any.
        if column.kind == ARRAY:
            items = split_runs(values, lengths[0]) if lengths else list(values)
            dtype = object if column.item.dtype == "bytes" else None
            return self.heap.add_all([pack_array(np.asarray(item, dtype)) for item in items])
        count = len(values)
        if lengths:
            expected = column.item.shape[0]
            if (lengths[0] != expected).any():
                raise _mismatch(column, f"expected lists of {expected}, found {lengths[0]}")
            count = len(lengths[0])
        return values.reshape(count, *column.entry_dtype.shape).astype(column.entry_dtype.base)

    def _string_cells(self, column: IndexColumn) -> Array:
        """Return a cell for each stored string. Small texts go into the heap."""
        spans = self._parsed.columns[column.key].values
        if column.item.is_text and not column.is_per_step and not len(spans):
            return self.heap.add_all([b""])  # As TFDS gives for an optional one that is absent.
        is_small = spans[:, 1] - spans[:, 0] <= SMALL_BYTES
        goes_in_heap = is_small & (column.kind == TEXT)
        texts = [self._payload[start:end] for start, end in spans[goes_in_heap].tolist()]
        cells = np.empty(len(spans), CELL)
        cells[goes_in_heap] = self.heap.add_all(texts)
        cells[~goes_in_heap] = self._cells_in_shard(spans[~goes_in_heap])
        return cells

    def _cells_in_shard(self, spans: Ints) -> Array:
        data = np.frombuffer(self._payload, np.uint8)
        cells = [
            (start, end - start, google_crc32c.value(data[start:end]))
            for start, end in spans.tolist()
        ]
        return np.array(cells, CELL)

    def _packed_spans(self, column: IndexColumn) -> Ints:
        """Return the start and end of each value in a packed list of numbers, without decoding."""
        data = self._payload
        try:
            features = dict(decode.entries(data, (0, len(data))))
            dtype, lists = decode.feature_value_lists(
                data, features.get(column.key.encode(), (0, 0))
            )
            fields = [field for span in lists for field in wire.fields(data, span)]
        except CorruptRecordError as error:
            raise RowError(0, error) from None
        if not fields:
            return np.empty((0, 2), np.int64)

        number, wire_type, (start, end) = fields[0]
        is_one_packed_list = (
            len(fields) == 1 and number == _VALUES_FIELD and wire_type == wire.DELIMITED
        )
        expected = stored_dtype(column.item.dtype)
        if dtype != expected or not is_one_packed_list:
            problem = f"expected one packed list of {expected}, found another of {dtype}"
            raise _mismatch(column, problem)

        size = num_elements(column.item.shape)
        if dtype == "float32":
            bounds = np.arange(start, end + 1, _FLOAT_BYTES * size)
        else:
            bounds = start + _varint_bounds(np.frombuffer(data, np.uint8)[start:end], size)
        if bounds[-1] != end:
            raise _mismatch(column, f"expected a multiple of {size} values, found some left over")
        return np.stack([bounds[:-1], bounds[1:]], axis=1)


def _varint_bounds(data: Bytes, run_length: int) -> Ints:
    """Return 0, and then the offset at which each run of this many varints ends."""
    bounds = [np.zeros(1, np.int64)]
    num_seen = 0
    for start in range(0, len(data), _VARINT_BYTES_AT_ONCE):
        last_bytes = np.flatnonzero(data[start : start + _VARINT_BYTES_AT_ONCE] < 0x80)
        first_to_end_a_run = (-num_seen - 1) % run_length
        bounds.append(start + 1 + last_bytes[first_to_end_a_run::run_length])
        num_seen += len(last_bytes)
    return np.concatenate(bounds)


def _too_large(found: str) -> FeatureError:
    return FeatureError(f"expected an episode of under 2 GiB, found {found}. Divide it.")


def _mismatch(column: IndexColumn, problem: str) -> RowError:
    return column.leaf.mismatch(0, (), f"{problem}. {METADATA_MISMATCH}")

"""The one pass over a shard that checks each episode, and takes what the frame index holds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np

from tfbridge.arrays import Array, Bytes, Ints, run_bounds, split_runs
from tfbridge.backends.protocols import Parser
from tfbridge.backends.python.reference import refuse_long_lists
from tfbridge.episodes.index import schema as kinds
from tfbridge.episodes.index.file_format import DAMAGED, FrameIndex, Head
from tfbridge.episodes.index.schema import CELL, IN_HEAP, SMALL_BYTES, IndexColumn, size_of
from tfbridge.episodes.index.values import packed_array
from tfbridge.errors import CorruptRecordError, FeatureError, RowError, describe_record
from tfbridge.example import decode, wire
from tfbridge.features.fields import ImageCodecs, Parsed
from tfbridge.images.codecs.decode import decode_as, decode_with
from tfbridge.records.format import salvage
from tfbridge.records.format.framing import OVERHEAD
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.walking import checked_payload, walk
from tfbridge.tfds.leaves import DISAGREES, stored_dtype

_VARINT_BYTES_AT_ONCE = 1 << 20


class _Episode(NamedTuple):
    steps: int
    entries: list[Array]
    heap: bytes


def scan(
    shard: Shard, columns: Sequence[IndexColumn], parser: Parser, is_damaged: bool
) -> FrameIndex:
    """A shard's index. With `is_damaged`, each damaged stretch is an episode without steps."""
    unread = _Episode(DAMAGED, [np.zeros(int(not c.is_of_steps), c.held) for c in columns], b"")
    offsets, episodes = [0], []
    with contextlib.closing((_salvaged if is_damaged else _intact)(shard)) as records:  # type: ignore[type-var]
        for size, payload in records:
            try:
                episodes.append(unread if payload is None else _taken(payload, columns, parser))
            except RowError as failure:
                if not (is_damaged and isinstance(failure.error, CorruptRecordError)):
                    where = describe_record(
                        shard.path, len(episodes), offsets[-1], bool(shard.compression)
                    )
                    raise failure.at(where) from None
                episodes.append(unread)
            offsets.append(offsets[-1] + size)
    steps, heaps = [own.steps for own in episodes], [own.heap for own in episodes]
    head = Head(np.array(offsets), np.array(steps, np.int64), run_bounds(list(map(len, heaps))))
    entries = {
        column.key: np.concatenate([np.zeros(0, column.held), *(e.entries[n] for e in episodes)])
        for n, column in enumerate(columns)
    }
    return FrameIndex(head, entries, np.frombuffer(b"".join(heaps), np.uint8))


def _intact(shard: Shard) -> Iterator[tuple[int, bytes | None]]:
    with shard.open() as file:
        for payload in walk(shard.path, file, checked_payload, bool(shard.compression)):
            yield len(payload) + OVERHEAD, payload


def _salvaged(shard: Shard) -> Iterator[tuple[int, bytes | None]]:
    for start, end, _, payload in salvage.walk_with_payloads(shard):
        yield end - start, payload


def _taken(payload: bytes, columns: Sequence[IndexColumn], parser: Parser) -> _Episode:
    """What the index holds of one record. Raises `RowError`."""
    if len(payload) >= IN_HEAP:
        raise RowError(0, _too_large(f"{len(payload)} bytes"))
    payloads = Payloads.joined([payload])
    refuse_long_lists(payloads)
    listed = [column.leaf for column in columns if column.kind != kinds.PACKED]
    specs = {key: spec for leaf in listed for key, spec in leaf.specs.items()}
    parsed = Parsed(
        payloads,
        payloads.buffer.data,
        parser.parse(payloads, specs, False),
        {},
        codecs=ImageCodecs(decode_with, decode_as),
    )
    record = _Record(payload, parsed)
    entries = [record.entries(column) for column in columns]
    first = next(number for number, column in enumerate(columns) if column.is_of_steps)
    steps = len(entries[first])
    for column, own in zip(columns, entries):
        if column.is_of_steps and len(own) != steps:
            expected = f"{steps} steps, as {columns[first].key!r} has"
            raise _misfit(column, f"expected {expected}, found {len(own)}")
        if not column.is_of_steps and len(own) != 1:
            raise _misfit(column, f"expected one value, found {len(own)}")
    return _Episode(steps, entries, record.heap.data())


class Heap:
    """One episode's small values, each held once."""

    def __init__(self) -> None:
        self._places: dict[bytes, int] = {}
        self._size = 0

    def add(self, value: bytes) -> int:
        """Hold a value, and return where it starts."""
        if (at := self._places.get(value)) is None:
            at = self._places[value] = self._size
            self._size += len(value)
            if self._size >= IN_HEAP:
                raise RowError(0, _too_large("more in small values"))
        return at

    def cells(self, values: Sequence[bytes]) -> Array:
        return np.array([(self.add(own) | IN_HEAP, len(own), 0) for own in values], CELL)

    def data(self) -> bytes:
        return b"".join(self._places)


class _Record:
    def __init__(self, payload: bytes, parsed: Parsed) -> None:
        self._payload, self._parsed, self.heap = payload, parsed, Heap()

    def entries(self, column: IndexColumn) -> Array:
        if column.kind == kinds.PACKED:
            return self._cells(self._stretches(column))
        if column.kind in (kinds.ENCODED, kinds.TEXT):
            spans = self._parsed.columns[column.key].values
            if column.item.is_text and not (column.is_of_steps or len(spans)):
                return self.heap.cells([b""])  # As TFDS gives for an optional one that is absent.
            is_small = (spans[:, 1] - spans[:, 0] <= SMALL_BYTES) & (column.kind == kinds.TEXT)
            cells, texts = np.empty(len(spans), CELL), spans[is_small].tolist()
            cells[is_small] = self.heap.cells([self._payload[start:end] for start, end in texts])
            cells[~is_small] = self._cells(spans[~is_small])
            return cells
        values, lengths, _ = column.leaf.read(self._parsed)
        inner = lengths[column.is_of_steps :]
        if column.kind == kinds.ARRAY:
            items = split_runs(values, inner[0]) if inner else list(values)
            dtype = object if column.item.dtype == "bytes" else None
            return self.heap.cells([packed_array(np.asarray(own, dtype)) for own in items])
        if inner and (inner[0] != column.item.shape[0]).any():
            raise _misfit(column, f"expected lists of {column.item.shape[0]}, found {inner[0]}")
        count = len(inner[0] if inner else values)
        return values.reshape(count, *column.held.shape).astype(column.held.base)

    def _cells(self, spans: Ints) -> Array:
        data = np.frombuffer(self._payload, np.uint8)
        return np.array(
            [(a, b - a, google_crc32c.value(data[a:b])) for a, b in spans.tolist()], CELL
        )

    def _stretches(self, column: IndexColumn) -> Ints:
        """The span of each value in a long list of numbers, which is not decoded."""
        data, size = self._payload, size_of(column.item.shape)
        try:
            feature = dict(decode.entries(data, (0, len(data)))).get(column.key.encode(), (0, 0))
            dtype, lists = decode.feature_lists(data, feature)
            fields = [field for span in lists for field in wire.fields(data, span)]
        except CorruptRecordError as error:
            raise RowError(0, error) from None
        if not fields:
            return np.empty((0, 2), np.int64)
        (number, wire_type, (start, end)), wanted = fields[0], stored_dtype(column.item.dtype)
        if (dtype, len(fields), number, wire_type) != (wanted, 1, 1, wire.DELIMITED):
            raise _misfit(column, f"expected one packed list of {wanted}, found another of {dtype}")
        if dtype == "float32":
            cuts = np.arange(start, end + 1, 4 * size)
        else:
            cuts = start + _varint_cuts(np.frombuffer(data, np.uint8)[start:end], size)
        if cuts[-1] != end:
            raise _misfit(column, f"expected a multiple of {size} values, found some left over")
        return np.stack([cuts[:-1], cuts[1:]], axis=1)


def _varint_cuts(data: Bytes, count: int) -> Ints:
    """0, and where each run of `count` varints ends."""
    cuts, seen = [np.zeros(1, np.int64)], 0
    for at in range(0, len(data), _VARINT_BYTES_AT_ONCE):
        ends = np.flatnonzero(data[at : at + _VARINT_BYTES_AT_ONCE] < 0x80)
        cuts.append(at + 1 + ends[(-seen - 1) % count :: count])
        seen += len(ends)
    return np.concatenate(cuts)


def _too_large(found: str) -> FeatureError:
    return FeatureError(f"expected an episode of under 2 GiB, found {found}. Divide it.")


def _misfit(column: IndexColumn, problem: str) -> RowError:
    return column.leaf.mismatch(0, (), f"{problem}. {DISAGREES}")

"""A cache of decoded records, in memory that a host's ranks and workers share.

The memory holds its key, the number of bytes that records use, a pointer for each record (0 until
it is cached), and then the records. A record is packed into parts (see `packing.py`). Its pointer
leads to a *head* of fixed size, which holds the parts of fixed width, and for each other part the
start and end of its bytes.

Nothing is evicted: under a shuffle, no record is likelier than another to be needed next.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

import numpy as np

from tfbridge.arrays import Bytes, Ints, run_bounds
from tfbridge.errors import remap_error_rows
from tfbridge.example.wire import Buffer
from tfbridge.features import packing
from tfbridge.features.fields import Field, TensorSpec
from tfbridge.features.packing import Part
from tfbridge.host import shared_memory
from tfbridge.host.memory import free_memory, total_memory

_WORD_BYTES = 8  # The size of the counter and of a pointer, and the alignment of everything.
_SPAN_BYTES = 2 * _WORD_BYTES
_COUNTER_OFFSET = shared_memory.KEY_BYTES
_POINTERS_OFFSET = _COUNTER_OFFSET + _WORD_BYTES
MIN_LIMIT = 2 * _POINTERS_OFFSET
_HEADROOM_CHECK_BITS = 26  # Free memory is checked whenever the size passes a multiple of 2**this.


class Cache:
    """A shared-memory cache of decoded records, of at most `limit` bytes.

    A record has one field for each of `forms`. Processes share the memory if they give the same
    `identity`, forms and limit. With `is_cautious`, the cache stops growing once less than a
    quarter of all memory is free.
    """

    def __init__(
        self,
        identity: str,
        forms: Sequence[TensorSpec],
        num_records: int,
        limit: int,
        is_cautious: bool,
    ) -> None:
        self._forms = forms
        self._limit = limit
        self._is_cautious = is_cautious
        self._widths = [width for spec in forms for width in packing.part_widths(spec)]
        bounds = run_bounds(np.array([_bytes_in_head(width) for width in self._widths])).tolist()
        self._starts = bounds[:-1]  # Of each part, in a head.
        self._head_bytes = bounds[-1]
        self.record_bytes = np.inf if None in self._widths else self._head_bytes  # At most.
        # The pointers take at most a quarter. Later records are then never kept.
        self._capacity = min(num_records, limit // (4 * _WORD_BYTES))
        self._first_byte = _POINTERS_OFFSET + _WORD_BYTES * self._capacity
        key = hashlib.sha256(repr((identity, forms, limit)).encode()).digest()
        self._memory = shared_memory.SharedMemory.attach(key, limit, self._first_byte)

    @property
    def used_bytes(self) -> int:
        return self._first_byte + int(self._counter()[0])

    def holds(self, records: Ints) -> bool:
        """Return whether all of `records` are cached."""
        return bool(self._pointers_of(records).all())

    def uncached(self, records: Ints) -> Ints:
        """Return those of `records` that are not cached."""
        return records.compress(self._pointers_of(records) == 0)

    def get_or_decode(
        self, records: Ints, decode: Callable[[Ints], list[Field]], may_share: bool = False
    ) -> list[Field]:
        """Return the fields of `records`, calling `decode` with the rows that are not cached.

        What it decodes is stored if there is room. With `may_share`, arrays of variable size may
        be views of the cache, and must not be written to.
        """
        pointers = self._pointers_of(records)
        if pointers.all():
            return self._unpack(self._read(pointers), may_share)
        hits = np.flatnonzero(pointers)
        misses = np.flatnonzero(pointers == 0)
        with remap_error_rows(misses):
            fields = decode(misses)
        if not len(hits) and self.used_bytes + self._head_bytes > self._limit:
            return fields
        new_parts = self._pack(fields)
        self._store(records[misses], new_parts)
        if not len(hits):
            return fields
        cached_parts = self._read(pointers[hits])
        order = np.argsort(np.concatenate([hits, misses]))
        merged = [_merge_parts(cached, new, order) for cached, new in zip(cached_parts, new_parts)]
        return self._unpack(merged, may_share)

    def _counter(self) -> Ints:
        """Return a view of the one number that says how many bytes the records use."""
        return np.frombuffer(self._memory.data[_COUNTER_OFFSET:_POINTERS_OFFSET], np.int64)

    def _pointer_table(self) -> Ints:
        return np.frombuffer(self._memory.data[_POINTERS_OFFSET : self._first_byte], np.int64)

    def _pointers_of(self, records: Ints) -> Ints:
        pointers = self._pointer_table().take(records, mode="clip")
        return np.where(records < self._capacity, pointers, 0)

    def _pack(self, fields: list[Field]) -> list[Part]:
        parts = []
        for spec, field in zip(self._forms, fields):
            parts += packing.pack(spec, field)
        return parts

    def _unpack(self, parts: list[Part], may_share: bool) -> list[Field]:
        remaining = iter(parts)
        return [packing.unpack(spec, remaining, may_share) for spec in self._forms]

    def _read(self, pointers: Ints) -> list[Part]:
        data = self._memory.data
        parts: list[Part] = []
        for start, width in zip(self._starts, self._widths):
            size = _bytes_in_head(width)
            # Row i of this view is the `size` bytes from offset i on.
            sliding: Bytes = np.ndarray((len(data) - size + 1, size), np.uint8, data, 0, (1, 1))
            rows = sliding[pointers + start]
            if width is None:
                parts.append([data[first:end] for first, end in rows.view(np.int64).tolist()])
            else:
                parts.append(rows)
        return parts

    def _store(self, records: Ints, parts: list[Part]) -> None:
        """Write the records that fit: all their heads, and then each variable part's bytes."""
        variable_parts = [part for part in parts if isinstance(part, list)]
        sizes = np.array([list(map(len, part)) for part in variable_parts], np.int64)
        sizes = sizes.reshape(len(variable_parts), len(records))
        padded_sizes = -(-sizes // _WORD_BYTES) * _WORD_BYTES
        head_words = max(-(-self._head_bytes // _WORD_BYTES), 1)
        head_bytes = head_words * _WORD_BYTES
        # A record that has no pointer gets a cost that never fits.
        has_pointer = records < self._capacity
        costs = np.where(has_pointer, head_bytes + padded_sizes.sum(axis=0), self._limit)
        offset, rows = self._allocate(costs)
        if not len(rows):
            return

        sizes = sizes[:, rows]
        heads_end = offset + len(rows) * head_bytes
        starts = heads_end + run_bounds(padded_sizes[:, rows].ravel())[:-1].reshape(sizes.shape)
        spans = np.stack([starts, starts + sizes], axis=-1)
        heads = self._build_heads(parts, rows, spans, head_bytes)
        pieces: list[Buffer] = [heads.data.cast("B")]
        for part in variable_parts:
            for row in rows.tolist():
                padding = bytes(-len(part[row]) % _WORD_BYTES)
                pieces += part[row], padding
        try:
            self._memory.write(offset, b"".join(pieces))
        except OSError:
            return  # Memory ran out before the limit did. The records are simply not kept.
        with self._memory.locked():  # Also makes the content visible before its pointers.
            self._pointer_table()[records[rows]] = offset + np.arange(len(rows)) * head_bytes

    def _build_heads(self, parts: list[Part], rows: Ints, spans: Ints, head_bytes: int) -> Bytes:
        """Return the heads of these rows. `spans` says where each variable part's bytes will be."""
        heads = np.zeros((len(rows), head_bytes), np.uint8)
        remaining_spans = iter(spans.view(np.uint8))
        for start, part in zip(self._starts, parts):
            block = next(remaining_spans) if isinstance(part, list) else part[rows]
            heads[:, start : start + block.shape[1]] = block
        return heads

    def _allocate(self, costs: Ints) -> tuple[int, Ints]:
        """Reserve room for rows of these sizes. Return where to write, and the rows that fit."""
        with self._memory.locked():
            start = self.used_bytes
            room = self._limit - start
            rows = np.flatnonzero(costs <= room)
            rows = rows[np.cumsum(costs[rows]) <= room]
            end = start + int(costs[rows].sum())
            is_check_due = end >> _HEADROOM_CHECK_BITS != start >> _HEADROOM_CHECK_BITS
            if self._is_cautious and is_check_due and free_memory() < total_memory() // 4:
                end = self._limit  # Every process then takes the cache for full.
                rows = rows[:0]
            self._counter()[0] = end - self._first_byte
        return start, rows


def _bytes_in_head(width: int | None) -> int:
    """Return the room that a part of this width takes in a head."""
    if width is None:
        return _SPAN_BYTES
    return width


def _merge_parts(first: Part, second: Part, order: Ints) -> Part:
    """Concatenate the records of two parts, and put them in this order."""
    if isinstance(first, list):
        buffers = [*first, *second]
        return [buffers[row] for row in order.tolist()]
    merged: Bytes = np.concatenate([first, second])[order]
    return merged

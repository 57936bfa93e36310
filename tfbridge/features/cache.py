"""Decoded records in memory that a host's ranks and workers share.

The memory holds its key, the count of bytes used, a pointer for each record, and then the records.
A record is a head of fixed size, which holds its fixed parts and points to the others. Nothing is
evicted: under a shuffle, no record is likelier than another to be needed next.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfbridge.arrays import Ints, run_bounds
from tfbridge.errors import remap_error_rows
from tfbridge.features import packing
from tfbridge.features.fields import Field, TensorSpec
from tfbridge.features.packing import Part
from tfbridge.host import shared_memory
from tfbridge.host.memory import free_memory, total_memory

_POINTERS = shared_memory.KEY_BYTES + 8
MIN_LIMIT = 2 * _POINTERS
_SPAN_BYTES = 16
_HEADROOM_CHECK_BITS = 26


class Cache:
    """A shared-memory cache of decoded records, of at most `limit` bytes.

    With `is_cautious`, it stops growing once less than a quarter of all memory is free.
    """

    def __init__(
        self,
        identity: str,
        forms: Sequence[TensorSpec],
        num_records: int,
        limit: int,
        is_cautious: bool,
    ) -> None:
        self._forms, self._limit, self._is_cautious = forms, limit, is_cautious
        self._widths = [width for form in forms for width in packing.widths(form)]
        sizes = [_SPAN_BYTES if width is None else width for width in self._widths]
        *self._starts, self._head_bytes = run_bounds(np.array(sizes)).tolist()
        self.record_bytes = np.inf if None in self._widths else self._head_bytes  # At most.
        # The pointers take at most a quarter. Later records are then never kept.
        self._capacity = min(num_records, limit // 32)
        self._first_byte = _POINTERS + 8 * self._capacity
        key = hashlib.sha256(repr((identity, forms, limit)).encode()).digest()
        self._memory = shared_memory.SharedMemory.attach(key, limit, self._first_byte)

    @property
    def used_bytes(self) -> int:
        return self._first_byte + int(self._numbers()[0])

    def holds(self, records: Ints) -> bool:
        """Whether all of `records` are cached."""
        return bool(self._pointers(records).all())

    def lacking(self, records: Ints) -> Ints:
        """Those of `records` that are not cached."""
        return records.compress(self._pointers(records) == 0)

    def through(
        self, records: Ints, decode: Callable[[Ints], list[Field]], may_share: bool = False
    ) -> list[Field]:
        """Return the fields of `records`, calling `decode` with the rows that are not cached.

        What it decodes is stored if there is room. With `may_share`, loose arrays must not be
        written to.
        """
        pointers = self._pointers(records)
        if pointers.all():
            return self._unpacked(self._read(pointers), may_share)
        hits, misses = np.flatnonzero(pointers), np.flatnonzero(pointers == 0)
        with remap_error_rows(misses):
            fields = decode(misses)
        if not len(hits) and self.used_bytes + self._head_bytes > self._limit:
            return fields
        fresh = [part for pair in zip(self._forms, fields) for part in packing.pack(*pair)]
        self._store(records[misses], fresh)
        if not len(hits):
            return fields
        order = np.argsort(np.concatenate([hits, misses]))
        merged = [_merged(*pair, order) for pair in zip(self._read(pointers[hits]), fresh)]
        return self._unpacked(merged, may_share)

    def _numbers(self) -> Ints:
        return np.frombuffer(self._memory.data[_POINTERS - 8 : self._first_byte], np.int64)

    def _pointers(self, records: Ints) -> Ints:
        return self._numbers()[1:].take(records, mode="clip") * (records < self._capacity)

    def _unpacked(self, parts: list[Part], may_share: bool) -> list[Field]:
        remaining = iter(parts)
        return [packing.unpack(form, remaining, may_share) for form in self._forms]

    def _read(self, pointers: Ints) -> list[Part]:
        data, parts = self._memory.data, []
        for start, width in zip(self._starts, self._widths):
            size = _SPAN_BYTES if width is None else width
            windows: Any = np.ndarray((len(data) - size + 1, size), np.uint8, data, strides=(1, 1))
            part = windows[pointers + start]
            if width is None:
                part = [data[first:end] for first, end in part.view(np.int64).tolist()]
            parts.append(part)
        return parts

    def _store(self, records: Ints, parts: list[Part]) -> None:
        buffers = [part for part in parts if isinstance(part, list)]
        sizes = np.array([list(map(len, part)) for part in buffers], np.int64)
        sizes = sizes.reshape(len(buffers), len(records))
        aligned = -(-sizes // 8) * 8
        head_bytes = max(-(-self._head_bytes // 8) * 8, 8)
        costs = np.where(records < self._capacity, head_bytes + aligned.sum(axis=0), self._limit)
        first_byte, rows = self._allocate(costs)
        if not len(rows):
            return
        sizes, aligned = sizes[:, rows], aligned[:, rows]
        starts = first_byte + len(rows) * head_bytes + run_bounds(aligned.ravel())[:-1]
        starts = starts.reshape(sizes.shape)
        spans = iter(np.stack([starts, starts + sizes], axis=-1).view(np.uint8))
        heads = np.zeros((len(rows), head_bytes), np.uint8)
        for start, part in zip(self._starts, parts):
            block = next(spans) if isinstance(part, list) else part[rows]
            heads[:, start : start + block.shape[1]] = block
        pieces: list[Any] = [heads.data.cast("B")]
        for part in buffers:
            for row in rows.tolist():
                pieces += part[row], bytes(-len(part[row]) % 8)
        try:
            self._memory.write(first_byte, b"".join(pieces))
        except OSError:
            return  # Memory ran out before the limit did. The records are simply not kept.
        with self._memory.locked():  # Also makes the content visible before its pointers.
            self._numbers()[1 + records[rows]] = first_byte + np.arange(len(rows)) * head_bytes

    def _allocate(self, costs: Ints) -> tuple[int, NDArray[np.intp]]:
        """Return where to write, and the rows for which there is room."""
        with self._memory.locked():
            used = self.used_bytes
            rows = np.flatnonzero(costs <= self._limit - used)
            rows = rows[np.cumsum(costs[rows]) <= self._limit - used]
            after = used + int(costs[rows].sum())
            is_due = self._is_cautious and (after ^ used) >> _HEADROOM_CHECK_BITS
            if is_due and free_memory() < total_memory() // 4:
                after, rows = self._limit, rows[:0]
            self._numbers()[0] = after - self._first_byte
        return used, rows


def _merged(first: Part, second: Part, order: NDArray[np.intp]) -> Part:
    if not isinstance(first, list):
        return np.concatenate([first, second])[order]
    both = first + second
    return [both[row] for row in order.tolist()]

"""Dealing framed records into shards, in their order or shuffled, in bounded memory."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Bytes, Ints, UInts, part_sizes, run_bounds, run_index
from tfbridge.backends.selection import Backend, backend_for
from tfbridge.plan.hashing import keyed
from tfbridge.records.format.framing import OVERHEAD
from tfbridge.records.format.payloads import Payloads
from tfbridge.storage.sink import Sink
from tfbridge.storage.staging import OutputSet
from tfbridge.tools.blocks import deal, frames_block

_HELD_BYTES = 32 << 20
_PILE_BITS = 8


class Sharding(NamedTuple):
    """How records become shards: `num_shards` equal ones, or else ones of up to `max_bytes`."""

    num_shards: int | None
    max_bytes: int
    compression: str | None
    shuffle_key: np.uint64 | None

    def write(self, batches: Iterator[Payloads], total: int | None, output: OutputSet) -> int:
        """Stage the shards, and return their number. `total` counts the records, if it is known."""
        if self.shuffle_key is not None or (self.num_shards and total is None):
            lots = _numbered(batches, self.shuffle_key or np.uint64(0))
            pile = output.scratch("pile")
            store = _Pile(pile) if self.shuffle_key is None else _Sorter(pile, 64)
            total = sum(map(store.add, lots))
            batches = (Payloads.framed(own.data, run_bounds(own.sizes)) for own in store.taken())
        if self.num_shards is None or total is None:
            return self._fill(batches, output)
        deal(
            map(frames_block, batches), part_sizes(total, self.num_shards), output, self.compression
        )
        return self.num_shards

    def _fill(self, batches: Iterator[Payloads], output: OutputSet) -> int:
        count, sink = 1, output.sink(0, self.compression)
        for frames in batches:
            cuts, first = run_bounds(frames.ends - frames.starts + OVERHEAD), 0
            while first < len(frames.starts):
                stop = int(run_index(cuts, cuts[first] + self.max_bytes - sink.size))
                if stop <= first and sink.size:
                    sink.close()
                    count, sink = count + 1, output.sink(count, self.compression)
                    continue
                stop = max(stop, first + 1)  # A larger record gets a shard of its own.
                sink.write(frames.buffer.data[cuts[first] : cuts[stop]])
                first = stop
        sink.close()
        return count


class _Lot(NamedTuple):
    """Frames end to end, with a size and a random key for each."""

    keys: UInts
    sizes: Ints
    data: Bytes


def _numbered(batches: Iterable[Payloads], key: np.uint64) -> Iterator[_Lot]:
    """Give each record a key by its number, so that the order does not depend on the batches."""
    first = 0
    for buffer, starts, ends in batches:
        yield _Lot(
            keyed(key, np.arange(first, first + len(starts))), ends - starts + OVERHEAD, buffer
        )
        first += len(starts)


class _Pile:
    """Lots in a file, which is removed once they are taken."""

    def __init__(self, path: str) -> None:
        self._path, self._sink = path, Sink(path, buffer=0)

    def add(self, lot: _Lot) -> int:
        header = np.array([len(lot.keys), len(lot.data)], np.int64)
        self._sink.write(b"".join([own.data for own in (header, *lot)]))
        return len(lot.keys)

    def taken(self) -> Iterator[_Lot]:
        self._sink.close(is_durable=False)
        with open(self._path, "rb") as file:
            while len(header := np.fromfile(file, np.int64, 2)):
                keys, sizes = (np.fromfile(file, dtype, header[0]) for dtype in ("u8", "i8"))
                yield _Lot(keys, sizes, np.fromfile(file, np.uint8, header[1]))
        os.unlink(self._path)


class _Sorter:
    """Sorts records by keys that differ in their lowest `bits` only.

    What does not fit in memory goes to piles by the highest of those bits, and each pile is then
    sorted in the same way.
    """

    def __init__(self, path: str, bits: int) -> None:
        self._path, self._shift = path, bits - _PILE_BITS
        self._held: list[_Lot] = []
        self._size = 0
        self._piles: dict[int, _Pile] = {}

    def add(self, lot: _Lot) -> int:
        if self._size + len(lot.data) > _HELD_BYTES and self._held:
            self._spill()
        self._held.append(lot)
        self._size += sum(array.nbytes for array in lot)
        return len(lot.keys)

    def taken(self) -> Iterator[_Lot]:
        if self._piles:
            self._spill()
        elif self._held:
            yield self._sorted()
        for number, pile in sorted(self._piles.items()):
            inner = _Sorter(f"{self._path}-{number}", self._shift)
            for lot in pile.taken():
                inner.add(lot)
            yield from inner.taken()

    def _spill(self) -> None:
        keys, sizes, data = self._sorted()
        cuts, piles = (
            run_bounds(sizes),
            keys >> np.uint64(self._shift) & np.uint64(2**_PILE_BITS - 1),
        )
        numbers, firsts = (own.tolist() for own in np.unique(piles, return_index=True))
        for number, first, stop in zip(numbers, firsts, [*firsts[1:], len(keys)]):
            if number not in self._piles:
                self._piles[number] = _Pile(f"{self._path}-{number}")
            rows = slice(first, stop)
            self._piles[number].add(_Lot(keys[rows], sizes[rows], data[cuts[first] : cuts[stop]]))

    def _sorted(self) -> _Lot:
        """Take all that is held, in the order of its keys."""
        keys, sizes, data = map(np.concatenate, zip(*self._held))
        self._held, self._size = [], 0
        order, cuts = np.argsort(keys), run_bounds(sizes)
        spans = np.stack([cuts[:-1][order], cuts[1:][order]], axis=1)
        join = Backend(backend_for(len(data))).joiner()
        return _Lot(keys[order], sizes[order], join(data, spans, np.array([len(spans)]))[0])

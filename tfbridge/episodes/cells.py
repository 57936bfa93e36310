"""Reading the values that cells point to.

A cell is the place, size and CRC of one value of one step, such as an image. A small value is in
its episode's heap, in memory. A large one is in the shard, and is checked by its own CRC.
"""

from __future__ import annotations

from collections.abc import Callable

import google_crc32c
import numpy as np

from tfbridge.arrays import Array, Bytes, Ints, Mask
from tfbridge.episodes.index.schema import IN_HEAP, read_heap
from tfbridge.errors import RESTORE, CorruptRecordError, RowError, remap_error_rows
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.ranges import RangeFetcher, Ranges


class CellReader:
    """Reads the values of cells, from any thread. It holds files open until `close`."""

    def __init__(self, catalog: Catalog, in_order: bool) -> None:
        self._catalog = catalog
        self.fetcher = RangeFetcher(catalog, in_order)

    def read(
        self, episodes: Ints, cells: Array, heap_of: Callable[[int], memoryview]
    ) -> list[memoryview]:
        """Return the bytes of each cell, or raise `RowError` for a damaged one."""
        in_shard = is_in_shard(cells)
        shard_rows = np.flatnonzero(in_shard)
        with remap_error_rows(shard_rows):
            shard_values = iter(self._read_from_shards(episodes[shard_rows], cells[shard_rows]))
        values = []
        for is_read, episode, cell in zip(in_shard.tolist(), episodes.tolist(), cells.tolist()):
            if is_read:
                values.append(next(shard_values).data)
            else:
                offset, size, _ = cell
                values.append(read_heap(heap_of(episode), offset, size))
        return values

    def close(self) -> None:
        self.fetcher.close()

    def _read_from_shards(self, episodes: Ints, cells: Array) -> list[Bytes]:
        if not len(cells):
            return []
        values = self.fetcher.fetch(ranges_of(episodes, cells))
        for row, (value, expected) in enumerate(zip(values, cells["crc"].tolist())):
            found = google_crc32c.value(value)
            if found != expected:
                self._catalog.evict(episodes[row : row + 1])
                problem = f"it is damaged: expected CRC {expected:#010x}, found {found:#010x}"
                raise RowError(row, CorruptRecordError(f"{problem}. {RESTORE}"))
        return values


def is_in_shard(cells: Array) -> Mask:
    """Return whether each cell's value must be read from its shard."""
    in_shard: Mask = (cells["offset"] < IN_HEAP) & (cells["size"] > 0)
    return in_shard


def ranges_of(episodes: Ints, cells: Array) -> Ranges:
    """Return where the values of these cells are. Episode e is record e."""
    return Ranges(episodes, cells["offset"], cells["size"])

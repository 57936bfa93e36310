"""`column` and `lengths` of `Frames`, from its table and its frame indexes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tfbridge.arrays import Array, Ints, object_array, split_runs
from tfbridge.datasets.sampling.columns import column_of, require_bytes_for, samples_of
from tfbridge.episodes.batches.outputs import EPISODE_INDEX, FRAME_INDEX
from tfbridge.episodes.cells import CellReader
from tfbridge.episodes.index.schema import NUMBERS, STEPS, IndexColumn
from tfbridge.episodes.table import Episodes, StoredTable, Table, name_of
from tfbridge.episodes.value_readers import ValueReader
from tfbridge.errors import ArgumentError, RowError
from tfbridge.features.fields import Field
from tfbridge.plan.sampling import Sampling

_READ_AT_ONCE = 256


class FrameColumns:
    """The `Columns` of a table's frames. `indexed` are all that the frame indexes have."""

    def __init__(self, episodes: Episodes, table: Table, indexed: Sequence[IndexColumn]) -> None:
        self._episodes, self._table, self._indexed = episodes, table, indexed

    def values(self, key: str, view: Sampling, default: Any) -> Any:
        if default is not None:
            raise ArgumentError("the columns of Frames take no default. Drop it.")
        values = self._each(key, view)
        field = Field(values)
        if values.dtype == object and isinstance(values[0], np.ndarray):
            if len({own.shape for own in values}) == 1:
                field = Field(np.stack(list(values)))
            elif len({own.shape[1:] for own in values}) == 1:
                field = Field(np.concatenate(values), (np.array(list(map(len, values))),))
            else:
                field = Field(np.concatenate(values, None), (np.array([v.size for v in values]),))
        return column_of(field, np.arange(len(values)))

    def lengths(self, key: str, view: Sampling, in_bytes: bool) -> torch.Tensor:
        def measured(value: Any) -> int:
            is_bytes = isinstance(value, bytes)
            require_bytes_for(in_bytes, key, "bytes" if is_bytes else value.dtype.name)
            return len(value) if in_bytes else 1 if is_bytes else int(value.size)

        values = self._each(key, view, measured)
        if values.dtype == object:
            return torch.from_numpy(values.astype(np.int64))
        return torch.full((len(values),), measured(values[0]))

    def _each(
        self, key: str, view: Sampling, reduce: Callable[[Any], Any] = lambda own: own
    ) -> Array:
        """Each frame's numbers; or objects, which `reduce` makes of values that have cells."""
        table = self._table
        rows, episodes = table.rows(samples_of(view))
        if key in (EPISODE_INDEX, FRAME_INDEX):
            return episodes if key == EPISODE_INDEX else rows - table.bounds[episodes]
        name = key.removeprefix(f"{STEPS}/") if isinstance(key, str) else ""
        name = key if name and key in table.keys else name
        if name not in table.keys:
            column = self._stored(key, name)
            if not column.is_of_steps:
                return self._of_episodes(column, reduce)[episodes]
            table = StoredTable(self._episodes, [column])
        table.load(np.unique(episodes))
        entries, (dtype, _, readings) = table.column(name)[rows], table.keys[name]
        if not readings:
            return entries.astype(dtype)
        chosen = object_array(readings)[table.choices(name, rows)]
        return self._read(episodes, entries, chosen, table.heap, reduce)

    def _stored(self, key: str, name: str) -> IndexColumn:
        # After an episode function, a stored step need not be the frame of the same number.
        has_steps = isinstance(self._table, StoredTable)
        usable = {name_of(own): own for own in self._indexed if has_steps or not own.is_of_steps}
        if name not in usable:
            known = dict.fromkeys([*self._table.keys, EPISODE_INDEX, FRAME_INDEX, *usable])
            advice = "" if has_steps else ", or return it from the episode function"
            raise ArgumentError(
                f"the frames have no key {key!r}; they have {', '.join(known)}. Check its "
                f"spelling{advice}."
            )
        return usable[name]

    def _of_episodes(self, column: IndexColumn, reduce: Callable[[Any], Any]) -> Array:
        """The value of a feature of the whole episode, for each that has steps."""
        episodes, parts = self._episodes, []
        firsts = episodes.catalog.first_records
        for shard, first in enumerate(firsts[:-1]):
            _, entries, heap = episodes.of_shard(shard)
            if column.kind == NUMBERS:
                parts.append(entries[column.key].astype(column.item.dtype))
                continue
            own = np.arange(first, firsts[shard + 1])
            readings = object_array(
                [ValueReader(column) if n else None for n in episodes.lengths[own]]
            )
            heaps = dict(zip(own.tolist(), split_runs(heap.data, episodes.heap_sizes[own])))
            parts.append(self._read(own, entries[column.key], readings, heaps.__getitem__, reduce))
        return np.concatenate(parts)

    def _read(
        self,
        episodes: Ints,
        cells: Array,
        readings: Array,
        heap_of: Callable[[int], memoryview],
        reduce: Callable[[Any], Any],
    ) -> Array:
        """The values of some cells. An image is its stored bytes, and one that is missing b""."""
        # An instruction is the same for a whole episode, so a run of one cell is read once.
        is_new = np.ones(len(cells), bool)
        is_new[1:] = (cells[1:] != cells[:-1]) | (episodes[1:] != episodes[:-1])
        firsts, values = np.flatnonzero(is_new), list[Any]()
        with contextlib.closing(CellReader(self._episodes.catalog, True)) as pieces:
            for at in range(0, len(firsts), _READ_AT_ONCE):
                rows = firsts[at : at + _READ_AT_ONCE]
                try:
                    stored = pieces.read(episodes[rows], cells[rows], heap_of)
                except RowError as failure:
                    episode = int(episodes[rows[failure.row]])
                    raise failure.at(self._episodes.describe(episode)) from None
                values += map(reduce, map(_value, readings[rows], stored))
        return object_array(values).repeat(np.diff(firsts, append=len(cells)))


def _value(reading: ValueReader | None, data: memoryview) -> Any:
    if reading is None or reading.column.item.encoding == "image":
        return bytes(data)
    return reading.value(data)

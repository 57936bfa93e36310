"""The methods `column` and `lengths` of `Frames`, answered from its table and its frame indexes.

A cell is an entry that points to a value's bytes, in the shard or in the episode's heap.
"""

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
from tfbridge.episodes.index.schema import NUMBERS, IndexColumn
from tfbridge.episodes.table import Episodes, StoredTable, Table, frame_key
from tfbridge.episodes.value_readers import ValueReader
from tfbridge.errors import ArgumentError, RowError
from tfbridge.features.fields import Field
from tfbridge.plan.sampling import Sampling
from tfbridge.tfds.features import STEPS

_CELLS_PER_READ = 256

# Applied to each value as soon as it is read, so that large ones need not be kept.
_Summarize = Callable[[Any], object]


class FrameColumns:
    """The `Columns` of a table's frames. `index_columns` may have more than the table does."""

    def __init__(
        self, episodes: Episodes, table: Table, index_columns: Sequence[IndexColumn]
    ) -> None:
        self._episodes = episodes
        self._table = table
        self._index_columns = index_columns

    def values(self, key: str, sampling: Sampling, default: object) -> Any:
        """Return the value of a key in each frame."""
        if default is not None:
            raise ArgumentError("the columns of Frames take no default. Drop it.")
        values = self._read_frames(key, sampling, summarize=lambda value: value)
        return column_of(_to_field(values), np.arange(len(values)))

    def lengths(self, key: str, sampling: Sampling, in_bytes: bool) -> torch.Tensor:
        """Return the number of elements, or of bytes, in each frame's value of a key."""

        def measure(value: Any) -> int:
            is_bytes = isinstance(value, bytes)
            require_bytes_for(in_bytes, key, "bytes" if is_bytes else value.dtype.name)
            if in_bytes:
                return len(value)
            return 1 if is_bytes else int(value.size)

        values = self._read_frames(key, sampling, measure)
        if values.dtype == object:
            return torch.from_numpy(values.astype(np.int64))
        return torch.full((len(values),), measure(values[0]))

    def _read_frames(self, key: str, sampling: Sampling, summarize: _Summarize) -> Array:
        """Return each frame's numbers or, if the key has cells, its summarized value as object."""
        table = self._table
        rows, episodes = table.rows(samples_of(sampling))
        if key == EPISODE_INDEX:
            return episodes
        if key == FRAME_INDEX:
            frame_indexes: Ints = rows - table.bounds[episodes]
            return frame_indexes
        name = self._without_steps_prefix(key)
        if name not in table.keys:
            column = self._find_index_column(key, name)
            if not column.is_per_step:
                return self._read_episodes(column, summarize)[episodes]
            table = StoredTable(self._episodes, [column])
        table.load(np.unique(episodes))
        entries = table.column(name)[rows]
        spec = table.keys[name]
        if not spec.readers:
            return entries.astype(spec.dtype)
        readers = object_array(spec.readers)[table.reader_numbers(name, rows)]
        return self._read_cells(episodes, entries, readers, table.heap, summarize)

    def _without_steps_prefix(self, key: object) -> str:
        """Return a key without "steps/", unless the table has it with that prefix."""
        if not isinstance(key, str):
            return ""  # No column has this name, so the caller reports the key.
        name = key.removeprefix(f"{STEPS}/")
        if name and key in self._table.keys:
            return key
        return name

    def _find_index_column(self, key: str, name: str) -> IndexColumn:
        """Return the stored column of a key that the table lacks."""
        # After an episode function, a stored step need not be the frame of the same number.
        steps_are_rows = isinstance(self._table, StoredTable)
        usable = {
            frame_key(column): column
            for column in self._index_columns
            if steps_are_rows or not column.is_per_step
        }
        if name not in usable:
            known = dict.fromkeys([*self._table.keys, EPISODE_INDEX, FRAME_INDEX, *usable])
            advice = ""
            if not steps_are_rows:
                advice = ", or return it from the episode function"
            raise ArgumentError(
                f"the frames have no key {key!r}; they have {', '.join(known)}. Check its "
                f"spelling{advice}."
            )
        return usable[name]

    def _read_episodes(self, column: IndexColumn, summarize: _Summarize) -> Array:
        """Return a feature of whole episodes. It means nothing for an episode without steps."""
        episodes = self._episodes
        shard_bounds = episodes.catalog.first_records
        reader = ValueReader(column)
        parts = []
        for shard in range(len(shard_bounds) - 1):
            index = episodes.load_shard(shard)
            entries = index.entries[column.key]
            if column.kind == NUMBERS:
                parts.append(entries.astype(column.item.dtype))
                continue
            numbers = np.arange(shard_bounds[shard], shard_bounds[shard + 1])
            lengths = episodes.lengths[numbers]
            readers = object_array([reader if length else None for length in lengths])
            heaps = split_runs(index.heap.data, episodes.heap_sizes[numbers])
            heap_of = dict(zip(numbers.tolist(), heaps)).__getitem__
            parts.append(self._read_cells(numbers, entries, readers, heap_of, summarize))
        return np.concatenate(parts)

    def _read_cells(
        self,
        episodes: Ints,
        cells: Array,
        readers: Array,
        heap_of: Callable[[int], memoryview],
        summarize: _Summarize,
    ) -> Array:
        """Return the summarized value of each cell, given the episode and the reader of each."""
        # An instruction is the same for a whole episode, so a run of one cell is read once.
        starts_run = np.ones(len(cells), bool)
        starts_run[1:] = (cells[1:] != cells[:-1]) | (episodes[1:] != episodes[:-1])
        run_starts = np.flatnonzero(starts_run)
        values: list[object] = []
        with contextlib.closing(CellReader(self._episodes.catalog, in_order=True)) as cell_reader:
            for first in range(0, len(run_starts), _CELLS_PER_READ):
                rows = run_starts[first : first + _CELLS_PER_READ]
                try:
                    stored = cell_reader.read(episodes[rows], cells[rows], heap_of)
                except RowError as failure:
                    episode = int(episodes[rows[failure.row]])
                    raise failure.at(self._episodes.describe(episode)) from None
                for reader, data in zip(readers[rows], stored):
                    values.append(summarize(_decode(reader, data)))
        return object_array(values).repeat(np.diff(run_starts, append=len(cells)))


def _decode(reader: ValueReader | None, data: memoryview) -> object:
    """Return a cell's value. An image stays as its stored bytes, and a missing one is b""."""
    if reader is None or reader.column.item.encoding == "image":
        return bytes(data)
    return reader.read(data)


def _to_field(values: Array) -> Field:
    """Return a value for each frame as a `Field`. Arrays are stacked if they have one shape."""
    if not (values.dtype == object and isinstance(values[0], np.ndarray)):
        return Field(values)
    if len({array.shape for array in values}) == 1:
        return Field(np.stack(list(values)))
    if len({array.shape[1:] for array in values}) == 1:
        lengths = np.array([len(array) for array in values])
        return Field(np.concatenate(values), (lengths,))
    sizes = np.array([array.size for array in values])
    return Field(np.concatenate(values, axis=None), (sizes,))

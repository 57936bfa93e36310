"""A dataset's steps as a table, with a row for each, in memory that a host's processes share.

A column holds either a few numbers for each step, or cells. A cell points to a value's bytes, which
are in the shard or, if they are few, in the episode's heap. A frame is a row that is sampled.
"""

from __future__ import annotations

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Array, Ints, run_bounds, run_index
from tfbridge.episodes.index.codec import FrameIndexes
from tfbridge.episodes.index.file_format import DAMAGED, FrameIndex
from tfbridge.episodes.index.schema import NUMBERS, IndexColumn
from tfbridge.episodes.value_readers import ValueReader, ValueType
from tfbridge.errors import CorruptRecordError
from tfbridge.host import shared_memory
from tfbridge.records.sources.catalog import Catalog
from tfbridge.tfds.features import STEPS
from tfbridge.tfds.info import Shape

_ALIGNMENT = 64


class StepSpec(NamedTuple):
    """The type of one step's value under a key. `dtype` may also be "bytes" or "str".

    With no `readers`, the table holds the numbers. Otherwise it holds cells, and its
    `reader_numbers` say which reader decodes each. A reader of None is for a value that is missing.
    """

    dtype: str
    shape: Shape
    readers: tuple[ValueReader | None, ...] = ()

    @property
    def is_text(self) -> bool:
        return self.dtype in ("bytes", "str")

    def __str__(self) -> str:
        return str(ValueType(self.dtype, self.shape))


class TableData(NamedTuple):
    """Views of a table's shared memory."""

    columns: dict[str, Array]
    reader_numbers: dict[str, Array]  # A `StoredTable` needs none.
    heap: memoryview  # Those of all episodes, end to end.


class Table(ABC):
    """The steps of a catalog's records. Episode e is record e.

    Attributes:
        keys: the type of each column.
        bounds: the first row of each episode, and then the number of rows.
    """

    def __init__(self, keys: dict[str, StepSpec], lengths: Ints, heap_sizes: Ints) -> None:
        self.keys = keys
        self.bounds = run_bounds(lengths)
        self._heap_bounds = run_bounds(heap_sizes)

    @property
    def kept(self) -> Ints | None:
        """The rows that are frames, or None if all are."""
        return None

    @property
    def frame_bounds(self) -> Ints:
        """The first frame of each episode, and then the number of frames."""
        if self.kept is None:
            return self.bounds
        return np.searchsorted(self.kept, self.bounds)

    def rows(self, frames: Ints) -> tuple[Ints, Ints]:
        """Return the row and the episode of each frame."""
        rows = frames if self.kept is None else self.kept[frames]
        return rows, run_index(self.bounds, rows)

    def column(self, key: str) -> Array:
        """Return a key's entries. Only those of episodes that have been loaded are valid."""
        return self._data.columns[key]

    def reader_numbers(self, key: str, rows: Ints) -> Array:
        """Return which of the key's `readers` decodes each row."""
        return np.zeros(len(rows), int)

    def describe_value(self, key: str, row: int) -> str:
        """Say which stored value a row of a key is, for error messages."""
        step = row - self.bounds[run_index(self.bounds, row)]
        (number,) = self.reader_numbers(key, np.array([row]))
        reader = self.keys[key].readers[number]
        feature = None if reader is None else reader.column.key
        return f"key {key!r} of step {step} (feature {feature!r})"

    def heap(self, episode: int) -> memoryview:
        """Return the small values that an episode's cells point to."""
        start = self._heap_bounds.item(episode)
        stop = self._heap_bounds.item(episode + 1)
        return self._data.heap[start:stop]

    def load(self, episodes: Ints) -> None:  # noqa: B027
        """Make sure that these episodes' entries are in memory. Any thread may call it."""

    @abstractmethod
    def identity(self) -> str:
        """Return a name that differs between tables of one catalog if cells or readers differ."""

    @abstractmethod
    def _map_memory(self) -> TableData:
        """Return this process's views of the shared memory."""

    @functools.cached_property
    def _data(self) -> TableData:
        return self._map_memory()

    def __getstate__(self) -> dict[str, object]:
        """Leave out the cached views of shared memory, which pickling would copy."""
        return {name: value for name, value in vars(self).items() if name not in ("_data", "kept")}


class Episodes:
    """The episodes of a split, as the frame indexes of its shards describe them.

    Attributes:
        catalog: their records.
        lengths: the number of steps in each, which is 0 if it is damaged.
        damaged: the numbers of those that are.
        heap_sizes: the bytes of small values in each.
    """

    def __init__(self, catalog: Catalog, indexes: FrameIndexes) -> None:
        self.catalog = catalog
        self._indexes = indexes
        headers = [indexes.heads[shard] for shard in catalog.shards]
        steps = self._join_within_split(header.steps for header in headers)
        self.lengths = np.maximum(steps, 0)
        self.damaged: list[int] = np.flatnonzero(steps == DAMAGED).tolist()
        self.heap_sizes = self._join_within_split(np.diff(header.heap_bounds) for header in headers)

    def describe(self, episode: int) -> str:
        """Say where an episode is stored, for error messages."""
        return f"{self.catalog.describe(episode)}: episode {episode}"

    def load_shard(self, number: int) -> FrameIndex:
        """Load a shard's index, with the entries and the heap cut down to the split's episodes."""
        shard = self.catalog.shards[number]
        records = self.catalog.stretches[number].records
        header, all_entries, heap = self._indexes.store.load(shard)
        if not all(map(np.array_equal, header, self._indexes.heads[shard])):
            raise CorruptRecordError(
                f"the frame index of {shard.path} has changed since the dataset was created. "
                "Create the dataset again."
            )
        step_bounds = run_bounds(header.lengths)
        entries = {}
        for key, column in all_entries.items():
            if key.startswith(f"{STEPS}/"):
                entries[key] = column[step_bounds[records.start] : step_bounds[records.stop]]
            else:
                entries[key] = column[records.start : records.stop]
        heap = heap[header.heap_bounds[records.start] : header.heap_bounds[records.stop]]
        return FrameIndex(header, entries, heap)

    def _join_within_split(self, by_shard: Iterable[Ints]) -> Ints:
        """Join arrays with a value for each record of a shard, keeping those of the split."""
        parts = [
            values[shard_slice.records.start : shard_slice.records.stop]
            for values, shard_slice in zip(by_shard, self.catalog.stretches)
        ]
        return np.concatenate(parts)


class StoredTable(Table):
    """The steps as they are stored. A shard's are loaded by the first process that needs them.

    After its key, the shared memory has a byte for each shard that says whether it is loaded, then
    each column, and then the heap.
    """

    def __init__(self, episodes: Episodes, columns: Sequence[IndexColumn]) -> None:
        self._episodes = episodes
        self._columns = {frame_key(column): column for column in columns if column.is_per_step}
        keys = {key: _step_spec(column) for key, column in self._columns.items()}
        super().__init__(keys, episodes.lengths, episodes.heap_sizes)

        num_rows = self.bounds[-1]
        flags_end = shared_memory.KEY_BYTES + len(episodes.catalog.shards)
        column_sizes = [num_rows * column.entry_dtype.itemsize for column in self._columns.values()]
        sizes = np.array([flags_end, *column_sizes, self._heap_bounds[-1]])
        aligned_sizes = (sizes + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        _, *self._column_starts, self._heap_start, total_size = run_bounds(aligned_sizes).tolist()
        digest = hashlib.sha256(self.identity().encode() + self.bounds.tobytes()).digest()
        self._memory = shared_memory.SharedMemory.attach(digest, total_size, flags_end)

    def identity(self) -> str:
        return repr((self._episodes.catalog.identity, self._columns))

    def load(self, episodes: Ints) -> None:
        first_episodes = self._episodes.catalog.first_records
        num_shards = len(first_episodes) - 1
        is_loaded = np.frombuffer(self._memory.data, np.uint8, num_shards, shared_memory.KEY_BYTES)
        shards = run_index(first_episodes, episodes)
        for shard in dict.fromkeys(shards[is_loaded[shards] == 0].tolist()):
            if is_loaded[shard]:  # By another thread or process, in the meantime.
                continue
            self._write_shard(shard, first_episodes[shard])
            with self._memory.locked():  # Makes the entries visible before their flag.
                is_loaded[shard] = 1

    def _write_shard(self, shard: int, first_episode: int) -> None:
        index = self._episodes.load_shard(shard)
        first_row = int(self.bounds[first_episode])
        for start, column in zip(self._column_starts, self._columns.values()):
            offset = start + first_row * column.entry_dtype.itemsize
            self._memory.write(offset, index.entries[column.key].tobytes())
        self._memory.write(self._heap_start + int(self._heap_bounds[first_episode]), index.heap)

    def _map_memory(self) -> TableData:
        data = self._memory.data
        num_rows = int(self.bounds[-1])
        columns: dict[str, Array] = {}
        for start, (key, column) in zip(self._column_starts, self._columns.items()):
            dtype = column.entry_dtype
            columns[key] = np.ndarray((num_rows, *dtype.shape), dtype.base, data, start)
        return TableData(columns, {}, data[self._heap_start :])


def frame_key(column: IndexColumn) -> str:
    """Return the key that a column has in a frame."""
    return column.key.removeprefix(f"{STEPS}/")


def _step_spec(column: IndexColumn) -> StepSpec:
    if column.kind == NUMBERS:
        return StepSpec(column.item.dtype, column.item.shape)
    return StepSpec(column.item.dtype, column.item.shape, (ValueReader(column),))

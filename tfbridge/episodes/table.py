"""A dataset's steps as a table, with a row for each, in memory that a host's processes share."""

from __future__ import annotations

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Array, Ints, run_bounds, run_index
from tfbridge.episodes.index.codec import FrameIndexes
from tfbridge.episodes.index.file_format import DAMAGED, FrameIndex
from tfbridge.episodes.index.schema import NUMBERS, STEPS, IndexColumn
from tfbridge.episodes.value_readers import ValueReader
from tfbridge.errors import CorruptRecordError
from tfbridge.host import shared_memory
from tfbridge.records.sources.catalog import Catalog
from tfbridge.tfds.info import Shape

_ALIGNMENT = 64


class StepSpec(NamedTuple):
    """The type of one step's value under a key. `dtype` may also be "bytes" or "str".

    With no `readings`, the table holds the numbers. Otherwise it holds cells, and its `choices`
    say which of these applies to each. None is for a value that is missing.
    """

    dtype: str
    shape: Shape
    readings: tuple[ValueReader | None, ...] = ()

    @property
    def is_text(self) -> bool:
        return self.dtype in ("bytes", "str")

    def __str__(self) -> str:
        return f"{self.dtype} of the shape {self.shape}"


class Table(ABC):
    """The steps of a catalog's records. Episode e is record e, and has the rows from `bounds[e]`.

    A frame is a row that is sampled: one of `kept`, or with None any.
    """

    def __init__(self, keys: dict[str, StepSpec], lengths: Ints, heap_sizes: Ints) -> None:
        self.keys, self.bounds, self._heap_bounds = (
            keys,
            run_bounds(lengths),
            run_bounds(heap_sizes),
        )

    @property
    def kept(self) -> Ints | None:
        return None

    @property
    def frame_bounds(self) -> Ints:
        """The first frame of each episode, and the end."""
        return self.bounds if self.kept is None else np.searchsorted(self.kept, self.bounds)

    def rows(self, frames: Ints) -> tuple[Ints, Ints]:
        """The row and the episode of each frame."""
        rows = frames if self.kept is None else self.kept[frames]
        return rows, run_index(self.bounds, rows)

    def column(self, key: str) -> Array:
        """A key's entries, which are filled for the episodes that have been loaded."""
        return self._mapped[0][key]

    def choices(self, key: str, rows: Ints) -> Any:
        """The number, among the key's `readings`, of that of each row."""
        return np.zeros(len(rows), int)

    def describe_value(self, key: str, row: int) -> str:
        """Say which stored value a row of a key is, for error messages."""
        step = row - self.bounds[run_index(self.bounds, row)]
        reader = self.keys[key].readings[self.choices(key, np.array([row]))[0]]
        return f"key {key!r} of step {step} (feature {reader and reader.column.key!r})"

    def heap(self, episode: int) -> memoryview:
        """The small values that an episode's cells point to."""
        return self._mapped[1][
            self._heap_bounds.item(episode) : self._heap_bounds.item(episode + 1)
        ]

    def load(self, episodes: Ints) -> None:  # noqa: B027
        """Make these episodes' entries present. Any thread may call it."""

    @abstractmethod
    def identity(self) -> str:
        """A name that differs between tables of one catalog whose cells or readings differ."""

    @abstractmethod
    def _map(self) -> tuple[dict[Any, Array], memoryview]:
        """The columns and the heap."""

    @functools.cached_property
    def _mapped(self) -> tuple[dict[Any, Array], memoryview]:
        return self._map()

    def __getstate__(self) -> dict[str, Any]:
        return {name: own for name, own in vars(self).items() if name not in ("_mapped", "kept")}


class Episodes:
    """The frame indexes of a catalog's shards, as far as its split reaches into each."""

    def __init__(self, catalog: Catalog, indexes: FrameIndexes) -> None:
        self.catalog, self._indexes = catalog, indexes
        steps = self._joined(indexes.heads[shard].steps for shard in catalog.shards)
        self.lengths = np.maximum(steps, 0)
        self.damaged: list[int] = np.flatnonzero(steps == DAMAGED).tolist()
        self.heap_sizes = self._joined(
            np.diff(indexes.heads[s].heap_bounds) for s in catalog.shards
        )

    def describe(self, episode: int) -> str:
        return f"{self.catalog.describe(episode)}: episode {episode}"

    def of_shard(self, number: int) -> FrameIndex:
        """The entries and the heap of the episodes that the split has from a shard."""
        shard, records = self.catalog.shards[number], self.catalog.stretches[number].records
        head, entries, heap = self._indexes.store.load(shard)
        if not all(map(np.array_equal, head, self._indexes.heads[shard])):
            raise CorruptRecordError(
                f"the frame index of {shard.path} has changed since the dataset was created. "
                "Create the dataset again."
            )
        ends = [records.start, records.stop]
        steps, episodes = slice(*run_bounds(head.lengths)[ends]), slice(*ends)
        own = {k: v[steps if k.startswith(f"{STEPS}/") else episodes] for k, v in entries.items()}
        return FrameIndex(head, own, heap[slice(*head.heap_bounds[ends])])

    def _joined(self, columns: Iterable[Ints]) -> Ints:
        ranges = (stretch.records for stretch in self.catalog.stretches)
        return np.concatenate([own[r.start : r.stop] for own, r in zip(columns, ranges)])


class StoredTable(Table):
    """The steps as they are stored. A shard's are loaded by the first process that needs them."""

    def __init__(self, episodes: Episodes, columns: Sequence[IndexColumn]) -> None:
        self._episodes = episodes
        self._columns = {name_of(column): column for column in columns if column.is_of_steps}
        keys = {name: key_of(column) for name, column in self._columns.items()}
        super().__init__(keys, episodes.lengths, episodes.heap_sizes)
        # After its key, the memory has a flag for each shard, each column, and the heap.
        sizes = [self.bounds[-1] * column.held.itemsize for column in self._columns.values()]
        flags_end = shared_memory.KEY_BYTES + len(episodes.catalog.shards)
        padded = -(-np.array([flags_end, *sizes, self._heap_bounds[-1]]) // _ALIGNMENT) * _ALIGNMENT
        *self._starts, size = run_bounds(padded)[1:].tolist()
        digest = hashlib.sha256(self.identity().encode() + self.bounds.tobytes()).digest()
        self._memory = shared_memory.SharedMemory.attach(digest, size, flags_end)

    def identity(self) -> str:
        return repr((self._episodes.catalog.identity, self._columns))

    def load(self, episodes: Ints) -> None:
        firsts = self._episodes.catalog.first_records
        flags = np.frombuffer(self._memory.data, np.uint8, len(firsts) - 1, shared_memory.KEY_BYTES)
        shards = run_index(firsts, episodes)
        for shard in dict.fromkeys(shards[flags[shards] == 0].tolist()):
            if flags[shard]:
                continue
            (_, entries, heap), first = self._episodes.of_shard(shard), firsts[shard]
            for start, column in zip(self._starts, self._columns.values()):
                at = start + int(self.bounds[first]) * column.held.itemsize
                self._memory.write(at, entries[column.key].tobytes())
            self._memory.write(self._starts[-1] + int(self._heap_bounds[first]), heap)
            with self._memory.locked():  # Makes the entries visible before their flag.
                flags[shard] = 1

    def _map(self) -> tuple[dict[Any, Array], memoryview]:
        data, count = self._memory.data, int(self.bounds[-1])
        columns = {
            name: np.ndarray((count, *column.held.shape), column.held.base, data, start)
            for start, (name, column) in zip(self._starts, self._columns.items())
        }
        return columns, data[self._starts[-1] :]


def name_of(column: IndexColumn) -> str:
    """A column's key in a frame."""
    return column.key.removeprefix(f"{STEPS}/")


def key_of(column: IndexColumn) -> StepSpec:
    readings = () if column.kind == NUMBERS else (ValueReader(column),)
    return StepSpec(column.item.dtype, column.item.shape, readings)

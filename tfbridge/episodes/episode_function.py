"""Running the user's `episode` function on each episode, to make a table of its results.

The episodes come from the frame indexes, so no shard is read unless the function asks for the
values of a lazy column. `index/schema.py` defines entries, cells and heaps.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import Array, object_array, run_bounds, without_repeats
from tfbridge.batches.seeding import SeededFunction, generators_restored
from tfbridge.episodes.cells import CellReader, is_in_shard
from tfbridge.episodes.index.schema import IN_HEAP, NUMBERS, TEXT, IndexColumn, read_heap
from tfbridge.episodes.lazy import EpisodeData, LazyColumn
from tfbridge.episodes.mapped_table import MappedTable, MappedTableBuilder
from tfbridge.episodes.table import Episodes
from tfbridge.episodes.value_readers import ValueReader
from tfbridge.errors import CorruptRecordError, FeatureError, RowError, add_location
from tfbridge.plan.hashing import EPISODE, derive_key, hash_with_key
from tfbridge.tfds.features import STEPS

EpisodeFunction = Callable[[dict[str, Any]], "Mapping[str, Any] | None"]
# For the path of each dict in an episode, the name and the column of each of its values.
_Layout = dict[tuple[str, ...], list[tuple[str, IndexColumn]]]


def map_episodes(
    episodes: Episodes,
    columns: Sequence[IndexColumn],
    function: EpisodeFunction,
    seed: int,
    optional_keys: Sequence[str],
) -> MappedTable:
    """Return the table of what `function` makes of each episode that has steps.

    The global generators are seeded for each episode, so every rank gets the same table.
    """
    catalog = episodes.catalog
    seeds = hash_with_key(derive_key(EPISODE, seed), np.arange(catalog.num_records)).tolist()
    builder = MappedTableBuilder(repr((catalog.identity, seed)), catalog.num_records, optional_keys)
    seeded_function = SeededFunction(function)
    with contextlib.closing(CellReader(catalog, in_order=True)) as cells, generators_restored():
        for number, data, episode in _iterate_episodes(episodes, columns, _LazyReader(cells)):
            try:
                builder.add(number, data, seeded_function(seeds[number], episode))
            except RowError as failure:
                raise failure.at(episodes.describe(number)) from None
            except Exception as error:
                add_location(error, episodes.describe(number), "standardising")
                raise
    return builder.build()


def _iterate_episodes(
    episodes: Episodes, columns: Sequence[IndexColumn], lazy_reader: _LazyReader
) -> Iterator[tuple[int, EpisodeData, dict[str, Any]]]:
    """Yield the number, the data and the nested dicts of each episode that has steps."""
    layout: _Layout = {}
    for column in columns:
        *path, name = column.key.split("/")
        layout.setdefault(tuple(path), []).append((name, column))
    shard_bounds = episodes.catalog.first_records.tolist()
    for shard, (first, end) in enumerate(zip(shard_bounds, shard_bounds[1:])):
        _, entries, shard_heap = episodes.load_shard(shard)
        for column in columns:
            if column.kind == NUMBERS:  # Copied, as the function may write to them.
                entries[column.key] = entries[column.key].astype(column.item.dtype)
        step_bounds = run_bounds(episodes.lengths[first:end]).tolist()
        heap_bounds = run_bounds(episodes.heap_sizes[first:end]).tolist()
        for i, number in enumerate(range(first, end)):
            steps = slice(step_bounds[i], step_bounds[i + 1])
            if steps.start == steps.stop:
                continue
            heap = shard_heap.data[heap_bounds[i] : heap_bounds[i + 1]]
            data = EpisodeData(heap, functools.partial(lazy_reader.read, number, heap))
            yield number, data, _build_episode(layout, entries, steps, i, data)


def _build_episode(
    layout: _Layout, entries: dict[str, Array], steps: slice, in_shard: int, data: EpisodeData
) -> dict[str, Any]:
    """Return one episode as nested dicts, given its steps and its number within a shard."""
    episode: dict[str, Any] = {}
    for path, members in layout.items():
        node = episode
        for name in path:
            node = node.setdefault(name, {})
        if path[:1] == (STEPS,):
            for name, column in members:
                node[name] = _make_column(column, entries[column.key][steps], data)
        else:
            for name, column in members:
                node[name] = _make_value(column, entries[column.key][[in_shard]], data)
    return episode


def _make_column(column: IndexColumn, entries: Array, data: EpisodeData) -> Array | LazyColumn:
    """Return numbers and small texts as an array, and any other values as a lazy column."""
    if column.kind == NUMBERS:
        return entries
    if column.kind == TEXT:
        cells = without_repeats(entries).tolist()
        if all(offset >= IN_HEAP for offset, _, _ in cells):
            texts = [bytes(read_heap(data.heap, offset, size)) for offset, size, _ in cells]
            return object_array(texts).repeat(len(entries) // len(texts))
    return LazyColumn(data, ValueReader(column), entries)


def _make_value(column: IndexColumn, entries: Array, data: EpisodeData) -> Any:
    """Return a feature of the whole episode. A large one stays a lazy column, of one value."""
    values = _make_column(column, entries, data)
    if isinstance(values, LazyColumn) and entries["offset"][0] < IN_HEAP:
        return values
    return values[0]


class _LazyReader:
    """Reads the values of lazy columns, and warns once for each key that this is slow."""

    def __init__(self, cell_reader: CellReader) -> None:
        self._cell_reader = cell_reader
        self._warned_keys: set[str] = set()

    def read(self, episode: int, heap: memoryview, reader: ValueReader, cells: Array) -> list[Any]:
        key = reader.column.key
        if np.count_nonzero(is_in_shard(cells)) > 1 and key not in self._warned_keys:
            self._warned_keys.add(key)
            warnings.warn(
                f"the episode function reads the values of {key!r} from the shards, each time the "
                "dataset is created, and what it returns of them stays in memory. Only slice and "
                "rename that column there, and do the rest in transform=.",
                stacklevel=1,
            )
        values = []
        try:
            for data in self._cell_reader.read(np.full(len(cells), episode), cells, lambda _: heap):
                values.append(reader.read(data))
        except RowError as failure:
            raise CorruptRecordError(f"step {failure.row} of {key!r}: {failure.error}") from None
        except (CorruptRecordError, FeatureError) as error:
            raise type(error)(f"step {len(values)} of {key!r}: {error}") from None
        return values

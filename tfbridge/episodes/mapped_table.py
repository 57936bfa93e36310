"""Running the user's `episode` function over the frame indexes, with no shard read."""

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
from tfbridge.episodes.index import schema as kinds
from tfbridge.episodes.index.schema import IN_HEAP, STEPS, IndexColumn, in_heap
from tfbridge.episodes.lazy import LazyColumn, Origin
from tfbridge.episodes.mapped_episodes import Results, ResultTable
from tfbridge.episodes.table import Episodes
from tfbridge.episodes.value_readers import ValueReader
from tfbridge.errors import CorruptRecordError, FeatureError, RowError, add_location
from tfbridge.plan.hashing import EPISODE, derive_key, keyed

EpisodeFunction = Callable[[dict[str, Any]], "Mapping[str, Any] | None"]


def standardised(
    episodes: Episodes,
    columns: Sequence[IndexColumn],
    function: EpisodeFunction,
    seed: int,
    optional: Sequence[str],
) -> ResultTable:
    """The table of what `function` makes of each episode that has steps.

    The function's generators are seeded for each episode, so every rank gets the same.
    """
    catalog = episodes.catalog
    seeds = keyed(derive_key(EPISODE, seed), np.arange(catalog.num_records)).tolist()
    results = Results(repr((catalog.identity, seed)), catalog.num_records, optional)
    seeded = SeededFunction(function)
    with contextlib.closing(CellReader(catalog, True)) as pieces, generators_restored():
        for number, origin, episode in _each(episodes, columns, _Reader(pieces)):
            try:
                results.add(number, origin, seeded(seeds[number], episode))
            except RowError as failure:
                raise failure.at(episodes.describe(number)) from None
            except Exception as error:
                add_location(error, episodes.describe(number), "standardising")
                raise
    return results.table()


def _each(
    episodes: Episodes, columns: Sequence[IndexColumn], reader: _Reader
) -> Iterator[tuple[int, Origin, dict[str, Any]]]:
    firsts = episodes.catalog.first_records.tolist()
    branches: dict[tuple[str, ...], list[tuple[str, IndexColumn]]] = {}  # The columns in each dict.
    for column in columns:
        *path, name = column.key.split("/")
        branches.setdefault(tuple(path), []).append((name, column))
    for shard, (first, end) in enumerate(zip(firsts, firsts[1:])):
        _, entries, heap = episodes.of_shard(shard)
        rows = run_bounds(episodes.lengths[first:end]).tolist()
        heaps = run_bounds(episodes.heap_sizes[first:end]).tolist()
        for column in columns:
            if column.kind == kinds.NUMBERS:  # Copied, as the function may write to them.
                entries[column.key] = entries[column.key].astype(column.item.dtype)
        for within, (start, stop) in enumerate(zip(rows, rows[1:])):
            if start == stop:
                continue
            own_heap = heap.data[heaps[within] : heaps[within + 1]]
            origin = Origin(own_heap, functools.partial(reader.read, first + within, own_heap))
            episode: dict[str, Any] = {}
            for where, members in branches.items():
                branch = functools.reduce(
                    lambda own, name: own.setdefault(name, {}), where, episode
                )
                is_steps = where[:1] == (STEPS,)
                make, part = (_column, slice(start, stop)) if is_steps else (_single, [within])
                branch.update({k: make(c, entries[c.key][part], origin) for k, c in members})
            yield first + within, origin, episode


def _column(column: IndexColumn, entries: Array, origin: Origin) -> Any:
    if column.kind == kinds.NUMBERS:
        return entries
    if column.kind == kinds.TEXT:
        distinct = without_repeats(entries).tolist()
        if all(at >= IN_HEAP for at, _, _ in distinct):
            texts = [bytes(in_heap(origin.heap, at, size)) for at, size, _ in distinct]
            return object_array(texts).repeat(len(entries) // len(texts))
    return LazyColumn(origin, ValueReader(column), entries)


def _single(column: IndexColumn, entries: Array, origin: Origin) -> Any:
    """The value of a feature of the whole episode. A large one stays a column, of one value."""
    own = _column(column, entries, origin)
    return own if isinstance(own, LazyColumn) and entries["at"][0] < IN_HEAP else own[0]


class _Reader:
    """What reads a lazy column, when the function needs its values."""

    def __init__(self, pieces: CellReader) -> None:
        self._pieces, self._warned = pieces, set[str]()

    def read(self, record: int, heap: memoryview, reading: ValueReader, cells: Array) -> list[Any]:
        key = reading.column.key
        if np.count_nonzero(is_in_shard(cells)) > 1 and key not in self._warned:
            self._warned.add(key)
            warnings.warn(
                f"the episode function reads the values of {key!r} from the shards, each time the "
                "dataset is created, and what it returns of them stays in memory. Only slice and "
                "rename that column there, and do the rest in transform=.",
                stacklevel=1,
            )
        values = []
        try:
            for data in self._pieces.read(np.full(len(cells), record), cells, lambda _: heap):
                values.append(reading.value(data))
        except RowError as failure:
            raise CorruptRecordError(f"step {failure.row} of {key!r}: {failure.error}") from None
        except (CorruptRecordError, FeatureError) as error:
            raise type(error)(f"step {len(values)} of {key!r}: {error}") from None
        return values

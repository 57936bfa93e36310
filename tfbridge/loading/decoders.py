"""The three ways from records to values: raw payloads, features, and recipes.

A decoder makes the job for one group of slots. The job's result is a `Decoded`, which can be
taken as one batch or as single examples.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from tfbridge.backends import fitting
from tfbridge.backends.interface import Column, storage_dtype
from tfbridge.backends.recipe import Recipe
from tfbridge.backends.selection import load_parser, load_pixels
from tfbridge.errors import RowError
from tfbridge.example.specs import FixedLen
from tfbridge.loading.buffers import BufferPool
from tfbridge.loading.collation import BytesBlock, BytesRow, Row
from tfbridge.loading.prefetch import Job
from tfbridge.loading.ragged import Ragged
from tfbridge.loading.schema import Schema
from tfbridge.plan.schedule import Slots
from tfbridge.records.catalog import Catalog
from tfbridge.records.fetch import Fetcher, Frames

# Threads share a batch, in tasks large enough to make their fixed costs small.
_MIN_IMAGES_PER_TASK, _MAX_IMAGES_PER_TASK = 16, 32


class Decoded(Protocol):
    def batch(self) -> Any: ...

    def examples(self) -> Sequence[Any]: ...


class Decoder:
    """Reads and checks frames for one pass. As it stands, it yields their payloads."""

    def __init__(self, catalog: Catalog, backend: str, in_order: bool) -> None:
        self._catalog = catalog
        self._fetcher = Fetcher(catalog, in_order)
        self._parser = load_parser(backend)

    def job(self, slots: Slots, num_threads: int) -> Job:
        return Job([functools.partial(self._decode, slots.records)], lambda results: results[0])

    def _decode(self, records: NDArray[np.int64]) -> Decoded:
        with self._frames(records) as frames:
            return _Payloads(_copied(frames, frames.starts, frames.ends))

    @contextlib.contextmanager
    def _frames(self, records: NDArray[np.int64]) -> Iterator[Frames]:
        """Give checked frames, and add the record's place to any error about one of them."""
        try:
            frames = self._fetcher.fetch(records)
            self._parser.check(frames)
            yield frames
        except RowError as failure:
            raise self._catalog.located(failure, records) from None

    def _columns(self, frames: Frames, schema: Schema) -> dict[str, Column]:
        columns = self._parser.parse(frames, schema.specs, schema.is_open)
        for key, spec in schema.specs.items():
            if isinstance(spec, FixedLen):
                fitting.require_fit(key, spec, columns[key])
        return columns


class FeatureDecoder(Decoder):
    def __init__(self, catalog: Catalog, backend: str, in_order: bool, schema: Schema) -> None:
        super().__init__(catalog, backend, in_order)
        self._schema = schema

    def _decode(self, records: NDArray[np.int64]) -> Decoded:
        with self._frames(records) as frames:
            columns = self._columns(frames, self._schema)
        for key in self._schema.unset_keys:
            nothing = np.zeros(len(records), np.int64)
            columns.setdefault(key, Column("float32", np.empty(0, "f4"), nothing, nothing > 0))
        for key, column in columns.items():
            values, spec = column.values, self._schema.specs.get(key)
            if column.dtype == "bytes":  # As objects: NumPy's own strings lose trailing NULs.
                values = np.array(_copied(frames, values[:, 0], values[:, 1]), object)
            if isinstance(spec, FixedLen):
                values = fitting.dense(spec, values, column.present)
            columns[key] = column._replace(values=values)
        return _Features(self._schema, columns, len(records))


class RecipeDecoder(Decoder):
    def __init__(self, catalog: Catalog, backend: str, in_order: bool, recipe: Recipe) -> None:
        super().__init__(catalog, backend, in_order)
        self._recipe = recipe
        self._schema = Schema(recipe._features())
        self._pixels = load_pixels(backend if recipe._decodes_images else "python")
        self._buffers = BufferPool()

    def job(self, slots: Slots, num_threads: int) -> Job:
        size = len(slots.records)
        share = min(max(-(-size // num_threads), _MIN_IMAGES_PER_TASK), _MAX_IMAGES_PER_TASK)
        share = share if self._recipe._decodes_images else size
        arrays = [
            self._buffers.empty((size, *output.shape), storage_dtype(output.dtype))
            for output in self._recipe._outputs()
        ]
        tasks = [
            functools.partial(self._fill, arrays, slots, slice(first, first + share))
            for first in range(0, size, share)
        ]
        return Job(tasks, lambda _: _Rendered(self._recipe, arrays))

    def _fill(self, arrays: list[NDArray[Any]], slots: Slots, rows: slice) -> None:
        with self._frames(slots.records[rows]) as frames:
            columns = self._columns(frames, self._schema)
            outputs = [array[rows] for array in arrays]
            self._recipe._fill(
                outputs, frames.buffer.data, columns, slots.seeds[rows], self._pixels
            )


def _copied(frames: Frames, starts: NDArray[np.int64], ends: NDArray[np.int64]) -> list[bytes]:
    data = frames.buffer.data
    return [bytes(data[start:end]) for start, end in zip(starts.tolist(), ends.tolist())]


class _Payloads(NamedTuple):
    payloads: list[bytes]

    def batch(self) -> Any:
        return self.payloads

    def examples(self) -> Sequence[Any]:
        return self.payloads


class _Features(NamedTuple):
    schema: Schema
    columns: dict[str, Column]
    size: int

    def batch(self) -> Any:
        batch = {}
        for key, column in self.columns.items():
            values = column.values
            flat = values.tolist() if column.dtype == "bytes" else torch.from_numpy(values)
            is_fixed = isinstance(self.schema.specs.get(key), FixedLen)
            batch[key] = flat if is_fixed else Ragged(flat, torch.from_numpy(column.lengths))
        return batch

    def examples(self) -> Sequence[Any]:
        examples: list[dict[str, Any]] = [{} for _ in range(self.size)]
        for key, column in self.columns.items():
            # A key that the schema lacks stays with the records that have it, so that an
            # example does not depend on which others were read with it.
            is_known = key in self.schema.specs or key in self.schema.unset_keys
            for example, value, is_present in zip(examples, self._rows(key), column.present):
                if is_known or is_present:
                    example[key] = value
        return examples

    def _rows(self, key: str) -> list[Any]:
        dtype, values, lengths, _ = self.columns[key]
        if isinstance(self.schema.specs.get(key), FixedLen):
            if dtype != "bytes":
                return [torch.from_numpy(values[row, ...]) for row in range(self.size)]
            return [row if values.ndim == 1 else BytesBlock(row) for row in values.tolist()]
        bounds = [0, *np.cumsum(lengths).tolist()]
        rows = [values[start:end] for start, end in zip(bounds, bounds[1:])]
        if dtype == "bytes":
            return [BytesRow(row) for row in rows]
        return [torch.from_numpy(row).as_subclass(Row) for row in rows]


class _Rendered(NamedTuple):
    recipe: Recipe
    arrays: list[NDArray[Any]]

    def batch(self) -> Any:
        return self._item(self.arrays)

    def examples(self) -> Sequence[Any]:
        rows = range(len(self.arrays[0]))
        return [self._item([array[row, ...] for array in self.arrays]) for row in rows]

    def _item(self, arrays: list[NDArray[Any]]) -> Any:
        return self.recipe._assemble(
            [
                array.tolist()
                if output.dtype == "object"
                else torch.from_numpy(array).view(getattr(torch, output.dtype))
                for array, output in zip(arrays, self.recipe._outputs())
            ]
        )

"""The ways from records to values: raw payloads, all keys, a tree of features, and recipes.

A decoder makes the job for one group of slots. The job's result is a `Decoded`, which can be
taken as one batch or as single examples.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from tfbridge.arrays import Ints, bounds, objects
from tfbridge.backends.interface import Column, storage_dtype
from tfbridge.backends.python.reference import refuse_long_lists
from tfbridge.backends.selection import load_parser, load_pixels, load_png_kernel
from tfbridge.batches.assembly import batch_of, examples_of
from tfbridge.errors import RowError
from tfbridge.example.specs import FixedLen, Spec
from tfbridge.features import fitting
from tfbridge.features.cache import Cache
from tfbridge.features.feature_trees import Reading
from tfbridge.features.fields import Field, Form, Leaf, Parsed, check_episodes
from tfbridge.features.leaves import Variable
from tfbridge.features.schema import Schema
from tfbridge.host.buffers import BufferPool
from tfbridge.host.prefetch import Job
from tfbridge.plan.schedule import Slots
from tfbridge.recipes.recipe import Recipe
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.fetch import Payloads
from tfbridge.vision.decode import decode_with

# Threads share a batch, in tasks large enough to make their fixed costs small.
_MIN_IMAGES_PER_TASK, _MAX_IMAGES_PER_TASK = 16, 32
# Copying this much from the cache is quicker than handing the job to a thread.
_MAX_INLINE_BYTES = 1 << 20


class Decoded(Protocol):
    def batch(self) -> Any: ...

    def examples(self) -> Sequence[Any]: ...


class Source(NamedTuple):
    catalog: Catalog
    backend: str
    fetch: Callable[[Ints], Payloads]
    cache: Cache | None


class Decoder:
    """Reads and checks frames for one pass. As it stands, it yields and caches their payloads."""

    def __init__(self, source: Source) -> None:
        self._catalog, self._cache = source.catalog, source.cache
        self._fetch = source.fetch
        self._parser = load_parser(source.backend)

    def job(self, slots: Slots, num_threads: int) -> Job:
        task = functools.partial(self._located, self._decode, slots.records)
        held = self._cache.bytes_if_held(slots.records) if self._cache else None
        if held is not None and held <= _MAX_INLINE_BYTES:
            return Job([], lambda _: task())
        return Job([task], lambda results: results[0])

    def cached_forms(self) -> list[Form]:
        return [Form("bytes")]

    def to_cache(self, records: Ints) -> list[Field]:
        frames = self._read(records)
        data, spans = frames.buffer.data, zip(frames.starts.tolist(), frames.ends.tolist())
        return [Field(objects([bytes(data[start:end]) for start, end in spans]))]

    def _decode(self, records: Ints) -> Decoded:
        return _Payloads(self._through_cache(records)[0].values.tolist())

    def _located(self, work: Callable[[Ints], Any], records: Ints) -> Any:
        try:
            return work(records)
        except RowError as failure:
            raise self._catalog.located(failure, records) from None

    def _through_cache(self, records: Ints, may_share: bool = False) -> list[Field]:
        if self._cache is None:
            return self.to_cache(records)
        return self._cache.through(records, self.to_cache, may_share)

    def _read(self, records: Ints) -> Payloads:
        frames = self._fetch(records)
        self._parser.check(frames)
        return frames

    def _parse(
        self, frames: Payloads, specs: Mapping[str, Spec], all_keys: bool
    ) -> dict[str, Column]:
        refuse_long_lists(frames)
        return self._parser.parse(frames, specs, all_keys)

    def _payloads(self, records: Ints) -> Payloads:
        """For decoders that cache payloads."""
        if self._cache is None:
            return self._read(records)
        payloads = self._through_cache(records)[0].values.tolist()
        cuts = bounds(np.array(list(map(len, payloads))))
        return Payloads(np.frombuffer(bytearray().join(payloads), np.uint8), cuts[:-1], cuts[1:])


class AllKeysDecoder(Decoder):
    def __init__(self, source: Source, schema: Schema) -> None:
        super().__init__(source)
        self._schema = schema

    def _decode(self, records: Ints) -> Decoded:
        frames, schema = self._payloads(records), self._schema
        columns = self._parse(frames, schema.specs, True)
        for key in schema.unset_keys:
            nothing = np.zeros(len(records), np.int64)
            columns.setdefault(key, Column("float32", np.empty(0, "f4"), nothing, nothing > 0))
        parsed = Parsed(frames.buffer.data, columns, {}, decode_with)
        tree = {key: Variable(key, column.dtype) for key, column in columns.items()}
        # A key that the schema lacks stays with the records that have it, so that an example does
        # not depend on which others were read with it.
        rare = columns.keys() - schema.specs.keys() - set(schema.unset_keys)
        absent = {key: np.flatnonzero(~columns[key].present).tolist() for key in rare}
        fields: dict[Leaf, Field] = {leaf: leaf.read(parsed) for leaf in tree.values()}
        return _Tree(tree, fields, len(records), absent)


class TreeDecoder(Decoder):
    def __init__(self, source: Source, reading: Reading) -> None:
        super().__init__(source)
        self._reading, self._parser = reading, load_parser(source.backend, bool(reading.lists))
        # Of the pixel backends, only TensorFlow's has a decoder. Numba's would compile in vain.
        is_own = reading.decodes_images and source.backend == "tensorflow"
        pixels = load_pixels(source.backend) if is_own else None
        self._decode_image = functools.partial(decode_with, pixels=pixels)
        self._decode_alike = load_png_kernel(source.backend) if reading.decodes_images else None

    def cached_forms(self) -> list[Form]:
        return [leaf.form for leaf in self._reading.leaves]

    def to_cache(self, records: Ints) -> list[Field]:
        frames, reading = self._read(records), self._reading
        columns = self._parse(frames, reading.specs, False)
        lists = self._parser.parse_lists(frames, reading.lists) if reading.lists else {}
        parsed = Parsed(frames.buffer.data, columns, lists, self._decode_image, self._decode_alike)
        fields = {leaf: leaf.read(parsed) for leaf in reading.leaves}
        check_episodes(reading.tree, fields)
        return list(fields.values())

    def _decode(self, records: Ints) -> Decoded:
        fields = dict(zip(self._reading.leaves, self._through_cache(records)))
        return _Tree(self._reading.tree, fields, len(records), {})


class RecipeDecoder(Decoder):
    def __init__(self, source: Source, recipe: Recipe) -> None:
        super().__init__(source)
        self._recipe, self._specs, self._image_key = recipe, recipe._features(), recipe._cached_key
        self._pixels = load_pixels(source.backend if recipe._decodes_images else "python")
        self._buffers = BufferPool()

    def job(self, slots: Slots, num_threads: int) -> Job:
        size = len(slots.records)
        share = min(max(-(-size // num_threads), _MIN_IMAGES_PER_TASK), _MAX_IMAGES_PER_TASK)
        share = share if self._recipe._decodes_images else size
        arrays = [
            self._buffers.empty((size, *output.shape), storage_dtype(output.dtype))
            for output in self._recipe._outputs()
        ]
        tasks = []
        for rows in (slice(first, first + share) for first in range(0, size, share)):
            outputs = [array[rows] for array in arrays]
            fill = functools.partial(self._fill, outputs, slots.seeds[rows])
            tasks.append(functools.partial(self._located, fill, slots.records[rows]))
        return Job(tasks, lambda _: Rendered(self._recipe, arrays))

    def cached_forms(self) -> list[Form]:
        if self._image_key is None:
            return super().cached_forms()
        return [
            Form("uint8", (None, None, 4)) if key == self._image_key else Form(spec.dtype, (), 1)
            for key, spec in self._specs.items()
        ]

    def to_cache(self, records: Ints) -> list[Field]:
        if self._image_key is None:
            return super().to_cache(records)
        frames = self._read(records)
        return [
            Field(self._recipe._whole_images(frames.buffer.data, column, self._pixels))
            if key == self._image_key
            else Field(column.values, (column.lengths,))
            for key, column in self._columns(frames).items()
        ]

    def _fill(self, outputs: list[NDArray[Any]], seeds: Any, records: Ints) -> None:
        if self._cache is None or self._image_key is None:
            frames = self._payloads(records)
            data, columns = frames.buffer.data, self._columns(frames)
        else:
            data, columns, ones = memoryview(b""), {}, np.ones(len(records), np.int64)
            for key, (values, lengths) in zip(self._specs, self._through_cache(records, True)):
                counts = lengths[0] if lengths else ones
                dtype = self._specs[key].dtype if lengths else "pixels"
                columns[key] = Column(dtype, values, counts, counts > 0)
        self._recipe._fill(outputs, data, columns, seeds, self._pixels)

    def _columns(self, frames: Payloads) -> dict[str, Column]:
        columns = self._parse(frames, self._specs, False)
        for key, spec in self._specs.items():
            if isinstance(spec, FixedLen):
                fitting.require_fit(key, spec, columns[key])
        return columns


class _Payloads(NamedTuple):
    payloads: list[bytes]

    def batch(self) -> Any:
        return self.payloads

    def examples(self) -> Sequence[Any]:
        return self.payloads


class _Tree(NamedTuple):
    tree: Any
    fields: dict[Leaf, Field]
    size: int
    absent: dict[str, list[int]]

    def batch(self) -> Any:
        return batch_of(self.tree, self.fields, self.size)

    def examples(self) -> Sequence[Any]:
        examples = examples_of(self.tree, self.fields, self.size)
        for key, rows in self.absent.items():
            for row in rows:
                del examples[row][key]
        return examples


class Rendered(NamedTuple):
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

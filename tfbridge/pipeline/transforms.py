"""The decoders behind `transform=`: a recipe on threads, or a function in the consumer's thread."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from tfbridge.arrays import Array, objects, storage_dtype
from tfbridge.batches.assembly import batch_of, examples_of
from tfbridge.batches.collation import OpenExample, padded_row
from tfbridge.batches.ragged import Ragged
from tfbridge.batches.seeding import SeededFunction
from tfbridge.errors import (
    READ_RAW,
    USE_STORED_DTYPE,
    CorruptRecordError,
    RowError,
    add_place,
    among,
)
from tfbridge.features.fields import Leaf
from tfbridge.features.keeping import joined, rows_of
from tfbridge.host.buffers import BufferPool
from tfbridge.host.prefetch import Job
from tfbridge.pipeline.decoders import NUMBER_INFLATION, Parsing
from tfbridge.pipeline.parts import Context, Decode, Decoded, Decoder, Reader, Traits
from tfbridge.plan.schedule import Slots
from tfbridge.recipes.recipe import IMAGE_INFLATION, Output, Recipe

# Threads share a batch of images, in chunks large enough to make their fixed costs small.
_MIN_IMAGES_A_CHUNK, _MAX_IMAGES_A_CHUNK, _MAX_CHUNK_BYTES = 16, 32, 8 << 20
_MAX_BUNDLE, _MAX_BUNDLE_VALUES = 1024, 3 << 19
_FLOAT_INFLATION = 3 * IMAGE_INFLATION


@dataclass(frozen=True)
class RecipeDecoder:
    """A `Decoder` that has a recipe fill a batch from the fields of its `parsing`.

    The tree of that is a pair: the recipe's leaves, and those that it keeps.
    """

    parsing: Parsing
    recipe: Recipe

    @property
    def traits(self) -> Traits:
        recipe, collate = self.recipe, self.recipe._collation()
        kept = None if recipe._keep is None else tuple(self.parsing.reading.tree[1].items())
        traits = Traits(recipe._decodes_images, layout=(recipe._layout(), kept), collate=collate)
        is_whole = collate is None
        is_fixed = is_whole and all(leaf.form.batching == "ragged" for _, leaf in kept or ())
        is_fixed &= all(output.padding is None for output in recipe._outputs())
        traits = traits._replace(has_batches=is_whole, has_fixed_shapes=is_fixed)
        traits = traits._replace(is_random=recipe._is_random(), item_keys=recipe._item_keys())
        if traits.decodes_images:
            return traits._replace(max_group=_MAX_IMAGES_A_CHUNK)
        values = sum(math.prod(output.shape) for output in recipe._outputs())
        return traits._replace(max_bundle=min(_MAX_BUNDLE_VALUES // values, _MAX_BUNDLE))

    def open(self, context: Context) -> Decode:
        recipe, parsing = self.recipe, self.parsing
        fields_of, kinds = parsing.open(), recipe._outputs()
        pixels, (leaves, kept) = recipe._kernels(parsing.backend), parsing.reading.tree
        kinds = [*kinds, *[Output((), "object")] * len(kept)]
        buffers = BufferPool()

        def fill(reader: Reader, made: Rendered, chunks: list[range]) -> None:
            for chunk in chunks:
                rows = slice(chunk.start, chunk.stop)
                with among(chunk), _advising(recipe):
                    fields = fields_of(reader, made.slots.records[rows])
                    named = {name: fields[leaf] for name, leaf in leaves.items()}
                    outputs = [array[rows] for array in made.arrays]
                    for leaf in reversed(kept.values()):
                        outputs.pop()[:] = objects(rows_of(fields[leaf]))
                    recipe._fill(outputs, named, made.slots.seeds[rows], pixels)

        def job(reader: Reader, slots: Slots) -> Job:
            size = len(slots.records)
            shapes = (((size, *k.shape), storage_dtype(k.dtype), n) for n, k in enumerate(kinds))
            made = Rendered(slots, recipe, [buffers.empty(*own) for own in shapes], kept)
            shares, working = self._shares(slots, context)
            tasks = [functools.partial(fill, reader, made, chunks) for chunks in shares]
            return Job(tasks, lambda _: made, working + sum(own.nbytes for own in made.arrays))

        return job

    def _shares(self, slots: Slots, context: Context) -> tuple[list[list[range]], int]:
        """The chunks of rows that each task fills in turn, and the bytes the tasks work in."""
        samples, stored = slots.records, slots.sizes
        size, total = len(samples), max(slots.num_bytes, 1)
        if not self.recipe._decodes_images:
            ragged = sum(output.padding is not None for output in self.recipe._outputs())
            return [[range(size)]], (2 + NUMBER_INFLATION * ragged) * total
        step = min(max(-(-size // context.tasks_a_job), _MIN_IMAGES_A_CHUNK), _MAX_IMAGES_A_CHUNK)
        step = max(min(step, _MAX_CHUNK_BYTES * size // total), 1)
        chunks = [range(size)[first : first + step] for first in range(0, size, step)]
        # A task holds one image's pixels at a time, unless all of a chunk's go to a cache.
        is_kept = any(leaf.form.is_loose for leaf in self.parsing.reading.leaves)
        decoded = total if is_kept else int(np.maximum.reduceat(stored, range(0, size, step)).sum())
        working = 1 if self.parsing.is_done(samples) else 2 * total + IMAGE_INFLATION * decoded
        whole = _FLOAT_INFLATION * total if self.recipe._is_loose else 0
        # Two jobs always run, so each may work in half of the budget.
        count = min(max(len(chunks) * context.read_ahead // (2 * working), 1), len(chunks))
        cuts = [len(chunks) * task // count for task in range(count + 1)]
        return [chunks[a:b] for a, b in zip(cuts, cuts[1:])], working * count // len(chunks) + whole


@contextlib.contextmanager
def _advising(recipe: Recipe) -> Iterator[None]:
    """Replace the parser's advice about `features=`, which cannot stand beside a recipe."""
    try:
        yield
    except RowError as failure:
        message = str(failure.error).replace(USE_STORED_DTYPE, recipe._other_dtype)
        failure.error.args = (message.replace(READ_RAW, "read them with read_records()."),)
        raise


class Rendered(NamedTuple):
    """A `Decoded` of a recipe: an array for each of its outputs, and then for each kept leaf.

    Those hold a field for each row, so that a mixture can merge them as it does the others.
    """

    slots: Slots
    recipe: Recipe
    arrays: list[Array]
    kept: dict[str, Leaf]

    def batch(self) -> Any:
        item = self._item(self.arrays)
        return item if self.recipe._keep is None else (*item, self._kept(batch_of))

    def examples(self) -> Iterable[Any]:
        rows = range(len(self.slots.records))
        items = [self._item([array[row, ...] for array in self.arrays]) for row in rows]
        if self.recipe._keep is None:
            return items
        return [(*item, kept) for item, kept in zip(items, self._kept(examples_of))]

    def rows(self, rows: slice) -> Rendered:
        arrays = [array[rows] for array in self.arrays]
        return Rendered(self.slots.rows(rows), self.recipe, arrays, self.kept)

    def _item(self, arrays: list[Array]) -> Any:
        return self.recipe._assemble(list(map(_converted, arrays, self.recipe._outputs())))

    def _kept(self, assemble: Callable[..., Any]) -> Any:
        columns = zip(reversed(self.kept.values()), reversed(self.arrays))
        fields = {leaf: joined(rows.tolist()) for leaf, rows in columns}
        return assemble(self.kept, fields, len(self.slots.records))


def _converted(array: Array, output: Output) -> Any:
    if output.padding is not None:
        if not array.ndim:
            return padded_row(array.item(), output.padding)
        values, lengths = np.concatenate(array.tolist()), list(map(len, array))
        return Ragged(torch.from_numpy(values), torch.tensor(lengths)).padded(value=output.padding)
    if output.dtype == "object":
        return array.tolist()
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if output.dtype == "bfloat16" else tensor


@dataclass(frozen=True)
class Transformed:
    """A wrapper that applies a user's function to each example of a decoder, as it is taken."""

    decoder: Decoder
    transform: Callable[[Any], Any]

    @property
    def traits(self) -> Traits:
        own = self.decoder.traits
        return own._replace(has_batches=False, has_fixed_shapes=False, runs_user_code=True)

    def open(self, context: Context) -> Decode:
        decode = self.decoder.open(context)
        transform = SeededFunction(self.transform)
        return lambda reader, slots: decode(reader, slots).then(
            lambda decoded: Examples(slots, self._examples(transform, reader, decoded))
        )

    @staticmethod
    def _examples(transform: SeededFunction, reader: Reader, decoded: Decoded) -> Iterator[Any]:
        seeds = decoded.slots.seeds.tolist()
        for row, example in enumerate(decoded.examples()):
            # Unmarked meanwhile, as torchvision's transforms do not look inside a subclass of dict.
            is_open = type(example) is OpenExample
            try:
                example = transform(seeds[row], dict(example) if is_open else example)
            except CorruptRecordError as error:  # As from decode_image.
                raise RowError(row, error) from None
            except Exception as error:
                add_place(error, reader.describe(int(decoded.slots.records[row])), "transforming")
                raise
            yield OpenExample(example) if is_open and type(example) is dict else example


class Examples(NamedTuple):
    """A `Decoded` that has examples only."""

    slots: Slots
    items: Iterable[Any]

    def batch(self) -> Any:
        raise NotImplementedError("examples are collated by a batch step")

    def examples(self) -> Iterable[Any]:
        return self.items

"""The decoders that give stored values: a tree of features, raw payloads, and all keys."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.backends.interface import Column
from tfbridge.backends.python import joining
from tfbridge.backends.python.reference import refuse_long_lists, refuse_other_messages
from tfbridge.backends.selection import Backend
from tfbridge.batches.assembly import batch_of, examples_of
from tfbridge.batches.collation import OpenExample
from tfbridge.features.feature_trees import Reading
from tfbridge.features.fields import Field, Leaf, Parsed, check_episodes
from tfbridge.features.leaves import Variable
from tfbridge.features.schema import Schema
from tfbridge.host.prefetch import Job
from tfbridge.pipeline.parts import Context, Decode, Reader, Traits
from tfbridge.plan.schedule import Slots
from tfbridge.vision.decode import decode_as, decode_with

Fields = dict[Leaf, Field]

NUMBER_INFLATION = 8  # An int64 may be stored in one byte.
_IMAGE_GROUP_BYTES = 1 << 20


@dataclass(frozen=True)
class Parsing:
    """The half of decoding that draws nothing: from payloads to a field for each leaf.

    Trees and recipes both start with it, and it is what a cache wraps.
    """

    reading: Reading
    backend: Backend

    def open(self) -> Callable[[Reader, Ints], Fields]:
        reading, backend = self.reading, self.backend
        parser = backend.parser(bool(reading.lists))
        decode_image = functools.partial(decode_with, pixels=backend.image_decoder())
        decode_spec = functools.partial(decode_as, pixels=backend.image_decoder())
        decode_alike = backend.png_kernel() if reading.decodes_images else None
        join = backend.joiner() if any(own.joins_bytes for own in reading.leaves) else joining.join
        may_differ = sum(leaf.form.depth > 0 for leaf in reading.leaves) > 1  # In their steps.

        def fields_of(reader: Reader, samples: Ints) -> Fields:
            payloads, columns, lists = reader.read(samples), {}, {}
            if reading.specs or reading.lists:  # Otherwise they need not be Examples.
                refuse_long_lists(payloads)
                columns = parser.parse(payloads, reading.specs, False)
                lists = parser.parse_lists(payloads, reading.lists) if reading.lists else {}
                refuse_other_messages(payloads, columns, lists)
            helpers = decode_image, decode_alike, payloads, join, decode_spec
            parsed = Parsed(payloads.buffer.data, columns, lists, *helpers)
            fields = {leaf: leaf.read(parsed) for leaf in reading.leaves}
            if may_differ:
                check_episodes(reading.tree, fields)
            return fields

        return fields_of

    def is_done(self, samples: Ints) -> bool:
        """Whether the fields of these samples exist already, so that nothing will be read."""
        return False

    def is_quick(self, samples: Ints) -> bool:
        """Whether getting those fields takes less time than handing the job to a thread."""
        return False


@dataclass(frozen=True)
class TreeDecoder:
    """A `Decoder` that gives each sample as the tree of its `parsing`."""

    parsing: Parsing

    @property
    def traits(self) -> Traits:
        reading = self.parsing.reading
        is_fixed = all(leaf.form.batching == "ragged" for leaf in reading.leaves)
        traits = Traits(reading.decodes_images, has_fixed_shapes=is_fixed)
        is_inflated = reading.decodes_images
        return traits._replace(max_group_bytes=_IMAGE_GROUP_BYTES) if is_inflated else traits

    def open(self, context: Context) -> Decode:
        fields_of, reading = self.parsing.open(), self.parsing.reading

        def decode(reader: Reader, slots: Slots) -> _Tree:
            return _Tree(slots, reading.tree, fields_of(reader, slots.records))

        # Nothing bounds how much an image grows, so few are decoded until one has been seen.
        on_thread = _Measured(decode, math.inf if reading.decodes_images else NUMBER_INFLATION)

        def job(reader: Reader, slots: Slots) -> Job:
            if self.parsing.is_quick(slots.records):
                return Job([], lambda _: decode(reader, slots))
            return on_thread(reader, slots)

        return job


@dataclass(frozen=True)
class AllKeysDecoder:
    """A `Decoder` that gives every key of each Example, as `VarLen`."""

    schema: Schema
    backend: Backend
    traits = Traits(has_fixed_shapes=False)

    def open(self, context: Context) -> Decode:
        schema, parser = self.schema, self.backend.parser()

        def decode(reader: Reader, slots: Slots) -> _Tree:
            refuse_long_lists(payloads := reader.read(slots.records))
            columns = parser.parse(payloads, schema.specs, True)
            refuse_other_messages(payloads, columns, {})
            for key in schema.unset_keys:
                nothing = np.zeros(len(slots.records), np.int64)
                columns.setdefault(key, Column("float32", np.empty(0, "f4"), nothing, nothing > 0))
            parsed = Parsed(payloads.buffer.data, columns, {}, decode_with)
            tree = {key: Variable(key, column.dtype) for key, column in columns.items()}
            # A key that the schema lacks stays with the records that have it, so that an example
            # does not depend on which others were read with it.
            rare = columns.keys() - schema.specs.keys() - set(schema.unset_keys)
            absent = {key: np.flatnonzero(~columns[key].present).tolist() for key in rare}
            return _Tree(slots, tree, {leaf: leaf.read(parsed) for leaf in tree.values()}, absent)

        return _Measured(decode, NUMBER_INFLATION)


class _Tree(NamedTuple):
    slots: Slots
    tree: Any
    fields: Fields
    absent: dict[str, list[int]] | None = None  # Where keys may vary, the rows that lack each.

    def batch(self) -> Any:
        return batch_of(self.tree, self.fields, len(self.slots.records))

    def examples(self) -> Iterable[Any]:
        examples = examples_of(self.tree, self.fields, len(self.slots.records))
        if self.absent is None:
            return examples
        for key, rows in self.absent.items():
            for row in rows:
                del examples[row][key]
        return map(OpenExample, examples)


class _Measured:
    """A `Decode` of one task a job, which sizes each job by the most that any has grown so far."""

    def __init__(self, decode: Callable[[Reader, Slots], _Tree], guess: float) -> None:
        self._decode, self._guess, self._growth = decode, guess, 0.0

    def __call__(self, reader: Reader, slots: Slots) -> Job:
        stored = max(slots.num_bytes, 1)

        def finish(results: list[_Tree]) -> _Tree:
            # Bytes are no more than were stored, and are not worth counting one by one.
            made = 0
            for values, _, _ in results[0].fields.values():
                is_loose = values.dtype.hasobject and len(values) and type(values[0]) is np.ndarray
                made += sum(item.nbytes for item in values) if is_loose else values.nbytes
            self._growth = max(self._growth, made / stored, 1.0)
            return results[0]

        task = functools.partial(self._decode, reader, slots)
        return Job([task], finish, stored * (1 + (self._growth or self._guess)))

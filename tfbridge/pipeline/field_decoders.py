"""The decoders for `features=`, which give the values that are stored."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfbridge.backends.protocols import Column
from tfbridge.backends.python.reference import refuse_long_lists, refuse_other_messages
from tfbridge.backends.selection import Backend
from tfbridge.batches.assembly import batch_groups, make_batch, make_examples
from tfbridge.batches.markers import OpenExample
from tfbridge.features.fields import Parsed, Tree
from tfbridge.features.groups import Fields, GroupedLeaves
from tfbridge.features.leaves import Variable
from tfbridge.features.schema import Schema
from tfbridge.host.counters import PARSE, timed
from tfbridge.host.prefetch import Job
from tfbridge.pipeline.field_parser import NUMBER_INFLATION, FieldDecoder
from tfbridge.pipeline.outputs import Assembler, DecodedBatch, OutputSpec
from tfbridge.pipeline.protocols import JobLimits, MakeJob, PassContext, Reader
from tfbridge.plan.schedule import BatchIndices
from tfbridge.records.format.payloads import Payloads

_MAX_IMAGE_GROUP_BYTES = 1 << 20

_Decode = Callable[[Reader[Payloads], BatchIndices], DecodedBatch]


class _TreeValues(NamedTuple):
    """The `values` of a decoded batch: a tree of leaves, and the field of each leaf."""

    tree: Tree
    fields: Fields
    # Where records may differ in their keys: for each rare key, the rows that lack it.
    rows_lacking: dict[str, list[int]] | None = None


@dataclass(frozen=True)
class TreeAssembler(Assembler):
    """Nests the fields of a batch as its tree of leaves is nested."""

    def make_batch(self, decoded: DecodedBatch) -> object:
        tree, fields, _ = decoded.values
        return make_batch(tree, fields, decoded.indices.num_rows, batch_groups(fields))

    def make_samples(self, decoded: DecodedBatch) -> Iterable[object]:
        tree, fields, rows_lacking = decoded.values
        examples = make_examples(tree, fields, decoded.indices.num_rows)
        if rows_lacking is None:
            return examples
        for key, rows in rows_lacking.items():
            for row in rows:
                del examples[row][key]
        return map(OpenExample, examples)


@dataclass(frozen=True)
class TreeDecoder(FieldDecoder):
    """A `Decoder[Payloads]` that gives the features that the user has named."""

    @property
    def output(self) -> OutputSpec:
        # A padded or stacked batch is as wide as its longest record.
        is_fixed = all(leaf.form.batching == "ragged" for leaf in self.parser.tree.leaves)
        trees = (self.parser.tree.tree,)
        return OutputSpec(TreeAssembler(), has_fixed_shapes=is_fixed, trees=trees)

    @property
    def job_limits(self) -> JobLimits:
        if self.parser.tree.decodes_images:
            return JobLimits(decodes_images=True, max_bytes=_MAX_IMAGE_GROUP_BYTES)
        return JobLimits()

    def open(self, context: PassContext) -> MakeJob[Payloads]:
        read_fields = self.parser.open()
        tree = self.parser.tree
        output = self.output

        def decode(reader: Reader[Payloads], indices: BatchIndices) -> DecodedBatch:
            fields = read_fields(reader, indices)
            return DecodedBatch(indices, output, _TreeValues(tree.tree, fields))

        # Nothing bounds how much an image grows, so few are decoded until one has been seen.
        sized_jobs = _SizedJobs(decode, math.inf if tree.decodes_images else NUMBER_INFLATION)

        def make_job(reader: Reader[Payloads], indices: BatchIndices) -> Job:
            if self.parser.is_quick(indices.records):
                return Job([], lambda _: decode(reader, indices))
            return sized_jobs.make_job(reader, indices)

        return make_job


@dataclass(frozen=True)
class AllKeysDecoder:
    """A `Decoder[Payloads]` that gives every key of each Example, as `VarLen`."""

    schema: Schema
    backend: Backend

    output = OutputSpec(TreeAssembler(), has_fixed_shapes=False)
    job_limits = JobLimits()

    def open(self, context: PassContext) -> MakeJob[Payloads]:
        schema = self.schema
        known_tree = {key: Variable(key, spec.dtype) for key, spec in schema.specs.items()}
        known_leaves = GroupedLeaves(list(known_tree.values()))
        parse = self.backend.parser().prepare(known_leaves.key_groups, True)

        def decode(reader: Reader[Payloads], indices: BatchIndices) -> DecodedBatch:
            payloads = reader.read(indices)
            with timed(PARSE):
                return DecodedBatch(indices, self.output, read_values(payloads))

        def read_values(payloads: Payloads) -> _TreeValues:
            refuse_long_lists(payloads)
            columns = parse(payloads)
            refuse_other_messages(payloads, columns, {})
            for key in schema.unset_keys:
                columns.setdefault(key, _empty_column(len(payloads.starts)))
            parsed = Parsed(payloads, payloads.buffer.data, columns, {})
            fields = known_leaves.read(parsed)
            other_keys = [key for key in columns if key not in known_tree]
            other_tree = {key: Variable(key, columns[key].dtype) for key in other_keys}
            fields.singles.update({leaf: leaf.read(parsed) for leaf in other_tree.values()})
            # A key that the schema lacks stays with the records that have it, so that an example
            # does not depend on which others were read with it.
            rare_keys = other_tree.keys() - set(schema.unset_keys)
            lacking = {key: np.flatnonzero(~columns[key].present).tolist() for key in rare_keys}
            return _TreeValues({**known_tree, **other_tree}, fields, lacking)

        return _SizedJobs(decode, NUMBER_INFLATION).make_job


class _SizedJobs:
    """Makes jobs of one task, and estimates their memory from the most that any has needed."""

    def __init__(self, decode: _Decode, guessed_growth: float) -> None:
        self._decode = decode
        self._guessed_growth = guessed_growth
        self._measured_growth = 0.0  # Decoded bytes for each stored byte.

    def make_job(self, reader: Reader[Payloads], indices: BatchIndices) -> Job:
        stored_bytes = max(indices.num_bytes, 1)

        def finish(results: list[DecodedBatch]) -> DecodedBatch:
            (decoded,) = results
            decoded_bytes = decoded.values.fields.num_bytes
            self._measured_growth = max(self._measured_growth, decoded_bytes / stored_bytes, 1.0)
            return decoded

        growth = self._measured_growth or self._guessed_growth
        task = functools.partial(self._decode, reader, indices)
        return Job([task], finish, stored_bytes * (1 + growth))


def _empty_column(num_rows: int) -> Column:
    lengths = np.zeros(num_rows, np.int64)
    return Column("float32", np.empty(0, np.float32), lengths, np.zeros(num_rows, bool))

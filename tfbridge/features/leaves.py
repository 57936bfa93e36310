"""The leaves of `FixedLen`, `VarLen`, `FeatureList` and `tf.io`'s specs.

A leaf turns the columns that a backend has parsed into one field of a batch. Defaults, shapes and
partitions are applied here by TensorFlow's rules, so that they are the same for every backend.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfbridge import limits, moved
from tfbridge.arrays import Ints, object_array, run_sums, split_runs
from tfbridge.backends.protocols import Column
from tfbridge.example.specs import AnySpec, FeatureList, FixedLen, Spec, VarLen
from tfbridge.features.fields import Field, Leaf, Parsed, TensorSpec

NO_LIST = "expected a feature list, found none. Check its spelling, or allow_missing."


@dataclass(frozen=True)
class Dense(Leaf):
    """The leaf of a `FixedLen` feature."""

    key: str
    spec: FixedLen

    # The advice in its errors, which a subclass replaces where the user did not write the spec.
    if_absent = "Check its spelling, or give FixedLen a default"
    if_misshapen = "Correct the shape, or use VarLen if the length varies"

    @property
    def form(self) -> TensorSpec:
        return TensorSpec(self.spec.dtype, self.spec.shape)

    @property
    def specs(self) -> Mapping[str, Spec]:
        return {self.key: self.spec}

    @property
    def may_be_absent(self) -> bool:
        return self.spec.default is not None

    def read(self, parsed: Parsed) -> Field:
        spec = self.spec
        column = self._checked_column(parsed)
        values = parsed.values(column)
        num_rows = len(column.present)
        if len(values) < num_rows * spec.size:
            filled = np.empty((num_rows, spec.size), values.dtype)
            filled[column.present] = values.reshape(-1, spec.size)
            filled[~column.present] = np.array(spec.default, values.dtype)
            values = filled
        return Field(values.reshape(num_rows, *spec.shape))

    def _checked_column(self, parsed: Parsed) -> Column:
        """Return the key's column, or raise for a row that neither fits nor takes the default."""
        spec = self.spec
        column = parsed.columns[self.key]
        if column.common_length == spec.size:
            return column
        is_wrong = column.lengths != spec.size
        if spec.default is not None:
            is_wrong &= column.present  # An empty list is present, so no default replaces it.
        if not is_wrong.any():
            return column
        row = int(is_wrong.argmax())
        expected = f"expected {spec.size} {spec.dtype} value(s) for shape {spec.shape}"
        if column.present[row]:
            found = f"found {column.lengths[row]}. {self.if_misshapen}."
            raise self.mismatch(row, (), f"{expected}, {found}")
        found = f"found none: the key is absent or unset. {self.if_absent}."
        raise self.missing_key_error(parsed, row, f"{expected}, {found}")


@dataclass(frozen=True)
class InPlace(Dense):
    """The leaf of one bytes value a record, not copied: its field has spans of its `data`."""

    def read(self, parsed: Parsed) -> Field:
        return Field(self._checked_column(parsed).values, (), parsed.data)


@dataclass(frozen=True)
class WholePayload(Leaf):
    """The leaf of a record's whole payload, which need not be an Example."""

    form = TensorSpec("bytes")

    def read(self, parsed: Parsed) -> Field:
        return Field(object_array(parsed.payloads.copies()))


class Partition(NamedTuple):
    """One level of lists that groups a feature's items, in one of `tf.io.RaggedFeature`'s ways."""

    kind: str  # The name of TensorFlow's class, such as "RowSplits".
    source: str | int  # The key of the feature that describes it, or the uniform length.

    def read(self, parsed: Parsed, item_counts: Ints) -> tuple[Ints, Ints]:
        """Return the lengths of all lists in a batch, and how many lists each record has."""
        if self.kind == "UniformRowLength":
            length = int(self.source)
            rows = [np.full(count // length, length, np.int64) for count in item_counts.tolist()]
        else:
            column = parsed.columns[str(self.source)]
            if self.kind == "RowLengths":
                return column.values, column.lengths
            stored = split_runs(column.values, column.lengths)
            rows = list(map(self._to_lengths, stored, item_counts.tolist()))
        return np.concatenate(rows), np.array(list(map(len, rows)), np.int64)

    def _to_lengths(self, stored: Ints, num_items: int) -> Ints:
        """Convert what one record stores to the lengths of its lists. The caller checks those."""
        if self.kind == "ValueRowIds":
            is_sorted = (np.diff(stored, prepend=0) >= 0).all()
            if is_sorted and stored.max(initial=0) < limits.current["feature_values"]:
                return np.bincount(stored)
            return np.array([-1])  # A length that the caller refuses.
        splits = list(stored)
        if self.kind == "RowLimits":
            splits.insert(0, 0)
        elif self.kind == "RowStarts":
            splits.append(num_items)
        return np.diff(splits).astype(np.int64)


@dataclass(frozen=True)
class Variable(Leaf):
    """The leaf of any number of items of one shape, which `partitions` may group into lists."""

    key: str
    dtype: str
    shape: tuple[int, ...] = ()
    partitions: tuple[Partition, ...] = ()  # Outermost first.
    batching: str = "ragged"
    padding: object = None

    @property
    def form(self) -> TensorSpec:
        depth = 1 + len(self.partitions)
        return TensorSpec(self.dtype, self.shape, depth, self.batching, self.padding)

    @property
    def specs(self) -> Mapping[str, Spec]:
        partition_keys = [source for _, source in self.partitions if isinstance(source, str)]
        return {**dict.fromkeys(partition_keys, VarLen("int64")), self.key: VarLen(self.dtype)}

    @property
    def may_be_absent(self) -> bool:
        return self.batching != "stacked"

    def read(self, parsed: Parsed) -> Field:
        column = parsed.columns[self.key]
        if self.batching == "stacked" and not column.present.all():
            problem = "expected a value, found the key absent or unset. Use VarLen to allow that."
            raise self.missing_key_error(parsed, int(column.present.argmin()), problem)
        levels = self.levels(parsed)
        return Field(parsed.values(column).reshape(-1, *self.shape), levels)

    def levels(self, parsed: Parsed) -> tuple[Ints, ...]:
        """Return the lengths of the lists at each level, outermost first."""
        counts = self._count_items(parsed)
        inner_levels: list[Ints] = []
        for partition in reversed(self.partitions):
            lengths, list_counts = partition.read(parsed, counts)
            self._check_partition(partition, lengths, list_counts, counts)
            inner_levels.insert(0, lengths)
            counts = list_counts  # These lists are the items of the next level out.
        return counts, *inner_levels

    def _count_items(self, parsed: Parsed) -> Ints:
        """Return how many items of the leaf's shape each record has."""
        value_counts = parsed.columns[self.key].lengths
        size = math.prod(self.shape)
        if size <= 1:
            return value_counts
        if (value_counts % size).any():
            row = int((value_counts % size > 0).argmax())
            problem = f"expected a multiple of {size} values, found {value_counts[row]}."
            raise self.mismatch(row, (), f"{problem} Correct the shape, {self.shape}.")
        return value_counts // size

    def _check_partition(
        self, partition: Partition, lengths: Ints, list_counts: Ints, item_counts: Ints
    ) -> None:
        """Raise unless the lengths of each record's lists add up to its number of items."""
        # Lengths that are out of range could wrap around to the right sum.
        is_out_of_range = (lengths < 0) | (lengths > item_counts.max(initial=0))
        is_wrong = run_sums(lengths, list_counts) != item_counts
        is_wrong |= run_sums(is_out_of_range, list_counts) > 0
        if is_wrong.any():
            row = int(is_wrong.argmax())
            raise self.mismatch(
                row,
                (),
                f"expected {partition.kind}({partition.source!r}) to divide its {item_counts[row]} "
                "items into lists, found that it does not. Correct the record or the spec.",
            )


@dataclass(frozen=True)
class FeatureListLeaf(Leaf):
    """The leaf of a SequenceExample's feature list, whose spec has a plain dtype."""

    key: str
    spec: FeatureList
    batching: str = "ragged"

    @property
    def form(self) -> TensorSpec:
        dtype = str(self.spec.dtype)
        if self.spec.shape is None:  # Each step is a list too.
            return TensorSpec(dtype, (), depth=2, batching=self.batching, padding=0)
        return TensorSpec(dtype, self.spec.shape, depth=1, batching=self.batching, padding=0)

    @property
    def lists(self) -> Mapping[str, str]:
        return {self.key: str(self.spec.dtype)}

    @property
    def feature_specs(self) -> Mapping[str, AnySpec]:
        return {self.key: self.spec}

    @property
    def may_be_absent(self) -> bool:
        return self.batching != "stacked" and (self.spec.shape is None or self.spec.allow_missing)

    def read(self, parsed: Parsed) -> Field:
        steps, step_counts, present = parsed.lists[self.key]
        if not (self.may_be_absent or present.all()):
            raise self.missing_key_error(parsed, int(present.argmin()), NO_LIST)
        shape = self.spec.shape
        if shape is None:
            return Field(parsed.values(steps), (step_counts, steps.lengths))
        size = math.prod(shape)
        is_wrong = steps.lengths != size
        if is_wrong.any():
            step = int(is_wrong.argmax())
            raise self.mismatch(
                step,
                [step_counts],
                f"expected {size} value(s) in each step, found {steps.lengths[step]}. "
                "Correct the shape, or leave it out if the length varies.",
            )
        return Field(parsed.values(steps).reshape(-1, *shape), (step_counts,))


moved.keep_old_names(__name__)

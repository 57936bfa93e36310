"""The leaves behind feature specs: TensorFlow's parsing rules, whichever backend parsed."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tfbridge import limits, moved
from tfbridge.arrays import Ints, object_array, run_sums, split_runs
from tfbridge.backends.protocols import Column
from tfbridge.example.specs import FeatureList, FixedLen, Spec, VarLen
from tfbridge.features.fields import Field, Leaf, Parsed, TensorSpec

NO_LIST = "expected a feature list, found none. Check its spelling, or allow_missing."


@dataclass(frozen=True)
class Dense(Leaf):
    """The leaf of a `FixedLen` feature."""

    key: str
    spec: FixedLen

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
        spec, column = self.spec, self._fitting_column(parsed)
        values, present = parsed.values(column), column.present
        if len(values) < len(present) * spec.size:
            stored, values = values, np.empty((len(present), spec.size), values.dtype)
            values[present] = stored.reshape(-1, spec.size)
            values[~present] = np.array(spec.default, values.dtype)
        return Field(values.reshape(len(present), *spec.shape))

    def _fitting_column(self, parsed: Parsed) -> Column:
        spec, column = self.spec, parsed.columns[self.key]
        if column.common_length == spec.size:
            return column
        misfits = column.lengths != spec.size
        if spec.default is not None:
            misfits &= column.present  # An empty list is present, so no default replaces it.
        if not misfits.any():
            return column
        row = int(misfits.argmax())
        expected = f"expected {spec.size} {spec.dtype} value(s) for shape {spec.shape}"
        if column.present[row]:
            found = f"found {column.lengths[row]}. {self.if_misshapen}."
            raise self.mismatch(row, (), f"{expected}, {found}")
        found = f"found none: the key is absent or unset. {self.if_absent}."
        raise self.absence(parsed, row, f"{expected}, {found}")


@dataclass(frozen=True)
class InPlace(Dense):
    """The leaf of one bytes value a record, not copied: its field has spans of its `data`."""

    def read(self, parsed: Parsed) -> Field:
        return Field(self._fitting_column(parsed).values, (), parsed.data)


@dataclass(frozen=True)
class WholePayload(Leaf):
    """The leaf of a record's whole payload, which need not be an Example."""

    form = TensorSpec("bytes")

    def read(self, parsed: Parsed) -> Field:
        return Field(object_array(parsed.payloads.copies()))


class Partition(NamedTuple):
    """One level of lists, described by another feature, in one of `tf.io.RaggedFeature`'s ways."""

    kind: str
    source: Any  # A key, or for "UniformRowLength" a number.

    def lengths(self, stored: Ints, num_items: int) -> Ints:
        """Return the lengths of the lists into which one record's `num_items` items fall."""
        if self.kind == "UniformRowLength":
            return np.full(num_items // self.source, self.source, np.int64)
        if self.kind == "RowLengths":
            return stored
        if self.kind == "ValueRowIds":
            is_sorted = (np.diff(stored, prepend=0) >= 0).all()
            is_sorted &= stored.max(initial=0) < limits.current["feature_values"]
            return np.bincount(stored) if is_sorted else np.array([-1])
        before = [0] * (self.kind == "RowLimits")
        after = [num_items] * (self.kind == "RowStarts")
        return np.diff([*before, *stored, *after]).astype(np.int64)


@dataclass(frozen=True)
class Variable(Leaf):
    """The leaf of any number of items of one shape, which `partitions` may group into lists."""

    key: str
    dtype: str
    shape: tuple[int, ...] = ()
    partitions: tuple[Partition, ...] = ()
    batching: str = "ragged"
    padding: Any = None

    @property
    def form(self) -> TensorSpec:
        return TensorSpec(
            self.dtype, self.shape, 1 + len(self.partitions), self.batching, self.padding
        )

    @property
    def specs(self) -> Mapping[str, Spec]:
        keys = [source for _, source in self.partitions if isinstance(source, str)]
        return {**dict.fromkeys(keys, VarLen("int64")), self.key: VarLen(self.dtype)}

    @property
    def may_be_absent(self) -> bool:
        return self.batching != "stacked"

    def read(self, parsed: Parsed) -> Field:
        column = parsed.columns[self.key]
        if self.batching == "stacked" and not column.present.all():
            problem = "expected a value, found the key absent or unset. Use VarLen to allow that."
            raise self.absence(parsed, int(column.present.argmin()), problem)
        levels = self.levels(parsed)
        return Field(parsed.values(column).reshape(-1, *self.shape), levels)

    def levels(self, parsed: Parsed) -> tuple[Ints, ...]:
        """Return the lengths of the lists at each level, outermost first."""
        counts, size = parsed.columns[self.key].lengths, math.prod(self.shape)
        if size > 1:
            if (counts % size).any():
                row = int((counts % size > 0).argmax())
                problem = f"expected a multiple of {size} values, found {counts[row]}."
                raise self.mismatch(row, (), f"{problem} Correct the shape, {self.shape}.")
            counts = counts // size
        inner: list[Ints] = []
        for partition in reversed(self.partitions):
            lengths, own_counts = _grouped(parsed, partition, counts)
            is_wild = (lengths < 0) | (lengths > counts.max(initial=0))  # Their sum could wrap.
            wrong = (run_sums(lengths, own_counts) != counts) | (run_sums(is_wild, own_counts) > 0)
            if wrong.any():
                row = int(wrong.argmax())
                raise self.mismatch(
                    row,
                    (),
                    f"expected {partition.kind}({partition.source!r}) to divide its {counts[row]} "
                    "items into lists, found that it does not. Correct the record or the spec.",
                )
            inner, counts = [lengths, *inner], own_counts
        return counts, *inner


def _grouped(parsed: Parsed, partition: Partition, counts: Ints) -> tuple[Ints, Ints]:
    """The lengths of all lists at one level, and how many of them each record has."""
    stored: Any = [None] * len(counts)
    if isinstance(partition.source, str):
        column = parsed.columns[partition.source]
        if partition.kind == "RowLengths":
            return column.values, column.lengths
        stored = split_runs(column.values, column.lengths)
    rows = list(map(partition.lengths, stored, counts.tolist()))
    return np.concatenate(rows), np.array(list(map(len, rows)), np.int64)


@dataclass(frozen=True)
class FeatureListLeaf(Leaf):
    """The leaf of a SequenceExample's feature list."""

    key: str
    spec: FeatureList
    batching: str = "ragged"

    @property
    def form(self) -> TensorSpec:
        shape = self.spec.shape
        return TensorSpec(self.spec.dtype, shape or (), 2 if shape is None else 1, self.batching, 0)

    @property
    def lists(self) -> Mapping[str, str]:
        return {self.key: self.spec.dtype}

    @property
    def may_be_absent(self) -> bool:
        return self.batching != "stacked" and (self.spec.shape is None or self.spec.allow_missing)

    def read(self, parsed: Parsed) -> Field:
        (steps, counts, present), shape = parsed.lists[self.key], self.spec.shape
        if not (self.may_be_absent or present.all()):
            raise self.absence(parsed, int(present.argmin()), NO_LIST)
        if shape is None:
            return Field(parsed.values(steps), (counts, steps.lengths))
        if (wrong := steps.lengths != math.prod(shape)).any():
            step = int(wrong.argmax())
            raise self.mismatch(
                step,
                [counts],
                f"expected {math.prod(shape)} value(s) in each step, found {steps.lengths[step]}. "
                "Correct the shape, or leave it out if the length varies.",
            )
        return Field(parsed.values(steps).reshape(-1, *shape), (counts,))


moved.keep_old_names(__name__)

"""Reading leaves that are alike together, so that a wide record costs no Python step for each.

The leaves of a *group* differ only in their keys. The parser gives them one column, with the rows
of each key in turn, and the first leaf reads that as if it were one key of many records.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tfbridge.arrays import run_bounds
from tfbridge.backends.protocols import Column, KeyGroup
from tfbridge.errors import RowError
from tfbridge.features.fields import Field, Leaf, Parsed
from tfbridge.features.leaves import Dense, Variable

_MIN_GROUP_SIZE = 16  # Fewer leaves are read as quickly one by one.


class LeafGroup:
    """Leaves of numbers that differ only in their keys. They have at most one level of lists."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.leaves = leaves
        self.form = leaves[0].form

    def read(self, parsed: Parsed) -> Field:
        """Return one field with the rows of each leaf in turn, or raise `RowError`."""
        first = self.leaves[0]
        try:
            return first.read(parsed)
        except RowError as failure:
            number = failure.row // len(parsed.payloads.starts)
        # The leaf at fault reads its own part, and so words the error.
        leaf = self.leaves[number]
        column = self._column_of(number, parsed.columns[first.key])
        leaf.read(parsed._replace(columns={leaf.key: column}))
        raise AssertionError("a leaf accepted what its group refused")

    def item_bounds(self, field: Field) -> list[int]:
        """Return where each leaf's items start in the group's field, and where the last end."""
        num_leaves = len(self.leaves)
        if field.lengths:
            counts = field.lengths[0].reshape(num_leaves, -1).sum(axis=1)
        else:
            counts = [len(field.values) // num_leaves] * num_leaves
        bounds: list[int] = run_bounds(counts).tolist()
        return bounds

    def split(self, field: Field) -> list[Field]:
        """Return the field of each leaf."""
        bounds = self.item_bounds(field)
        values = [field.values[start:end] for start, end in zip(bounds, bounds[1:])]
        if not field.lengths:
            return list(map(Field, values))
        lengths = field.lengths[0].reshape(len(self.leaves), -1)
        return list(map(Field, values, zip(lengths)))

    def _column_of(self, number: int, joined: Column) -> Column:
        num_rows = len(joined.lengths) // len(self.leaves)
        rows = slice(number * num_rows, (number + 1) * num_rows)
        start = joined.lengths[: rows.start].sum()
        values = joined.values[start : start + joined.lengths[rows].sum()]
        return Column(joined.dtype, values, joined.lengths[rows], joined.present[rows])


class Fields(Mapping[Leaf, Field]):
    """The field of each leaf for a batch. A group's field is split only if a leaf is looked up."""

    def __init__(
        self, singles: dict[Leaf, Field], groups: Sequence[tuple[LeafGroup, Field]] = ()
    ) -> None:
        self.singles = singles
        self.groups = groups

    def __getitem__(self, leaf: Leaf) -> Field:
        return self.singles.get(leaf) or self._split_groups[leaf]

    def __iter__(self) -> Iterator[Leaf]:
        yield from self.singles
        yield from self._split_groups

    def __len__(self) -> int:
        return len(self.singles) + len(self._split_groups)

    @property
    def num_bytes(self) -> int:
        """Their memory. Bytes values are left out: they are no more than was stored."""
        joined_fields = [field for _, field in self.groups]
        return sum(map(_num_bytes, [*self.singles.values(), *joined_fields]))

    @functools.cached_property
    def _split_groups(self) -> dict[Leaf, Field]:
        fields: dict[Leaf, Field] = {}
        for group, field in self.groups:
            fields.update(zip(group.leaves, group.split(field)))
        return fields


class GroupedLeaves:
    """Some leaves, sorted into groups and single ones. `key_groups` is what to parse for them."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        readers_by_key = Counter(key for leaf in leaves for key in leaf.specs)
        leaves_by_kind = defaultdict(list)
        for leaf in leaves:
            kind = _kind_of(leaf)
            if kind is not None and readers_by_key[leaf.key] == 1:
                leaves_by_kind[kind].append(leaf)
        alike = [group for group in leaves_by_kind.values() if len(group) >= _MIN_GROUP_SIZE]
        grouped = {leaf for group in alike for leaf in group}
        self._groups = list(map(LeafGroup, alike))
        self._singles = [leaf for leaf in leaves if leaf not in grouped]
        single_specs = _specs_of(self._singles)
        self.key_groups: list[KeyGroup] = [{key: spec} for key, spec in single_specs.items()]
        self.key_groups += map(_specs_of, alike)

    def read(self, parsed: Parsed) -> Fields:
        """Return the fields of a batch, or raise `RowError`."""
        singles = {leaf: leaf.read(parsed) for leaf in self._singles}
        return Fields(singles, [(group, group.read(parsed)) for group in self._groups])


def _kind_of(leaf: Leaf) -> object:
    """Return what the leaves of this one's group have in common, or None if it joins no group."""
    if leaf.form.dtype == "bytes":
        return None
    if type(leaf) is Dense:
        return repr(leaf.spec)  # As text, a default of 0.0 differs from one of -0.0.
    if type(leaf) is Variable and not leaf.partitions:
        return repr(leaf.form)
    return None


def _specs_of(leaves: Sequence[Leaf]) -> KeyGroup:
    return {key: spec for leaf in leaves for key, spec in leaf.specs.items()}


def _num_bytes(field: Field) -> int:
    values = field.values
    level_bytes = sum(lengths.nbytes for lengths in field.lengths)
    if values.dtype.hasobject and len(values) and type(values[0]) is np.ndarray:
        return level_bytes + sum(int(array.nbytes) for array in values)
    return level_bytes + values.nbytes

"""Finding out how a dataset stores the targets that a recipe asks for."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.errors import ArgumentError
from tfbridge.example.decode import dtype_of
from tfbridge.features.feature_trees import build_tree
from tfbridge.features.fields import Field, Leaf
from tfbridge.features.leaves import Variable
from tfbridge.features.schema import sample_records, sample_values
from tfbridge.images.augment.reading.target_state import TargetKind, TargetState
from tfbridge.images.targets import specs
from tfbridge.images.targets.leaves import BoxesLeaf, MaskFilesLeaf, invalid_target
from tfbridge.images.targets.names import SIDES, is_box_key
from tfbridge.images.targets.specs import Boxes, Masks, Targets
from tfbridge.pipeline.recipe import DeclaredFeatures, RecipeContext

_MIN_RECORDS_TO_WARN = 16  # Fewer may well all have no objects.


class TargetLayout(NamedTuple):
    """How the targets are read.

    Attributes:
        kinds, leaves: those of each target, by name.
        per_object: the targets that have an entry for each object. The first counts the objects.
    """

    kinds: Mapping[str, TargetKind]
    leaves: Mapping[str, Leaf]
    per_object: Sequence[str]

    def leaves_by_field(self) -> dict[str, Leaf]:
        """Return the leaves by names that no other field of a decoder has."""
        return {_field_name(name): leaf for name, leaf in self.leaves.items()}

    def leaves_to_check(self, context: RecipeContext) -> list[Leaf]:
        """Return leaves for the keys whose absence from every record is worth a warning."""
        if context.open_catalog().num_records < _MIN_RECORDS_TO_WARN:
            return []
        leaves = []
        for name, leaf in self.leaves.items():
            if self.kinds[name] is not TargetKind.PLAIN:
                key, spec = next(iter(leaf.specs.items()))
                leaf = Variable(key, spec.dtype)
            leaves.append(leaf)
        return leaves

    def checked_fields(self, fields: Mapping[str, Field]) -> dict[str, Field]:
        """Return the targets' fields by name. Raise where their counts of objects differ."""
        by_name = {name: fields[_field_name(name)] for name in self.leaves}
        for name in self.per_object[1:]:
            first = self.per_object[0]
            expected = by_name[first].lengths[0]
            found = _counts_in(by_name[name])
            is_wrong = found != expected
            if is_wrong.any():
                row = int(is_wrong.argmax())
                problem = (
                    f"expected {expected[row]} in {self.leaves[name].key!r}, one for each of "
                    f"targets[{first!r}], found {found[row]}. Check both keys, or write the record "
                    "again."
                )
                raise invalid_target(row, name, problem)
        return by_name


def _field_name(target_name: str) -> str:
    return f"targets/{target_name}"


def _counts_in(field: Field) -> Ints:
    """Return the length of each record's value."""
    if field.lengths:
        return field.lengths[0]
    return np.array([len(value) if np.ndim(value) else 1 for value in field.values])


def without_targets(declared: DeclaredFeatures, targets: Targets) -> DeclaredFeatures:
    """Return what a dataset declares, with only those images that may be the targets' own."""
    if not targets:
        return declared
    taken = {specs.key_of(name, target) for name, target in targets.items()}
    image_keys = [key for key in declared.image_keys if key not in taken]
    return declared._replace(image_keys=["image"] if "image" in image_keys else image_keys)


class _StoredDtypes:
    """The dtypes with which the keys have values in a sample of the records."""

    def __init__(self, context: RecipeContext) -> None:
        self._open_catalog = context.open_catalog

    def first_of(self, keys: Sequence[str]) -> tuple[str, str] | None:
        """Return the first of the keys that is found, and its dtype."""
        for record in sample_records(self._open_catalog(), keys):  # This one is quick.
            for key in keys:
                if len(record.get(key, ())):
                    return key, dtype_of(record[key])
        return next(((key, self.all[key]) for key in keys if key in self.all), None)

    @functools.cached_property
    def all(self) -> dict[str, str]:
        return {
            key: dtype_of(max(values, key=len))
            for key, values in sample_values(self._open_catalog()).items()
        }


def find_layout(
    targets: Targets, states: Sequence[TargetState], context: RecipeContext
) -> TargetLayout:
    """Return the layout of a dataset's targets. `states` are those that the views end with."""
    stored = _StoredDtypes(context)
    leaves: dict[str, Leaf] = {}
    for name, target in targets.items():
        if isinstance(target, Boxes):
            leaves[name] = _boxes_leaf(name, target, stored, context.declared)
        elif isinstance(target, Masks):
            leaves[name] = MaskFilesLeaf(name, target.key, target.instances)
        elif isinstance(target, str):
            leaves[name] = _numbers_leaf(name, target, stored)
        else:
            leaves[name] = build_tree({name: target}, lambda *_: "int64")[name]
    kinds = specs.kinds_of(targets)
    filtered = {name for state in states for name in state.filtered}
    return TargetLayout(kinds, leaves, _per_object_targets(kinds, leaves, filtered))


def _boxes_leaf(
    name: str, boxes: Boxes, stored: _StoredDtypes, declared: DeclaredFeatures | None
) -> BoxesLeaf:
    key = boxes.key
    if boxes.format is None and declared and key in declared.box_formats:
        box_format, are_fractions = declared.box_formats[key]
        return BoxesLeaf(name, key, box_format, are_fractions and boxes.normalized, "float32")

    found = stored.first_of([f"{key}/{SIDES[0]}", key])
    if found is None:
        others = [other for other in stored.all if is_box_key(other)]
        if others:
            raise ArgumentError(
                f"targets[{name!r}]: no sampled record has {key!r} or '{key}/xmin', but there are "
                f"{others}. Give Boxes a key of those, without a final /xmin or the like."
            )
        return BoxesLeaf(name, key, boxes.format, boxes.normalized, "float32")
    found_key, dtype = found
    if dtype == "bytes":
        raise ArgumentError(f"targets[{name!r}]: {found_key!r} holds bytes. Name a key of numbers.")
    if found_key != key:
        return BoxesLeaf(name, key, None, boxes.normalized, dtype)
    if boxes.format is None:
        raise ArgumentError(
            f"targets[{name!r}]: {key!r} holds the four numbers of each box, and nothing tells "
            f"their order. Give Boxes a format, one of {specs.BOX_FORMATS}."
        )
    return BoxesLeaf(name, key, boxes.format, boxes.normalized, dtype)


def _numbers_leaf(name: str, key: str, stored: _StoredDtypes) -> Leaf:
    _, dtype = stored.first_of([key]) or (key, "int64")  # The sample may have no objects.
    if dtype == "bytes":
        raise ArgumentError(
            f"targets[{name!r}]: expected numbers in {key!r}, found bytes. For masks, use "
            f'Masks({key!r}). For text, pass keep={{{key!r}: VarLen("bytes")}}.'
        )
    return Variable(key, dtype)


def _per_object_targets(
    kinds: Mapping[str, TargetKind], leaves: Mapping[str, Leaf], filtered: set[str]
) -> list[str]:
    """Return the boxes, the instance masks, their labels, and whatever else a step drops from."""
    objects = [name for name, kind in kinds.items() if kind is TargetKind.BOXES]
    objects += [name for name, kind in kinds.items() if kind is TargetKind.INSTANCE_MASKS]
    if not objects:
        return []
    for name, leaf in leaves.items():
        key = leaf.key.lower()
        is_labels = name.lower() == "labels" or ("object" in key and "label" in key)
        if kinds[name] is TargetKind.PLAIN and (is_labels or name in filtered):
            objects.append(name)
    return objects

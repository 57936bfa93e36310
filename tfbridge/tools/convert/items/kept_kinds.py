"""Writing what was read from records back as the same kinds of feature.

A tensor does not show whether it came from a list of numbers, from raw bytes or from an image. The
leaves that read it do. So each value is first changed into one that is stored in the same way.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tfbridge.example.encode import tensor_to_numpy
from tfbridge.example.encoded import RawArray, SerializedTensor
from tfbridge.example.specs import AnySpec, FeatureList, FixedLen, VarLen
from tfbridge.example.tensor_proto import usual_header
from tfbridge.features.fields import Episode, Leaf, Tree, leaves_of
from tfbridge.features.leaves import WholePayload
from tfbridge.tools.convert.choices import MAX_KEYS
from tfbridge.tools.convert.encoded_values import array_bits, as_image, encode_png, fits_png
from tfbridge.tools.convert.python_values import NumberList
from tfbridge.tools.convert.sources import is_instance_of

_LIST_DTYPES = "int64", "float32"


class Record(NamedTuple):
    """A row's features, and the steps and the spec of each of its feature lists."""

    features: dict[Any, object]
    lists: dict[str, object]
    list_specs: dict[str, AnySpec]


class KeptKinds:
    """The kinds of the features that a dataset reads, given its `trees` of leaves."""

    def __init__(self, trees: Sequence[Tree] = ()) -> None:
        self._tree = trees[0] if trees else None
        self._leaves: dict[str, Leaf] = {}
        for leaf in leaves_of(tuple(trees)):
            if not isinstance(leaf, WholePayload):
                self._leaves.setdefault(leaf.key, leaf)

    def can_name(self, row: object) -> bool:
        """Return whether a row is a tuple like the dataset's own, whose values have keys."""
        return _are_tuples_alike(row, self._tree)

    def to_record(self, row: Any, typed_keys: Collection[str], is_from_records: bool) -> Record:
        """Return a mapping, or a tuple that `can_name`, as a record. `typed_keys` are left alone.

        If the row `is_from_records`, a vector of int64 or float32 that no leaf has read is a list.
        """
        record = Record({}, {}, {})
        for key, leaf, value in self._walk(row, self._tree, key=None):
            if value is None or str(key) in typed_keys:
                record.features[key] = value
            elif leaf is None:
                record.features[key] = _without_leaf(value, is_from_records)
            elif isinstance(spec := _spec_of(leaf), FeatureList):
                record.lists[key] = _as_steps(value, spec)
                record.list_specs[key] = spec
            else:
                record.features[key] = _as_kind(value, leaf, spec)
        return record

    def _walk(self, value: Any, node: Tree, key: Any) -> Iterator[tuple[Any, Leaf | None, object]]:
        """Yield the key, the leaf and the value of each feature, following the dataset's tree."""
        while isinstance(node, Episode):
            node = node.step
        if isinstance(node, dict) and _is_list_of_steps(value):
            value = {name: [step.get(name) for step in value] for name in value[0]}
        if _are_tuples_alike(value, node):
            for part, branch in zip(value, node):
                yield from self._walk(part, branch, key)
        elif isinstance(value, Mapping) and (key is None or isinstance(node, dict)):
            for name, part in value.items():
                branch = node.get(name) if isinstance(node, dict) else None
                yield from self._walk(part, branch, name if key is None else f"{key}/{name}")
        elif isinstance(node, Leaf) and not isinstance(node, WholePayload):
            yield node.key, node, value
        else:
            yield key, self._leaves.get(key), value


def are_plain_rows(rows: Sequence[Any]) -> bool:
    """Return whether all rows are dicts, and none has a value of our own types, such as `Row`."""
    if set(map(type, rows)) != {dict}:
        return False
    value_types = set(map(type, itertools.chain.from_iterable(map(dict.values, rows))))
    return not any(kind.__module__.startswith("tfbridge") for kind in value_types)


@functools.lru_cache(MAX_KEYS)
def _spec_of(leaf: Leaf) -> AnySpec | None:
    return leaf.feature_specs.get(leaf.key)


def _are_tuples_alike(value: object, node: Tree) -> bool:
    return isinstance(node, tuple) and isinstance(value, tuple) and len(value) == len(node)


def _is_list_of_steps(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(step, Mapping) and step.keys() == value[0].keys() for step in value)


def _is_array(value: object) -> bool:
    return hasattr(value, "detach") or type(value) is np.ndarray


def _without_leaf(value: Any, is_from_records: bool) -> object:
    """Return a vector that an Example can hold exactly as a list, if it came from records."""
    if is_instance_of(value, "tfbridge.batches.ragged", "Ragged"):
        return _ragged_to_lists(value)
    if not _is_array(value) or value.ndim != 1:
        return value
    if is_from_records or is_instance_of(value, "tfbridge.batches.markers", "Row"):
        dtype, array = array_bits(value)
        if dtype in _LIST_DTYPES:
            return array.view(NumberList)
    return value


def _as_kind(value: Any, leaf: Leaf, spec: AnySpec | None) -> object:
    """Return a value that is stored as the kind of feature that a leaf reads."""
    if is_instance_of(value, "tfbridge.batches.ragged", "Ragged"):
        value = _ragged_to_lists(value)
    if leaf.decodes_images:
        return _as_images(value)
    if not _is_array(value):
        return value
    if isinstance(spec, SerializedTensor):
        return _array_bytes(value, spec)
    if isinstance(spec, RawArray):
        array = _undo_widening(value, spec.dtype)
        return array if array.ndim else array.reshape(1)  # A scalar would become a number.
    if isinstance(spec, (FixedLen, VarLen)) and spec.dtype != "bytes":
        return _as_number_list(tensor_to_numpy(value), leaf)
    return value


def _as_number_list(array: Any, leaf: Leaf) -> object:
    form = leaf.form
    inner_shape = form.shape if form.depth else form.shape[1:]
    if array.ndim and array.dtype.kind in "biuf" and array.shape[1:] in ((), inner_shape):
        return array.view(NumberList)
    return array.tolist()


def _as_images(value: Any) -> object:
    """Return an array, or each in lists, as Pillow's image. One that no PNG holds stays."""
    if isinstance(value, list) or (_is_array(value) and value.ndim > 3):
        return list(map(_as_images, value))
    if not _is_array(value):
        return value
    dtype, array = array_bits(value)
    if dtype == array.dtype.name and fits_png(array):
        return as_image(array)
    return value


def _as_steps(steps: Any, spec: FeatureList) -> object:
    """Return the steps of a feature list, with those that were decoded as bytes again."""
    step_spec = spec.dtype
    if isinstance(step_spec, str) or not hasattr(steps, "__iter__"):
        return steps
    if isinstance(step_spec, (RawArray, SerializedTensor)):
        return [_array_bytes(step, step_spec) if _is_array(step) else step for step in steps]
    images = map(_as_images, steps)
    return [encode_png(image) if isinstance(image, Image.Image) else image for image in images]


def _array_bytes(value: Any, spec: RawArray | SerializedTensor) -> bytes:
    dtype, array = array_bits(_undo_widening(value, spec.dtype))
    if isinstance(spec, SerializedTensor):
        return usual_header(dtype, array.shape) + array.tobytes()
    return array.tobytes()


def _undo_widening(value: Any, dtype: str) -> Any:
    """Return a tensor in its spec's dtype again, if this torch lacks that and the values fit."""
    from tfbridge.batches.assembly import WIDER_DTYPES  # The dataset has imported torch.

    if dtype not in WIDER_DTYPES:
        return value
    found_dtype, wide = array_bits(value)
    if found_dtype != WIDER_DTYPES[dtype]:
        return value
    narrow = wide.astype(dtype)
    return narrow if np.array_equal(narrow.astype(wide.dtype), wide) else value


def _ragged_to_lists(ragged: Any) -> list[object]:
    is_nested = hasattr(ragged.values, "lengths")
    return [_ragged_to_lists(row) if is_nested else row for row in ragged]

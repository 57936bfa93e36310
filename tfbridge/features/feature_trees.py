"""Turning a `features=` argument into a tree of leaves, which say how to read each value.

The argument may hold our specs, those of `tf.io`, or the type names of the `tfrecord` package.
TensorFlow's specs are recognised by their class names, so that it is not imported. That is why
they are typed `Any`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfbridge import moved
from tfbridge.errors import ArgumentError, require_int
from tfbridge.example.encoded import ENCODED_SPECS
from tfbridge.example.specs import FeatureList, FixedLen, VarLen
from tfbridge.features.encoded import encoded_leaf
from tfbridge.features.fields import Episode, Leaf, Tree, leaves_of
from tfbridge.features.leaves import Dense, FeatureListLeaf, Partition, Variable, WholePayload

# The type names of the `tfrecord` package.
_DTYPE_OF_NAME = {"byte": "bytes", "float": "float32", "int": "int64"}

# Returns the dtype with which a key is stored, given the key and whether it is a feature list's.
StoredDtype = Callable[[str, bool], str]


class LeafTree:
    """A tree of leaves, with the features and feature lists that must be parsed for it."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.leaves = tuple(dict.fromkeys(leaves_of(tree)))
        self.decodes_images = any(leaf.decodes_images for leaf in self.leaves)
        self.specs = {key: spec for leaf in self.leaves for key, spec in leaf.specs.items()}
        self.lists = {key: dtype for leaf in self.leaves for key, dtype in leaf.lists.items()}
        for leaf in self.leaves:
            for key, spec in leaf.specs.items():
                _require_same_dtype(key, spec.dtype, self.specs[key].dtype)
            for key, dtype in leaf.lists.items():
                _require_same_dtype(key, dtype, self.lists[key])


def _require_same_dtype(key: str, dtype: str, other_dtype: str) -> None:
    if dtype != other_dtype:
        raise ArgumentError(f"feature {key!r} is asked for with two dtypes")


RAW = LeafTree(WholePayload())


def build_tree(features: Any, stored_dtype: StoredDtype, argument: str = "features") -> Tree:
    """Return the tree of leaves that a `features=` asks for. Errors call it `argument`.

    `features` is a list of keys, a dict of specs, or a pair of those for the context and the
    feature lists of a SequenceExample.
    """
    is_pair = isinstance(features, tuple) and len(features) == 2 and not _is_key_list(features)
    if not is_pair:
        tree = _build_section(features, False, stored_dtype, argument)
        if not tree:
            raise _not_features_error(features)
        return tree
    context, lists = features
    context_tree = _build_section(context or {}, False, stored_dtype, argument)
    lists_tree = _build_section(lists or {}, True, stored_dtype, argument)
    if not (context_tree or lists_tree):
        raise _not_features_error(features)
    return context_tree, lists_tree


def _is_key_list(features: object) -> bool:
    return isinstance(features, (list, tuple)) and all(isinstance(key, str) for key in features)


def _build_section(
    features: Any, in_lists: bool, stored_dtype: StoredDtype, argument: str
) -> dict[str, Leaf | Episode]:
    """Return the nodes for a record's features or, with `in_lists`, for its feature lists."""
    if _is_key_list(features):
        features = dict.fromkeys(features)
    if not isinstance(features, Mapping):
        raise _not_features_error(features)
    tree: dict[str, Leaf | Episode] = {}
    for key, spec in features.items():
        if not isinstance(key, str):
            raise _not_a_spec_error(argument, key, spec)
        if spec is None:
            tree[key] = _stacked_node(key, stored_dtype(key, in_lists), in_lists)
        elif isinstance(spec, str) and spec in _DTYPE_OF_NAME:
            tree[key] = _stacked_node(key, _DTYPE_OF_NAME[spec], in_lists)
        elif in_lists:
            tree[key] = _feature_list_leaf(key, spec)
        else:
            tree[key] = _feature_leaf(key, spec, argument)
    return tree


def _stacked_node(key: str, dtype: str, in_lists: bool) -> Leaf | Episode:
    """Return the node of a key that was given no shape, read as the `tfrecord` package does."""
    if in_lists:
        return Episode(FeatureListLeaf(key, FeatureList(dtype), batching="stacked"))
    return Variable(key, dtype, batching="stacked")


def _feature_leaf(key: str, spec: Any, argument: str) -> Leaf:
    if isinstance(spec, FixedLen):
        return Dense(key, spec)
    if isinstance(spec, VarLen):
        return Variable(key, spec.dtype)
    if isinstance(spec, FeatureList):
        return _feature_list_leaf(key, spec)
    if isinstance(spec, ENCODED_SPECS):
        return encoded_leaf(key, spec)
    class_name = type(spec).__name__
    if class_name == "FixedLenFeature":
        return Dense(key, FixedLen(spec.shape, _tf_dtype(spec), _tf_default(spec)))
    if class_name == "VarLenFeature":
        return Variable(key, _tf_dtype(spec))
    if class_name == "FixedLenSequenceFeature":
        return _tf_sequence_leaf(key, spec)
    if class_name == "RaggedFeature":
        return _tf_ragged_leaf(key, spec)
    raise _not_a_spec_error(argument, key, spec)


def _tf_sequence_leaf(key: str, spec: Any) -> Leaf:
    """Return the leaf of a `FixedLenSequenceFeature` in an Example, which its default pads."""
    if not spec.allow_missing:
        raise ArgumentError(
            f"feature {key!r}: in an Example, FixedLenSequenceFeature needs allow_missing=True."
            " For a SequenceExample, pass features=(context_features, sequence_features)."
        )
    dtype = _tf_dtype(spec)
    default = FixedLen((), dtype, _tf_default(spec)).default
    shape = FixedLen(spec.shape, dtype).shape
    padding = default[0] if default else 0
    return Variable(key, dtype, shape, batching="padded", padding=padding)


def _tf_ragged_leaf(key: str, spec: Any) -> Leaf:
    """Return the leaf of a `RaggedFeature`. Its innermost uniform partitions become the shape."""
    # Each of TensorFlow's partitions is a named tuple of one field.
    partitions = [Partition(type(part).__name__, source=part[0]) for part in spec.partitions]
    shape: tuple[int, ...] = ()
    while partitions and partitions[-1].kind == "UniformRowLength":
        size = require_int("UniformRowLength", partitions.pop().source, 1)
        shape = (size, *shape)
    return Variable(spec.value_key or key, _tf_dtype(spec), shape, tuple(partitions))


def _feature_list_leaf(key: str, spec: Any) -> Leaf:
    if isinstance(spec, FeatureList):
        if isinstance(spec.dtype, str):
            return FeatureListLeaf(key, spec)
        return encoded_leaf(key, spec.dtype, in_steps=True, may_lack=spec.allow_missing)
    class_name = type(spec).__name__
    if class_name == "FixedLenSequenceFeature" and spec.default_value is None:
        list_spec = FeatureList(_tf_dtype(spec), spec.shape, allow_missing=spec.allow_missing)
        return FeatureListLeaf(key, list_spec, batching="padded")
    if class_name == "VarLenFeature" or (class_name == "RaggedFeature" and not spec.partitions):
        stored_key = getattr(spec, "value_key", None) or key
        return FeatureListLeaf(stored_key, FeatureList(_tf_dtype(spec)))
    raise ArgumentError(
        f"feature list {key!r}: expected FeatureList, VarLenFeature, FixedLenSequenceFeature with "
        f"no default or RaggedFeature with no partitions, found {spec!r}"
    )


def _tf_dtype(spec: Any) -> str:
    """Return our name for the dtype of a `tf.io` spec: TensorFlow's object, a type or a str."""
    name = getattr(spec.dtype, "name", None)
    if not name:
        name = getattr(spec.dtype, "__name__", spec.dtype)
    if name == "string":
        return "bytes"
    return str(name)


def _tf_default(spec: Any) -> object:
    """Return the default of a `tf.io` spec, as a flat list if it is a tensor."""
    default = spec.default_value
    if not hasattr(default, "numpy"):
        return default
    dtype = object if _tf_dtype(spec) == "bytes" else None
    values = np.asarray(default.numpy(), dtype)
    if values.size == 0:  # To TensorFlow, an empty tensor is no default.
        return None
    return values.ravel().tolist()


def _not_features_error(features: object) -> ArgumentError:
    return ArgumentError(
        'features must be {key: FixedLen(...) or VarLen(...)}, None for all keys or "raw" '
        f"for payloads, not {features!r}"
    )


def _not_a_spec_error(argument: str, key: object, spec: object) -> ArgumentError:
    if type(spec).__name__ == "SparseFeature":
        return ArgumentError(
            f"feature {key!r}: SparseFeature is not supported. Read its index and value keys as "
            "VarLen, and join them in a transform."
        )
    return ArgumentError(
        f"{argument} must map each str key to FixedLen(shape, dtype) or VarLen(dtype), a "
        "FeatureList, RawArray, SerializedTensor or EncodedImage, a tf.io spec, or "
        f'"byte", "float" or "int", not {key!r} to {spec!r}'
    )


moved.keep_old_names(__name__)

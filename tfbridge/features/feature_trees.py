"""From `features=` to a tree of leaves: our specs, `tf.io`'s and the `tfrecord` package's.

The others are recognised by their shape, so that neither library is imported.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tfbridge import moved
from tfbridge.errors import ArgumentError, require_int
from tfbridge.example.encoded import ENCODED
from tfbridge.example.specs import FeatureList, FixedLen, VarLen
from tfbridge.features.encoded import encoded_leaf
from tfbridge.features.fields import Episode, Leaf, leaves_of
from tfbridge.features.leaves import Dense, FeatureListLeaf, Partition, Variable, WholePayload

_DESCRIBED = {"byte": "bytes", "float": "float32", "int": "int64"}

StoredDtype = Callable[[str, bool], str]  # Of a key, and whether it is that of a feature list.


class LeafTree:
    """A tree of leaves, with the features and feature lists that must be parsed for it."""

    def __init__(self, tree: Any) -> None:
        self.tree, self.leaves = tree, tuple(dict.fromkeys(leaves_of(tree)))
        self.decodes_images = any(leaf.decodes_images for leaf in self.leaves)
        self.specs = {key: spec for leaf in self.leaves for key, spec in leaf.specs.items()}
        self.lists = {key: dtype for leaf in self.leaves for key, dtype in leaf.lists.items()}
        for leaf in self.leaves:
            clashes = [k for k, spec in leaf.specs.items() if spec.dtype != self.specs[k].dtype]
            if clashes := clashes + [
                k for k, dtype in leaf.lists.items() if dtype != self.lists[k]
            ]:
                raise ArgumentError(f"feature {clashes[0]!r} is asked for with two dtypes")


RAW = LeafTree(WholePayload())


def build_tree(features: Any, stored_dtype: StoredDtype, argument: str = "features") -> Any:
    """Return the tree of leaves that a `features=` asks for. Errors call it `argument`."""
    is_pair = isinstance(features, tuple) and len(features) == 2 and not _is_keys(features)
    if not is_pair:
        tree = _section(features, False, stored_dtype, argument)
    else:
        context, lists = features[0] or {}, features[1] or {}
        tree = (
            _section(context, False, stored_dtype, argument),
            _section(lists, True, stored_dtype, argument),
        )
    if not any(tree if is_pair else [tree]):
        raise _not_features(features)
    return tree


def _is_keys(features: Any) -> bool:
    return isinstance(features, (list, tuple)) and all(isinstance(key, str) for key in features)


def _section(features: Any, in_lists: bool, stored_dtype: StoredDtype, argument: str) -> Any:
    features = dict.fromkeys(features) if _is_keys(features) else features
    if not isinstance(features, Mapping):
        raise _not_features(features)
    tree: dict[str, Any] = {}
    for key, spec in features.items():
        if not isinstance(key, str):
            raise _not_a_spec(argument, key, spec)
        if spec is None or (isinstance(spec, str) and spec in _DESCRIBED):
            dtype = _DESCRIBED[spec] if spec else stored_dtype(key, in_lists)
            described = Episode(FeatureListLeaf(key, FeatureList(dtype), "stacked"))
            tree[key] = described if in_lists else Variable(key, dtype, batching="stacked")
        else:
            tree[key] = _list_leaf(key, spec) if in_lists else _leaf(key, spec, argument)
    return tree


def _leaf(key: str, spec: Any, argument: str) -> Leaf:
    if isinstance(spec, FixedLen):
        return Dense(key, spec)
    if isinstance(spec, VarLen):
        return Variable(key, spec.dtype)
    if isinstance(spec, FeatureList):
        return _list_leaf(key, spec)
    if isinstance(spec, ENCODED):
        return encoded_leaf(key, spec)
    kind = type(spec).__name__
    if kind == "FixedLenFeature":
        return Dense(key, FixedLen(spec.shape, _dtype(spec), _default(spec)))
    if kind == "VarLenFeature":
        return Variable(key, _dtype(spec))
    if kind == "FixedLenSequenceFeature":
        if not spec.allow_missing:
            raise ArgumentError(
                f"feature {key!r}: in an Example, FixedLenSequenceFeature needs allow_missing=True."
                " For a SequenceExample, pass features=(context_features, sequence_features)."
            )
        default = FixedLen((), _dtype(spec), _default(spec)).default
        shape = FixedLen(spec.shape, _dtype(spec)).shape
        return Variable(key, _dtype(spec), shape, (), "padded", default[0] if default else 0)
    if kind == "RaggedFeature":
        partitions = [Partition(type(part).__name__, part[0]) for part in spec.partitions]
        shape = ()
        while partitions and partitions[-1].kind == "UniformRowLength":
            shape = (require_int("UniformRowLength", partitions.pop().source, 1), *shape)
        return Variable(spec.value_key or key, _dtype(spec), shape, tuple(partitions))
    raise _not_a_spec(argument, key, spec)


def _list_leaf(key: str, spec: Any) -> Leaf:
    kind = type(spec).__name__
    if isinstance(spec, FeatureList):
        if isinstance(spec.dtype, str):
            return FeatureListLeaf(key, spec)
        return encoded_leaf(key, spec.dtype, in_steps=True, may_lack=spec.allow_missing)
    if kind == "FixedLenSequenceFeature" and spec.default_value is None:
        fixed = FeatureList(_dtype(spec), spec.shape, allow_missing=spec.allow_missing)
        return FeatureListLeaf(key, fixed, "padded")
    if kind == "VarLenFeature" or (kind == "RaggedFeature" and not spec.partitions):
        return FeatureListLeaf(getattr(spec, "value_key", None) or key, FeatureList(_dtype(spec)))
    raise ArgumentError(
        f"feature list {key!r}: expected FeatureList, VarLenFeature, FixedLenSequenceFeature with "
        f"no default or RaggedFeature with no partitions, found {spec!r}"
    )


def _dtype(spec: Any) -> str:
    name = getattr(spec.dtype, "name", None) or getattr(spec.dtype, "__name__", spec.dtype)
    return "bytes" if name == "string" else str(name)


def _default(spec: Any) -> Any:
    default = spec.default_value
    if not hasattr(default, "numpy"):
        return default
    values = np.asarray(default.numpy(), object if _dtype(spec) == "bytes" else None)
    return values.ravel().tolist() or None  # To TensorFlow, an empty tensor is no default.


def _not_features(features: Any) -> ArgumentError:
    return ArgumentError(
        'features must be {key: FixedLen(...) or VarLen(...)}, None for all keys or "raw" '
        f"for payloads, not {features!r}"
    )


def _not_a_spec(argument: str, key: Any, spec: Any) -> ArgumentError:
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

"""Turning a dataset's features, and the caller's choice among them, into a tree of leaves.

A leaf reads one feature for a whole batch. Its levels are the lists that enclose that feature.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Union

from tfbridge.errors import ArgumentError
from tfbridge.example.decode import dtype_of
from tfbridge.features.fields import Episode, Leaf
from tfbridge.features.leaves import Variable
from tfbridge.tfds.features import Feature, Item, KeyPath, Opaque, Repeated, items_by_key, items_of
from tfbridge.tfds.leaves import Encoded, Level, Listed

# Reads some records, and returns each stored key's values in each of them.
SampleReader = Callable[[], Mapping[str, list[Any]]]

_Tree = Union[Leaf, Episode, dict[str, "_Tree"]]


class Selection:
    """A caller's choice of which features to read, and which of them to leave undecoded.

    Features are named by their keys, joined with "/". A name covers everything below it.

    Args:
        features: all of the dataset's features.
        chosen: the names of those to read, or None for all.
        skipped: the names of those to leave undecoded, or True for all.
        sample: called only if a feature of an unknown type is to be left undecoded.
    """

    def __init__(
        self,
        features: Feature,
        chosen: Sequence[str] | None,
        skipped: Sequence[str] | bool,
        sample: SampleReader,
    ) -> None:
        self._features = features
        self._chosen = chosen
        self._sample = sample
        self._skipped = [] if isinstance(skipped, bool) else skipped
        self._skips_all = skipped is True

        paths = [path for path, _ in items_of(features)]
        for name in (*(chosen or ()), *self._skipped):
            if not any(_covers([name], path) for path in paths):
                known = ", ".join("/".join(path) for path in paths)
                raise ArgumentError(f"there is no feature {name!r}; the dataset has {known}")

    def everything(self) -> _Tree:
        """Return the tree of leaves of all chosen features."""
        tree = self._build_tree(self._features, (), ())
        if tree is None:
            raise ArgumentError("no feature is chosen. Name at least one, or pass features=None.")
        return tree

    def supervised(self, keys: Any) -> Any:
        """Return the trees of the supervised `keys`, in the same tuples and dicts as they are."""
        if isinstance(keys, tuple):
            return tuple(map(self.supervised, keys))
        if isinstance(keys, dict):
            return {name: self.supervised(key) for name, key in keys.items()}

        feature = self._features
        levels = []
        while isinstance(feature, Repeated):
            levels.append(("Sequence", feature.length))
            feature = feature.feature
        if not isinstance(feature, dict) or keys not in feature:
            raise ArgumentError(f"the supervised key {keys!r} is no feature: as_supervised=False")
        return self._build_tree(feature[keys], (keys,), tuple(levels))

    def _build_tree(
        self, feature: Feature, path: KeyPath, levels: tuple[Level, ...]
    ) -> _Tree | None:
        """Return the leaves of the chosen parts of a feature, or None if no part is chosen."""
        if isinstance(feature, dict):
            branches = {}
            for name, child in feature.items():
                branch = self._build_tree(child, (*path, name), levels)
                if branch is not None:
                    branches[name] = branch
            return branches or None
        if isinstance(feature, Repeated):
            return self._build_list(feature, path, levels)
        if self._chosen is not None and not _covers(self._chosen, path):
            return None
        return self._build_leaf(feature, path, levels)

    def _build_list(
        self, repeated: Repeated, path: KeyPath, levels: tuple[Level, ...]
    ) -> _Tree | None:
        kind = repeated.kind
        # Only outermost datasets can be taken step by step.
        if kind == "Dataset" and any(outer_kind != "Dataset" for outer_kind, _ in levels):
            kind = "Sequence"
        element = self._build_tree(repeated.feature, path, (*levels, (kind, repeated.length)))
        if kind == "Dataset" and element is not None:
            return Episode(element)
        return element

    def _build_leaf(self, item: Item | Opaque, path: KeyPath, levels: tuple[Level, ...]) -> _Tree:
        key = "/".join(path)
        skips_decoding = self._skips_all or _covers(self._skipped, path)
        if isinstance(item, Opaque):
            description = item.what
        elif item.encoding == "none":
            leaf = Listed(key, item, levels)
            if leaf.can_be_read:
                return leaf
            description = f"a tensor whose shape, {item.shape}, its values do not determine"
        elif skips_decoding:
            return _build_undecoded(item, key, levels)
        else:
            return Encoded(key, item, levels)

        if skips_decoding:
            return self._build_as_stored(key, levels)
        raise ArgumentError(
            f"feature {key!r} is {description}, and cannot be decoded. Get its stored values with "
            f"skip_decoding=[{key!r}], or name the others in features=."
        )

    def _build_as_stored(self, key: str, levels: tuple[Level, ...]) -> _Tree:
        """Return a leaf of a feature's stored values, or a dict of them if it has several keys."""
        prefix = f"{key}/"
        other_keys = items_by_key(self._features).keys() - {key}
        leaves = {
            stored_key: Variable(stored_key, dtype_of(per_record[0]))
            for stored_key, per_record in self._sample().items()
            if (stored_key == key or stored_key.startswith(prefix)) and stored_key not in other_keys
        }
        if not leaves:
            raise _unreadable_feature_error(key, "is in no sampled record")
        if any(kind == "Dataset" for kind, _ in levels):
            raise _unreadable_feature_error(key, "cannot be divided into steps")
        if list(leaves) == [key]:
            return leaves[key]
        return {stored_key[len(prefix) :]: leaf for stored_key, leaf in leaves.items()}


def _unreadable_feature_error(key: str, problem: str) -> ArgumentError:
    return ArgumentError(
        f"feature {key!r} {problem}. Name the others in features=, or give features= a "
        "spec for each stored key, as `tfbridge inspect` prints them."
    )


def _build_undecoded(item: Item, key: str, levels: tuple[Level, ...]) -> _Tree:
    """Return the leaves that give an encoded item's bytes, and its shape if that is stored too."""
    levels = tuple(("Sequence" if kind == "Video" else kind, length) for kind, length in levels)
    as_bytes = Item("bytes", is_optional=item.is_optional, is_text=item.is_text)
    if item.encoding == "image" or item.shape.count(None) < 2:
        return Listed(key, as_bytes, levels)
    return {
        "shape": Listed(f"{key}/shape", Item("int32", (len(item.shape),)), levels),
        "value": Listed(f"{key}/value", as_bytes, levels),
    }


def _covers(names: Collection[str], path: KeyPath) -> bool:
    """Return whether one of the names is that of the feature at `path`, or of one above it."""
    return any("/".join(path[:length]) in names for length in range(1, len(path) + 1))

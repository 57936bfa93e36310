"""From a dataset's features, and the caller's choice among them, to a tree of leaves."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tfbridge.errors import ArgumentError
from tfbridge.example.decode import dtype_of
from tfbridge.features.fields import Episode
from tfbridge.features.leaves import Variable
from tfbridge.tfds.features import Item, Opaque, Repeated, items_of
from tfbridge.tfds.leaves import Encoded, Level, Listed

Sampler = Callable[[], Mapping[str, list[Any]]]
KeyPath = tuple[str, ...]


class Selection:
    """A caller's choice of which features to read, and which of them to leave undecoded.

    Features are named by their keys, joined with "/". A name covers everything below it.
    """

    def __init__(
        self,
        features: Any,
        chosen: Sequence[str] | None,
        skipped: Sequence[str] | bool,
        sample: Sampler,
    ) -> None:
        self._features, self._chosen, self._sample = features, chosen, sample
        self._skipped = [] if isinstance(skipped, bool) else skipped
        self._skips_all = skipped is True
        paths = [path for path, _ in items_of(features)]
        for name in (*(chosen or ()), *self._skipped):
            if not any(_covers([name], path) for path in paths):
                known = ", ".join("/".join(path) for path in paths)
                raise ArgumentError(f"there is no feature {name!r}; the dataset has {known}")

    def everything(self) -> Any:
        """Return the tree of leaves of all chosen features."""
        tree = self._tree(self._features, (), ())
        if tree is None:
            raise ArgumentError("no feature is chosen. Name at least one, or pass features=None.")
        return tree

    def supervised(self, keys: Any) -> Any:
        """Return the tree of leaves of the supervised `keys`, nested as they are."""
        if isinstance(keys, tuple):
            return tuple(map(self.supervised, keys))
        if isinstance(keys, dict):
            return {name: self.supervised(key) for name, key in keys.items()}
        node, levels = self._features, []
        while isinstance(node, Repeated):
            levels.append(("Sequence", node.length))
            node = node.feature
        if not isinstance(node, dict) or keys not in node:
            raise ArgumentError(f"the supervised key {keys!r} is no feature: as_supervised=False")
        return self._tree(node[keys], (keys,), tuple(levels))

    def _tree(self, node: Any, path: KeyPath, levels: tuple[Level, ...]) -> Any:
        if isinstance(node, dict):
            children = {name: self._tree(own, (*path, name), levels) for name, own in node.items()}
            return {name: tree for name, tree in children.items() if tree is not None} or None
        if isinstance(node, Repeated):
            # Only outermost datasets can be taken step by step.
            is_episode = node.kind == "Dataset" and all(kind == "Dataset" for kind, _ in levels)
            kind = "Sequence" if node.kind == "Dataset" and not is_episode else node.kind
            inner = self._tree(node.feature, path, (*levels, (kind, node.length)))
            return Episode(inner) if is_episode and inner is not None else inner
        if self._chosen is not None and not _covers(self._chosen, path):
            return None
        return self._leaf(node, "/".join(path), levels, self._is_skipped(path))

    def _is_skipped(self, path: KeyPath) -> bool:
        return self._skips_all or _covers(self._skipped, path)

    def _leaf(self, item: Any, key: str, levels: tuple[Level, ...], is_skipped: bool) -> Any:
        if isinstance(item, Item) and item.encoding != "none":
            return _undecoded(item, key, levels) if is_skipped else Encoded(key, item, levels)
        if isinstance(item, Item):
            if (leaf := Listed(key, item, levels)).can_be_read:
                return leaf
            item = Opaque(f"a tensor whose shape, {item.shape}, its values do not determine")
        if is_skipped:
            return self._as_stored(key, levels)
        raise ArgumentError(
            f"feature {key!r} is {item.what}, and cannot be decoded. Get its stored values with "
            f"skip_decoding=[{key!r}], or name the others in features=."
        )

    def _as_stored(self, key: str, levels: tuple[Level, ...]) -> Any:
        """Return a leaf of a feature's stored values, or a dict of them if it has several keys."""
        others = {"/".join(path) for path, _ in items_of(self._features)} - {key}
        found = {
            name: Variable(name, dtype_of(values[0]))
            for name, values in self._sample().items()
            if (name == key or name.startswith(f"{key}/")) and name not in others
        }
        if not found or any(kind == "Dataset" for kind, _ in levels):
            problem = "cannot be divided into steps" if found else "is in no sampled record"
            raise ArgumentError(
                f"feature {key!r} {problem}. Name the others in features=, or give features= a "
                "spec for each stored key, as `tfbridge inspect` prints them."
            )
        if list(found) == [key]:
            return found[key]
        return {name[len(key) + 1 :]: leaf for name, leaf in found.items()}


def _undecoded(item: Item, key: str, levels: tuple[Level, ...]) -> Any:
    levels = tuple(("Sequence" if kind == "Video" else kind, length) for kind, length in levels)
    stored = Item("bytes", is_optional=item.is_optional, is_text=item.is_text)
    if item.encoding == "image" or item.shape.count(None) < 2:
        return Listed(key, stored, levels)
    return {
        "shape": Listed(f"{key}/shape", Item("int32", (len(item.shape),)), levels),
        "value": Listed(f"{key}/value", stored, levels),
    }


def _covers(names: Collection[str], path: KeyPath) -> bool:
    return any("/".join(path[:length]) in names for length in range(1, len(path) + 1))

"""The features of a dataset of episodes: learned from the first, and required of all others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfbridge.errors import InputError
from tfbridge.tfds.features import STEPS, Feature, Item, Opaque, Repeated
from tfbridge.tools.rlds.columns import STEP_PREFIX

Items = Mapping[str, "Item | Opaque"]  # By key.


class Schema:
    """The declaration of each key. An episode with no steps says nothing of the steps' keys."""

    def __init__(self) -> None:
        self._episode_keys = _FirstItems()
        self._step_keys = _FirstItems()

    def add(self, items: Mapping[str, Item], episode: str) -> None:
        """Take note of an episode's keys, or raise if they differ from those of the first."""
        step_items = {key: item for key, item in items.items() if key.startswith(STEP_PREFIX)}
        episode_items = {key: item for key, item in items.items() if key not in step_items}
        self._episode_keys.require_same(episode_items, episode)
        if step_items:
            self._step_keys.require_same(step_items, episode)

    def tree(self) -> dict[str, Feature]:
        """Return the features, nested as their keys are."""
        tree: dict[str, Any] = {}
        for key, item in {**self._episode_keys.items, **self._step_keys.items}.items():
            _insert(tree, key, item)
        tree[STEPS] = Repeated("Dataset", None, tree[STEPS])
        return tree


class _FirstItems:
    """The `items` of the first episode that is given, which later ones must have too."""

    def __init__(self) -> None:
        self.items: dict[str, Item] = {}
        self._first_episode: str | None = None

    def require_same(self, items: dict[str, Item], episode: str) -> None:
        if self._first_episode is None:
            self._first_episode = episode
            self.items = items
        elif difference := find_difference(self.items, self._first_episode, items, episode):
            raise InputError(f"{difference}. Give all episodes the same keys, dtypes and shapes.")


def _insert(tree: dict[str, Any], key: str, item: Item) -> None:
    *path, name = key.split("/")
    node: Any = tree
    for parent in path:
        if isinstance(node, dict):
            node = node.setdefault(parent, {})
    if not isinstance(node, dict) or name in node:
        raise InputError(f"{key!r} clashes with a key that is above or below it. Rename one.")
    node[name] = item


def find_difference(first: Items, first_name: str, other: Items, other_name: str) -> str | None:
    """Say in which key two sets of features differ, or return None if they do not."""
    for key in {**first, **other}:
        if first.get(key) != other.get(key):
            return (
                f"{key!r} is {_describe(other.get(key))} in {other_name}, and "
                f"{_describe(first.get(key))} in {first_name}"
            )
    return None


def _describe(item: Item | Opaque | None) -> str:
    if item is None:
        return "absent"
    if isinstance(item, Opaque):
        return item.what
    if item.is_text:
        return "text"
    values = f"{item.dtype} of the shape {item.shape}"
    if item.encoding == "none":
        return values
    if item.encoding == "image":
        return f"an image of {values}"
    return f"stored as {item.encoding}, {values}"

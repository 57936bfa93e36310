"""The features of a dataset of episodes: learned from the first, and required of all others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfbridge.errors import InputError
from tfbridge.tfds.features import STEPS, Feature, Item, Opaque, Repeated, items_of
from tfbridge.tools.rlds.columns import STEP_PREFIX

Items = Mapping[str, "Item | Opaque"]  # By key.


class Schema:
    """The declaration of each key. An episode with no steps says nothing of the steps' keys."""

    def __init__(self) -> None:
        # For the episode's own keys and for the steps', the first episode to have them.
        self._first: dict[bool, tuple[str, dict[str, Item]]] = {}

    def add(self, items: Mapping[str, Item], episode: str) -> None:
        """Take note of an episode's keys, or raise if they differ from those of the first."""
        for are_steps in False, True:
            part = {key: items[key] for key in items if key.startswith(STEP_PREFIX) == are_steps}
            if are_steps and not part:
                continue
            first_episode, first_part = self._first.setdefault(are_steps, (episode, part))
            if difference := find_difference(first_part, first_episode, part, episode):
                raise InputError(
                    f"{difference}. Give all episodes the same keys, dtypes and shapes."
                )

    def tree(self) -> dict[str, Feature]:
        """Return the features, nested as their keys are."""
        tree: dict[str, Any] = {}
        for _, items in self._first.values():
            for key, item in items.items():
                _insert(tree, key, item)
        tree[STEPS] = Repeated("Dataset", None, tree[STEPS])
        return tree


def _insert(tree: dict[str, Any], key: str, item: Item) -> None:
    *path, name = key.split("/")
    node: Any = tree
    for parent in path:
        if isinstance(node, dict):
            node = node.setdefault(parent, {})
    if not isinstance(node, dict) or name in node:
        raise InputError(f"{key!r} clashes with a key that is above or below it. Rename one.")
    node[name] = item


def items_by_key(tree: Feature) -> Items:
    return {"/".join(path): item for path, item in items_of(tree)}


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
    kind = {"none": "", "image": "an image of "}.get(item.encoding, f"stored as {item.encoding}, ")
    return f"{kind}{item.dtype} of the shape {item.shape}"

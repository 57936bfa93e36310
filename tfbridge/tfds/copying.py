"""A TFDS directory's metadata, for a copy of its shards in which images were resized."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tfbridge.errors import ArgumentError
from tfbridge.storage.location import Location
from tfbridge.tfds.features import FEATURES_FILE
from tfbridge.tfds.info import INFO_FILE, read_info
from tfbridge.tfds.protojson import field, reading

Sizes = Mapping[str, Collection[Any]]  # By stored key: new heights and widths, or None for the old.

_CLASS_KEYS = "pythonClassName", "python_class_name", "type"


def with_all_splits(names: Sequence[Location]) -> list[Location]:
    """Return the names, with each TFDS directory replaced by the shards of the splits in it."""
    opened = []
    for name in names:
        is_tfds = not name.is_pattern and name.is_dir() and (name / INFO_FILE).is_file()
        splits = [split.files for split in read_info(name).splits.values()] if is_tfds else []
        present = (files for files in splits if any(path.is_file() for path in files))
        opened += [path for files in present for path in files] or [name]
    return opened


def metadata_beside(shards: Sequence[Location]) -> list[Location]:
    """Return the files that describe the shards, if TFDS prepared them."""
    parents = dict.fromkeys(shard.parent for shard in shards)
    described = [parent for parent in parents if (parent / INFO_FILE).is_file()]
    if not described:
        return []
    if len(parents) > 1:
        raise ArgumentError(
            f"{described[0]} is a TFDS directory, whose metadata is copied too. Optimize it into "
            "a directory of its own."
        )
    files = (path for path, is_directory in described[0].entries().items() if not is_directory)
    return sorted(p for p in files if p.name.endswith((".json", ".txt")) or p.name == "LICENSE")


def resized_copy(path: Location, sizes: Sizes) -> bytes:
    """Return a metadata file's bytes, with new sizes wherever it fixes those of an image."""
    if path.name not in (FEATURES_FILE, INFO_FILE):
        return path.read_bytes()
    with reading(path) as content:
        changed = _resized(content, (), sizes)
    return path.read_bytes() if changed == content else json.dumps(changed, indent=4).encode()


def _class_of(node: Any) -> str:
    names = (node.get(key) for key in _CLASS_KEYS) if isinstance(node, dict) else ()
    return next((name for name in names if isinstance(name, str) and "." in name), "")


def _resized(node: Any, path: tuple[str, ...], sizes: Sizes, in_image: bool = False) -> Any:
    """Return a part of the JSON, in any of its layouts. `path` has the names of features above."""
    if isinstance(node, str) and node.startswith("{") and '"shape"' in node:  # JSON within JSON.
        changed = _resized(inner := json.loads(node), path, sizes, in_image)
        return node if changed == inner else json.dumps(changed)
    if not isinstance(node, dict):
        return node
    if kind := _class_of(node):
        in_image = kind.endswith((".Image", ".LabeledImage", ".Video"))
    changed = {}
    for key, child in node.items():
        if key == "shape" and in_image:
            changed[key] = _new_shape(child, sizes.get("/".join(path), ()))
            continue
        # These hold a feature without naming it: a sequence, and the top of dataset_info.json.
        is_holder = (
            key == "feature" and not all(map(_class_of, node.values()))
        ) or "splits" in node
        is_named = _class_of(child) and not is_holder
        changed[key] = _resized(child, (*path, key) if is_named else path, sizes, in_image)
    return changed


def _new_shape(shape: Any, found: Collection[Any]) -> Any:
    is_proto = isinstance(shape, dict)
    sides = list(field(shape, "dimensions", []) if is_proto else shape or [])
    if len(sides) < 3 or not any(found):
        return shape
    for axis, side in enumerate(next(iter(found)) if len(found) == 1 else (-1, -1)):
        if sides[axis - 3] not in (None, -1, "-1"):
            sides[axis - 3] = str(side) if is_proto else side if side > 0 else None
    return {"dimensions": sides} if is_proto else sides

"""Copying a TFDS directory's metadata, for a copy of its shards in which images were resized."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Optional

from tfbridge.errors import ArgumentError
from tfbridge.storage.location import Location
from tfbridge.tfds.features import FEATURES_FILE, KeyPath
from tfbridge.tfds.info import INFO_FILE, read_info
from tfbridge.tfds.protojson import JsonObject, get_field, open_json

# The new heights and widths of a feature's images, with None for any that kept its size.
NewSizes = Collection[Optional[tuple[int, int]]]

_CLASS_KEYS = ("pythonClassName", "python_class_name", "type")
_IMAGE_CLASSES = (".Image", ".LabeledImage", ".Video")
_HEIGHT_AND_WIDTH_AXES = (-3, -2)
_VARIES = -1


def expand_tfds_directories(names: Sequence[Location]) -> list[Location]:
    """Return the names, with each TFDS directory replaced by the shards of the splits in it."""
    expanded = []
    for name in names:
        shards = _shards_of_present_splits(name)
        expanded += shards or [name]
    return expanded


def _shards_of_present_splits(name: Location) -> list[Location]:
    """Return all the shards of each split that has any there, if `name` is a TFDS directory."""
    if name.is_pattern or not name.is_dir() or not (name / INFO_FILE).is_file():
        return []
    shards = []
    for split in read_info(name).splits.values():
        if any(path.is_file() for path in split.files):
            shards += split.files
    return shards


def find_metadata_files(shards: Sequence[Location]) -> list[Location]:
    """Return the files that describe the shards, if TFDS prepared them."""
    parents = dict.fromkeys(shard.parent for shard in shards)
    tfds_directories = [parent for parent in parents if (parent / INFO_FILE).is_file()]
    if not tfds_directories:
        return []
    directory = tfds_directories[0]
    if len(parents) > 1:
        raise ArgumentError(
            f"{directory} is a TFDS directory, whose metadata is copied too. Optimize it into "
            "a directory of its own."
        )
    files = [path for path, is_directory in directory.entries().items() if not is_directory]
    return sorted(
        path for path in files if path.name.endswith((".json", ".txt")) or path.name == "LICENSE"
    )


def read_with_new_sizes(path: Location, sizes_by_key: Mapping[str, NewSizes]) -> bytes:
    """Return a metadata file's bytes, with new sizes wherever it fixes those of an image."""
    if path.name not in (FEATURES_FILE, INFO_FILE):
        return path.read_bytes()
    with open_json(path) as content:
        updated = _update_shapes(content, (), sizes_by_key, in_image=False)
    if updated == content:
        return path.read_bytes()
    return json.dumps(updated, indent=4).encode()


def _update_shapes(
    node: object, path: KeyPath, sizes_by_key: Mapping[str, NewSizes], in_image: bool
) -> object:
    """Return a part of the JSON, in any of its layouts, with the images' shapes updated.

    `path` has the names of the features above, and `in_image` says whether the nearest is an image.
    """
    if isinstance(node, str) and node.startswith("{") and '"shape"' in node:  # JSON within JSON.
        inner = json.loads(node)
        updated_inner = _update_shapes(inner, path, sizes_by_key, in_image)
        if updated_inner == inner:
            return node
        return json.dumps(updated_inner)
    if not isinstance(node, dict):
        return node

    if class_path := _feature_class(node):
        in_image = class_path.endswith(_IMAGE_CLASSES)
    updated = {}
    for key, child in node.items():
        if key == "shape" and in_image:
            updated[key] = _update_shape(child, sizes_by_key.get("/".join(path), ()))
        elif _is_feature_name(node, key):
            updated[key] = _update_shapes(child, (*path, key), sizes_by_key, in_image)
        else:
            updated[key] = _update_shapes(child, path, sizes_by_key, in_image)
    return updated


def _feature_class(node: object) -> str:
    """Return the dotted name of the class of a feature's JSON, or "" if it is no feature."""
    if isinstance(node, dict):
        for key in _CLASS_KEYS:
            name = node.get(key)
            if isinstance(name, str) and "." in name:
                return name
    return ""


def _is_feature_name(node: JsonObject, key: str) -> bool:
    """Return whether `key` names the feature that it holds, and is not just part of the layout."""
    is_top_of_dataset_info = "splits" in node
    # In a dict of features, one of which is named "feature", every value is a feature.
    is_element_of_sequence = key == "feature" and not all(map(_feature_class, node.values()))
    if is_top_of_dataset_info or is_element_of_sequence:
        return False
    return bool(_feature_class(node[key]))


def _update_shape(shape: JsonObject | list[object] | None, new_sizes: NewSizes) -> object:
    """Return an image's stored shape, with the new height and width where it fixes those."""
    is_proto = isinstance(shape, dict)
    if isinstance(shape, dict):
        dimensions = list(get_field(shape, "dimensions", []))
    else:
        dimensions = list(shape or [])
    resized = [size for size in new_sizes if size]
    if len(dimensions) < 3 or not resized:
        return shape

    new_size = resized[0] if len(new_sizes) == 1 else (_VARIES, _VARIES)
    for axis, side in zip(_HEIGHT_AND_WIDTH_AXES, new_size):
        if dimensions[axis] in (None, _VARIES, str(_VARIES)):
            continue
        if is_proto:
            dimensions[axis] = str(side)
        elif side > 0:
            dimensions[axis] = side
        else:
            dimensions[axis] = None
    if is_proto:
        return {"dimensions": dimensions}
    return dimensions

"""dataset_info.json: a dataset's identity, shards and supervised keys."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from tfbridge.errors import ArgumentError
from tfbridge.storage.location import Location
from tfbridge.tfds.protojson import field, integer, reading, text

INFO_FILE = "dataset_info.json"
_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"

Shape = tuple["int | None", ...]


class Split(NamedTuple):
    """The shards of one split, and the number of examples in each."""

    files: list[Location]
    lengths: list[int]


class Info(NamedTuple):
    """What dataset_info.json says about the dataset in `directory`."""

    directory: Location
    name: str
    config: str | None
    version: str
    splits: dict[str, Split]
    supervised_keys: Any  # A tuple of keys, tuples and dicts; or None.
    is_ordered: bool
    features: Any  # JSON, which few datasets have here.
    declared_shapes: dict[str, Shape]  # What old datasets say about their simple features.


def read_info(directory: Location) -> Info:
    """Read a directory's dataset_info.json. Refuses a dataset that is blocked or not TFRecord."""
    with reading(directory / INFO_FILE) as content:
        name = text(content["name"])
        formats = [field(content, "file_format") or "tfrecord"]
        formats += field(content, "alternative_file_formats", [])
        objection = field(content, "is_blocked")
        splits = field(content, "splits", [])
        declared = field(field(content, "schema", {}), "feature", [])
        info = Info(
            directory,
            name,
            field(content, "config_name") or None,
            text(field(content, "version", directory.name)),
            {text(split["name"]): _split(directory, name, split) for split in splits},
            _supervised_keys(field(content, "supervised_keys", {})),
            field(content, "disable_shuffling") is True,
            field(content, "features"),
            {text(feature["name"]): _declared_shape(feature) for feature in declared},
        )
    if "tfrecord" not in formats:
        raise ArgumentError(
            f"{directory} holds {formats[0]} files, and tfbridge reads TFRecord. Prepare the "
            'dataset in another directory with file_format="tfrecord", or use tfds.data_source.'
        )
    if objection:
        raise ArgumentError(f"{directory} is marked as not to be used: {objection}")
    return info


def _split(directory: Location, dataset: str, split: dict[str, Any]) -> Split:
    listed = field(split, "shard_lengths", [])
    lengths = list(map(integer, listed))
    if not isinstance(listed, list) or min(lengths, default=0) < 0:
        raise ValueError(f"the shard lengths {listed!r}")
    template, files = field(split, "filepath_template") or _DEFAULT_TEMPLATE, []
    count = str(len(lengths)).zfill(5)
    known = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
    for index in (str(number).zfill(len(count)) for number in range(len(lengths))):
        known.update(SHARD_INDEX=index, NUM_SHARDS=count, SHARD_X_OF_Y=f"{index}-of-{count}")
        files.append(directory / re.sub(r"{(\w+)}", lambda m: known.get(m[1], m[0]), template))
    if len(set(files)) < len(files):
        raise ValueError(f"the template {template!r} gives every shard the same name")
    return Split(files, lengths)


def _supervised_keys(keys: dict[str, Any]) -> Any:
    if keys.get("input") and keys.get("output"):
        return text(keys["input"]), text(keys["output"])
    return (_nest(keys) or None) if "tuple" in keys else None


def _nest(node: dict[str, Any]) -> Any:
    if "tuple" in node:
        return tuple(map(_nest, field(node["tuple"], "items", [])))
    if "dict" in node:
        return {name: _nest(item) for name, item in field(node["dict"], "dict", {}).items()}
    return text(field(node, "feature_key"))


def _declared_shape(feature: dict[str, Any]) -> Shape:
    return shape_of(
        [field(dim, "size", 0) for dim in field(field(feature, "shape", {}), "dim", [])]
    )


def shape_of(sizes: Any) -> Shape:
    """Return a shape, with None for unknown sizes, from its JSON.

    That is a list with null or -1 for unknown, or a message that holds one.
    """
    sizes = field(sizes, "dimensions", []) if isinstance(sizes, dict) else sizes
    return tuple(None if size is None or integer(size) < 0 else integer(size) for size in sizes)

"""Reading dataset_info.json, which gives a dataset's name, shards and supervised keys."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from tfbridge.errors import ArgumentError
from tfbridge.storage.location import Location
from tfbridge.tfds.protojson import JsonObject, as_int, as_str, get_field, open_json

INFO_FILE = "dataset_info.json"
DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_MIN_SHARD_DIGITS = 5

Shape = tuple["int | None", ...]  # With None for a size that varies.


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
    features: JsonObject | None  # Few datasets have them in this file.
    declared_shapes: dict[str, Shape]  # What old datasets say about their simple features.


def read_info(directory: Location) -> Info:
    """Read a directory's dataset_info.json. Refuse a dataset that is blocked or not TFRecord."""
    with open_json(directory / INFO_FILE) as content:
        name = as_str(content["name"])
        formats = [get_field(content, "file_format") or "tfrecord"]
        formats += get_field(content, "alternative_file_formats", [])
        blocked_reason = get_field(content, "is_blocked")
        splits = get_field(content, "splits", [])
        schema_features = get_field(get_field(content, "schema", {}), "feature", [])
        info = Info(
            directory=directory,
            name=name,
            config=get_field(content, "config_name") or None,
            version=as_str(get_field(content, "version", directory.name)),
            splits={
                as_str(split["name"]): _parse_split(directory, name, split) for split in splits
            },
            supervised_keys=_parse_supervised_keys(get_field(content, "supervised_keys", {})),
            is_ordered=get_field(content, "disable_shuffling") is True,
            features=get_field(content, "features"),
            declared_shapes={
                as_str(feature["name"]): _parse_schema_shape(feature) for feature in schema_features
            },
        )
    if "tfrecord" not in formats:
        raise ArgumentError(
            f"{directory} holds {formats[0]} files, and tfbridge reads TFRecord. Prepare the "
            'dataset in another directory with file_format="tfrecord", or use tfds.data_source.'
        )
    if blocked_reason:
        raise ArgumentError(f"{directory} is marked as not to be used: {blocked_reason}")
    return info


def _parse_split(directory: Location, dataset_name: str, split: JsonObject) -> Split:
    stored_lengths = get_field(split, "shard_lengths", [])
    lengths = [as_int(length) for length in stored_lengths]
    if not isinstance(stored_lengths, list) or min(lengths, default=0) < 0:
        raise ValueError(f"the shard lengths {stored_lengths!r}")

    template = get_field(split, "filepath_template") or DEFAULT_TEMPLATE
    num_shards = str(len(lengths)).zfill(_MIN_SHARD_DIGITS)
    files = []
    for number in range(len(lengths)):
        shard_index = str(number).zfill(len(num_shards))
        variables = {
            "DATASET": dataset_name,
            "SPLIT": split["name"],
            "FILEFORMAT": "tfrecord",
            "SHARD_INDEX": shard_index,
            "NUM_SHARDS": num_shards,
            "SHARD_X_OF_Y": f"{shard_index}-of-{num_shards}",
        }
        files.append(directory / _fill_template(template, variables))
    if len(set(files)) < len(files):
        raise ValueError(f"the template {template!r} gives every shard the same name")
    return Split(files, lengths)


def _fill_template(template: str, variables: dict[str, str]) -> str:
    """Replace each {NAME} that `variables` has, and leave the others."""
    return re.sub(r"{(\w+)}", lambda match: variables.get(match[1], match[0]), template)


def _parse_supervised_keys(message: JsonObject) -> object:
    if message.get("input") and message.get("output"):
        return as_str(message["input"]), as_str(message["output"])
    if "tuple" in message:
        return _parse_nested_keys(message) or None
    return None


def _parse_nested_keys(message: JsonObject) -> object:
    """Return a feature's key, or a tuple or dict of such results."""
    if "tuple" in message:
        return tuple(map(_parse_nested_keys, get_field(message["tuple"], "items", [])))
    if "dict" in message:
        children = get_field(message["dict"], "dict", {})
        return {name: _parse_nested_keys(child) for name, child in children.items()}
    return as_str(get_field(message, "feature_key"))


def _parse_schema_shape(feature: JsonObject) -> Shape:
    dimensions = get_field(get_field(feature, "shape", {}), "dim", [])
    return parse_shape([get_field(dimension, "size", 0) for dimension in dimensions])


def parse_shape(stored: JsonObject | Iterable[int | str | None]) -> Shape:
    """Return a shape from its JSON: a list with null or -1 for unknown, or a message with one."""
    sizes = get_field(stored, "dimensions", []) if isinstance(stored, dict) else stored
    return tuple(map(_parse_size, sizes))


def _parse_size(size: int | str | None) -> int | None:
    if size is None or as_int(size) < 0:
        return None
    return as_int(size)

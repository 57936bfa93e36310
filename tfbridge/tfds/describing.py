"""Making the content of features.json and dataset_info.json, for a dataset that we write."""

from __future__ import annotations

import json
from collections.abc import Sequence

from tfbridge.tfds.features import TFDS_CLASS_PREFIX, Feature, Item, Repeated
from tfbridge.tfds.info import DEFAULT_TEMPLATE
from tfbridge.tfds.protojson import JsonObject, get_field


def describe_feature(feature: Feature) -> JsonObject:
    """Return the JSON of a tree of dicts, `Dataset`s, tensors, texts and images."""
    if isinstance(feature, dict):
        children = {name: describe_feature(child) for name, child in feature.items()}
        return _node("features_dict.FeaturesDict", "featuresDict", {"features": children})
    if isinstance(feature, Repeated):
        content = {"feature": describe_feature(feature.feature), "length": "-1"}
        return _node("dataset_feature.Dataset", "sequence", content)
    assert isinstance(feature, Item), "nothing that we write is opaque"
    if feature.is_text:
        return _node("text_feature.Text", "text", {})
    shape = {"dimensions": list(map(str, feature.shape))}
    if feature.encoding == "image":
        return _node("image_feature.Image", "image", {"dtype": feature.dtype, "shape": shape})
    dtype = "string" if feature.dtype == "bytes" else feature.dtype
    tensor = {"dtype": dtype, "encoding": feature.encoding, "shape": shape}
    return _node("tensor_feature.Tensor", "tensor", tensor)


def _node(class_name: str, field: str, content: JsonObject) -> JsonObject:
    return {"pythonClassName": TFDS_CLASS_PREFIX + class_name, field: content}


def new_info(name: str, version: str) -> JsonObject:
    """Return the JSON of a dataset that has no splits yet."""
    return {"fileFormat": "tfrecord", "name": name, "splits": [], "version": version}


def with_split(
    info: JsonObject, name: str, shard_lengths: Sequence[int], num_bytes: int
) -> JsonObject:
    """Return a dataset's JSON with this split added, in place of any of the same name."""
    split = {
        "filepathTemplate": DEFAULT_TEMPLATE,
        "name": name,
        "numBytes": str(num_bytes),
        "shardLengths": list(map(str, shard_lengths)),
    }
    splits = {other["name"]: other for other in get_field(info, "splits", [])}
    splits[name] = split
    return {**info, "splits": list(splits.values())}


def to_bytes(content: JsonObject) -> bytes:
    return json.dumps(content, indent=2).encode()

"""Inferring the features of a dataset from TFDS 3.2.1 or earlier, which has no features.json.

A key gets a type only where a file says what it is. The others are given as they are stored.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tfbridge.example.decode import dtype_of
from tfbridge.tfds.features import Feature, Item, Repeated
from tfbridge.tfds.info import Info, parse_shape
from tfbridge.tfds.labels import find_feature_file
from tfbridge.tfds.protojson import open_json


def infer_features(
    info: Info, sample: Mapping[str, list[Any]], is_16_bit_png: Callable[[bytes], bool]
) -> dict[str, Feature]:
    """Return the feature of each stored key, guessed from the metadata and from `sample`.

    `sample` has, for each key, its values in each of some records. `is_16_bit_png` is passed in,
    because the core does not import the image codecs.
    """
    return {
        key: _infer_feature(info, key, per_record, is_16_bit_png)
        for key, per_record in sample.items()
    }


def _infer_feature(
    info: Info, key: str, per_record: list[Any], is_16_bit_png: Callable[[bytes], bool]
) -> Feature:
    dtype = dtype_of(per_record[0])
    declared_shape = info.declared_shapes.get(key)
    has_class_names = (
        dtype == "int64" and find_feature_file(info.directory, (key,), "labels.txt") is not None
    )
    image_file = find_feature_file(info.directory, (key,), "image.json")

    if dtype == "bytes" and image_file is not None:
        with open_json(image_file) as content:
            shape = parse_shape(content["shape"])
        is_16_bit = any(is_16_bit_png(image) for images in per_record for image in images)
        item = Item("uint16" if is_16_bit else "uint8", shape[-3:], "image")
    elif dtype != "bytes" and declared_shape and declared_shape.count(None) <= 1:
        return Item(dtype, declared_shape, is_label=has_class_names)
    else:
        item = Item(dtype, is_label=has_class_names)

    is_supervised = key in (info.supervised_keys or ())
    is_described = (
        item.encoding == "image" or has_class_names or is_supervised or declared_shape is not None
    )
    if is_described and "/" not in key and all(len(values) == 1 for values in per_record):
        return item._replace(is_label=has_class_names or (is_supervised and dtype == "int64"))
    return Repeated("Sequence", None, item)

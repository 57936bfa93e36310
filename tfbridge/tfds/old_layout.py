"""Features of a dataset from TFDS 3.2.1 or earlier, which has no features.json.

A key gets a type only where a file says what it is. The others are given as they are stored.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tfbridge.example.decode import dtype_of
from tfbridge.images.codecs import png
from tfbridge.tfds.features import Item, Repeated
from tfbridge.tfds.info import Info, shape_of
from tfbridge.tfds.labels import label_file
from tfbridge.tfds.protojson import reading


def infer_features(info: Info, sample: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Return the feature of each stored key, guessed from sampled values and the metadata."""
    return {key: _feature(info, key, values) for key, values in sample.items()}


def _feature(info: Info, key: str, values: list[Any]) -> Any:
    dtype, declared = dtype_of(values[0]), info.declared_shapes.get(key)
    # A stored key does not show which of its slashes came from nesting.
    paths = (key,), tuple(key.split("/"))
    has_names = dtype == "int64" and any(label_file(info.directory, p).is_file() for p in paths)
    item = Item(dtype, is_label=has_names)
    described = [label_file(info.directory, path, "image.json") for path in paths]
    image_file = next((path for path in described if path.is_file()), None)
    if dtype == "bytes" and image_file is not None:
        with reading(image_file) as content:
            shape = shape_of(content["shape"])
        is_deep = any(png.is_deep(image) for own in values for image in own)
        item = Item("uint16" if is_deep else "uint8", shape[-3:], "image")
    elif dtype != "bytes" and declared and declared.count(None) <= 1:
        return Item(dtype, declared, is_label=has_names)
    is_supervised = key in (info.supervised_keys or ())
    is_simple = "/" not in key and (item != Item(dtype) or is_supervised or declared is not None)
    if is_simple and all(len(own) == 1 for own in values):
        return item._replace(is_label=has_names or (is_supervised and dtype == "int64"))
    return Repeated("Sequence", None, item)

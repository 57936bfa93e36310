"""Reading features.json, in any of its layouts, as a tree of features.

The tree's inner nodes are dicts and `Repeated`. Its ends are `Item` and `Opaque`.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple, Union

from tfbridge.tfds.info import INFO_FILE, Info, Shape, parse_shape
from tfbridge.tfds.protojson import JsonObject, as_int, as_str, get_field, open_json

FEATURES_FILE = "features.json"
TFDS_CLASS_PREFIX = "tensorflow_datasets.core.features."
STEPS = "steps"  # In RLDS, the feature that lists an episode's steps.
NUMERIC_DTYPES = {
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "bfloat16",
    "float16",
    "float32",
    "float64",
}
_BOX_FORMATS = {
    "XYXY": ("xyxy", False),
    "YXYX": ("yxyx", False),
    "XYWH": ("xywh", False),
    "REL_XYXY": ("xyxy", True),
    "REL_YXYX": ("yxyx", True),
}
_STRING_DTYPES = ("string", "object", "str", "str_", "object_")
# In the protobuf layout, one of these fields describes the feature.
_CONTENT_FIELDS = (
    "features_dict",
    "tensor",
    "class_label",
    "image",
    "text",
    "bounding_box",
    "sequence",
    "audio",
    "video",
    "translation",
)


class Item(NamedTuple):
    """A feature that is one tensor, such as a number, a text, a label or an image.

    `encoding` is "none", "bytes", "zlib" or "image". `is_text` marks a `Text`, of which TFDS does
    not record whether it is optional.
    """

    dtype: str
    shape: Shape = ()
    encoding: str = "none"
    is_optional: bool = False
    is_label: bool = False
    num_classes: int | None = None
    is_text: bool = False
    box_format: tuple[str, bool] | None = None  # A box's order, and whether it has fractions.


class Repeated(NamedTuple):
    """A list of `feature`, with a `length` of None if that varies.

    `kind` is "Sequence", "Dataset" or "Video".
    """

    kind: str
    length: int | None
    feature: Feature


class Opaque(NamedTuple):
    """A feature that tfbridge cannot decode. `what` describes it for error messages."""

    what: str


Feature = Union[Item, Repeated, Opaque, dict[str, "Feature"]]
KeyPath = tuple[str, ...]  # The names that lead from the root of the tree to a feature.


def read_features(info: Info) -> Any:
    """Return a dataset's `Feature` tree, or None if it is from before TFDS stored one."""
    if (info.directory / FEATURES_FILE).is_file():
        with open_json(info.directory / FEATURES_FILE) as content:
            return _parse_feature(content)
    if info.features:
        with open_json(info.directory / INFO_FILE):  # So that errors name this file.
            return _parse_feature(info.features)
    return None


def items_of(feature: Feature, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Item | Opaque]]:
    """Yield each `Item` and `Opaque` in a tree of features, after its path."""
    if isinstance(feature, dict):
        for name, child in feature.items():
            yield from items_of(child, (*path, name))
    elif isinstance(feature, Repeated):
        yield from items_of(feature.feature, path)
    else:
        yield path, feature


def items_by_key(feature: Feature) -> dict[str, Item | Opaque]:
    """Return each `Item` and `Opaque` in a tree of features, by its path joined with slashes."""
    return {"/".join(path): item for path, item in items_of(feature)}


def enclosing_lists(feature: Feature) -> dict[KeyPath, tuple[str, ...]]:
    """Return the kinds of the `Repeated` around each `Item` and `Opaque`, by its path."""
    if isinstance(feature, Repeated):
        inner = enclosing_lists(feature.feature)
        return {path: (feature.kind, *kinds) for path, kinds in inner.items()}
    if not isinstance(feature, dict):
        return {(): ()}
    return {
        (name, *path): kinds
        for name, child in feature.items()
        for path, kinds in enclosing_lists(child).items()
    }


def _parse_feature(node: JsonObject) -> Feature:
    """Return the tree of one feature's JSON. Layouts mix, so each node is recognised by itself."""
    if "type" in node:
        class_path = node["type"]
        content = node["content"]
        is_proto = bool(node.get("proto_cls"))
    elif (wrapper := get_field(node, "json_feature")) is not None:
        class_path = get_field(node, "python_class_name")
        content = wrapper["json"]
        is_proto = False
    else:
        class_path = get_field(node, "python_class_name")
        content = _proto_content(node)
        is_proto = True
    # A subclass may store its data in any way, even where its metadata looks like its parent's.
    if not as_str(class_path).startswith(TFDS_CLASS_PREFIX):
        return Opaque(f"of the custom class {class_path}")
    if isinstance(content, str):
        content = json.loads(content)
    _, _, class_name = class_path.rpartition(".")
    return _parse_content(class_name, content, is_proto)


def _proto_content(node: JsonObject) -> object:
    for name in _CONTENT_FIELDS:
        if (content := get_field(node, name)) is not None:
            return content
    return {}


def _parse_content(class_name: str, content: JsonObject, is_proto: bool) -> Feature:
    """Return the tree of a feature that has one of TFDS's own classes."""
    if class_name == "FeaturesDict":
        children = get_field(content, "features", {}) if is_proto else content
        return {name: _parse_feature(child) for name, child in children.items()}
    if class_name in ("Sequence", "Dataset"):
        default_length = 0 if is_proto else None  # Protobuf leaves out a field that is 0.
        (length,) = parse_shape([get_field(content, "length", default_length)])
        return Repeated(class_name, length, _parse_feature(content["feature"]))
    if "use_encoder" in content:
        return Opaque("text that an encoder of TFDS turned into numbers")
    if class_name == "Text":
        return Item("bytes", is_text=True)
    if class_name == "Translation":
        return {as_str(language): Item("bytes") for language in content["languages"]}
    if class_name == "TranslationVariableLanguages":
        return Repeated("Sequence", None, dict.fromkeys(("language", "translation"), Item("bytes")))
    if class_name == "ClassLabel":
        return Item("int64", is_label=True, num_classes=_parse_num_classes(content))
    if class_name == "BBoxFeature":
        format_name = as_str(get_field(content, "bbox_format") or "REL_YXYX")
        return Item("float32", (4,), box_format=_BOX_FORMATS.get(format_name))
    if class_name == "Audio" and get_field(content, "lazy_decode"):
        return Opaque("an audio file")
    if class_name in ("Tensor", "Scalar", "Audio"):
        return _parse_tensor(content)
    if class_name in ("Image", "LabeledImage", "Video"):
        return _parse_image_or_video(class_name, content)
    return Opaque(f"of the class {class_name}, which tfbridge does not know")


def _parse_tensor(content: JsonObject) -> Item | Opaque:
    dtype = _parse_dtype(content["dtype"])
    encoding = (get_field(content, "encoding") or "none").lower()
    if dtype == "bytes":
        is_supported = encoding == "none"
    else:
        is_supported = dtype in NUMERIC_DTYPES and encoding in ("none", "bytes", "zlib")
    if not is_supported:
        return Opaque(f"a tensor of {dtype} in the encoding {encoding!r}")
    shape = parse_shape(get_field(content, "shape", []))
    return Item(dtype, shape, encoding, is_optional=get_field(content, "optional") is True)


def _parse_image_or_video(class_name: str, content: JsonObject) -> Feature:
    default_shape: Shape = (None, None, 3)
    if class_name == "Video":
        default_shape = (None, *default_shape)
    shape = parse_shape(get_field(content, "shape", [])) or default_shape
    dtype = _parse_dtype(get_field(content, "dtype", "uint8"))

    channels = shape[-1]
    if dtype == "float32":
        is_supported = channels == 1
    else:
        is_supported = dtype in ("uint8", "uint16") and channels in (None, 1, 3, 4)
    if not is_supported or len(shape) != len(default_shape):
        return Opaque(f"{class_name} of {dtype} with the shape {shape}")

    num_classes = _parse_num_classes(get_field(content, "label", {}))
    image = Item(dtype, shape[-3:], "image", num_classes=num_classes)
    if class_name == "Video":
        return Repeated(class_name, shape[0], image)
    return image


def _parse_num_classes(content: JsonObject) -> int | None:
    return as_int(get_field(content, "num_classes", 0)) or None


def _parse_dtype(stored: object) -> str:
    name = as_str(stored)
    return "bytes" if name in _STRING_DTYPES else name

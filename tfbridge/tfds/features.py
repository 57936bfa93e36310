"""features.json, in any of its layouts, as a tree of dicts, `Repeated`, `Item` and `Opaque`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfbridge.tfds.info import INFO_FILE, Info, Shape, shape_of
from tfbridge.tfds.protojson import field, integer, reading, text

FEATURES_FILE = "features.json"
_TFDS_MODULES = "tensorflow_datasets.core.features."
_NUMBERS = {
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "bfloat16", "float16", "float32", "float64"),
}
_CONTENT_KEYS = (
    *("features_dict", "tensor", "class_label", "image", "text", "bounding_box", "sequence"),
    *("audio", "video", "translation"),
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


class Repeated(NamedTuple):
    """A list of `feature`, with a `length` of None if that varies.

    `kind` is "Sequence", "Dataset" or "Video".
    """

    kind: str
    length: int | None
    feature: Any


class Opaque(NamedTuple):
    """A feature that tfbridge cannot decode. `what` describes it for error messages."""

    what: str


def read_features(info: Info) -> Any:
    """Return a dataset's tree of features, or None if it is from before TFDS stored them."""
    if (info.directory / FEATURES_FILE).is_file():
        with reading(info.directory / FEATURES_FILE) as content:
            return _node(content)
    if info.features:
        with reading(info.directory / INFO_FILE):
            return _node(info.features)
    return None


def items_of(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and the node of each `Item` and `Opaque` in a tree of features."""
    if isinstance(node, dict):
        for name, child in node.items():
            yield from items_of(child, (*path, name))
    elif isinstance(node, Repeated):
        yield from items_of(node.feature, path)
    else:
        yield path, node


def _node(node: dict[str, Any]) -> Any:
    """Return the tree of one feature's JSON. Layouts mix, so each node is recognised by itself."""
    if "type" in node:
        class_path, content, is_proto = node["type"], node["content"], bool(node.get("proto_cls"))
    elif (wrapped := field(node, "json_feature")) is not None:
        class_path, content, is_proto = field(node, "python_class_name"), wrapped["json"], False
    else:
        contents = (field(node, key) for key in _CONTENT_KEYS)
        class_path, is_proto = field(node, "python_class_name"), True
        content = next((content for content in contents if content is not None), {})
    # A subclass may store its data in any way, even where its metadata looks like its parent's.
    if not text(class_path).startswith(_TFDS_MODULES):
        return Opaque(f"of the custom class {class_path}")
    content = json.loads(content) if isinstance(content, str) else content
    return _of_class(class_path.rpartition(".")[2], content, is_proto)


def _of_class(kind: str, content: dict[str, Any], is_proto: bool) -> Any:
    if kind == "FeaturesDict":
        children = field(content, "features", {}) if is_proto else content
        return {name: _node(child) for name, child in children.items()}
    if kind in ("Sequence", "Dataset"):
        (length,) = shape_of([field(content, "length", 0 if is_proto else None)])
        return Repeated(kind, length, _node(content["feature"]))
    if "use_encoder" in content:
        return Opaque("text that an encoder of TFDS turned into numbers")
    if kind == "Text":
        return Item("bytes", is_text=True)
    if kind == "Translation":
        return {text(language): Item("bytes") for language in content["languages"]}
    if kind == "TranslationVariableLanguages":
        return Repeated("Sequence", None, dict.fromkeys(("language", "translation"), Item("bytes")))
    if kind == "ClassLabel":
        return Item("int64", is_label=True, num_classes=_num_classes(content))
    if kind == "BBoxFeature":
        return Item("float32", (4,))
    if kind == "Audio" and field(content, "lazy_decode"):
        return Opaque("an audio file")
    if kind in ("Tensor", "Scalar", "Audio"):
        return _tensor(content)
    if kind in ("Image", "LabeledImage", "Video"):
        return _images(kind, content)
    return Opaque(f"of the class {kind}, which tfbridge does not know")


def _tensor(content: dict[str, Any]) -> Any:
    dtype, encoding = _dtype(content["dtype"]), (field(content, "encoding") or "none").lower()
    is_known = dtype in _NUMBERS or (dtype, encoding) == ("bytes", "none")
    if not is_known or encoding not in ("none", "bytes", "zlib"):
        return Opaque(f"a tensor of {dtype} in the encoding {encoding!r}")
    shape = shape_of(field(content, "shape", []))
    return Item(dtype, shape, encoding, field(content, "optional") is True)


def _images(kind: str, content: dict[str, Any]) -> Any:
    shape, dtype = shape_of(field(content, "shape", [])), _dtype(field(content, "dtype", "uint8"))
    shape = shape or (None,) * (kind == "Video") + (None, None, 3)
    channels = (1,) if dtype == "float32" else (None, 1, 3, 4)
    is_known = dtype in ("uint8", "uint16", "float32") and shape[-1] in channels
    if not is_known or len(shape) != 3 + (kind == "Video"):
        return Opaque(f"{kind} of {dtype} with the shape {shape}")
    classes = _num_classes(field(content, "label", {}))
    image = Item(dtype, shape[-3:], "image", num_classes=classes)
    return Repeated(kind, shape[0], image) if kind == "Video" else image


def _num_classes(content: dict[str, Any]) -> int | None:
    return integer(field(content, "num_classes", 0)) or None


def _dtype(name: Any) -> str:
    return "bytes" if text(name) in ("string", "object", "str", "str_", "object_") else str(name)

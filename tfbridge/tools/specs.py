"""Choosing the spec that reads a feature, from what its values were seen to be.

`convert` and `inspect` both choose here, so that they advise the same for the same records.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, Union

import simplejpeg
from PIL import Image

from tfbridge.errors import FeatureError
from tfbridge.example import tensor_proto
from tfbridge.example.encoded import ARRAY_DTYPES, ENCODED, EncodedImage, SerializedTensor
from tfbridge.example.specs import FeatureList, FixedLen, VarLen
from tfbridge.example.wire import Buffer
from tfbridge.tools.sampling import image_format


class Tensor(NamedTuple):
    """What a serialized tensor holds."""

    dtype: str
    shape: tuple[int, ...]


# What a bytes value is: a `Tensor`, one of `IMAGE_KINDS`, or `PLAIN`.
Encoding = Union[Tensor, str]
IMAGE_KINDS = frozenset({"grey", "palette", "transparent palette", "colour", "alpha", "deep"})
PLAIN = "plain"

_PNG_DEPTH, _PNG_COLOUR = 24, 25  # Their places in the file.
_PNG_KINDS = {0: "grey", 2: "colour", 3: "palette", 4: "alpha", 6: "alpha"}
_PNG_FIRST_CHUNK, _PNG_CHUNK_OVERHEAD = 8, 12


def encoding_of(value: Buffer) -> Encoding:
    """Return what a bytes value is, by its header."""
    head = bytes(value[:12])
    if name := image_format(head):
        try:
            return _image_kind(name, value)
        except (OSError, ValueError, LookupError, SyntaxError, Image.DecompressionBombError):
            return "colour" if name == "JPEG" else PLAIN  # Text too can start with "GIF8".
    if head[:1] + head[2:3] == b"\x08\x12":  # A dtype, and then a shape.
        with contextlib.suppress(FeatureError):
            if (tensor := tensor_proto.read_tensor(memoryview(value))).dtype in ARRAY_DTYPES:
                return Tensor(tensor.dtype, tensor.shape)
    return PLAIN


def encodings_of(values: Iterable[Buffer]) -> frozenset[Encoding]:
    """Return the encodings of some values, as far as they matter for choosing a spec."""
    found = set()
    for value in values:
        if (encoding := encoding_of(value)) == PLAIN:
            return frozenset({PLAIN})
        found.add(encoding)
    return frozenset(found)


def feature_spec(dtype: str, shape: tuple[int, ...] | None, encodings: Collection[Encoding]) -> Any:
    """Return the spec of a feature. `shape` is None if it varies, or if some records lack it."""
    if shape is None:
        return VarLen(dtype)
    return (encoded_spec(encodings) if shape == () else None) or FixedLen(shape, dtype)


def encoded_spec(encodings: Collection[Encoding]) -> EncodedImage | SerializedTensor | None:
    """Return the spec that decodes all values of these encodings and loses nothing, if any does."""
    if not encodings:
        return None
    if IMAGE_KINDS.issuperset(encodings):
        return _image_spec(set(encodings))
    tensors = [encoding for encoding in encodings if isinstance(encoding, Tensor)]
    if len(tensors) < len(encodings) or len({(t.dtype, len(t.shape)) for t in tensors}) > 1:
        return None
    axes = zip(*(tensor.shape for tensor in tensors))
    shape = [size_range(min(sizes), max(sizes)) for sizes in axes]
    return SerializedTensor(shape, tensors[0].dtype)


def size_range(least: int, most: int) -> int:
    """Return the size in a spec's shape for an axis that has sizes in this range."""
    return least if 0 < least == most else -1


def spec_line(key: str, spec: Any, remark: str = "") -> str:
    """Return a key and its spec as a line of source code in a dict."""
    if spec == EncodedImage(0, like="pillow"):
        remark = "A palette's indexes. For its colours, use EncodedImage()."
    return f"    {key_source(key)}: {_source(spec)}," + (f"  # {remark}" if remark else "")


def key_source(key: str) -> str:
    """Return a key as a string literal."""
    # Python reads JSON's escapes too, except for its surrogate pairs.
    return json.dumps(key) if key.isascii() else ascii(key)


def _image_kind(name: str, data: Buffer) -> str:
    if name == "JPEG":
        return "grey" if simplejpeg.decode_jpeg_header(data)[2] == "Gray" else "colour"
    if name == "PNG":  # Pillow takes many times longer, and calls 16 bits of colour 8.
        kind = "deep" if data[_PNG_DEPTH] == 16 else _PNG_KINDS[data[_PNG_COLOUR]]
        if kind == "deep" or not _has_transparent_colour(data):
            return kind
        return "transparent palette" if kind == "palette" else "alpha"
    image = Image.open(io.BytesIO(data), formats=[name.upper()])
    if name == "GIF":  # Its palette is only a way to store colours.
        return "colour"
    return {"1": "grey", "L": "grey", "P": "palette", "RGBA": "alpha"}.get(image.mode, "colour")


def _has_transparent_colour(png: Buffer) -> bool:
    start = _PNG_FIRST_CHUNK
    while (name := bytes(png[start + 4 : start + 8])) not in (b"tRNS", b"IDAT", b""):
        start += int.from_bytes(png[start : start + 4], "big") + _PNG_CHUNK_OVERHEAD
    return name == b"tRNS"


def _image_spec(kinds: set[Encoding]) -> EncodedImage:
    if "deep" in kinds:
        return EncodedImage(0, "uint16", like="pillow")
    if kinds == {"grey"}:
        return EncodedImage(1)
    if kinds.isdisjoint({"colour", "alpha"}):  # As masks are: the indexes, not the colours.
        return EncodedImage(0, like="pillow")
    return EncodedImage(3 if kinds.isdisjoint({"alpha", "transparent palette"}) else 4)


def _source(value: Any) -> str:
    """Return the shortest source code for a spec, or for one of its arguments."""
    if isinstance(value, str):
        return f'"{value}"'
    if isinstance(value, float) and math.isnan(value):
        return 'float("nan")'
    if not isinstance(value, (*ENCODED, FixedLen, VarLen, FeatureList)):
        return repr(value)
    arguments = []
    is_positional = True
    for field in dataclasses.fields(value):
        argument = getattr(value, field.name)
        if argument is None or argument is False or argument == field.default:
            is_positional = False
        elif field.name == "default":
            fill = _source(argument[0])  # The defaults that are advised repeat one value.
            default = fill if len(argument) == 1 else f"[{fill}] * {len(argument)}"
            arguments.append(f"default={default}")
        elif is_positional and field.name not in ("like", "allow_missing"):
            arguments.append(_source(argument))
        else:
            arguments.append(f"{field.name}={_source(argument)}")
    return f"{type(value).__name__}({', '.join(arguments)})"

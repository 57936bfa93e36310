"""Choosing the spec that reads a feature, from what its values were seen to be, and printing it.

`convert` and `inspect` both choose here, so that they advise the same for the same records. The
*encoding* of a bytes value is what it holds: a serialized tensor, a kind of image, or plain bytes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import json
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Union

import simplejpeg
from PIL import Image

from tfbridge.errors import FeatureError
from tfbridge.example import tensor_proto
from tfbridge.example.encoded import (
    ARRAY_DTYPES,
    ENCODED_SPECS,
    Encoded,
    EncodedImage,
    SerializedTensor,
)
from tfbridge.example.specs import FeatureList, FixedLen, Spec, VarLen
from tfbridge.example.wire import Buffer
from tfbridge.images.codecs.formats import image_format


class Tensor(NamedTuple):
    """The dtype and the shape of a serialized tensor."""

    dtype: str
    shape: tuple[int, ...]


# A `Tensor`, one of `IMAGE_KINDS`, or `PLAIN`.
Encoding = Union[Tensor, str]
# A "deep" image has 16 bits in each channel.
IMAGE_KINDS = frozenset({"grey", "palette", "transparent palette", "colour", "alpha", "deep"})
PLAIN = "plain"

_HEADER_BYTES = 12  # Enough for the magic number of any image format.
# A TensorProto starts with the tag of its dtype, a byte for the dtype, and the tag of its shape.
_DTYPE_TAG = b"\x08"
_SHAPE_TAG = b"\x12"

_PNG_BIT_DEPTH_OFFSET = 24
_PNG_COLOUR_TYPE_OFFSET = 25
_PNG_FIRST_CHUNK_OFFSET = 8
_PNG_CHUNK_OVERHEAD = 12  # Four bytes each for its length, its name and its CRC.
_KIND_OF_PNG_COLOUR_TYPE = {0: "grey", 2: "colour", 3: "palette", 4: "alpha", 6: "alpha"}
_KIND_OF_PILLOW_MODE = {"1": "grey", "L": "grey", "P": "palette", "RGBA": "alpha"}

_ALWAYS_NAMED_FIELDS = "like", "allow_missing"  # In the source code of a spec.


def encoding_of(value: Buffer) -> Encoding:
    """Return the encoding of a bytes value, by its header."""
    head = bytes(value[:_HEADER_BYTES])
    if file_format := image_format(head):
        try:
            return _detect_image_kind(file_format, value)
        except (OSError, ValueError, LookupError, SyntaxError, Image.DecompressionBombError):
            if file_format == "JPEG":
                return "colour"
            return PLAIN  # Text too can start with "GIF8".
    if head[:1] == _DTYPE_TAG and head[2:3] == _SHAPE_TAG:
        with contextlib.suppress(FeatureError):
            tensor = tensor_proto.read_tensor(memoryview(value))
            if tensor.dtype in ARRAY_DTYPES:
                return Tensor(tensor.dtype, tensor.shape)
    return PLAIN


def encodings_of(values: Iterable[Buffer]) -> frozenset[Encoding]:
    """Return the encodings of some values. One plain value decides the spec, so it stops there."""
    encodings = set()
    for value in values:
        encoding = encoding_of(value)
        if encoding == PLAIN:
            return frozenset({PLAIN})
        encodings.add(encoding)
    return frozenset(encodings)


def feature_spec(
    dtype: str, shape: tuple[int, ...] | None, encodings: Collection[Encoding]
) -> Spec | Encoded:
    """Return the spec of a feature. `shape` is None if it varies, or if some records lack it."""
    if shape is None:
        return VarLen(dtype)
    if shape == ():
        spec = encoded_spec(encodings)
        if spec is not None:
            return spec
    return FixedLen(shape, dtype)


def encoded_spec(encodings: Collection[Encoding]) -> EncodedImage | SerializedTensor | None:
    """Return the spec that decodes all values of these encodings and loses nothing, if any does."""
    if not encodings:
        return None
    if IMAGE_KINDS.issuperset(encodings):
        return _choose_image_spec(set(encodings))
    tensors = [encoding for encoding in encodings if isinstance(encoding, Tensor)]
    if len(tensors) < len(encodings):
        return None
    dtypes_and_ranks = {(tensor.dtype, len(tensor.shape)) for tensor in tensors}
    if len(dtypes_and_ranks) > 1:
        return None
    shapes = [tensor.shape for tensor in tensors]
    shape = [axis_size(min(sizes), max(sizes)) for sizes in zip(*shapes)]
    return SerializedTensor(shape, tensors[0].dtype)


def axis_size(smallest: int, largest: int) -> int:
    """Return an axis's entry in a spec's shape: its size, or -1 if that varies or is 0."""
    if smallest == largest and smallest > 0:
        return smallest
    return -1


def spec_line(key: str, spec: Spec | Encoded | FeatureList, remark: str = "") -> str:
    """Return a key and its spec as a line of source code in a dict, with `remark` as a comment."""
    if spec == EncodedImage(0, like="pillow"):
        remark = "A palette's indexes. For its colours, use EncodedImage()."
    line = f"    {key_source(key)}: {_to_source(spec)},"
    if remark:
        line += f"  # {remark}"
    return line


def key_source(key: str) -> str:
    """Return a key as a string literal."""
    # JSON gives double quotes. Python reads its escapes too, except for its surrogate pairs.
    if key.isascii():
        return json.dumps(key)
    return ascii(key)


def _detect_image_kind(file_format: str, data: Buffer) -> str:
    """Return which of `IMAGE_KINDS` an image file is."""
    if file_format == "JPEG":
        _height, _width, colour_space, _subsampling = simplejpeg.decode_jpeg_header(data)
        return "grey" if colour_space == "Gray" else "colour"
    if file_format == "PNG":  # Pillow takes many times longer, and reports 16-bit colour as 8-bit.
        return _detect_png_kind(data)
    image = Image.open(io.BytesIO(data), formats=[file_format.upper()])
    if file_format == "GIF":  # Its palette is only a way to store colours.
        return "colour"
    return _KIND_OF_PILLOW_MODE.get(image.mode, "colour")


def _detect_png_kind(png: Buffer) -> str:
    if png[_PNG_BIT_DEPTH_OFFSET] == 16:
        return "deep"
    kind = _KIND_OF_PNG_COLOUR_TYPE[png[_PNG_COLOUR_TYPE_OFFSET]]
    if not _has_transparent_colour(png):
        return kind
    if kind == "palette":
        return "transparent palette"
    return "alpha"


def _has_transparent_colour(png: Buffer) -> bool:
    """Return whether a PNG has a tRNS chunk, which comes before the pixels in IDAT."""
    start = _PNG_FIRST_CHUNK_OFFSET
    while True:
        chunk_name = bytes(png[start + 4 : start + 8])
        if chunk_name in (b"tRNS", b"IDAT", b""):
            return chunk_name == b"tRNS"
        chunk_length = int.from_bytes(png[start : start + 4], "big")
        start += chunk_length + _PNG_CHUNK_OVERHEAD


def _choose_image_spec(kinds: set[Encoding]) -> EncodedImage:
    if "deep" in kinds:
        return EncodedImage(0, "uint16", like="pillow")
    if kinds == {"grey"}:
        return EncodedImage(1)
    # Segmentation masks have palettes, and their meaning is in the indexes, not the colours.
    if kinds.isdisjoint({"colour", "alpha"}):
        return EncodedImage(0, like="pillow")
    if kinds.isdisjoint({"alpha", "transparent palette"}):
        return EncodedImage(3)
    return EncodedImage(4)


def _to_source(value: object) -> str:
    """Return the shortest source code for a spec, or for one of its arguments."""
    if isinstance(value, str):
        return f'"{value}"'
    if isinstance(value, float) and math.isnan(value):
        return 'float("nan")'
    if not isinstance(value, (*ENCODED_SPECS, FixedLen, VarLen, FeatureList)):
        return repr(value)
    arguments = []
    is_positional = True  # Until an argument is left out.
    for field in dataclasses.fields(value):
        argument = getattr(value, field.name)
        if argument is None or argument is False or argument == field.default:
            is_positional = False
        elif field.name == "default":
            arguments.append(f"default={_default_to_source(argument)}")
        elif is_positional and field.name not in _ALWAYS_NAMED_FIELDS:
            arguments.append(_to_source(argument))
        else:
            arguments.append(f"{field.name}={_to_source(argument)}")
    return f"{type(value).__name__}({', '.join(arguments)})"


def _default_to_source(default: Sequence[object]) -> str:
    fill = _to_source(default[0])  # The defaults that are advised repeat one value.
    if len(default) == 1:
        return fill
    return f"[{fill}] * {len(default)}"

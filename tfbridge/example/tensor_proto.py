"""Reading TensorFlow's TensorProto, which `tf.io.serialize_tensor` writes.

A tensor's values are either its *content*, which is their raw bytes, or are *listed* one by one in
a field that depends on the dtype.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Array, Bytes, storage_dtype
from tfbridge.errors import CorruptRecordError, FeatureError
from tfbridge.example import wire
from tfbridge.example.decode import read_integers
from tfbridge.example.wire import Buffer, Span

# Field numbers: of the tensor, of its shape, and of a dimension of that.
_DTYPE_FIELD = 1
_SHAPE_FIELD = 2
_CONTENT_FIELD = 4
_DIMENSION_FIELD = 2
_SIZE_FIELD = 1

_INVALID_CODE = 0
_MAX_RANK = 32  # NumPy's own.
_TOO_MANY_ITEMS = 2**56


class _Type(NamedTuple):
    """TensorFlow's code for a dtype, and the field that lists its values."""

    code: int
    field: int
    is_varint: bool = True


_TYPES = {
    "float32": _Type(1, 5, is_varint=False),
    "float64": _Type(2, 6, is_varint=False),
    "int32": _Type(3, 7),
    "uint8": _Type(4, 7),
    "int16": _Type(5, 7),
    "int8": _Type(6, 7),
    "string": _Type(7, 8, is_varint=False),
    "complex64": _Type(8, 9, is_varint=False),
    "int64": _Type(9, 10),
    "bool": _Type(10, 11),
    "bfloat16": _Type(14, 13),
    "uint16": _Type(17, 7),
    "complex128": _Type(18, 12, is_varint=False),
    "float16": _Type(19, 13),
    "uint32": _Type(22, 16),
    "uint64": _Type(23, 17),
    "float8_e5m2": _Type(24, 18, is_varint=False),
    "float8_e4m3fn": _Type(25, 18, is_varint=False),
    "float8_e4m3fnuz": _Type(26, 18, is_varint=False),
    "float8_e5m2fnuz": _Type(28, 18, is_varint=False),
}
_DTYPE_OF_CODE = {tensor_type.code: dtype for dtype, tensor_type in _TYPES.items()}


class Tensor(NamedTuple):
    """A serialized tensor's type, and the spans of the fields that may hold its values."""

    dtype: str
    shape: tuple[int, ...]
    content: Span
    listed: list[tuple[int, Span]]  # Every other field, with its number.


def item_bytes(dtype: str) -> int:
    return np.dtype(storage_dtype(dtype)).itemsize


def read_tensor(data: Buffer) -> Tensor:
    """Find the parts of a serialized tensor. Raise `FeatureError` for any other bytes."""
    try:
        return _read_fields(data)
    except CorruptRecordError:
        raise FeatureError(
            f"expected a serialized tensor, found {len(data)} bytes starting {bytes(data[:12])!r}. "
            "For bytes from ndarray.tobytes(), use RawArray."
        ) from None


def read_values(data: Buffer, tensor: Tensor) -> Bytes:
    """Return a numeric tensor's values as little-endian bytes, by `tf.io.parse_tensor`'s rules."""
    start, end = tensor.content
    num_items = math.prod(tensor.shape)
    item_size = item_bytes(tensor.dtype)
    if start < end:
        content = np.frombuffer(data[start:end], np.uint8)
        if len(content) != num_items * item_size:
            raise _wrong_size(tensor, num_items * item_size, len(content))
        return content

    if num_items > limits.current["feature_values"]:
        raise limits.exceeded_error("feature_values", f"a tensor of the shape {tensor.shape}")
    listed = _read_listed_values(data, tensor)
    if len(listed) % item_size:
        raise _wrong_size(tensor, num_items * item_size, len(listed))
    # A list that is short goes on with its last value, or with zeros if it is empty.
    items = listed.reshape(-1, item_size)[:num_items]
    filled = np.zeros((num_items, item_size), np.uint8)
    if len(items):
        filled[: len(items)] = items
        filled[len(items) :] = items[-1]
    return filled.ravel()


def usual_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """Return what TensorFlow writes before a tensor's content.

    It is b"" for an empty tensor of a dtype that TensorFlow lacks.
    """
    code = _TYPES[dtype].code if dtype in _TYPES else _INVALID_CODE
    header = wire.tag_for(_DTYPE_FIELD, wire.VARINT) + wire.varint(code)
    header += wire.delimited(_SHAPE_FIELD, b"".join(map(_encode_dimension, shape)))
    num_bytes = math.prod(shape) * item_bytes(dtype)
    if num_bytes:
        return header + wire.tag_for(_CONTENT_FIELD, wire.DELIMITED) + wire.varint(num_bytes)
    if code == _INVALID_CODE:
        return b""
    return header


def _encode_dimension(size: int) -> bytes:
    content = b""  # Protobuf leaves out a field that is 0.
    if size:
        content = wire.tag_for(_SIZE_FIELD, wire.VARINT) + wire.varint(size)
    return wire.delimited(_DIMENSION_FIELD, content)


def _wrong_size(tensor: Tensor, expected: int, found: int) -> FeatureError:
    return FeatureError(
        f"expected {expected} bytes in a serialized {tensor.dtype} tensor of the shape "
        f"{tensor.shape}, found {found}. Write the record again."
    )


def _read_fields(data: Buffer) -> Tensor:
    code = _INVALID_CODE
    shape: list[int] = []
    content = (0, 0)
    listed = []
    for number, wire_type, span in wire.fields(data, (0, len(data))):
        if number == _DTYPE_FIELD and wire_type == wire.VARINT:
            code, _ = wire.read_varint(data, *span)
        elif number == _SHAPE_FIELD and wire_type == wire.DELIMITED:
            shape += _read_shape(data, span)
        elif number == _CONTENT_FIELD and wire_type == wire.DELIMITED:
            content = span
        else:
            listed.append((number, span))
    if code == _INVALID_CODE or len(shape) > _MAX_RANK:
        raise wire.malformed("no tensor")
    if math.prod(filter(None, shape)) >= _TOO_MANY_ITEMS:  # Even where another size is 0.
        raise wire.malformed("no tensor")
    dtype = _DTYPE_OF_CODE.get(code, f"TensorFlow's type {code}")
    return Tensor(dtype, tuple(shape), content, listed)


def _read_shape(data: Buffer, shape: Span) -> list[int]:
    sizes = []
    for number, wire_type, dimension in wire.fields(data, shape):
        if number != _DIMENSION_FIELD or wire_type != wire.DELIMITED:
            raise wire.malformed("no shape")
        spans = [span for field, _, span in wire.fields(data, dimension) if field == _SIZE_FIELD]
        size = 0
        if spans:
            size, _ = wire.read_varint(data, *spans[-1])
        sizes.append(size)
    return sizes


def _read_listed_values(data: Buffer, tensor: Tensor) -> Bytes:
    tensor_type = _TYPES[tensor.dtype]
    spans = [span for number, span in tensor.listed if number == tensor_type.field]
    if not tensor_type.is_varint:
        return np.frombuffer(b"".join(data[start:end] for start, end in spans), np.uint8)
    try:
        numbers: Array = read_integers(data, spans)
    except CorruptRecordError:
        raise FeatureError(
            "expected a serialized tensor, found a list of values that does not end. Write the "
            "record again."
        ) from None
    if tensor.dtype == "bool":
        numbers = numbers != 0
    return numbers.astype(f"<u{item_bytes(tensor.dtype)}").view(np.uint8)

"""TensorFlow's TensorProto, which `tf.io.serialize_tensor` writes."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Array, Bytes, storage_dtype
from tfbridge.errors import CorruptRecordError, FeatureError
from tfbridge.example import wire
from tfbridge.example.decode import integers_in
from tfbridge.example.wire import Buffer, Span

_DTYPE, _SHAPE, _CONTENT = 1, 2, 4
_DIMENSION, _SIZE = 2, 1
_MAX_RANK = 32  # NumPy's own.


class _Type(NamedTuple):
    """A dtype's number, and the field that lists its values where there is no content."""

    code: int
    field: int
    is_varint: bool = True


_TYPES = {
    "float32": _Type(1, 5, False),
    "float64": _Type(2, 6, False),
    "int32": _Type(3, 7),
    "uint8": _Type(4, 7),
    "int16": _Type(5, 7),
    "int8": _Type(6, 7),
    "string": _Type(7, 8, False),
    "complex64": _Type(8, 9, False),
    "int64": _Type(9, 10),
    "bool": _Type(10, 11),
    "bfloat16": _Type(14, 13),
    "uint16": _Type(17, 7),
    "complex128": _Type(18, 12, False),
    "float16": _Type(19, 13),
    "uint32": _Type(22, 16),
    "uint64": _Type(23, 17),
    "float8_e5m2": _Type(24, 18, False),
    "float8_e4m3fn": _Type(25, 18, False),
    "float8_e4m3fnuz": _Type(26, 18, False),
    "float8_e5m2fnuz": _Type(28, 18, False),
}
_NAMES = {own.code: name for name, own in _TYPES.items()}


class Tensor(NamedTuple):
    """A serialized tensor's type, and the spans of the fields that may hold its values."""

    dtype: str
    shape: tuple[int, ...]
    content: Span
    listed: list[tuple[int, Span]]


def item_bytes(dtype: str) -> int:
    return np.dtype(storage_dtype(dtype)).itemsize


def read_tensor(data: Buffer) -> Tensor:
    """The parts of a serialized tensor. Raises `FeatureError` for any other bytes."""
    try:
        return _parts(data)
    except CorruptRecordError:
        raise FeatureError(
            f"expected a serialized tensor, found {len(data)} bytes starting {bytes(data[:12])!r}. "
            "For bytes from ndarray.tobytes(), use RawArray."
        ) from None


def bytes_of(data: Buffer, tensor: Tensor) -> Bytes:
    """A numeric tensor's values as little-endian bytes, by the rules of `tf.io.parse_tensor`."""
    (start, end), count, size = tensor.content, math.prod(tensor.shape), item_bytes(tensor.dtype)
    if count > limits.current["feature_values"] and start == end:
        raise limits.refusal("feature_values", f"a tensor of the shape {tensor.shape}")
    values = np.frombuffer(data[start:end], np.uint8) if start < end else _listed(data, tensor)
    if len(values) % size or (start < end and len(values) != count * size):
        raise FeatureError(
            f"expected {count * size} bytes in a serialized {tensor.dtype} tensor of the shape "
            f"{tensor.shape}, found {len(values)}. Write the record again."
        )
    if start < end:
        return values
    # A list that is short goes on with its last value, or with zeros if it is empty.
    items = values.reshape(-1, size)[:count]
    filled = np.zeros((count, size), np.uint8)
    filled[: len(items)], filled[len(items) :] = items, items[-1] if len(items) else 0
    return filled.ravel()


def usual_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """What TensorFlow writes before a tensor's bytes."""
    sizes = (wire.varint(_SIZE << 3) + wire.varint(size) if size else b"" for size in shape)
    dimensions = b"".join(wire.delimited(_DIMENSION, size) for size in sizes)
    code = _TYPES[dtype].code if dtype in _TYPES else 0
    header = wire.varint(_DTYPE << 3) + wire.varint(code) + wire.delimited(_SHAPE, dimensions)
    if num_bytes := math.prod(shape) * item_bytes(dtype):
        return header + wire.varint(_CONTENT << 3 | wire.DELIMITED) + wire.varint(num_bytes)
    return header if code else b""


def _parts(data: Buffer) -> Tensor:
    code, shape, content, listed = 0, list[int](), (0, 0), []
    for number, wire_type, span in wire.fields(data, (0, len(data))):
        if (number, wire_type) == (_DTYPE, wire.VARINT):
            code = wire.read_varint(data, *span)[0]
        elif (number, wire_type) == (_SHAPE, wire.DELIMITED):
            shape += [_size(data, *field) for field in wire.fields(data, span)]
        elif (number, wire_type) == (_CONTENT, wire.DELIMITED):
            content = span
        else:
            listed.append((number, span))
    if not code or len(shape) > _MAX_RANK or math.prod(filter(None, shape)) >= 2**56:
        raise wire.malformed("no tensor")
    return Tensor(_NAMES.get(code, f"TensorFlow's type {code}"), tuple(shape), content, listed)


def _size(data: Buffer, number: int, wire_type: int, dimension: Span) -> int:
    if (number, wire_type) != (_DIMENSION, wire.DELIMITED):
        raise wire.malformed("no shape")
    sizes = [span for own, _, span in wire.fields(data, dimension) if own == _SIZE]
    return wire.read_varint(data, *sizes[-1])[0] if sizes else 0


def _listed(data: Buffer, tensor: Tensor) -> Bytes:
    _, field, is_varint = _TYPES[tensor.dtype]
    spans = [span for number, span in tensor.listed if number == field]
    if not is_varint:
        return np.frombuffer(b"".join(data[start:end] for start, end in spans), np.uint8)
    try:
        numbers: Array = integers_in(data, spans)
    except CorruptRecordError:
        raise FeatureError(
            "expected a serialized tensor, found a list of values that does not end. Write the "
            "record again."
        ) from None
    numbers = numbers != 0 if tensor.dtype == "bool" else numbers
    return numbers.astype(f"<u{item_bytes(tensor.dtype)}").view(np.uint8)

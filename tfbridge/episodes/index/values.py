"""From the bytes that a cell points to, to the value."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfbridge.arrays import Array, Bytes, Ints, object_array, split_runs
from tfbridge.episodes.index.schema import ARRAY, ENCODED, TEXT, IndexColumn, size_of
from tfbridge.errors import FeatureError
from tfbridge.features.fields import ImageDecoder
from tfbridge.images.codecs.decode import decode_with
from tfbridge.tfds import leaves

_MAX_VARINT_BYTES = 10


def value_of(
    column: IndexColumn, data: memoryview, decode_image: ImageDecoder = decode_with
) -> Any:
    """One value: bytes or an array. Raises `FeatureError` or `CorruptRecordError`."""
    item = column.item
    if column.kind == TEXT:
        return bytes(data)
    if column.kind == ENCODED:
        return leaves.decoded(item, data, item.shape, decode_image)
    if column.kind == ARRAY:
        return _unpacked_array(data, item.dtype, len(item.shape))
    is_float = leaves.stored_dtype(item.dtype) == "float32"
    values = np.frombuffer(data, "<f4") if is_float else _varints(np.frombuffer(data, np.uint8))
    return values.astype(item.dtype).reshape(item.shape)


def packed_array(array: Array) -> bytes:
    """An array's sizes, and then its numbers, or its strings' lengths and the strings."""
    if array.dtype != object:
        little = array.astype(array.dtype.newbyteorder("<"), copy=False)
        return np.array(array.shape, "<u4").tobytes() + little.tobytes()
    strings = array.ravel().tolist()
    return np.array([*array.shape, *map(len, strings)], "<u4").tobytes() + b"".join(strings)


def _unpacked_array(data: memoryview, dtype: str, rank: int) -> Any:
    shape, rest = tuple(np.frombuffer(data, "<u4", rank).tolist()), data[4 * rank :]
    if dtype != "bytes":
        return np.frombuffer(rest, np.dtype(dtype).newbyteorder("<")).astype(dtype).reshape(shape)
    lengths = np.frombuffer(rest, "<u4", size_of(shape)).astype(np.int64)
    return object_array(split_runs(bytes(rest[4 * len(lengths) :]), lengths)).reshape(shape)[()]


def _varints(data: Bytes) -> Ints:
    ends = np.flatnonzero(data < 0x80)
    sizes, values = np.diff(ends, prepend=-1), data[ends].astype(np.uint64)
    if sizes.max() > _MAX_VARINT_BYTES:
        raise FeatureError(f"expected integers, found a varint too long. {leaves.DISAGREES}")
    for back in range(1, int(sizes.max())):
        lower = values << np.uint64(7) | data[ends - back] & 0x7F
        values = np.where(sizes > back, lower, values)
    return values.view(np.int64)

"""Decoding the bytes that a cell of the frame index points to, and encoding arrays for its heap."""

from __future__ import annotations

from typing import Any

import numpy as np

from tfbridge.arrays import Array, Bytes, Ints, object_array, split_runs
from tfbridge.episodes.index.schema import ARRAY, ENCODED, TEXT, IndexColumn, num_elements
from tfbridge.errors import FeatureError
from tfbridge.features.fields import ImageDecoder
from tfbridge.images.codecs.decode import decode_with
from tfbridge.tfds import leaves

_MAX_VARINT_BYTES = 10
_SIZE = np.dtype("<u4")  # Of an axis or of a string, in a packed array.


def decode_value(
    column: IndexColumn, data: memoryview, decode_image: ImageDecoder = decode_with
) -> Any:
    """Return one value of a column, as bytes or an array.

    Raises `FeatureError` or `CorruptRecordError`.
    """
    item = column.item
    if column.kind == TEXT:
        return bytes(data)
    if column.kind == ENCODED:
        return leaves.decode_item(item, data, item.shape, decode_image)
    if column.kind == ARRAY:
        return _unpack_array(data, item.dtype, len(item.shape))
    values: Array
    if leaves.stored_dtype(item.dtype) == "float32":
        values = np.frombuffer(data, "<f4")
    else:
        values = _decode_varints(np.frombuffer(data, np.uint8))
    return values.astype(item.dtype).reshape(item.shape)


def pack_array(array: Array) -> bytes:
    """Encode an array as its shape and its numbers, or its shape, string lengths and strings."""
    if array.dtype != object:
        little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
        return np.array(array.shape, _SIZE).tobytes() + little_endian.tobytes()
    strings = array.ravel().tolist()
    sizes = np.array([*array.shape, *map(len, strings)], _SIZE)
    return sizes.tobytes() + b"".join(strings)


def _unpack_array(data: memoryview, dtype: str, rank: int) -> Any:
    """Undo `pack_array`. A single string is returned as bytes."""
    shape = tuple(np.frombuffer(data, _SIZE, rank).tolist())
    body = data[_SIZE.itemsize * rank :]
    if dtype != "bytes":
        return np.frombuffer(body, np.dtype(dtype).newbyteorder("<")).astype(dtype).reshape(shape)
    lengths = np.frombuffer(body, _SIZE, num_elements(shape)).astype(np.int64)
    strings = split_runs(bytes(body[_SIZE.itemsize * len(lengths) :]), lengths)
    return object_array(strings).reshape(shape)[()]


def _decode_varints(data: Bytes) -> Ints:
    """Decode a run of varints together, from the last and highest byte of each to its first."""
    last_bytes = np.flatnonzero(data < 0x80)
    sizes = np.diff(last_bytes, prepend=-1)
    values = data[last_bytes].astype(np.uint64)
    if sizes.max() > _MAX_VARINT_BYTES:
        raise FeatureError(
            f"expected integers, found a varint too long. {leaves.METADATA_MISMATCH}"
        )
    for distance in range(1, int(sizes.max())):
        extended = (values << np.uint64(7)) | (data[last_bytes - distance] & 0x7F)
        values = np.where(sizes > distance, extended, values)
    return values.view(np.int64)

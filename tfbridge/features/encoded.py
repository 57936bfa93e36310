"""The leaves of `RawArray`, `SerializedTensor` and `EncodedImage`, which decode bytes values.

Each reads a feature, or every step of a feature list. A *row* of its column is thus a record or a
step, and `levels` is empty for records, and has each record's number of steps for steps.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Union

import numpy as np

from tfbridge.arrays import Array, Bytes, Ints, object_array, storage_dtype
from tfbridge.backends.protocols import Column
from tfbridge.errors import CorruptRecordError, FeatureError, RowError
from tfbridge.example import tensor_proto
from tfbridge.example.encoded import ARRAY_DTYPES, Encoded, EncodedImage, RawArray, SerializedTensor
from tfbridge.example.specs import AnySpec, FeatureList, Spec, VarLen
from tfbridge.features.fields import Field, Leaf, Parsed, TensorSpec, row_of
from tfbridge.features.leaves import NO_LIST

Levels = tuple[Ints, ...]
_ArraySpec = Union[RawArray, SerializedTensor]

_ABSENT = "none: the key is absent or unset. Check its spelling"


def encoded_leaf(key: str, spec: Encoded, in_steps: bool = False, may_lack: bool = False) -> Leaf:
    """Return the leaf of a feature or, with `in_steps`, of a feature list.

    `may_lack` allows records without that feature list.
    """
    if isinstance(spec, RawArray):
        return _Raw(key, spec, in_steps, may_lack)
    if isinstance(spec, SerializedTensor):
        return _Serialized(key, spec, in_steps, may_lack)
    return _Image(key, spec, in_steps, may_lack)


@dataclass(frozen=True)
class _Encoded(Leaf):
    """What the three leaves share: finding their column, and the errors about its rows."""

    key: str
    spec: Encoded
    in_steps: bool
    may_lack: bool

    @property
    def specs(self) -> Mapping[str, Spec]:
        if self.in_steps:
            return {}
        return {self.key: VarLen("bytes")}

    @property
    def lists(self) -> Mapping[str, str]:
        if self.in_steps:
            return {self.key: "bytes"}
        return {}

    @property
    def feature_specs(self) -> Mapping[str, AnySpec]:
        if self.in_steps:
            return {self.key: FeatureList(self.spec, allow_missing=self.may_lack)}
        return {self.key: self.spec}

    @property
    def may_be_absent(self) -> bool:
        if self.in_steps:
            return self.may_lack
        return isinstance(self.spec, RawArray) and -1 in self.spec.shape

    def read(self, parsed: Parsed) -> Field:
        if not self.in_steps:
            return self._decode_column(parsed, parsed.columns[self.key], ())
        steps, step_counts, present = parsed.lists[self.key]
        if not (self.may_lack or present.all()):
            raise self.missing_key_error(parsed, int(present.argmin()), NO_LIST)
        return self._decode_column(parsed, steps, (step_counts,))

    def _decode_column(self, parsed: Parsed, column: Column, levels: Levels) -> Field:
        """Return the field of a column, whose rows are records or steps below these levels."""
        raise NotImplementedError

    def _require_one_value(self, parsed: Parsed, column: Column, levels: Levels, what: str) -> None:
        if column.common_length == 1:
            return
        is_wrong = column.lengths != 1
        if is_wrong.any():
            row = int(is_wrong.argmax())
            found = f'{column.lengths[row]} values. Use VarLen("bytes")'
            raise self._row_error(parsed, column, levels, row, f"one {what}", found)

    def _row_error(
        self, parsed: Parsed, column: Column, levels: Levels, row: int, expected: str, found: str
    ) -> RowError:
        """Return the error for a row of a column. `found` describes the row, if it is present."""
        is_present = column.present[row]
        if not is_present:
            found = _ABSENT
        problem = f"expected {expected}, found {found}."
        if is_present or self.in_steps:
            return self.mismatch(row, levels, problem)
        return self.missing_key_error(parsed, row, problem)

    def _decode_rows(
        self, parsed: Parsed, spans: Ints, levels: Levels, decode: Callable[[memoryview], Array]
    ) -> list[Array]:
        """Decode each row's one value, and raise `RowError` for the first that fails."""
        arrays: list[Array] = []
        try:
            for start, end in spans.tolist():
                arrays.append(decode(parsed.data[start:end]))
        except FeatureError as error:
            raise self.mismatch(len(arrays), levels, str(error)) from None
        except CorruptRecordError as error:
            failure = CorruptRecordError(f"feature {self.key!r}: {error}")
            raise RowError(row_of(len(arrays), levels), failure) from None
        return arrays


class _EncodedArray(_Encoded):
    """A leaf whose spec gives a shape, in which -1 is a size that varies."""

    spec: _ArraySpec
    joins_bytes = True

    @functools.cached_property
    def form(self) -> TensorSpec:
        shape = tuple(None if size < 0 else size for size in self.spec.shape)
        depth = int(self.in_steps)
        if shape[:1] == (None,) and None not in shape[1:]:
            # Where only the first size varies, that dimension becomes a level of lists.
            return TensorSpec(self.spec.dtype, shape[1:], depth + 1)
        return TensorSpec(self.spec.dtype, shape, depth)

    def _field_from_bytes(self, data: Bytes, sizes: Ints, levels: Levels) -> Field:
        """Return the field of rows that have these sizes in bytes, each of which fits the spec."""
        values = _view_as(data, self.spec.dtype).reshape(-1, *self.form.shape)
        is_ragged = self.form.depth > len(levels)
        if is_ragged:
            levels = (*levels, sizes // _item_bytes(self.spec.dtype, self.spec.shape))
        return Field(values, levels)


class _Raw(_EncodedArray):
    def _decode_column(self, parsed: Parsed, column: Column, levels: Levels) -> Field:
        spec = self.spec
        data, sizes = parsed.join(parsed.payloads.buffer, column.values, column.lengths)
        item_bytes = _item_bytes(spec.dtype, spec.shape)
        is_ragged = -1 in spec.shape
        is_wrong = sizes % item_bytes > 0 if is_ragged else sizes != item_bytes
        if is_wrong.any():
            row = int(is_wrong.argmax())
            expected = f"{item_bytes} bytes for {spec.dtype} of the shape {spec.shape}"
            if is_ragged:
                expected = f"a multiple of {expected}"
            found = f"{sizes[row]}. Correct the shape or the dtype"
            raise self._row_error(parsed, column, levels, row, expected, found)
        return self._field_from_bytes(data, sizes, levels)


class _Serialized(_EncodedArray):
    def _decode_column(self, parsed: Parsed, column: Column, levels: Levels) -> Field:
        self._require_one_value(parsed, column, levels, "serialized tensor")
        if contents := self._strip_usual_headers(parsed, column):
            data, sizes = contents
            return self._field_from_bytes(data, sizes, levels)
        arrays = self._decode_rows(parsed, column.values, levels, self._parse_tensor)
        if self.form.has_variable_size:
            return Field(object_array([array.copy() for array in arrays]), levels)
        data = np.frombuffer(bytearray().join(array.tobytes() for array in arrays), np.uint8)
        sizes = np.array([array.nbytes for array in arrays], np.int64)
        return self._field_from_bytes(data, sizes, levels)

    def _strip_usual_headers(self, parsed: Parsed, column: Column) -> tuple[Bytes, Ints] | None:
        """Return the tensors' joined contents and their sizes, without parsing them.

        Return None unless each starts just as TensorFlow starts a tensor of its size.
        """
        if self.form.has_variable_size:
            return None
        spec = self.spec
        starts, ends = column.values.T
        headers = [_header_for(spec.dtype, spec.shape, size) for size in (ends - starts).tolist()]
        if not all(headers):
            return None
        buffer = parsed.payloads.buffer
        header_ends = starts + np.fromiter(map(len, headers), np.int64, len(headers))
        found, _ = parsed.join(buffer, np.stack([starts, header_ends], axis=1), column.lengths)
        if found.tobytes() != b"".join(headers):
            return None
        return parsed.join(buffer, np.stack([header_ends, ends], axis=1), column.lengths)

    def _parse_tensor(self, data: memoryview) -> Array:
        spec = self.spec
        tensor = tensor_proto.read_tensor(data)
        fits_shape = len(spec.shape) == len(tensor.shape) and all(
            wanted in (-1, found) for wanted, found in zip(spec.shape, tensor.shape)
        )
        if tensor.dtype != spec.dtype or not fits_shape:
            if tensor.dtype in ARRAY_DTYPES:
                advice = "Give SerializedTensor those, with -1 for a size that varies"
            else:
                advice = 'Read it as FixedLen((), "bytes")'
            raise FeatureError(
                f"expected a serialized {spec.dtype} tensor of the shape {spec.shape}, found "
                f"{tensor.dtype} of the shape {tensor.shape}. {advice}."
            )
        return _view_as(tensor_proto.read_values(data, tensor), spec.dtype).reshape(tensor.shape)


class _Image(_Encoded):
    spec: EncodedImage
    decodes_images = True

    @functools.cached_property
    def form(self) -> TensorSpec:
        channels = self.spec.channels or None  # With 0, each image keeps those that it has.
        return TensorSpec(self.spec.dtype, (None, None, channels), depth=int(self.in_steps))

    def _decode_column(self, parsed: Parsed, column: Column, levels: Levels) -> Field:
        self._require_one_value(parsed, column, levels, "image")
        decode_as = parsed.image_codecs.decode_as
        spec = self.spec
        images = self._decode_rows(
            parsed, column.values, levels, lambda data: decode_as(data, spec)
        )
        return Field(object_array(images), levels)


def _view_as(data: Bytes, dtype: str) -> Array:
    if dtype == "bool":  # torch's results are undefined for a bool that is neither 0 nor 1.
        flags: Array = data != 0
        return flags
    return data.view(storage_dtype(dtype))


def _item_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    """Return the bytes of one array or, if its first size is -1, of one of its rows."""
    return abs(math.prod(shape)) * tensor_proto.item_bytes(dtype)


@functools.lru_cache(1 << 14)
def _header_for(dtype: str, shape: tuple[int, ...], size: int) -> bytes:
    """Return the usual header of a tensor that fits the shape and has `size` bytes in all.

    Return b"" if there is no such tensor.
    """
    item_bytes = _item_bytes(dtype, shape)
    if -1 not in shape:
        header = tensor_proto.usual_header(dtype, shape)
        if len(header) + item_bytes == size:
            return header
        return b""
    # A header grows by a few bytes with the number of rows, so start from the most that could fit.
    shortest_header = tensor_proto.usual_header(dtype, (0, *shape[1:]))
    max_rows = (size - len(shortest_header)) // item_bytes
    for num_rows in range(max_rows, -1, -1):
        header = tensor_proto.usual_header(dtype, (num_rows, *shape[1:]))
        total = len(header) + num_rows * item_bytes
        if total == size:
            return header
        if total < size:
            break
    return b""

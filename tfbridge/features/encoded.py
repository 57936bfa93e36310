"""The leaves behind the specs of encoded values, in a feature or in the steps of a feature list."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Bytes, Ints, object_array, storage_dtype
from tfbridge.backends.protocols import Column
from tfbridge.errors import CorruptRecordError, FeatureError, RowError
from tfbridge.example import tensor_proto
from tfbridge.example.encoded import ARRAY_DTYPES, Encoded, EncodedImage, RawArray, SerializedTensor
from tfbridge.example.specs import Spec, VarLen
from tfbridge.example.tensor_proto import item_bytes
from tfbridge.features.fields import Field, ImageCodecs, Leaf, Parsed, TensorSpec, row_of
from tfbridge.features.leaves import NO_LIST

Levels = tuple[Ints, ...]

_ABSENT = "none: the key is absent or unset. Check its spelling"


def encoded_leaf(key: str, spec: Encoded, in_steps: bool = False, may_lack: bool = False) -> Leaf:
    """The leaf of a feature or, `in_steps`, of a feature list that records `may_lack`."""
    kinds = {RawArray: _Raw, SerializedTensor: _Serialized, EncodedImage: _Image}
    kind = next(leaf for own, leaf in kinds.items() if isinstance(spec, own))
    return kind(key, spec, in_steps, may_lack)


@dataclass(frozen=True)
class _Encoded(Leaf):
    key: str
    spec: Any
    in_steps: bool
    may_lack: bool

    @functools.cached_property
    def form(self) -> TensorSpec:
        dtype, shape = self.spec.dtype, tuple(None if n < 0 else n for n in self.spec.shape)
        is_ragged = shape[:1] == (None,) and None not in shape[1:]
        return TensorSpec(dtype, shape[is_ragged:], self.in_steps + is_ragged)

    @property
    def specs(self) -> Mapping[str, Spec]:
        return {} if self.in_steps else {self.key: VarLen("bytes")}

    @property
    def lists(self) -> Mapping[str, str]:
        return {self.key: "bytes"} if self.in_steps else {}

    @property
    def may_be_absent(self) -> bool:
        is_any_length = isinstance(self.spec, RawArray) and -1 in self.spec.shape
        return self.may_lack if self.in_steps else is_any_length

    def read(self, parsed: Parsed) -> Field:
        if not self.in_steps:
            return self._decoded(parsed, parsed.columns[self.key], ())
        steps, counts, present = parsed.lists[self.key]
        if not (self.may_lack or present.all()):
            raise self.absence(parsed, int(present.argmin()), NO_LIST)
        return self._decoded(parsed, steps, (counts,))

    def _decoded(self, parsed: Parsed, column: Column, levels: Levels) -> Field:
        """The field of a column, whose rows are records or steps below these levels."""
        raise NotImplementedError

    def _field(self, data: Bytes, sizes: Ints, levels: Levels) -> Field:
        """The field of rows of these sizes in bytes, each of which fits the spec."""
        values = _typed(data, self.spec.dtype).reshape(-1, *self.form.shape)
        is_ragged = self.form.depth > len(levels)
        return Field(values, (*levels, sizes // self._unit) if is_ragged else levels)

    @property
    def _unit(self) -> int:
        """The bytes of one array, or of one of its rows if the first size varies."""
        return abs(math.prod(self.spec.shape)) * item_bytes(self.spec.dtype)

    def _require_one_each(self, parsed: Parsed, column: Column, levels: Levels, what: str) -> None:
        if column.common_length != 1 and (wrong := column.lengths != 1).any():
            row = int(wrong.argmax())
            found = f'{column.lengths[row]} values. Use VarLen("bytes")'
            raise self._unexpected(parsed, column, levels, row, f"one {what}", found)

    def _unexpected(
        self, parsed: Parsed, column: Column, levels: Levels, row: int, expected: str, found: str
    ) -> RowError:
        """The error for a row of a column. `found` describes it, if it is there."""
        problem = f"expected {expected}, found {found if column.present[row] else _ABSENT}."
        if column.present[row] or self.in_steps:
            return self.mismatch(row, levels, problem)
        return self.absence(parsed, row, problem)

    def _each(
        self, parsed: Parsed, spans: Ints, levels: Levels, decode: Callable[[memoryview], Array]
    ) -> list[Array]:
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


class _Raw(_Encoded):
    joins_bytes = True

    def _decoded(self, parsed: Parsed, column: Column, levels: Levels) -> Field:
        data, sizes = parsed.join(parsed.payloads.buffer, column.values, column.lengths)
        is_ragged = -1 in self.spec.shape
        if (wrong := sizes % self._unit > 0 if is_ragged else sizes != self._unit).any():
            row, spec = int(wrong.argmax()), self.spec
            expected = f"{'a multiple of ' * is_ragged}{self._unit} bytes"
            expected += f" for {spec.dtype} of the shape {spec.shape}"
            found = f"{sizes[row]}. Correct the shape or the dtype"
            raise self._unexpected(parsed, column, levels, row, expected, found)
        return self._field(data, sizes, levels)


class _Serialized(_Encoded):
    joins_bytes = True

    def _decoded(self, parsed: Parsed, column: Column, levels: Levels) -> Field:
        self._require_one_each(parsed, column, levels, "serialized tensor")
        if usual := self._after_usual_headers(parsed, column):
            return self._field(*usual, levels)
        arrays = self._each(parsed, column.values, levels, self._array)
        if self.form.has_variable_size:
            return Field(object_array([array.copy() for array in arrays]), levels)
        data = np.frombuffer(bytearray().join(array.tobytes() for array in arrays), np.uint8)
        return self._field(data, np.array([array.nbytes for array in arrays], np.int64), levels)

    def _after_usual_headers(self, parsed: Parsed, column: Column) -> tuple[Bytes, Ints] | None:
        """The tensors' bytes and sizes, if each starts as TensorFlow starts one of its size."""
        if self.form.has_variable_size:
            return None
        (starts, ends), spec, buffer = column.values.T, self.spec, parsed.payloads.buffer
        headers = [_header_for(spec.dtype, spec.shape, size) for size in (ends - starts).tolist()]
        if not all(headers):
            return None
        cuts = starts + np.fromiter(map(len, headers), np.int64, len(headers))
        found = parsed.join(buffer, np.stack([starts, cuts], axis=1), column.lengths)[0]
        if found.tobytes() != b"".join(headers):
            return None
        return parsed.join(buffer, np.stack([cuts, ends], axis=1), column.lengths)

    def _array(self, data: memoryview) -> Array:
        spec, tensor = self.spec, tensor_proto.read_tensor(data)
        sizes = zip(spec.shape, tensor.shape)
        is_fitting = len(spec.shape) == len(tensor.shape) and all(a in (-1, b) for a, b in sizes)
        if tensor.dtype != spec.dtype or not is_fitting:
            advice = "Give SerializedTensor those, with -1 for a size that varies"
            advice = advice if tensor.dtype in ARRAY_DTYPES else 'Read it as FixedLen((), "bytes")'
            raise FeatureError(
                f"expected a serialized {spec.dtype} tensor of the shape {spec.shape}, found "
                f"{tensor.dtype} of the shape {tensor.shape}. {advice}."
            )
        return _typed(tensor_proto.bytes_of(data, tensor), spec.dtype).reshape(tensor.shape)


class _Image(_Encoded):
    decodes_images = True

    @functools.cached_property
    def form(self) -> TensorSpec:
        return TensorSpec(
            self.spec.dtype, (None, None, self.spec.channels or None), int(self.in_steps)
        )

    def _decoded(self, parsed: Parsed, column: Column, levels: Levels) -> Field:
        self._require_one_each(parsed, column, levels, "image")
        decode = functools.partial(_decode_image, parsed.image_codecs, self.spec)
        return Field(object_array(self._each(parsed, column.values, levels, decode)), levels)


def _decode_image(codecs: ImageCodecs, spec: EncodedImage, data: memoryview) -> Array:
    return codecs.decode_as(data, spec)


def _typed(data: Bytes, dtype: str) -> Array:
    # torch's results are undefined for a bool that is neither 0 nor 1.
    return data != 0 if dtype == "bool" else data.view(storage_dtype(dtype))


@functools.lru_cache(1 << 14)
def _header_for(dtype: str, shape: tuple[int, ...], size: int) -> bytes:
    """The usual header of a tensor that fits the shape and takes `size` bytes in all, or b""."""
    unit = abs(math.prod(shape)) * item_bytes(dtype)
    if -1 not in shape:
        header = tensor_proto.usual_header(dtype, shape)
        return header if len(header) + unit == size else b""
    # A header grows by a few bytes with the count, so start from the most that could fit.
    most = (size - len(tensor_proto.usual_header(dtype, (0, *shape[1:])))) // unit
    for rows in range(most, -1, -1):
        header = tensor_proto.usual_header(dtype, (rows, *shape[1:]))
        if len(header) + rows * unit <= size:
            return header if len(header) + rows * unit == size else b""
    return b""

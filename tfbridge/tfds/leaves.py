"""Decoding one of TFDS's features from the keys that it is stored under."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Array, Ints, Mask, object_array, split_runs, storage_dtype
from tfbridge.errors import CorruptRecordError, FeatureError, RowError
from tfbridge.example.specs import Spec
from tfbridge.features.fields import Field, ImageDecoder, Leaf, Parsed, TensorSpec, row_of
from tfbridge.features.leaves import Partition, Variable
from tfbridge.tfds.features import Item
from tfbridge.tfds.info import Shape

Level = tuple[str, "int | None"]  # The kind and length of a `Repeated`.

_MAX_ALIKE_PIXELS = 1 << 20  # Memory for the batch is taken on the word of the metadata.
DISAGREES = "The shard disagrees with features.json: prepare the dataset anew."


@dataclass(frozen=True)
class _Stored(Leaf):
    key: str
    item: Item
    levels: tuple[Level, ...]

    @property
    def specs(self) -> Mapping[str, Spec]:
        return {key: spec for source in self._sources for key, spec in source.specs.items()}

    @property
    def _sources(self) -> Sequence[Variable]:
        raise NotImplementedError

    def _source(self, key: str, dtype: str, shape: tuple[int, ...]) -> Variable:
        if len(self.levels) < 2:
            return Variable(key, dtype, shape)
        keys = [f"{key}/ragged_row_lengths_{level}" for level in range(len(self.levels) - 1)]
        partitions = tuple(Partition("RowLengths", name) for name in keys)
        return Variable(f"{key}/ragged_flat_values", dtype, shape, partitions)

    def _require(self, counts: Ints, expected: Any, unit: str) -> None:
        if (wrong := counts != expected).any():
            row = int(wrong.argmax())
            wanted = np.broadcast_to(expected, counts.shape)[row]
            raise self.mismatch(
                row, (), f"expected {wanted} {unit}, found {counts[row]}. {DISAGREES}"
            )

    def _with_filler(self, values: Array, is_absent: Mask) -> Array:
        # TFDS passes a float64's minimum through the float32 that it stores.
        filler = -np.inf if self.item.dtype == "float64" else _filler(self.item.dtype)
        filled = np.full((len(is_absent), *values.shape[1:]), filler, values.dtype)
        filled[~is_absent] = values
        return filled


@dataclass(frozen=True)
class Listed(_Stored):
    """A tensor whose values are stored as one flat list."""

    @property
    def can_be_read(self) -> bool:
        """Whether the number of stored values is enough to work out the tensor's shape."""
        unknown = self._shape.count(None)
        is_known_elsewhere = 0 not in self._shape or not (unknown or self._depth)
        if unknown == 1 and self.item.dtype == "bytes":
            return self._shape[0] is None and is_known_elsewhere and not self._depth
        return unknown <= (not self._depth) and is_known_elsewhere

    @functools.cached_property
    def form(self) -> TensorSpec:
        if self._shape[:1] == (None,):
            return TensorSpec(self.item.dtype, self._shape[1:], 1)
        return TensorSpec(self.item.dtype, self._shape, self._depth)

    def read(self, parsed: Parsed) -> Field:
        (source,), form = self._sources, self.form
        values, lengths, _ = source.read(parsed)
        values = _cast(values, form.dtype)
        if form.depth:
            return Field(values, lengths)
        if form.has_variable_size:
            shape = [size or -1 for size in form.shape]
            return Field(
                object_array([row.reshape(shape).copy() for row in split_runs(values, lengths[0])])
            )
        size = math.prod(form.shape)  # type: ignore[arg-type]
        # TFDS leaves out only a text that is optional, and cannot leave one out of a list.
        is_optional = self.item.is_optional or (self.item.is_text and not self.levels)
        is_absent = ~parsed.columns[source.key].present & is_optional
        self._require(lengths[0], size * ~is_absent, "value(s)")
        values = values.reshape(int((~is_absent).sum()), *form.shape)
        return Field(self._with_filler(values, is_absent) if is_absent.any() else values)

    @property
    def _depth(self) -> int:
        """The number of levels of lists. A lone Sequence is just a further dimension."""
        return 0 if [kind for kind, _ in self.levels] == ["Sequence"] else len(self.levels)

    @property
    def _shape(self) -> Shape:
        return (*(length for _, length in self.levels[self._depth :]), *self.item.shape)

    @functools.cached_property
    def _sources(self) -> Sequence[Variable]:
        form = self.form
        known = tuple(size for size in form.shape if size is not None)
        unit = known if form.depth or form.has_variable_size else ()
        return [self._source(self.key, stored_dtype(form.dtype), unit)]


@dataclass(frozen=True)
class Encoded(_Stored):
    """Items that are stored as one bytes value each: images, and raw or compressed tensors."""

    @property
    def decodes_images(self) -> bool:  # type: ignore[override]
        return self.item.encoding == "image"

    @functools.cached_property
    def form(self) -> TensorSpec:
        dtype, shape, depth = self.item.dtype, self.item.shape, len(self.levels)
        if self._is_row:
            return TensorSpec(dtype, shape[1:], depth + 1)
        if self._is_stacked:
            return TensorSpec(
                dtype, (self.levels[-1][1] if depth == 1 else None, *shape), depth - 1
            )
        return TensorSpec(dtype, shape, depth)

    def read(self, parsed: Parsed) -> Field:
        source, item = self._sources[0], self.item
        column, lengths = parsed.columns[source.key], source.levels(parsed)
        is_absent = ~column.present & (item.is_optional and not self.levels)
        if not self.levels:
            self._require(lengths[0], 1 * ~is_absent, "value(s)")
        elif len(self.levels) == 1 and self.levels[0][1] is not None:
            self._require(lengths[0], self.levels[0][1], "items")
        spans, shape = column.values, item.shape
        pixels = math.prod(size or 0 for size in shape[:2]) * bool(shape[2:] and shape[2])
        is_alike = self.decodes_images and item.dtype == "uint8" and 0 < pixels <= _MAX_ALIKE_PIXELS
        codecs = parsed.image_codecs
        if codecs.decode_pngs and is_alike and pixels <= limits.current["image_pixels"]:
            arrays: Any = np.empty((len(spans), *shape), np.uint8)
            left = np.flatnonzero(~codecs.decode_pngs(parsed.data, spans, arrays)).tolist()
        else:
            arrays, left = [None] * len(spans), list(range(len(spans)))
        shapes = self._shapes(parsed) if len(self._sources) > 1 else [shape] * len(spans)
        for place, (start, end) in zip(left, spans[left].tolist()):
            try:
                arrays[place] = decoded(item, parsed.data[start:end], shapes[place], codecs.decode)
            except FeatureError as error:
                raise self.mismatch(place, lengths, str(error)) from None
            except CorruptRecordError as error:
                failure = CorruptRecordError(f"feature {self.key!r}: {error}")
                raise RowError(row_of(place, lengths), failure) from None
        for row in np.flatnonzero(is_absent).tolist():
            sizes = [size or 0 for size in shape]
            arrays.insert(row, np.full(sizes, _filler(item.dtype), storage_dtype(item.dtype)))
        return self._field(arrays, lengths[: len(self.levels)])

    @property
    def _is_row(self) -> bool:
        shape = self.item.shape
        return not self.decodes_images and shape[:1] == (None,) and None not in shape[1:]

    @property
    def _is_stacked(self) -> bool:
        """Whether the innermost list of items becomes one tensor.

        A video is one tensor, and so is a sequence whose shape is wholly known.
        """
        kind, length = self.levels[-1] if self.levels else (None, None)
        is_known = len(self.levels) == 1 and length is not None and None not in self.item.shape
        is_ragged_anyway = None not in self.item.shape and not is_known
        return (kind == "Video" and not is_ragged_anyway) or (kind == "Sequence" and is_known)

    @functools.cached_property
    def _sources(self) -> Sequence[Variable]:
        if self.decodes_images or self.item.shape.count(None) < 2:
            return [self._source(self.key, "bytes", ())]
        return [
            self._source(f"{self.key}/value", "bytes", ()),
            self._source(f"{self.key}/shape", "int64", (len(self.item.shape),)),
        ]

    def _shapes(self, parsed: Parsed) -> Any:
        values, shapes = (parsed.columns[source.key].lengths for source in self._sources)
        self._require(shapes, values * len(self.item.shape), "sizes under /shape")
        return self._sources[1].read(parsed).values.tolist()

    def _field(self, arrays: list[Array], lengths: tuple[Ints, ...]) -> Field:
        if self._is_row:
            own = np.array(list(map(len, arrays)), np.int64)
            return Field(
                np.concatenate([self._stack([], self.form.shape), *arrays]), (*lengths, own)
            )
        if self._is_stacked:
            groups, lengths = split_runs(arrays, lengths[-1]), lengths[:-1]
            for place, group in enumerate(groups):
                if len(sizes := {frame.shape for frame in group}) > 1:
                    problem = f"expected frames of one size, found {sorted(sizes)[:2]}."
                    raise self.mismatch(place, lengths, f"{problem} Read them with skip_decoding.")
            arrays = [self._stack(group, self.item.shape) for group in groups]
        if self.form.has_variable_size:
            return Field(object_array(list(map(np.ascontiguousarray, arrays))), lengths)
        return Field(self._stack(arrays, self.form.shape), lengths)

    def _stack(self, arrays: list[Array], shape: Shape) -> Array:
        if len(arrays):
            return np.asarray(arrays)
        return np.empty((0, *(size or 0 for size in shape)), storage_dtype(self.item.dtype))


def decoded(
    item: Item, data: Any, shape: Sequence[int | None], decode_image: ImageDecoder
) -> Array:
    """One item from its bytes value. `shape` is the item's, or the one that is stored beside it."""
    if item.encoding != "image":
        array = _from_bytes(data, item, shape)
    elif item.dtype == "float32":  # Each pixel's four channels are the bytes of a float.
        array = np.ascontiguousarray(decode_image(data, 4, "uint8")).view("<f4")
    else:
        array = decode_image(data, item.shape[2] or 0, item.dtype)
    require_shape(item.shape, array.shape)
    return array


def require_shape(declared: Shape, found: Shape) -> None:
    if found != declared and any(d not in (None, n) for d, n in zip(declared, found)):
        raise FeatureError(f"expected the shape {declared}, found {found}. {DISAGREES}")


def _from_bytes(data: Any, item: Item, shape: Sequence[int | None]) -> Array:
    try:
        raw = bytearray(_inflated(data) if item.encoding == "zlib" else data)
    except zlib.error as error:
        raise CorruptRecordError(f"its zlib stream is damaged ({error}). Restore it.") from None
    try:
        if any(size is not None and size < 0 for size in shape):
            raise ValueError(shape)
        array = np.frombuffer(raw, "uint8" if item.dtype == "bool" else storage_dtype(item.dtype))
        array = array.reshape([-1 if size is None else size for size in shape])
    except ValueError:
        expected = f"{item.dtype} of the shape {tuple(shape)}"
        raise FeatureError(f"expected {expected}, found {len(raw)} bytes. {DISAGREES}") from None
    return np.asarray(array != 0) if item.dtype == "bool" else array


def _inflated(data: Any) -> bytes:
    stream, limit = zlib.decompressobj(), limits.current["record_bytes"]
    raw = stream.decompress(data, limit + 1)
    if len(raw) > limit:
        raise limits.refusal("record_bytes", "more in a compressed tensor")
    if not stream.eof:
        raise zlib.error("it is truncated")
    return raw


def stored_dtype(dtype: str) -> str:
    return dtype if dtype == "bytes" else "float32" if "float" in dtype else "int64"


def _cast(values: Array, dtype: str) -> Array:
    if dtype == "bfloat16":
        return (values.view(np.int32) >> 16).astype(np.int16)
    return values if dtype == "bytes" else values.astype(dtype, copy=False)


def _filler(dtype: str) -> Any:
    """What TFDS gives for an optional value that is absent."""
    special = {"bytes": b"", "bool": False, "bfloat16": np.uint16(0xFF7F).view(np.int16)}
    if dtype in special:
        return special[dtype]
    return (np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)).min

"""Decoding one of TFDS's features, for a whole batch, from the keys that it is stored under.

A leaf reads one `Item`, which is a tensor. Its levels are the lists that enclose the item, such as
a Sequence or a Video, outermost first.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Array, Ints, Mask, object_array, split_runs, storage_dtype
from tfbridge.errors import CorruptRecordError, FeatureError, RowError
from tfbridge.example.encoded import EncodedImage
from tfbridge.example.specs import AnySpec, FixedLen, Spec
from tfbridge.example.wire import Buffer
from tfbridge.features.fields import Field, ImageDecoder, Leaf, Parsed, TensorSpec, row_of
from tfbridge.features.leaves import Partition, Variable
from tfbridge.tfds.features import Item
from tfbridge.tfds.info import Shape

Level = tuple[str, "int | None"]  # The kind and length of a `Repeated`.

METADATA_MISMATCH = "The shard disagrees with features.json: prepare the dataset anew."
# Images are decoded into one array only up to this size, as the metadata may be wrong about it.
_MAX_PREALLOCATED_PIXELS = 1 << 20
_BFLOAT16_MIN_BITS = 0xFF7F


@dataclass(frozen=True)
class _Stored(Leaf):
    """A leaf that reads `item`, which is stored under `key` and inside `levels` of lists."""

    key: str
    item: Item
    levels: tuple[Level, ...]

    @property
    def specs(self) -> Mapping[str, Spec]:
        return {key: spec for source in self._sources for key, spec in source.specs.items()}

    @property
    def _sources(self) -> Sequence[Variable]:
        """The leaves that read the stored values, before any decoding."""
        raise NotImplementedError

    def _make_source(self, key: str, dtype: str, shape: tuple[int, ...]) -> Variable:
        if len(self.levels) < 2:
            return Variable(key, dtype, shape)
        # Lists of lists are stored as flat values, with the lengths at each inner level.
        partitions = tuple(
            Partition("RowLengths", f"{key}/ragged_row_lengths_{level}")
            for level in range(len(self.levels) - 1)
        )
        return Variable(f"{key}/ragged_flat_values", dtype, shape, partitions)

    def _require_counts(self, counts: Ints, expected: Ints | int, unit: str) -> None:
        """Raise for the first row whose count differs from what is expected."""
        is_wrong = counts != expected
        if is_wrong.any():
            row = int(is_wrong.argmax())
            expected_count = np.broadcast_to(expected, counts.shape)[row]
            problem = f"expected {expected_count} {unit}, found {counts[row]}. {METADATA_MISMATCH}"
            raise self.mismatch(row, (), problem)


@dataclass(frozen=True)
class Listed(_Stored):
    """A tensor whose values are stored as one flat list."""

    @property
    def can_be_read(self) -> bool:
        """Whether the number of stored values is enough to work out the tensor's shape."""
        shape = self._shape
        is_in_lists = self._depth > 0
        has_no_values = 0 in shape
        if None not in shape:
            return not (is_in_lists and has_no_values)
        if shape.count(None) > 1 or is_in_lists or has_no_values:
            return False
        return self.item.dtype != "bytes" or shape[0] is None

    @functools.cached_property
    def form(self) -> TensorSpec:
        if self._shape[:1] == (None,):
            return TensorSpec(self.item.dtype, self._shape[1:], 1)
        return TensorSpec(self.item.dtype, self._shape, self._depth)

    @property
    def feature_specs(self) -> Mapping[str, AnySpec]:
        item = self.item
        if self.levels or item.is_optional or not all(item.shape):
            return self.specs
        default = b"" if item.is_text else None
        shape = cast("tuple[int, ...]", item.shape)
        return {self.key: FixedLen(shape, stored_dtype(item.dtype), default)}

    def read(self, parsed: Parsed) -> Field:
        (source,) = self._sources
        spec = self.form
        values, lengths, _ = source.read(parsed)
        values = _cast(values, spec.dtype)
        if spec.depth:
            return Field(values, lengths)
        if spec.has_variable_size:
            shape = [size or -1 for size in spec.shape]
            tensors = [row.reshape(shape).copy() for row in split_runs(values, lengths[0])]
            return Field(object_array(tensors))

        values_per_row = math.prod(spec.shape)  # type: ignore[arg-type]
        # TFDS leaves out only a text that is optional, and cannot leave one out of a list.
        is_optional = self.item.is_optional or (self.item.is_text and not self.levels)
        is_absent = ~parsed.columns[source.key].present & is_optional
        self._require_counts(lengths[0], np.where(is_absent, 0, values_per_row), "value(s)")
        num_present = int((~is_absent).sum())
        values = values.reshape(num_present, *spec.shape)
        if is_absent.any():
            values = self._fill_absent_rows(values, is_absent)
        return Field(values)

    def _fill_absent_rows(self, values: Array, is_absent: Mask) -> Array:
        fill_value = _absent_value(self.item.dtype)
        # TFDS passes a float64's minimum through the float32 that it stores.
        if self.item.dtype == "float64":
            fill_value = -np.inf
        filled = np.full((len(is_absent), *values.shape[1:]), fill_value, values.dtype)
        filled[~is_absent] = values
        return filled

    @property
    def _depth(self) -> int:
        """The number of levels of lists. A lone Sequence is just a further dimension."""
        kinds = [kind for kind, _ in self.levels]
        return 0 if kinds == ["Sequence"] else len(kinds)

    @property
    def _shape(self) -> Shape:
        """The item's shape, after the length of any level that counts as a dimension."""
        leading_sizes = [length for _, length in self.levels[self._depth :]]
        return (*leading_sizes, *self.item.shape)

    @functools.cached_property
    def _sources(self) -> Sequence[Variable]:
        spec = self.form
        element_shape: tuple[int, ...] = ()
        if spec.depth or spec.has_variable_size:
            element_shape = tuple(size for size in spec.shape if size is not None)
        return [self._make_source(self.key, stored_dtype(spec.dtype), element_shape)]


@dataclass(frozen=True)
class Encoded(_Stored):
    """Items that are stored as one bytes value each: images, and raw or compressed tensors."""

    @property
    def decodes_images(self) -> bool:  # type: ignore[override]
        return self.item.encoding == "image"

    @functools.cached_property
    def form(self) -> TensorSpec:
        item = self.item
        depth = len(self.levels)
        if self._first_axis_is_list:
            return TensorSpec(item.dtype, item.shape[1:], depth + 1)
        if self._stacks_innermost_list:
            _, length = self.levels[-1]
            stacked_size = length if depth == 1 else None
            return TensorSpec(item.dtype, (stacked_size, *item.shape), depth - 1)
        return TensorSpec(item.dtype, item.shape, depth)

    @property
    def feature_specs(self) -> Mapping[str, AnySpec]:
        item = self.item
        if self.levels or not self.decodes_images or item.dtype == "float32":
            return self.specs
        return {self.key: EncodedImage(item.shape[2] or 0, item.dtype)}

    def read(self, parsed: Parsed) -> Field:
        source = self._sources[0]
        item = self.item
        column = parsed.columns[source.key]
        lengths = source.levels(parsed)
        is_optional = item.is_optional and not self.levels
        is_absent = ~column.present & is_optional
        if not self.levels:
            self._require_counts(lengths[0], np.where(is_absent, 0, 1), "value(s)")
        elif (fixed_length := self._fixed_length) is not None:
            self._require_counts(lengths[0], fixed_length, "items")

        arrays = self._decode_items(parsed, column.values, lengths)
        for row in np.flatnonzero(is_absent).tolist():
            shape = [size or 0 for size in item.shape]
            arrays.insert(row, np.full(shape, _absent_value(item.dtype), storage_dtype(item.dtype)))
        return self._make_field(arrays, lengths[: len(self.levels)])

    def _decode_items(self, parsed: Parsed, spans: Ints, lengths: tuple[Ints, ...]) -> Any:
        """Decode the bytes at each span, into a list of arrays or one array of equal images."""
        item = self.item
        codecs = parsed.image_codecs
        arrays: Any
        if codecs.decode_pngs and self._can_preallocate():
            arrays = np.empty((len(spans), *item.shape), np.uint8)
            is_decoded = codecs.decode_pngs(parsed.data, spans, arrays)
            pending = np.flatnonzero(~is_decoded).tolist()
        else:
            arrays = [None] * len(spans)
            pending = list(range(len(spans)))

        shapes = self._item_shapes(parsed, len(spans))
        for index, (start, end) in zip(pending, spans[pending].tolist()):
            try:
                arrays[index] = decode_item(
                    item, parsed.data[start:end], shapes[index], codecs.decode
                )
            except FeatureError as error:
                raise self.mismatch(index, lengths, str(error)) from None
            except CorruptRecordError as error:
                failure = CorruptRecordError(f"feature {self.key!r}: {error}")
                raise RowError(row_of(index, lengths), failure) from None
        return arrays

    def _can_preallocate(self) -> bool:
        """Return whether the items are small uint8 images that all have one known shape."""
        shape = self.item.shape
        if not self.decodes_images or self.item.dtype != "uint8" or len(shape) < 3:
            return False
        height, width, channels = shape[:3]
        if not (height and width and channels):
            return False
        return height * width <= min(_MAX_PREALLOCATED_PIXELS, limits.current["image_pixels"])

    @property
    def _fixed_length(self) -> int | None:
        """The length of the enclosing list, if there is just one and its length is fixed."""
        if len(self.levels) != 1:
            return None
        _, length = self.levels[0]
        return length

    @property
    def _first_axis_is_list(self) -> bool:
        """Whether only a tensor's first size varies, which makes it one more level of lists."""
        shape = self.item.shape
        return not self.decodes_images and shape[:1] == (None,) and None not in shape[1:]

    @property
    def _stacks_innermost_list(self) -> bool:
        """Whether the innermost list of items becomes one tensor.

        A sequence or video does if its whole shape is known. So does a video whose frame size
        varies. Where only the length varies, it stays a ragged list.
        """
        if not self.levels:
            return False
        kind, _ = self.levels[-1]
        if None in self.item.shape:
            return kind == "Video"
        return kind in ("Sequence", "Video") and self._fixed_length is not None

    @functools.cached_property
    def _sources(self) -> Sequence[Variable]:
        if self.decodes_images or self.item.shape.count(None) < 2:
            return [self._make_source(self.key, "bytes", ())]
        # The number of bytes cannot tell two unknown sizes, so the shape is stored too.
        return [
            self._make_source(f"{self.key}/value", "bytes", ()),
            self._make_source(f"{self.key}/shape", "int64", (len(self.item.shape),)),
        ]

    def _item_shapes(self, parsed: Parsed, num_items: int) -> Sequence[Sequence[int | None]]:
        """Return the shape of each item: the one stored beside it, or else the declared one."""
        if len(self._sources) == 1:
            return [self.item.shape] * num_items
        value_source, shape_source = self._sources
        value_counts = parsed.columns[value_source.key].lengths
        size_counts = parsed.columns[shape_source.key].lengths
        self._require_counts(size_counts, value_counts * len(self.item.shape), "sizes under /shape")
        shapes: list[list[int]] = shape_source.read(parsed).values.tolist()
        return shapes

    def _make_field(self, arrays: list[Array], lengths: tuple[Ints, ...]) -> Field:
        if self._first_axis_is_list:
            first_sizes = np.array(list(map(len, arrays)), np.int64)
            empty = self._stack([], self.form.shape)  # So that there is always something to join.
            return Field(np.concatenate([empty, *arrays]), (*lengths, first_sizes))
        if self._stacks_innermost_list:
            groups = split_runs(arrays, lengths[-1])
            lengths = lengths[:-1]
            for index, group in enumerate(groups):
                shapes = {frame.shape for frame in group}
                if len(shapes) > 1:
                    problem = f"expected frames of one size, found {sorted(shapes)[:2]}."
                    raise self.mismatch(index, lengths, f"{problem} Read them with skip_decoding.")
            arrays = [self._stack(group, self.item.shape) for group in groups]
        if self.form.has_variable_size:
            return Field(object_array(list(map(np.ascontiguousarray, arrays))), lengths)
        return Field(self._stack(arrays, self.form.shape), lengths)

    def _stack(self, arrays: list[Array], item_shape: Shape) -> Array:
        if len(arrays):
            return np.asarray(arrays)
        sizes = [size or 0 for size in item_shape]
        return np.empty((0, *sizes), storage_dtype(self.item.dtype))


def decode_item(
    item: Item, data: Any, shape: Sequence[int | None], decode_image: ImageDecoder
) -> Array:
    """Decode one item from its bytes. `shape` is the item's, or the one that is stored with it."""
    if item.encoding != "image":
        array = _decode_tensor(data, item, shape)
    elif item.dtype == "float32":  # Each pixel's four channels are the bytes of a float.
        array = np.ascontiguousarray(decode_image(data, 4, "uint8")).view("<f4")
    else:
        channels = item.shape[2] or 0  # With 0, it keeps those of the file.
        array = decode_image(data, channels, item.dtype)
    require_shape(item.shape, array.shape)
    return array


def require_shape(declared: Shape, found: Shape) -> None:
    """Raise `FeatureError` if a size differs from the declared one. None allows any size."""
    if found == declared:
        return
    for declared_size, size in zip(declared, found):
        if declared_size not in (None, size):
            raise FeatureError(f"expected the shape {declared}, found {found}. {METADATA_MISMATCH}")


def _decode_tensor(data: Buffer, item: Item, shape: Sequence[int | None]) -> Array:
    try:
        raw = bytearray(_decompress(data) if item.encoding == "zlib" else data)
    except zlib.error as error:
        raise CorruptRecordError(f"its zlib stream is damaged ({error}). Restore it.") from None
    is_bool = item.dtype == "bool"
    try:
        if any(size is not None and size < 0 for size in shape):
            raise ValueError(shape)
        array = np.frombuffer(raw, "uint8" if is_bool else storage_dtype(item.dtype))
        array = array.reshape([-1 if size is None else size for size in shape])
    except ValueError:
        expected = f"{item.dtype} of the shape {tuple(shape)}"
        raise FeatureError(
            f"expected {expected}, found {len(raw)} bytes. {METADATA_MISMATCH}"
        ) from None
    if is_bool:
        return np.asarray(array != 0)
    return array


def _decompress(data: Buffer) -> bytes:
    stream = zlib.decompressobj()
    limit = limits.current["record_bytes"]
    raw = stream.decompress(data, limit + 1)
    if len(raw) > limit:
        raise limits.exceeded_error("record_bytes", "more in a compressed tensor")
    if not stream.eof:
        raise zlib.error("it is truncated")
    return raw


def stored_dtype(dtype: str) -> str:
    """Return the type of the list in an Example that holds values of `dtype`."""
    if dtype == "bytes":
        return "bytes"
    if "float" in dtype:
        return "float32"
    return "int64"


def _cast(values: Array, dtype: str) -> Array:
    if dtype == "bytes":
        return values
    if dtype == "bfloat16":  # NumPy lacks it. Its bits are the high half of a float32.
        return (values.view(np.int32) >> 16).astype(np.int16)
    return values.astype(dtype, copy=False)


def _absent_value(dtype: str) -> object:
    """Return what TFDS gives for an optional value that is absent."""
    if dtype == "bytes":
        return b""
    if dtype == "bool":
        return False
    if dtype == "bfloat16":
        return np.uint16(_BFLOAT16_MIN_BITS).view(np.int16)
    if "float" in dtype:
        return np.finfo(dtype).min
    return np.iinfo(dtype).min

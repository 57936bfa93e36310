"""Adding Arrow arrays to a batch as flat columns, with no Python step for each value.

A *file struct* is the {bytes, path} struct in which Hugging Face's datasets keep an image or audio.
"""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from tfbridge.arrays import Bytes, Ints, Mask
from tfbridge.errors import TFBridgeError
from tfbridge.features.fields import row_of
from tfbridge.storage.discovery import locate
from tfbridge.tools.convert import python_values
from tfbridge.tools.convert.choices import MAX_DEPTH, type_option
from tfbridge.tools.convert.columns import Batch, Nesting
from tfbridge.tools.convert.key_stats import StatsHints
from tfbridge.tools.convert.number_text import remove_unambiguous_grouping

_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_BYTES_TYPES = {pa.string(), pa.large_string(), pa.binary(), pa.large_binary()}
_PLAIN_TYPE_OF_VIEW = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_OFFSET_BYTES = 8  # In an array of the type `large_binary`.


def add_table(batch: Batch, table: pa.Table | pa.RecordBatch, may_open_paths: bool = False) -> None:
    """Add the wanted columns of a table.

    With `may_open_paths`, a file struct that has only a path is read from that path.
    """
    reader = _ArrayReader(batch, may_open_paths)
    for name, column in zip(table.column_names, table.columns):
        if batch.choices.wants(name):
            reader.add(name, batch.all_rows(), column)


def add_column(batch: Batch, key: str, column: pa.Array, nesting: Nesting | None = None) -> None:
    """Add one array, which has a value for each item of `nesting`, or else for each row."""
    if nesting is None:
        nesting = batch.all_rows()
    _ArrayReader(batch, may_open_paths=False).add(key, nesting, column)


def add_pandas_array(batch: Batch, key: str, column: Any) -> None:
    """Add a pandas array of one value for each row, through Arrow or else value by value."""
    array = None
    # Not objects: Arrow would take arrays for lists, and refuses images.
    if column.dtype.name != "object":
        # It also refuses some other columns, such as sparse and complex ones.
        with contextlib.suppress(pa.ArrowException, TypeError):
            array = pa.array(column, from_pandas=True)
    if array is not None:
        add_column(batch, key, array)
        return
    values = [None if is_null else value for value, is_null in zip(column, column.isna())]
    python_values.add_values(batch, key, batch.all_rows(), values)


def holds_files(arrow_type: pa.DataType) -> bool:
    """Return whether a type is a file struct, or has one inside."""
    if _is_file_struct(arrow_type):
        return True
    return any(holds_files(field.type) for field in _fields_of(arrow_type))


def to_bounds_and_data(array: pa.Array) -> tuple[Ints, Bytes]:
    """Return the bounds of the values in an array of text or bytes, and the data that they cut."""
    array = array.cast(pa.large_binary())
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, _OFFSET_BYTES * array.offset)
    return bounds, np.frombuffer(data or b"", np.uint8)


def to_mask(booleans: pa.Array) -> Mask:
    """Return an Arrow array of booleans as a NumPy array."""
    mask: Mask = booleans.to_numpy(zero_copy_only=False)
    return mask


class _ArrayReader:
    """Takes nested Arrow arrays apart, and adds their innermost values to a batch."""

    def __init__(self, batch: Batch, may_open_paths: bool) -> None:
        self._batch = batch
        self._may_open_paths = may_open_paths

    def add(self, key: str, nesting: Nesting, array: pa.Array | pa.ChunkedArray) -> None:
        """Add an array of any type, which has a value for each item of `nesting`."""
        batch = self._batch
        batch.seen_keys.add(key)
        array = _to_plain_array(array)
        arrow_type = array.type
        depth = len(nesting.levels) + key.count("/")
        if batch.choices.types.get(key) == "json" or depth > MAX_DEPTH:
            if _is_tensor(arrow_type):  # Hugging Face's fail in `to_pylist` if they hold a null.
                array = array.storage
            python_values.add_values(batch, key, nesting, array.to_pylist())
        elif isinstance(arrow_type, pa.BaseExtensionType):
            self._add_extension(key, nesting, array)
        elif types.is_dictionary(arrow_type):
            self.add(key, nesting, array.dictionary_decode())
        elif types.is_map(arrow_type):
            entry_type = pa.struct([arrow_type.key_field, arrow_type.item_field])
            self.add(key, nesting, array.cast(pa.list_(entry_type)))
        elif _is_file_struct(arrow_type):
            self._add_files(key, nesting, array)
        elif types.is_struct(arrow_type):
            for field, values in zip(arrow_type, array.flatten()):
                self.add(f"{key}/{field.name}", nesting, values)
        elif isinstance(arrow_type, _LIST_TYPES):
            self._add_lists(key, nesting, array)
        elif types.is_null(arrow_type):
            batch.add_empty_lists(key, nesting.drop_nulls(np.ones(len(array), bool)))
        else:
            self._add_scalars(key, nesting, array)

    def _add_scalars(self, key: str, nesting: Nesting, array: pa.Array) -> None:
        batch = self._batch
        if array.type in _BYTES_TYPES or types.is_fixed_size_binary(array.type):
            array = array.cast(pa.large_binary())
        nesting, array = _drop_nulls(nesting, array)
        arrow_type = array.type
        is_bytes = arrow_type in _BYTES_TYPES
        requested = batch.choices.types.get(key)
        try:
            if requested == "text" or (is_bytes and requested is None):
                text = array if is_bytes else array.cast(pa.large_string())
                bounds, data = to_bounds_and_data(text)
                batch.add_bytes(key, nesting, bounds, data)
                return
            numbers, unit = _to_numbers(array, requested)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            text_would_do = requested not in (None, "text") or types.is_decimal(arrow_type)
            advice = type_option(key, "text" if text_would_do else "json")
            problem = (
                f"its {arrow_type} cannot be stored, here or just below ({error}). Pass {advice}."
            )
            raise batch.error(key, Nesting(nesting.rows), 0, problem) from None
        values = numbers.to_numpy(zero_copy_only=False)
        batch.add_numbers(key, nesting, values, StatsHints(unit=unit))

    def _add_lists(self, key: str, nesting: Nesting, array: pa.Array) -> None:
        if not nesting.levels:  # Further in, a null list counts as an empty one.
            nesting, array = _drop_nulls(nesting, array)
        lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
        is_fixed = types.is_fixed_size_list(array.type) and not array.null_count
        self.add(key, nesting.enter_lists(lengths, is_fixed), array.flatten())

    def _add_extension(self, key: str, nesting: Nesting, array: pa.ExtensionArray) -> None:
        """Add a tensor for each row as an array, and any other extension type as its storage."""
        if not _is_tensor(array.type) or nesting.levels or key in self._batch.choices.types:
            self.add(key, nesting, array.storage)
            return
        nesting, array = _drop_nulls(nesting, array)
        row = _find_row_with_null(array.storage)
        if row is not None:
            advice = f"Fill it in, or keep the null with {type_option(key, 'json')}."
            raise self._batch.error(key, nesting, row, f"its tensor holds a null. {advice}")
        if not len(array):
            return
        if isinstance(array.type, pa.FixedShapeTensorType):
            tensors = array.to_numpy_ndarray()
        else:
            tensors = array.to_numpy(False)  # Hugging Face's. The argument is `zero_copy_only`.
        python_values.add_values(self._batch, key, nesting, list(tensors))

    def _add_files(self, key: str, nesting: Nesting, array: pa.StructArray) -> None:
        """Add the contents of file structs under `key`, and any paths under KEY/path."""
        fields = {field.name: values for field, values in zip(array.type, array.flatten())}
        contents = fields["bytes"].to_pylist()
        paths = fields["path"].to_pylist()
        for item, path in enumerate(paths):
            if contents[item] is None and path is not None:
                contents[item] = self._read_file(key, nesting, item, path)
        if any(paths):
            self.add(f"{key}/path", nesting, fields["path"])
        is_null = np.array([content is None for content in contents], bool)
        contents = [content for content in contents if content is not None]
        self._batch.add_bytes_list(key, nesting.drop_nulls(is_null), contents)

    def _read_file(self, key: str, nesting: Nesting, item: int, path: str) -> bytes:
        # An untrusted table must not be able to have local files copied into the shards.
        if not self._may_open_paths:
            problem = (
                f"it names the file {path!r}, and does not hold it. Load the table with Hugging "
                "Face's datasets, and give that to write_records."
            )
        else:
            try:
                return locate(path).read_bytes()
            except (OSError, TFBridgeError) as error:
                problem = f"its file cannot be read ({error}). Restore it, or leave the row out."
        raise self._batch.error(key, nesting, item, problem)


def _to_numbers(array: pa.Array, requested: str | None) -> tuple[pa.Array, str]:
    """Return an array as numbers that NumPy can hold, and their unit if they are times.

    `requested` is the type that the user asked for. Arrow's errors are raised as they are.
    """
    arrow_type = array.type
    if requested and arrow_type in _BYTES_TYPES:
        text = remove_unambiguous_grouping(array.cast(pa.large_string()), "int" in requested)
        return text.cast("float64" if "float" in requested else requested), ""
    if types.is_decimal(arrow_type):
        return _decimals_to_numbers(array, requested), ""
    if types.is_temporal(arrow_type) and not types.is_interval(arrow_type):
        return array.view(f"int{arrow_type.bit_width}"), str(arrow_type)
    if types.is_integer(arrow_type) or types.is_floating(arrow_type):
        return array, ""
    if types.is_boolean(arrow_type):
        return array, ""
    raise pa.ArrowNotImplementedError("no feature holds that")


def _decimals_to_numbers(array: pa.Array, requested: str | None) -> pa.Array:
    if requested and "int" in requested:
        return array.cast(requested)
    if not requested and array.type.scale == 0:
        return array.cast("int64")
    return array.cast(pa.string()).cast("float64")  # Through text, which gives the nearest float.


def _is_tensor(arrow_type: pa.DataType) -> bool:
    """Return whether a type is Arrow's fixed-shape tensor, or one of Hugging Face's arrays."""
    return hasattr(arrow_type, "shape") and hasattr(arrow_type, "value_type")


def _is_file_struct(arrow_type: pa.DataType) -> bool:
    if not types.is_struct(arrow_type):
        return False
    if sorted(field.name for field in arrow_type) != ["bytes", "path"]:
        return False
    return arrow_type.field("bytes").type in (pa.binary(), pa.large_binary())


def _fields_of(arrow_type: pa.DataType) -> list[pa.Field]:
    return [arrow_type.field(index) for index in range(arrow_type.num_fields)]


def _to_plain_array(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return an array in one chunk, without string or binary views."""
    plain_type = _replace_view_types(array.type)
    if plain_type != array.type:
        array = array.cast(plain_type)
    if not isinstance(array, pa.ChunkedArray):
        return array
    if array.num_chunks == 1:
        return array.chunk(0)
    return array.combine_chunks()


def _replace_view_types(arrow_type: pa.DataType) -> pa.DataType:
    """Return a type with plain text and bytes for its views, which few of Arrow's kernels take."""
    if arrow_type in _PLAIN_TYPE_OF_VIEW:
        return _PLAIN_TYPE_OF_VIEW[arrow_type]
    if types.is_dictionary(arrow_type):
        value_type = _replace_view_types(arrow_type.value_type)
        return pa.dictionary(arrow_type.index_type, value_type, arrow_type.ordered)
    fields = _fields_of(arrow_type)
    plain_fields = [field.with_type(_replace_view_types(field.type)) for field in fields]
    if plain_fields == fields:
        return arrow_type
    if types.is_struct(arrow_type):
        return pa.struct(plain_fields)
    item_field = plain_fields[0]
    if types.is_map(arrow_type):
        key_field, value_field = item_field.type
        return pa.map_(key_field, value_field)
    if types.is_fixed_size_list(arrow_type):
        return pa.list_(item_field, arrow_type.list_size)
    if types.is_list(arrow_type) or types.is_large_list(arrow_type):
        return pa.large_list(item_field)
    return arrow_type


def _find_row_with_null(lists: pa.Array) -> int | None:
    """Return the first row of an array of nested lists that has a null at any depth."""
    if lists.null_count:
        return int(to_mask(lists.is_null()).argmax())
    if not isinstance(lists.type, _LIST_TYPES):
        return None
    item = _find_row_with_null(lists.flatten())
    if item is None:
        return None
    return row_of(item, [pc.list_value_length(lists).to_numpy()])


def _drop_nulls(nesting: Nesting, array: pa.Array) -> tuple[Nesting, pa.Array]:
    if not array.null_count:
        return nesting, array
    return nesting.drop_nulls(to_mask(array.is_null())), array.drop_null()

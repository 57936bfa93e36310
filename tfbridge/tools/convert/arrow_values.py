"""Columns from Arrow's arrays, with no Python step for each value."""

from __future__ import annotations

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
from tfbridge.tools.convert.columns import MAX_DEPTH, Batch, Nesting, option
from tfbridge.tools.convert.number_text import without_plain_grouping

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType
_BYTES = {pa.string(), pa.large_string(), pa.binary(), pa.large_binary()}
_PLAIN_OF_VIEW = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def add_table(batch: Batch, table: Any, may_open_paths: bool = False) -> None:
    """Add the wanted columns of a table or a record batch.

    With `may_open_paths`, files that Hugging Face's images and sounds only name are read.
    """
    for name, column in zip(table.column_names, table.columns):
        if batch.choices.wants(name):
            _Reading(batch, may_open_paths).add(name, batch.all_rows(), column)


def add_column(batch: Batch, key: str, column: Any, nesting: Nesting | None = None) -> None:
    """Add one array, which has a value for each item of `nesting`, or else for each row."""
    _Reading(batch, False).add(key, nesting or batch.all_rows(), column)


def holds_files(kind: Any) -> bool:
    """Whether a type is, or holds, the one in which Hugging Face keeps a file."""
    return _is_file(kind) or any(holds_files(kind.field(n).type) for n in range(kind.num_fields))


def bytes_in(array: Any) -> tuple[Ints, Bytes]:
    """The bounds of the values of an array of text or bytes, and the data in which they lie."""
    array = array.cast(pa.large_binary())
    _, offsets, data = array.buffers()
    cuts = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return cuts, np.frombuffer(data or b"", np.uint8)


def mask_of(booleans: Any) -> Mask:
    return booleans.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


class _Reading:
    def __init__(self, batch: Batch, may_open_paths: bool) -> None:
        self._batch, self._may_open_paths = batch, may_open_paths

    def add(self, key: str, nesting: Nesting, array: Any) -> None:
        batch = self._batch
        batch.keys.add(key)
        if (plain := _without_views(array.type)) != array.type:
            array = array.cast(plain)
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
        kind, wanted = array.type, batch.choices.types.get(key)
        if wanted == "json" or len(nesting.levels) + key.count("/") > MAX_DEPTH:
            # Hugging Face's arrays cannot list themselves if they hold a null.
            stored = array.storage if _is_tensor(kind) else array
            python_values.add_values(batch, key, nesting, stored.to_pylist())
        elif isinstance(kind, pa.BaseExtensionType):
            self._add_extension(key, nesting, array)
        elif types.is_dictionary(kind):
            self.add(key, nesting, array.dictionary_decode())
        elif types.is_map(kind):
            self.add(
                key, nesting, array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
            )
        elif _is_file(kind):
            self._add_files(key, nesting, array)
        elif types.is_struct(kind):
            for field, values in zip(kind, array.flatten()):
                self.add(f"{key}/{field.name}", nesting, values)
        elif isinstance(kind, _LISTS):
            self._add_lists(key, nesting, array)
        elif types.is_null(kind):
            batch.add_empty(key, nesting.without(np.ones(len(array), bool)))
        else:
            is_bytes = kind in _BYTES or types.is_fixed_size_binary(kind)
            array = array.cast(pa.large_binary()) if is_bytes else array
            self._add_values(key, *_without_nulls(nesting, array))

    def _add_values(self, key: str, nesting: Nesting, array: Any) -> None:
        batch, kind, unit = self._batch, array.type, ""
        wanted = batch.choices.types.get(key)
        try:
            if kind in _BYTES and wanted not in (None, "text"):
                text = without_plain_grouping(array.cast(pa.large_string()), "int" in wanted)
                array = text.cast("float64" if "float" in wanted else wanted)
            elif kind in _BYTES or wanted == "text":
                text = array if kind in _BYTES else array.cast(pa.large_string())
                return batch.add_bytes(key, nesting, *bytes_in(text))
            elif types.is_decimal(kind) and "int" in (wanted or ("" if kind.scale else "int64")):
                array = array.cast(wanted or "int64")
            elif types.is_decimal(kind):  # Through text, which gives the nearest float.
                array = array.cast(pa.string()).cast("float64")
            elif types.is_temporal(kind) and not types.is_interval(kind):
                array, unit = array.view(f"int{kind.bit_width}"), str(kind)
            elif not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
                raise pa.ArrowNotImplementedError("no feature holds that")
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            advice = option(
                key, "text" if wanted not in (None, "text") or types.is_decimal(kind) else "json"
            )
            problem = f"its {kind} cannot be stored, here or just below ({error}). Pass {advice}."
            raise batch.error(key, Nesting(nesting.rows), 0, problem) from None
        batch.add_numbers(key, nesting, array.to_numpy(zero_copy_only=False), unit=unit)

    def _add_lists(self, key: str, nesting: Nesting, array: Any) -> None:
        if not nesting.levels:  # Further in, a null list counts as an empty one.
            nesting, array = _without_nulls(nesting, array)
        lengths = pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)
        is_fixed = types.is_fixed_size_list(array.type) and not array.null_count
        self.add(key, nesting.inside(lengths, is_fixed), array.flatten())

    def _add_extension(self, key: str, nesting: Nesting, array: Any) -> None:
        """Add Arrow's tensors and Hugging Face's arrays as arrays, and others as stored."""
        if not _is_tensor(array.type) or nesting.levels or key in self._batch.choices.types:
            return self.add(key, nesting, array.storage)
        nesting, array = _without_nulls(nesting, array)
        if (row := _first_row_with_null(array.storage)) is not None:
            advice = f"Fill it in, or keep the null with {option(key, 'json')}."
            raise self._batch.error(key, nesting, row, f"its tensor holds a null. {advice}")
        if len(array):
            is_arrows = isinstance(array.type, pa.FixedShapeTensorType)
            arrays = array.to_numpy_ndarray() if is_arrows else array.to_numpy(False)
            python_values.add_values(self._batch, key, nesting, list(arrays))

    def _add_files(self, key: str, nesting: Nesting, array: Any) -> None:
        fields = dict(zip((field.name for field in array.type), array.flatten()))
        files, paths = fields["bytes"].to_pylist(), fields["path"].to_pylist()
        for place, path in enumerate(paths):
            if files[place] is None and path is not None:
                files[place] = self._file_at(key, nesting, place, path)
        if any(paths):
            self.add(f"{key}/path", nesting, fields["path"])
        nesting = nesting.without(np.array([file is None for file in files], bool))
        files = [file for file in files if file is not None]
        self._batch.add_each(key, nesting, files)

    def _file_at(self, key: str, nesting: Nesting, place: int, path: str) -> bytes:
        # A stranger's table must not have any file of this machine copied into the shards.
        problem = (
            f"it names the file {path!r}, and does not hold it. Load the table with Hugging Face's "
            "datasets, and give that to write_records."
        )
        if self._may_open_paths:
            try:
                return locate(path).read_bytes()
            except (OSError, TFBridgeError) as error:
                problem = f"its file cannot be read ({error}). Restore it, or leave the row out."
        raise self._batch.error(key, nesting, place, problem)


def _is_tensor(kind: Any) -> bool:
    return hasattr(kind, "shape") and hasattr(kind, "value_type")


def _is_file(kind: Any) -> bool:
    is_pair = types.is_struct(kind) and sorted(field.name for field in kind) == ["bytes", "path"]
    return is_pair and kind.field("bytes").type in (pa.binary(), pa.large_binary())


def _without_views(kind: Any) -> Any:
    """Return a type with plain text and bytes for its views, which few of Arrow's kernels take."""
    if kind in _PLAIN_OF_VIEW:
        return _PLAIN_OF_VIEW[kind]
    if types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    fields = [kind.field(number) for number in range(kind.num_fields)]
    plain = [field.with_type(_without_views(field.type)) for field in fields]
    if plain == fields:
        return kind
    if types.is_struct(kind):
        return pa.struct(plain)
    if types.is_map(kind):
        return pa.map_(*plain[0].type)
    if types.is_fixed_size_list(kind):
        return pa.list_(plain[0], kind.list_size)
    return pa.large_list(plain[0]) if types.is_list(kind) or types.is_large_list(kind) else kind


def _first_row_with_null(lists: Any) -> int | None:
    """Return the first row of an array of nested lists that has a null at any depth."""
    if lists.null_count:
        return int(mask_of(lists.is_null()).argmax())
    if not isinstance(lists.type, _LISTS):
        return None
    if (item := _first_row_with_null(lists.flatten())) is None:
        return None
    return row_of(item, [pc.list_value_length(lists).to_numpy()])


def _without_nulls(nesting: Nesting, array: Any) -> tuple[Nesting, Any]:
    if not array.null_count:
        return nesting, array
    return nesting.without(mask_of(array.is_null())), array.drop_null()

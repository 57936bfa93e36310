"""The table of what the user's `episode` function returns, and how it is built.

A row is one NumPy record, with a field for each key. The field holds either the step's numbers, or
a cell, which points to the value's bytes, and the number of the reader that decodes them.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tfbridge.arrays import Array, Ints, without_repeats
from tfbridge.episodes.index.scanning import HeapBuilder
from tfbridge.episodes.index.schema import CELL, IN_HEAP, read_heap
from tfbridge.episodes.lazy import EpisodeData, LazyColumn
from tfbridge.episodes.result_columns import KEEP, Column, checked_columns, common_length
from tfbridge.episodes.table import StepSpec, Table, TableData
from tfbridge.episodes.value_readers import BYTES_READER, ValueReader, ValueType, common_shape
from tfbridge.errors import ArgumentError, FeatureError
from tfbridge.host.shared_log import SharedLog

_CELL_AND_READER = np.dtype([("cell", CELL), ("reader", "<u4")])
_RAW_CELL = np.dtype((np.void, CELL.itemsize))  # Quicker to copy than field by field.
_BUFFER_BYTES = 8 << 20
_BUFFER_ROW_NUMBERS = _BUFFER_BYTES // 8


class _Logs(NamedTuple):
    """The shared memory of a `MappedTable`."""

    rows: SharedLog
    heap: SharedLog
    kept: SharedLog  # The numbers of the rows that are frames. It is empty if all are.


class MappedTable(Table):
    """The steps that the function returned. Ranks that got the same bytes share one copy."""

    def __init__(
        self,
        keys: dict[str, StepSpec],
        lengths: Ints,
        heap_sizes: Ints,
        logs: _Logs,
        row_dtype: np.dtype[Any],
        is_all_kept: bool,
    ) -> None:
        super().__init__(keys, lengths, heap_sizes)
        self._logs = logs
        self._row_dtype = row_dtype
        self._is_all_kept = is_all_kept

    @functools.cached_property
    def kept(self) -> Ints | None:
        if self._is_all_kept:
            return None
        return np.frombuffer(self._logs.kept.data(), np.int64)

    def reader_numbers(self, key: str, rows: Ints) -> Array:
        return self._data.reader_numbers[key][rows]

    def identity(self) -> str:
        content = self._logs.rows.digest() + self._logs.heap.digest() + self.bounds.tobytes()
        return repr((self.keys, hashlib.sha256(content).hexdigest()))

    def _map_memory(self) -> TableData:
        rows = np.frombuffer(self._logs.rows.data(), self._row_dtype)
        columns = {}
        reader_numbers = {}
        for key, spec in self.keys.items():
            if spec.readers:
                columns[key] = rows[key]["cell"]
                reader_numbers[key] = rows[key]["reader"]
            else:
                columns[key] = rows[key]
        return TableData(columns, reader_numbers, self._logs.heap.data())


class MappedTableBuilder:
    """Builds a `MappedTable`. The first episode with steps decides its keys and their types.

    `name` identifies the shared memory. `optional_keys` may be None or absent in any episode.
    """

    def __init__(self, name: str, num_episodes: int, optional_keys: Sequence[str]) -> None:
        self._optional_keys = optional_keys
        self._logs = _Logs(
            SharedLog(f"rows {name}"), SharedLog(f"heap {name}"), SharedLog(f"kept {name}")
        )
        self._row_buffer: list[bytes] = []
        self._heap_buffer: list[bytes] = []
        self._kept_buffer: list[bytes] = []
        self._buffered_bytes = 0
        self._lengths = np.zeros(num_episodes, np.int64)
        self._heap_sizes = np.zeros(num_episodes, np.int64)
        self._num_rows = 0
        self._is_all_kept = True
        self._first_episode: int | None = None
        self._row_dtype: np.dtype[Any] = np.dtype([])
        self._row_keys: tuple[str, ...] = ()
        self._types: dict[str, ValueType] = {}
        # For each key with cells, its readers and their numbers. Rows start as zeros, so an
        # optional key's reader 0 is the one for a missing value.
        self._readers: dict[str, dict[ValueReader | None, int]] = {
            key: {None: 0} for key in optional_keys
        }

    def add(self, number: int, episode: EpisodeData, result: object) -> None:
        """Add the function's result for an episode. An error does not name the episode."""
        if result is None:
            return
        columns = checked_columns(result, episode, self._optional_keys)
        length = common_length(columns)
        if not length:
            return
        keep = columns.pop(KEEP, None)
        if self._first_episode is None:
            self._choose_row_dtype(columns)
            self._first_episode = number
        missing = set(self._row_keys) - columns.keys() - set(self._optional_keys)
        if missing:
            raise self._mismatch(min(missing), "a value", "none")

        rows = np.zeros(length, self._row_dtype)
        heap = HeapBuilder()
        for key, column in columns.items():
            self._fill_field(key, column, rows, heap)
        self._add_kept_rows(keep, length)

        heap_data = heap.data()
        self._row_buffer.append(rows.tobytes())
        self._heap_buffer.append(heap_data)
        self._lengths[number] = length
        self._heap_sizes[number] = len(heap_data)
        self._num_rows += length
        self._buffered_bytes += rows.nbytes + len(heap_data)
        if self._buffered_bytes > _BUFFER_BYTES:
            self._flush()

    def build(self) -> MappedTable:
        """Return the table. It lacks any optional key that no episode had."""
        self._flush()
        keys = {}
        for key in self._row_keys:
            if key in self._types:
                dtype, shape = self._types[key]
                keys[key] = StepSpec(dtype, shape, tuple(self._readers.get(key, ())))
        return MappedTable(
            keys, self._lengths, self._heap_sizes, self._logs, self._row_dtype, self._is_all_kept
        )

    def _choose_row_dtype(self, columns: Mapping[str, Column]) -> None:
        fields: dict[str, DTypeLike] = {}
        for key, column in columns.items():
            if isinstance(column, LazyColumn) or column.dtype == object:
                fields[key] = _CELL_AND_READER
            else:
                fields[key] = (column.dtype, column.shape[1:])
        for key in self._optional_keys:
            fields[key] = _CELL_AND_READER
        if not fields:
            raise ArgumentError(f"expected columns from the episode function, found only {KEEP!r}")
        self._row_dtype = np.dtype(list(fields.items()), align=True)
        self._row_keys = self._row_dtype.names or ()

    def _fill_field(self, key: str, column: Column, rows: Array, heap: HeapBuilder) -> None:
        """Write one column into an episode's rows."""
        if key not in self._row_keys:
            raise self._mismatch(key, "no such key", "one")
        field = rows[key]
        if isinstance(column, LazyColumn):
            reader = column.reader
            value_type = reader.value_type()
            cells = _copy_small_values(column, heap)
        elif column.dtype == object:
            reader = BYTES_READER
            cells, value_type = _add_texts(key, column, heap)
        else:
            value_type = ValueType(column.dtype.name, column.shape[1:])
            self._update_type(key, value_type, field, has_cells=False)
            field[...] = column
            return
        self._update_type(key, value_type, field, has_cells=True)
        readers = self._readers.setdefault(key, {})
        field["reader"] = readers.setdefault(reader, len(readers))
        field["cell"].view(_RAW_CELL)[...] = cells.view(_RAW_CELL)

    def _update_type(self, key: str, found: ValueType, field: Array, has_cells: bool) -> None:
        """Check a column against the earlier ones of its key.

        Lazy columns may differ in their sizes, as two cameras do. Those sizes become unknown.
        """
        known = self._types.setdefault(key, found)
        expects_cells = field.dtype.names is not None
        if known == found and has_cells == expects_cells:
            return
        differ_only_in_size = known.dtype == found.dtype and len(known.shape) == len(found.shape)
        if has_cells and expects_cells and differ_only_in_size:
            self._types[key] = ValueType(known.dtype, common_shape(known.shape, found.shape))
            return
        if not has_cells and key in self._optional_keys:
            raise FeatureError(
                f"key {key!r}: expected a stored camera or None, as it is in optional_images, "
                f"found an array of {found}"
            )
        if known != found:
            raise self._mismatch(key, str(known), str(found))
        if expects_cells:
            raise self._mismatch(key, "a lazy column", "an array")
        raise self._mismatch(key, "an array", "a lazy column")

    def _mismatch(self, key: str, expected: str, found: str) -> FeatureError:
        return FeatureError(
            f"key {key!r}: expected {expected} in each step, as in episode {self._first_episode}, "
            f"found {found} from step 0 on. Return the same keys, dtypes and shapes for every "
            "episode."
        )

    def _add_kept_rows(self, keep: Column | None, length: int) -> None:
        """Note which of an episode's rows are frames. Nothing is stored until one is not."""
        if keep is not None:
            if keep.dtype != bool or keep.ndim != 1:
                raise FeatureError(
                    f"key {KEEP!r}: expected one bool for each step, found "
                    f"{ValueType(keep.dtype.name, keep.shape[1:])}. Compare it with something, or "
                    "rename it."
                )
            if self._is_all_kept and not keep.all():
                self._is_all_kept = False
                self._keep_all_earlier_rows()
        if self._is_all_kept:
            return
        if keep is None:
            keep = np.ones(length, bool)
        steps = np.flatnonzero(np.resize(keep, length))  # Resizing repeats a constant column.
        self._kept_buffer.append((self._num_rows + steps).tobytes())

    def _keep_all_earlier_rows(self) -> None:
        for start in range(0, self._num_rows, _BUFFER_ROW_NUMBERS):
            stop = min(start + _BUFFER_ROW_NUMBERS, self._num_rows)
            self._logs.kept.append(np.arange(start, stop))

    def _flush(self) -> None:
        buffers = (self._row_buffer, self._heap_buffer, self._kept_buffer)
        for log, buffer in zip(self._logs, buffers):
            log.append(b"".join(buffer))
            buffer.clear()
        self._buffered_bytes = 0


def _copy_small_values(column: LazyColumn, heap: HeapBuilder) -> Array:
    """Return a column's cells, with those that point into the stored heap moved to `heap`."""
    is_small = column.cells["offset"] >= IN_HEAP
    if not is_small.any():
        return column.cells
    values = [
        bytes(read_heap(column.episode.heap, offset, size))
        for offset, size, _ in column.cells[is_small].tolist()
    ]
    cells = column.cells.copy()
    cells[is_small] = heap.add_all(values)
    return cells


def _add_texts(key: str, column: Array, heap: HeapBuilder) -> tuple[Array, ValueType]:
    """Put a column of texts in the heap. Return their cells, or one if all are equal, and type."""
    texts = without_repeats(column).tolist()
    text_class = str if isinstance(texts[0], str) else bytes
    for step, text in enumerate(texts):
        if not isinstance(text, text_class):
            raise FeatureError(
                f"key {key!r}: expected numbers of one shape, or one {text_class.__name__}, for "
                f"each step, found {type(text).__name__} at step {step}"
            )
    if text_class is str:
        texts = [text.encode() for text in texts]
    return heap.add_all(texts), ValueType(text_class.__name__, ())

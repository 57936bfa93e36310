"""The interface of what `write_records` reads, and the sources for tables that are in memory.

A *source* gives tasks in the order of its rows. A *task* reads one batch, and may run on any
thread. pyarrow is optional, so `arrow_values` is imported only where it is needed.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, NamedTuple

from tfbridge.tools.convert.choices import Choices
from tfbridge.tools.convert.columns import Batch
from tfbridge.tools.inputs.parquet import choose_batch_size, import_pyarrow, table_bytes

if TYPE_CHECKING:
    import pyarrow as pa

Task = Callable[[], Batch]
Tasks = Generator[Task, None, None]

_MAX_FILE_ROWS = 64  # In a batch. A table that only names its files does not show their size.
_FRAME_SAMPLE_ROWS = 256


class Source(NamedTuple):
    """Rows that can be read any number of times."""

    name: str  # For messages.
    num_rows: int | None  # None if it is not known in advance.
    make_tasks: Callable[[Choices], Tasks]
    skipped: dict[str, int] | None = None  # The rows that the latest pass left out, by reason.


class TextOptions(NamedTuple):
    """The arguments of `write_records` that describe CSV and JSON files."""

    header: bool | None = None
    names: tuple[str, ...] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    quoting: str | None = None
    array_key: str | None = None


def is_instance_of(value: object, module: str, class_name: str) -> bool:
    """Return whether a value is of a library's class, without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def table_source(data: object) -> Source:
    """Return the source for anything that pyarrow can make a table of."""
    table = import_pyarrow().table(data)
    return _arrow_source("the table", table, table, may_open_paths=False)


def hugging_face_source(dataset: Any) -> Source:
    """Return the source for a Hugging Face dataset, with its selection and order, undecoded."""
    dataset_format = dataset.format
    columns = None
    if not dataset_format["output_all_columns"]:
        columns = dataset_format["columns"]
    as_arrow = dataset.with_format("arrow", columns=columns)
    return _arrow_source("the dataset", as_arrow, dataset.data.table, may_open_paths=True)


def frame_source(frame: Any) -> Source:
    """Return the source for a pandas frame. An index becomes a column if it has a name."""
    import_pyarrow()  # Says how to install it, before the next import fails.
    from tfbridge.tools.convert import arrow_values

    named_indexes = [name for name in frame.index.names if name not in (None, *frame.columns)]
    if named_indexes:
        frame = frame.reset_index(named_indexes)
    names = [_name_frame_column(label) for label in frame.columns]
    sample = frame.iloc[:: max(len(frame) // _FRAME_SAMPLE_ROWS, 1)]
    batch_size = choose_batch_size(len(sample), int(sample.memory_usage(deep=True).sum()))
    columns = [frame.iloc[:, index].array for index in range(len(names))]

    def read_batch(choices: Choices, rows: range) -> Batch:
        batch = Batch("the frame: row", rows, choices)
        for name, column in zip(names, columns):
            if choices.wants(name):
                arrow_values.add_pandas_array(batch, name, column[rows.start : rows.stop])
        return batch

    return _batched_source("the frame", len(frame), names, batch_size, read_batch)


def _name_frame_column(label: object) -> str:
    """Return the key for a column's label. The levels of a MultiIndex are joined by "/"."""
    if type(label) is tuple:
        return "/".join(filter(None, map(str, label)))
    return str(label)


def _arrow_source(name: str, table: pa.Table, stored: pa.Table, may_open_paths: bool) -> Source:
    """Return the source for a table, or for a dataset that is sliced like one.

    `stored` is the table that holds its data. Its size decides the size of the batches.
    """
    from tfbridge.tools.convert import arrow_values

    batch_size = choose_batch_size(stored.num_rows, table_bytes(stored))
    if any(map(arrow_values.holds_files, stored.schema.types)):
        batch_size = min(batch_size, _MAX_FILE_ROWS)

    def read_batch(choices: Choices, rows: range) -> Batch:
        batch = Batch(f"{name}: row", rows, choices)
        arrow_values.add_table(batch, table[rows.start : rows.stop], may_open_paths)
        return batch

    return _batched_source(name, len(table), list(table.column_names), batch_size, read_batch)


def _batched_source(
    name: str,
    num_rows: int,
    column_names: list[str],
    batch_size: int,
    read_batch: Callable[[Choices, range], Batch],
) -> Source:
    """Return the source whose tasks call `read_batch` on consecutive ranges of rows."""

    def make_tasks(choices: Choices) -> Tasks:
        choices.select_columns(column_names, name)  # Raises for a missing or repeated one.
        for start in range(0, num_rows, batch_size):
            rows = range(start, min(start + batch_size, num_rows))
            yield functools.partial(read_batch, choices, rows)

    return Source(name, num_rows, make_tasks)

"""What `write_records` reads, behind one interface, and the sources that are tables in memory."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from tfbridge.tools.convert import python_values
from tfbridge.tools.convert.columns import Batch, Choices
from tfbridge.tools.inputs.parquet import arrow, bytes_of, rows_at_once

Task = Callable[[], Batch]  # Any thread may run it.
Tasks = Generator[Task, None, None]

_FILES_AT_ONCE = 64  # Where a table's size does not show that of its values.


class Source(NamedTuple):
    """Rows that can be read any number of times. `counts` gets what a pass leaves out, by name."""

    name: str
    num_rows: int | None
    tasks: Callable[[Choices], Tasks]
    counts: dict[str, int] | None = None


class TextOptions(NamedTuple):
    """What the user said of CSV and JSON files."""

    header: bool | None = None
    names: tuple[str, ...] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    quoting: str | None = None
    array_key: str | None = None


def is_a(thing: Any, module: str, name: str) -> bool:
    """`isinstance`, for the class of a library that need not be installed."""
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def table_source(table: Any) -> Source:
    """The source of anything that pyarrow can make a table of."""
    table = arrow().table(table)
    return _sliced("the table", table, table, lambda rows: table[rows], False)


def hugging_face_source(dataset: Any) -> Source:
    """The source of a Hugging Face dataset, with its selection and order, and nothing decoded."""
    form = dataset.format
    columns = None if form["output_all_columns"] else form["columns"]
    view = dataset.with_format("arrow", columns=columns)
    return _sliced("the dataset", view, dataset.data.table, view.__getitem__, True)


def _sliced(
    name: str, rows: Any, stored: Any, part: Callable[[slice], Any], is_own: bool
) -> Source:
    from tfbridge.tools.convert import arrow_values

    step = rows_at_once(stored.num_rows, bytes_of(stored))
    if any(map(arrow_values.holds_files, stored.schema.types)):
        step = min(step, _FILES_AT_ONCE)

    def read(choices: Choices, numbers: range) -> Batch:
        batch = Batch(f"{name}: row", numbers, choices)
        arrow_values.add_table(batch, part(slice(numbers.start, numbers.stop)), is_own)
        return batch

    return _in_steps(name, len(rows), list(rows.column_names), step, read)


def frame_source(frame: Any) -> Source:
    """The source of a pandas frame. An index is a column if it has a name."""
    pa = arrow()
    from tfbridge.tools.convert import arrow_values

    named = [name for name in frame.index.names if name not in (None, *frame.columns)]
    frame = frame.reset_index(named) if named else frame
    names = [
        "/".join(filter(None, map(str, own))) if type(own) is tuple else str(own)
        for own in frame.columns
    ]
    sample = frame.iloc[:: max(len(frame) // 256, 1)]
    step = rows_at_once(len(sample), int(sample.memory_usage(deep=True).sum()))
    columns = [frame.iloc[:, number].array for number in range(len(names))]

    def read(choices: Choices, numbers: range) -> Batch:
        batch = Batch("the frame: row", numbers, choices)
        for name, column in zip(names, columns):
            if choices.wants(name):
                add(batch, name, column[numbers.start : numbers.stop])
        return batch

    def add(batch: Batch, name: str, part: Any) -> None:
        try:
            # Not objects: Arrow would take arrays for lists, and refuses images.
            array = None if part.dtype.name == "object" else pa.array(part, from_pandas=True)
        except (pa.ArrowException, TypeError):  # Such as sparse and complex columns.
            array = None
        if array is not None:
            return arrow_values.add_column(batch, name, array)
        values = [None if is_null else own for own, is_null in zip(part, part.isna())]
        python_values.add_values(batch, name, batch.all_rows(), values)

    return _in_steps("the frame", len(frame), names, step, read)


def _in_steps(
    name: str, size: int, names: list[str], step: int, read: Callable[[Choices, range], Batch]
) -> Source:
    def tasks(choices: Choices) -> Tasks:
        choices.among(names, name)
        for first in range(0, size, step):
            yield functools.partial(read, choices, range(size)[first : first + step])

    return Source(name, size, tasks)

"""JSON rows as batches. pyarrow parses them, unless it would refuse or change a value."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from tfbridge.backends.protocols import OutColumn
from tfbridge.errors import InputError
from tfbridge.tools.convert import arrow_values, python_values
from tfbridge.tools.convert.columns import MAX_DEPTH, Batch, Choices
from tfbridge.tools.convert.sources import Tasks
from tfbridge.tools.inputs.json_rows import JsonOptions, parse_row, read_json

_BATCH_CHARACTERS, _MAX_LINES = 1 << 20, 4096
# pyarrow gives each key a place in every row, so batches start small in case keys are countless.
_GROWTH = 128
# pyarrow's parser recurses without a limit. A line with fewer brackets cannot nest too deep for it.
_MAX_BRACKETS = 1000


def tasks(path: str, choices: Choices, options: JsonOptions) -> Tasks:
    """The tasks of one file."""
    lines, size, most = list[tuple[int, str]](), 0, _GROWTH
    unit, rows = read_json(path, options)
    for line in rows:
        lines.append(line)
        size += len(line[1])
        if size >= _BATCH_CHARACTERS or len(lines) >= most:
            yield functools.partial(_read, path, unit, lines, choices)
            lines, size, most = [], 0, min(most + _GROWTH, _MAX_LINES)
    if lines:
        yield functools.partial(_read, path, unit, lines, choices)


def _read(path: str, unit: str, numbered: list[tuple[int, str]], choices: Choices) -> Batch:
    numbers, lines = zip(*numbered)
    new_batch = functools.partial(Batch, f"{path}: {unit}", numbers, choices)
    # `types` needs each value as it was written, and pyarrow cannot pass over keys.
    if not (choices.types or choices.columns) and (table := _table(lines)):
        arrow_values.add_table(batch := new_batch(), table)
        batch.has_open_keys = True
        if not any(map(_may_be_rounded_integers, batch.columns)):
            return batch
    records = [parse_row(path, unit, number, line) for number, line in numbered]
    for (number, line), record in zip(numbered, records):
        if not isinstance(record, dict):
            raise InputError(
                f"{path}: {unit} {number}: expected one JSON object, found {line[:40]!r}. Write "
                'each row as an object, such as {"name": value}.'
            )
    python_values.add_records(batch := new_batch(), records)
    return batch


def _may_be_rounded_integers(column: OutColumn) -> bool:
    """Return whether a column has floats so large that pyarrow may have made them of integers."""
    return column.dtype == "float32" and bool((abs(column.data.view(np.float32)) >= 2.0**53).any())


def _table(lines: tuple[str, ...]) -> Any:
    """The lines as a table, or None if pyarrow cannot make one with a row for each."""
    long = (line for line in lines if len(line) > _MAX_BRACKETS)
    if any(line.count("[") + line.count("{") > _MAX_BRACKETS for line in long):
        return None
    if not all(line.startswith("{") for line in lines):
        return None
    data = "\n".join(lines).encode()
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        table = pyarrow.json.read_json(pa.BufferReader(data), options)
        schema = pa.schema(_without_times(pa.struct(table.schema), MAX_DEPTH))
        if schema != table.schema:
            parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
            table = pyarrow.json.read_json(pa.BufferReader(data), options, parsing)
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    return table if table.num_rows == len(lines) else None


def _without_times(kind: Any, depth: int) -> Any:
    """The type with text for each time, which pyarrow makes of any text that looks like one."""
    if depth < 0:
        raise pa.ArrowInvalid("too deep")
    if pa.types.is_struct(kind):
        return pa.struct([own.with_type(_without_times(own.type, depth - 1)) for own in kind])
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type, depth - 1))
    return pa.string() if pa.types.is_timestamp(kind) else kind

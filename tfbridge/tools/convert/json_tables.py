"""Reading JSON files as batches.

pyarrow parses the rows, unless it would refuse or change a value. Then Python's `json` does.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.json

from tfbridge.backends.protocols import OutColumn
from tfbridge.errors import InputError
from tfbridge.tools.convert import arrow_values, python_values
from tfbridge.tools.convert.choices import MAX_DEPTH, Choices
from tfbridge.tools.convert.columns import EXACT_INTEGER_LIMIT, Batch
from tfbridge.tools.convert.sources import Tasks
from tfbridge.tools.inputs.json_rows import JsonOptions, parse_row, read_json

_BATCH_CHARACTERS = 1 << 20
_MAX_ROWS = 4096
# The first batch has this many rows, and each later one this many more. pyarrow gives each key a
# slot in every row, so batches start small in case the keys are countless.
_GROWTH = 128
# pyarrow's parser recurses without a limit. A row with fewer brackets cannot nest too deep for it.
_MAX_BRACKETS = 1000


def make_tasks(path: str, choices: Choices, options: JsonOptions) -> Tasks:
    """Yield a task for each batch of one file."""
    unit, numbered_rows = read_json(path, options)
    rows: list[tuple[int, str]] = []
    num_characters = 0
    max_rows = _GROWTH
    for row in numbered_rows:
        _, text = row
        rows.append(row)
        num_characters += len(text)
        if num_characters >= _BATCH_CHARACTERS or len(rows) >= max_rows:
            yield functools.partial(_read_batch, path, unit, rows, choices)
            rows = []
            num_characters = 0
            max_rows = min(max_rows + _GROWTH, _MAX_ROWS)
    if rows:
        yield functools.partial(_read_batch, path, unit, rows, choices)


def _read_batch(path: str, unit: str, rows: list[tuple[int, str]], choices: Choices) -> Batch:
    """Parse rows, given as their numbers and texts. `unit` is what is numbered, such as "line"."""
    row_numbers, texts = zip(*rows)
    label = f"{path}: {unit}"
    # `types` needs each value as it was written, and pyarrow cannot pass over keys.
    if not choices.types and not choices.columns:
        table = _parse_with_arrow(texts)
        if table is not None:
            batch = Batch(label, row_numbers, choices)
            batch.is_schemaless = True
            arrow_values.add_table(batch, table)
            if not any(map(_may_hold_rounded_integers, batch.columns)):
                return batch

    records = [parse_row(path, unit, number, text) for number, text in rows]
    for (number, text), record in zip(rows, records):
        if not isinstance(record, dict):
            raise InputError(
                f"{label} {number}: expected one JSON object, found {text[:40]!r}. Write each row "
                'as an object, such as {"name": value}.'
            )
    batch = Batch(label, row_numbers, choices)
    python_values.add_records(batch, records)
    return batch


def _may_hold_rounded_integers(column: OutColumn) -> bool:
    """Return whether a column has floats so large that pyarrow may have made them of integers."""
    if column.dtype != "float32":
        return False
    return bool((abs(column.data.view(np.float32)) >= float(EXACT_INTEGER_LIMIT)).any())


def _parse_with_arrow(texts: Sequence[str]) -> pa.Table | None:
    """Return JSON objects as a table, or None if pyarrow cannot make one with a row for each."""
    long_texts = (text for text in texts if len(text) > _MAX_BRACKETS)
    if any(text.count("[") + text.count("{") > _MAX_BRACKETS for text in long_texts):
        return None
    if not all(text.startswith("{") for text in texts):
        return None
    data = "\n".join(texts).encode()
    read_options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    try:
        table = pyarrow.json.read_json(pa.BufferReader(data), read_options)
        schema = pa.schema(_replace_timestamps(pa.struct(table.schema), MAX_DEPTH))
        if schema != table.schema:
            parse_options = pyarrow.json.ParseOptions(explicit_schema=schema)
            table = pyarrow.json.read_json(pa.BufferReader(data), read_options, parse_options)
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    if table.num_rows != len(texts):
        return None
    return table


def _replace_timestamps(arrow_type: pa.DataType, depth_left: int) -> pa.DataType:
    """Return a type with text for each timestamp, which pyarrow infers from any text like one."""
    if depth_left < 0:
        raise pa.ArrowInvalid("too deep")
    if pa.types.is_struct(arrow_type):
        fields = [
            field.with_type(_replace_timestamps(field.type, depth_left - 1)) for field in arrow_type
        ]
        return pa.struct(fields)
    if pa.types.is_list(arrow_type):
        return pa.list_(_replace_timestamps(arrow_type.value_type, depth_left - 1))
    if pa.types.is_timestamp(arrow_type):
        return pa.string()
    return arrow_type

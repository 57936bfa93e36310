"""The reference for making framed Examples of columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import object_array, run_bounds, split_runs
from tfbridge.backends.protocols import OutColumn
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.format.writer import framed


def encode(columns: Sequence[OutColumn], num_rows: int) -> Payloads:
    records: list[dict[str, Any]] = [{} for _ in range(num_rows)]
    for column in columns:
        for row, values in zip(column.rows.tolist(), split_runs(_values(column), column.counts)):
            records[row][column.key] = values
    frames = list(map(framed, records))
    buffer = np.frombuffer(bytearray().join(frames), np.uint8)
    return Payloads.framed(buffer, run_bounds(list(map(len, frames))))


def _values(column: OutColumn) -> Any:
    if column.dtype == "bytes":
        data, cuts = column.data.data, column.numbers.tolist()
        return object_array([bytes(data[start:end]) for start, end in zip(cuts, cuts[1:])])
    if column.dtype == "float32":
        return column.data.view(np.float32)
    return column.numbers if column.dtype else []

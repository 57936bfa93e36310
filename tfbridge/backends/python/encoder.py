"""The reference encoder, which turns columns into framed Examples one record at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfbridge.arrays import Array, object_array, split_runs
from tfbridge.backends.protocols import OutColumn
from tfbridge.records.format.encoding import frame_records
from tfbridge.records.format.payloads import Payloads


def encode(columns: Sequence[OutColumn], num_rows: int) -> Payloads:
    """Return a framed Example for each of `num_rows` rows of the columns."""
    records: list[dict[str, Array | list[bytes]]] = [{} for _ in range(num_rows)]
    for column in columns:
        values_by_row = split_runs(_flat_values(column), column.counts)
        for row, values in zip(column.rows.tolist(), values_by_row):
            records[row][column.key] = values
    return frame_records(records)


def _flat_values(column: OutColumn) -> Array | list[bytes]:
    """Return the values of all rows. An empty list is written as a feature with no kind set."""
    if column.dtype == "bytes":
        data = column.data.data
        bounds = column.numbers.tolist()
        return object_array([bytes(data[start:end]) for start, end in zip(bounds, bounds[1:])])
    if column.dtype == "float32":
        return column.data.view(np.float32)
    if column.dtype:
        return column.numbers
    return []

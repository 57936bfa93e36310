"""Encoding batches of columns, with Numba once there has been enough work to pay for loading it."""

from __future__ import annotations

from collections.abc import Sequence

from tfbridge.backends.protocols import OutColumn
from tfbridge.records.format.payloads import Payloads

# `backend_for` measures work in bytes. Encoding one value in Python takes as long as this many.
_BYTES_PER_VALUE = 64


class ColumnEncoder:
    """The encoder of one job's batches."""

    def __init__(self) -> None:
        self._work_so_far = 0

    def encode(self, columns: Sequence[OutColumn], num_rows: int) -> Payloads:
        """Return a framed Example for each of `num_rows` rows of the columns."""
        from tfbridge.backends.selection import Backend, backend_for  # Slow to import.

        for column in columns:
            self._work_so_far += _BYTES_PER_VALUE * len(column.rows) + column.numbers.nbytes
        return Backend(backend_for(self._work_so_far)).encoder()(columns, num_rows)

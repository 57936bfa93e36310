"""CSV files as batches: `csv_rows` cuts them into rows, and pyarrow cuts those into cells."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.csv

from tfbridge.errors import ArgumentError, InputError
from tfbridge.tools.corpus.csv_rows import Layout, find_layout, is_figure
from tfbridge.tools.tables import csv_cells
from tfbridge.tools.tables.columns import Batch, Choices
from tfbridge.tools.tables.sources import Tasks, TextOptions

_SAMPLE_ROWS = 1000


class CsvFiles:
    """CSV files that share their layout, their columns' names and their decimal mark."""

    def __init__(self, paths: Sequence[str], options: TextOptions) -> None:
        if not paths:
            if options._replace(encoding=None) != TextOptions():
                raise ArgumentError("--header, --names, --delimiter and --decimal are for CSV")
            return
        has_header = options.names is None if options.header is None else options.header
        # With names and no word on a header, one that is plain to see is refused.
        header = None if options.header is None and options.names else has_header
        layout = find_layout(paths, header, options.delimiter, options.encoding)
        rows = next((rows for path in paths for rows in layout.rows(path) if rows), [""])
        others = layout.fields(layout.header or rows[0])[1:]
        is_spaced = bool(others) and all(cell.startswith(" ") for cell in others)
        self._layout = layout = dataclasses.replace(layout, is_spaced=is_spaced)
        top = [name.strip() for name in layout.fields(layout.header or rows[0])]
        if options.header is None and has_header and any(map(is_figure, top)):
            raise InputError(
                f"{paths[0]} starts with {layout.header!r:.80}, which may be data. Pass --header "
                "if it names the columns, or else --no-header, and perhaps --names."
            )
        numbered = [(has_header and name) or str(number) for number, name in enumerate(top)]
        self._names = list(options.names or numbered)
        cells = [cell.strip() for row in rows[:_SAMPLE_ROWS] for cell in layout.fields(row)]
        self._point = options.decimal or csv_cells.decimal_mark(layout.delimiter, cells)

    def tasks(
        self,
        path: str,
        choices: Choices,
        choose: Callable[[list[str]], list[str]],
        counts: Counter[str],
    ) -> Tasks:
        """The tasks of one file. `counts` is told of the rows that are left out."""
        wanted, first, blank = choose(self._names), 1, f" {self._layout.delimiter}"
        for rows in self._layout.rows(path, on_repeats=lambda n: counts.update(repeated_headers=n)):
            # Spreadsheets save rows that only look used.
            numbers = [number for number, row in enumerate(rows, first) if row.strip(blank)]
            kept = rows if len(numbers) == len(rows) else [rows[n - first] for n in numbers]
            counts.update(empty_rows=len(rows) - len(kept))
            first += len(rows)
            if kept:
                batch = Batch(f"{path}: data row", numbers, choices)
                yield functools.partial(self._read, batch, kept, wanted)

    def _read(self, batch: Batch, rows: list[str], wanted: list[str]) -> Batch:
        layout, width = self._layout, len(self._names)
        try:
            columns = (_spaced_columns if layout.is_spaced else _columns)(layout, rows, width)
        except ValueError as error:
            raise _uneven(batch, layout, rows, width, error) from None
        for name, column in zip(self._names, columns):
            if name in wanted:
                csv_cells.add_cells(batch, name, column, self._point)
        return batch


def _columns(layout: Layout, rows: list[str], width: int) -> list[Any]:
    """The rows' cells, as an array of text for each column."""
    data, places = "\n".join([*rows, ""]).encode(), list(map(str, range(width)))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=places, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
    )
    if table.num_rows != len(rows):
        raise ValueError("quotes that can be read in two ways")
    return [column.combine_chunks() for column in table.columns]


def _spaced_columns(layout: Layout, rows: list[str], width: int) -> list[Any]:
    """The same, where a space follows each delimiter. pyarrow keeps it, and quotes after it."""
    table = list(map(layout.fields, rows))
    if set(map(len, table)) != {width}:
        raise ValueError("uneven rows")
    return [pa.array(cells, pa.string()) for cells in zip(*table)]


def _uneven(batch: Batch, layout: Layout, rows: list[str], width: int, error: Any) -> InputError:
    """The error for the first row that has another number of fields than there are columns."""
    widths = (len(layout.fields(row)) for row in rows)
    row, found = next(((n, own) for n, own in enumerate(widths) if own != width), (0, error))
    return InputError(
        f"{batch.place(batch.all_rows(), row)}: expected {width} fields, found {found}, in "
        f"{rows[row][:80]!r}. Mend the row, quote each field that holds {layout.delimiter!r}, or "
        "name the delimiter with --delimiter."
    )

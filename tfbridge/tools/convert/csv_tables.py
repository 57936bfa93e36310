"""CSV files as batches. The `csv` module checks and cuts the rows, and pyarrow makes columns."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.csv

from tfbridge.errors import ArgumentError, InputError
from tfbridge.tools.convert import csv_cells
from tfbridge.tools.convert.columns import Batch, Choices
from tfbridge.tools.convert.number_text import DecimalMark, decimal_mark
from tfbridge.tools.convert.sources import Tasks, TextOptions
from tfbridge.tools.inputs.csv_layout import is_figure, open_table
from tfbridge.tools.inputs.csv_rows import CsvOptions, Rows

_SAMPLE_ROWS = 1000


class CsvFiles:
    """CSV files that share their layout, their columns' names and their decimal mark."""

    def __init__(self, paths: Sequence[str], options: TextOptions) -> None:
        if not paths:
            if options._replace(encoding=None, array_key=None) != TextOptions():
                raise ArgumentError(
                    "--header, --names, --delimiter, --quoting and --decimal are for CSV"
                )
            return
        has_header = options.names is None if options.header is None else options.header
        # With names and no word on a header, one that is plain to see is refused.
        header = None if options.header is None and options.names else has_header
        csv_options = CsvOptions(header, options.delimiter, options.quoting, options.encoding)
        self._table = open_table(paths, csv_options, needs_cells=True)
        texts, dialect = next(
            rows for path in paths for rows in self._table.all_rows(path) if rows.texts
        )
        first_rows = dialect.cells(texts[:_SAMPLE_ROWS])
        top = [name.strip() for name in first_rows[0]]
        if options.header is None and has_header and any(map(is_figure, top)):
            raise InputError(
                f"{paths[0]} starts with {texts[0]!r:.80}, which may be data. Pass --header "
                "if it names the columns, or else --no-header, and perhaps --names."
            )
        numbered = [(has_header and name) or str(number) for number, name in enumerate(top)]
        self._names = list(options.names or numbered)
        if options.decimal:
            self._mark = DecimalMark(options.decimal, is_certain=True)
        else:
            self._mark = decimal_mark(dialect.delimiter, self._first_cells(paths))

    def tasks(
        self,
        path: str,
        choices: Choices,
        choose: Callable[[list[str]], list[str]],
        counts: Counter[str],
    ) -> Tasks:
        """The tasks of one file. `counts` is told of the rows that are left out."""
        wanted = choose(self._names)
        blank = f" {self._table.dialect.delimiter}"
        first = 1
        batches = self._table.rows(path, on_repeats=lambda n: counts.update(repeated_headers=n))
        for texts, dialect in batches:
            # Spreadsheets save rows that only look used.
            numbers = [number for number, text in enumerate(texts, first) if text.strip(blank)]
            kept = texts if len(numbers) == len(texts) else [texts[n - first] for n in numbers]
            counts.update(empty_rows=len(texts) - len(kept))
            first += len(texts)
            if kept:
                batch = Batch(f"{path}: data row", numbers, choices)
                yield functools.partial(self._read, batch, Rows(kept, dialect), wanted)

    def _first_cells(self, paths: Sequence[str]) -> list[str]:
        batches = (rows for path in paths for rows in self._table.rows(path) if rows.texts)
        texts, dialect = next(batches, Rows([], self._table.dialect))
        return [cell.strip() for cells in dialect.cells(texts[:_SAMPLE_ROWS]) for cell in cells]

    def _read(self, batch: Batch, rows: Rows, wanted: list[str]) -> Batch:
        width = len(self._names)
        # pyarrow keeps a space after a delimiter, and takes any backslash for an escape.
        needs_module = rows.dialect.is_spaced or rows.dialect.has_escapes
        try:
            columns = (_columns_by_module if needs_module else _columns_by_arrow)(rows, width)
        except ValueError as error:
            raise _uneven(batch, rows, width, error) from None
        for name, column in zip(self._names, columns):
            if name in wanted:
                csv_cells.add_cells(batch, name, column, self._mark)
        return batch


def _columns_by_arrow(rows: Rows, width: int) -> list[Any]:
    """Return the rows' cells, as an array of text for each column."""
    data = "\n".join([*rows.texts, ""]).encode()
    places = list(map(str, range(width)))
    quote = False if rows.dialect.quoting == "none" else '"'
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=places, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=rows.dialect.delimiter, quote_char=quote, newlines_in_values=True
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
    )
    if table.num_rows != len(rows.texts):
        raise ValueError("quotes that can be read in two ways")
    return [column.combine_chunks() for column in table.columns]


def _columns_by_module(rows: Rows, width: int) -> list[Any]:
    """Return the same, more slowly, for any dialect."""
    table = rows.cells()
    if set(map(len, table)) != {width}:
        raise ValueError("uneven rows")
    return [pa.array(cells, pa.string()) for cells in zip(*table)]


def _uneven(batch: Batch, rows: Rows, width: int, error: Any) -> InputError:
    """The error for the first row that has another number of fields than there are columns."""
    widths = enumerate(map(len, rows.cells()))
    row, found = next(((row, found) for row, found in widths if found != width), (0, error))
    text = rows.texts[row]
    quoting = ", or the quoting with --quoting" if '"' in text or "\\" in text else ""
    return InputError(
        f"{batch.place(batch.all_rows(), row)}: expected {width} fields, found {found}, in "
        f"{text[:80]!r}. Mend the row, quote each field that holds {rows.dialect.delimiter!r}, or "
        f"name the delimiter with --delimiter{quoting}."
    )

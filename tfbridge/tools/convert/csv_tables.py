"""Reading CSV files as batches.

The `csv` module checks the quoting and finds the rows, and pyarrow cuts them into columns.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.csv

from tfbridge.errors import ArgumentError, InputError
from tfbridge.tools.convert import csv_cells
from tfbridge.tools.convert.choices import Choices
from tfbridge.tools.convert.columns import Batch
from tfbridge.tools.convert.number_text import DecimalMark, detect_decimal_mark
from tfbridge.tools.convert.sources import Tasks, TextOptions
from tfbridge.tools.inputs.csv_layout import is_number_or_date, open_table
from tfbridge.tools.inputs.csv_rows import CsvOptions, Rows
from tfbridge.tools.inputs.parquet import ColumnSelector

_SAMPLE_ROWS = 1000


def refuse_csv_options(options: TextOptions) -> None:
    """Raise if an option is set that only CSV has. This is for inputs without a CSV file."""
    if options._replace(encoding=None, array_key=None) != TextOptions():
        raise ArgumentError("--header, --names, --delimiter, --quoting and --decimal are for CSV")


class CsvFiles:
    """One or more CSV files that share their dialect, their column names and their decimal mark."""

    def __init__(self, paths: Sequence[str], options: TextOptions) -> None:
        header = options.header
        # With names, None stays: there is taken to be no header, and an evident one is refused.
        if header is None and options.names is None:
            header = True
        csv_options = CsvOptions(header, options.delimiter, options.quoting, options.encoding)
        self._table = open_table(paths, csv_options, needs_cells=True)
        first_rows = next(_nonempty_batches(paths, self._table.all_rows))
        self._names = _name_columns(paths[0], first_rows, options, has_header=bool(header))
        if options.decimal:
            self._mark = DecimalMark(options.decimal, is_certain=True)
        else:
            delimiter = first_rows.dialect.delimiter
            self._mark = detect_decimal_mark(delimiter, self._sample_cells(paths))

    def make_tasks(
        self, path: str, choices: Choices, select: ColumnSelector, skipped: Counter[str]
    ) -> Tasks:
        """Yield a task for each batch of one file. Count the rows left out in `skipped`."""

        def count_repeated_headers(count: int) -> None:
            skipped["repeated_headers"] += count

        wanted = select(self._names)
        # Spreadsheets save rows that hold nothing but delimiters.
        blank = f" {self._table.dialect.delimiter}"
        first_number = 1
        for texts, dialect in self._table.rows(path, on_repeats=count_repeated_headers):
            numbered = enumerate(texts, first_number)
            row_numbers = [number for number, text in numbered if text.strip(blank)]
            kept = texts
            if len(row_numbers) < len(texts):
                kept = [texts[number - first_number] for number in row_numbers]
            skipped["empty_rows"] += len(texts) - len(kept)
            first_number += len(texts)
            if kept:
                batch = Batch(f"{path}: data row", row_numbers, choices)
                yield functools.partial(self._fill_batch, batch, Rows(kept, dialect), wanted)

    def _sample_cells(self, paths: Sequence[str]) -> list[str]:
        """Return the stripped cells of the first rows below the header."""
        rows = next(_nonempty_batches(paths, self._table.rows), None)
        if rows is None:
            return []
        table = rows.dialect.cells(rows.texts[:_SAMPLE_ROWS])
        return [cell.strip() for row in table for cell in row]

    def _fill_batch(self, batch: Batch, rows: Rows, wanted: list[str]) -> Batch:
        width = len(self._names)
        try:
            # pyarrow keeps a space after a delimiter, and takes any backslash for an escape.
            if rows.dialect.is_spaced or rows.dialect.has_escapes:
                columns = _parse_with_csv_module(rows, width)
            else:
                columns = _parse_with_arrow(rows, width)
        except ValueError as error:
            raise _uneven_row_error(batch, rows, width, error) from None
        for name, column in zip(self._names, columns):
            if name in wanted:
                csv_cells.add_cells(batch, name, column, self._mark)
        return batch


def _nonempty_batches(
    paths: Sequence[str], read_rows: Callable[[str], Iterator[Rows]]
) -> Iterator[Rows]:
    for path in paths:
        for rows in read_rows(path):
            if rows.texts:
                yield rows


def _name_columns(path: str, first_rows: Rows, options: TextOptions, has_header: bool) -> list[str]:
    """Return the columns' names: the user's, or the header's, or else their numbers."""
    table = first_rows.dialect.cells(first_rows.texts[:_SAMPLE_ROWS])
    first_cells = [cell.strip() for cell in table[0]]
    is_header_assumed = has_header and options.header is None
    if is_header_assumed and any(map(is_number_or_date, first_cells)):
        raise InputError(
            f"{path} starts with {first_rows.texts[0]!r:.80}, which may be data. Pass --header "
            "if it names the columns, or else --no-header, and perhaps --names."
        )
    if options.names:
        return list(options.names)
    names = [str(number) for number in range(len(first_cells))]
    if has_header:
        for number, cell in enumerate(first_cells):
            if cell:
                names[number] = cell
    return names


def _parse_with_arrow(rows: Rows, width: int) -> list[pa.StringArray]:
    """Return the rows' cells, as an array for each column. Raise `ValueError` if uneven."""
    data = "\n".join([*rows.texts, ""]).encode()
    names = [str(number) for number in range(width)]
    quote_char = False if rows.dialect.quoting == "none" else '"'
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=rows.dialect.delimiter, quote_char=quote_char, newlines_in_values=True
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    if table.num_rows != len(rows.texts):
        raise ValueError("quotes that can be read in two ways")
    return [column.combine_chunks() for column in table.columns]


def _parse_with_csv_module(rows: Rows, width: int) -> list[pa.StringArray]:
    """Do what `_parse_with_arrow` does, more slowly, for any dialect."""
    table = rows.cells()
    if set(map(len, table)) != {width}:
        raise ValueError("uneven rows")
    return [pa.array(cells, pa.string()) for cells in zip(*table)]


def _uneven_row_error(batch: Batch, rows: Rows, width: int, cause: ValueError) -> InputError:
    """Return the error for the first row without `width` fields, or else one that cites `cause`."""
    bad_row = 0
    found = str(cause)
    for row, cells in enumerate(rows.cells()):
        if len(cells) != width:
            bad_row = row
            found = str(len(cells))
            break
    text = rows.texts[bad_row]
    advice = "name the delimiter with --delimiter"
    if '"' in text or "\\" in text:
        advice += ", or the quoting with --quoting"
    return InputError(
        f"{batch.describe_row(bad_row)}: expected {width} fields, found {found}, in {text[:80]!r}. "
        f"Mend the row, quote each field that holds {rows.dialect.delimiter!r}, or {advice}."
    )

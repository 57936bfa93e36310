"""Detecting the delimiter and the header of CSV files, from their first rows.

`csv.Sniffer` is not used: it takes decimal commas for delimiters, and headers above words for data.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfbridge.errors import InputError
from tfbridge.tools.inputs.csv_dialect import MAX_ROW, Dialect
from tfbridge.tools.inputs.csv_quoting import STANDARD_DELIMITERS
from tfbridge.tools.inputs.csv_rows import EXCEL_HINT, CsvOptions, CsvTable
from tfbridge.tools.inputs.decoding import Opener, file_extension, read_line_chunks
from tfbridge.tools.inputs.pipes import open_input

_DELIMITERS = "\t;|,"  # In a tie the rarer wins: commas also turn up inside fields.
_SAMPLE_ROWS = 50
_SAMPLE_LINES = 1000
_MAX_TITLE_ROWS = 5
_NUMBER_OR_DATE = re.compile(r"[-+(]?[$€£]?\.?\d[-+\d.,:/ eETZ]*[%)]?")
_MISSING = {"", "na", "n/a", "nan", "null", "none", "?", "-"}
_USUAL_COLUMN_NAME = re.compile(
    r"(.*[ _])?(id|name|text|label|title|date|class|category|description|path|filename|url)",
    re.IGNORECASE,
)


class _Sample(NamedTuple):
    """The start of a file, as read in one dialect."""

    path: str
    dialect: Dialect
    first_row: str  # As text.
    table: list[list[str]]  # The stripped cells of the first rows.

    @property
    def first_cells(self) -> list[str]:
        return self.table[0]


class _Score(NamedTuple):
    """How well a dialect fits a sample. Higher is better, and the first field counts most."""

    even_share: float  # Of the rows that have the commonest width, or 0 if that is one column.
    # A wrong delimiter cuts through quoted fields, and so leaves quotes in the cells.
    minus_quotes: int


def open_table(
    paths: Sequence[str], options: CsvOptions, needs_cells: bool, opener: Opener = open_input
) -> CsvTable:
    """Return a reader for the dialect and the header that the files share.

    If `options` do not say whether there is a header, a file that evidently has one is an error.
    Without `needs_cells`, the quoting matters only where it decides the ends of rows.
    """
    samples = []
    for path in paths:
        if sample := _read_sample(path, options, opener):
            samples.append(sample)
    if not samples:
        raise InputError(f"{paths[0]} holds no rows")
    # A file of one column says nothing about the delimiter.
    reference = next((sample for sample in samples if len(sample.first_cells) > 1), samples[0])
    for sample in samples:
        _check_sample(sample, reference, options.header)
    dialect = Dialect(
        reference.dialect.delimiter, options.quoting or "double", _is_spaced(reference)
    )
    header = reference.first_row if options.header else None
    return CsvTable(dialect, header, options, needs_cells)


def is_number_or_date(cell: str) -> bool:
    """Return whether a cell looks like a number or a date, as a column's name seldom does."""
    return bool(_NUMBER_OR_DATE.fullmatch(cell))


def _check_sample(sample: _Sample, reference: _Sample, has_header: bool | None) -> None:
    """Raise if a file's start disagrees with the reference file, or with the user's `header`."""
    path = sample.path
    delimiter = sample.dialect.delimiter
    shown_row = repr(sample.first_row[:80])
    if delimiter != reference.dialect.delimiter and len(sample.first_cells) > 1:
        raise InputError(
            f"{path} is separated by {delimiter!r}, and {reference.path} by "
            f"{reference.dialect.delimiter!r}. Save them alike, or name the right one with "
            "--delimiter."
        )
    if has_header is not False and _starts_with_title(sample.table):
        raise InputError(
            f"{path} seems to have a title or comment above its header, {shown_row}. "
            "Remove it, or pass --no-header to keep every row as data."
        )
    starts_alike = sample.first_cells == reference.first_cells
    if has_header and not starts_alike:
        raise InputError(
            f"{path} starts with {shown_row}, and {reference.path} with "
            f"{reference.first_row[:80]!r}. With --header, all files need the same columns."
        )
    is_shared = starts_alike and sample is not reference
    if has_header is None and _starts_with_header(sample.table, is_shared):
        raise InputError(
            f"{path} seems to start with a header, {shown_row}. Pass --header to put it at "
            "the top of every shard, or --no-header if it is data."
        )


def _is_spaced(sample: _Sample) -> bool:
    """Return whether the first row has a space after each of its delimiters."""
    cells = sample.dialect.cells([sample.first_row], strict=False)[0]
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _read_sample(path: str, options: CsvOptions, opener: Opener) -> _Sample | None:
    """Return a file's start in the dialect that gives the most even rows, or None if empty."""
    text = next(read_line_chunks(path, options.encoding, opener, MAX_ROW), "")
    if hint := EXCEL_HINT.match(text):
        if not options.delimiter:
            options = dataclasses.replace(options, delimiter=hint["delimiter"])
        text = text[hint.end() :]
    if not text.strip():
        return None
    text = re.sub(r"\A[ \n]*\n", "", text)  # Without leading blank lines.
    text = "\n".join(text.split("\n")[:_SAMPLE_LINES])
    samples = [_parse_sample(path, text, dialect) for dialect in _candidate_dialects(options)]
    best = max(samples, key=_score)
    if _score(best).even_share > 0:
        return best

    # Most rows have one cell. If the first has more, the others are to be reported as uneven.
    usual_delimiter = "\t" if file_extension(path) == ".tsv" else ","

    def rank(sample: _Sample) -> tuple[int, bool]:
        return len(sample.first_cells), sample.dialect.delimiter == usual_delimiter

    return max(samples, key=rank)


def _parse_sample(path: str, text: str, dialect: Dialect) -> _Sample:
    # Not strictly: the wrong dialects must get a score, and `CsvTable` words the errors.
    rows = [row for row in dialect.split_rows(text, strict=False) if row.strip(" \n")]
    table = []
    for cells in dialect.cells(rows[:_SAMPLE_ROWS], strict=False):
        table.append([cell.strip() for cell in cells])
    return _Sample(path, dialect, rows[0], table)


def _candidate_dialects(options: CsvOptions) -> Iterator[Dialect]:
    for delimiter in options.delimiter or _DELIMITERS:
        yield Dialect(delimiter, options.quoting or "double")
        if options.quoting is None and delimiter not in STANDARD_DELIMITERS:
            yield Dialect(delimiter, "none")


def _commonest_width(table: list[list[str]]) -> tuple[int, int]:
    """Return the commonest number of cells in a row, and how many rows have it."""
    widths = list(map(len, table))
    width = max(statistics.multimode(widths))
    return width, widths.count(width)


def _score(sample: _Sample) -> _Score:
    width, num_even_rows = _commonest_width(sample.table)
    even_share = 0.0
    if width > 1:
        even_share = num_even_rows / len(sample.table)
    num_quotes = sum(cell.count('"') for row in sample.table for cell in row)
    return _Score(even_share, -num_quotes)


def _starts_with_title(table: list[list[str]]) -> bool:
    """Return whether the first row is a title or names groups of columns, above a header."""
    width, num_even_rows = _commonest_width(table)
    if num_even_rows <= 1:
        return False
    first_cells = table[0]
    num_filled = len(first_cells) - first_cells.count("")
    # With two columns, one empty cell may well be a column that has no name.
    is_title = num_filled <= 1 and width > 1 and (len(first_cells) == 1 or width > 2)
    max_title_rows = _MAX_TITLE_ROWS
    # Merged cells over groups of columns leave gaps, which the names below them do not have.
    if "" in first_cells[1:] and all(table[1]):
        is_title = is_title or _names_column_groups(table)
        if num_filled > 1:
            max_title_rows = 1
    if not is_title:
        return False
    return any(_starts_with_header(table[start:]) for start in range(1, max_title_rows + 1))


def _names_column_groups(table: list[list[str]]) -> bool:
    """Return whether a first row with gaps is over the header, and is not the header itself."""
    for cell in table[0]:
        if is_number_or_date(cell) or _USUAL_COLUMN_NAME.fullmatch(cell):
            return False
    # If the third row too would pass for a header, the second is just like the rest.
    return not _starts_with_header(table[2:])


def _starts_with_header(table: list[list[str]], is_shared: bool = False) -> bool:
    """Return whether the first row is evidently a header.

    `is_shared` says that another file starts with the same row.
    """
    if not table:
        return False
    first_cells = table[0]
    if any(map(is_number_or_date, first_cells)):
        # Columns named by years or numbers still show by being the same in every file.
        return is_shared and not all(map(is_number_or_date, first_cells))
    if is_shared or any(map(_USUAL_COLUMN_NAME.fullmatch, first_cells)):
        return True
    # A word above nothing but numbers is a column's name.
    for name, *cells in itertools.zip_longest(*table, fillvalue=""):
        values = [cell for cell in cells if cell.lower() not in _MISSING]
        if name.lower() not in _MISSING and values and all(map(is_number_or_date, values)):
            return True
    return False

"""Recognising the delimiter and the header of CSV files, from their first rows.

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
from tfbridge.tools.inputs.decoding import Opener, ending_of, line_chunks
from tfbridge.tools.inputs.pipes import open_input

_DELIMITERS = "\t;|,"  # In a tie the rarer wins: commas also turn up inside fields.
_SAMPLE_ROWS, _SAMPLE_LINES = 50, 1000
_NUMBER_OR_DATE = re.compile(r"[-+(]?[$€£]?\.?\d[-+\d.,:/ eETZ]*[%)]?")
_MISSING = {"", "na", "n/a", "nan", "null", "none", "?", "-"}
_COLUMN_WORDS = re.compile(
    r"(.*[ _])?(id|name|text|label|title|date|class|category|description|path|filename|url)",
    re.IGNORECASE,
)


class _Sample(NamedTuple):
    """The start of a file: its first row as text, and the stripped fields of its first rows."""

    path: str
    dialect: Dialect
    top: str
    table: list[list[str]]


def open_table(
    paths: Sequence[str], options: CsvOptions, needs_cells: bool, opener: Opener = open_input
) -> CsvTable:
    """Return a reader for the layout that the files share, judging by their first rows.

    If nobody said whether there is a header, files that plainly have one are an error.
    """
    header = options.header
    samples = [sample for path in paths if (sample := _sample(path, options, opener))]
    if not samples:
        raise InputError(f"{paths[0]} holds no rows")
    first = next((sample for sample in samples if len(sample.table[0]) > 1), samples[0])
    delimiter = first.dialect.delimiter
    for path, dialect, top, table in samples:
        if dialect.delimiter != delimiter and len(table[0]) > 1:
            raise InputError(
                f"{path} is separated by {dialect.delimiter!r}, and {first.path} by "
                f"{delimiter!r}. Save them alike, or name the right one with --delimiter."
            )
        if header is not False and _starts_with_title(table):
            raise InputError(
                f"{path} seems to have a title or comment above its header, {top[:80]!r}. "
                "Remove it, or pass --no-header to keep every row as data."
            )
        if header and table[0] != first.table[0]:
            raise InputError(
                f"{path} starts with {top[:80]!r}, and {first.path} with {first.top[:80]!r}. "
                "With --header, all files need the same columns."
            )
        is_shared = table is not first.table and table[0] == first.table[0]
        if header is None and _starts_with_header(table, is_shared):
            raise InputError(
                f"{path} seems to start with a header, {top[:80]!r}. Pass --header to put it at "
                "the top of every shard, or --no-header if it is data."
            )
    others = first.dialect.cells([first.top], strict=False)[0][1:]
    is_spaced = bool(others) and all(cell.startswith(" ") for cell in others)
    dialect = Dialect(delimiter, options.quoting or "double", is_spaced)
    return CsvTable(dialect, first.top if header else None, options, needs_cells)


def _sample(path: str, options: CsvOptions, opener: Opener) -> _Sample | None:
    """Return a file's start in the dialect that gives the most even rows, or None if empty."""
    text = next(line_chunks(path, options.encoding, opener, MAX_ROW), "")
    if hint := EXCEL_HINT.match(text):
        options = dataclasses.replace(options, delimiter=options.delimiter or hint[1])
        text = text[hint.end() :]
    if not text.strip():
        return None
    text = "\n".join(re.sub(r"\A[ \n]*\n", "", text).split("\n")[:_SAMPLE_LINES])
    samples = []
    for dialect in _candidates(options):
        # Not strictly: the wrong dialects must get a score, and `CsvTable` words the errors.
        rows = [row for row in dialect.cut(text, strict=False) if row.strip(" \n")][:_SAMPLE_ROWS]
        table = [[cell.strip() for cell in cells] for cells in dialect.cells(rows, strict=False)]
        samples.append(_Sample(path, dialect, rows[0], table))
    best = max(samples, key=_fit)
    if _fit(best)[0]:
        return best
    # Most rows have one cell. If the first has more, the others are to be reported as uneven.
    usual = "\t" if ending_of(path) == ".tsv" else ","
    return max(samples, key=lambda s: (len(s.table[0]), s.dialect.delimiter == usual))


def _candidates(options: CsvOptions) -> Iterator[Dialect]:
    for delimiter in options.delimiter or _DELIMITERS:
        yield Dialect(delimiter, options.quoting or "double")
        if options.quoting is None and delimiter not in STANDARD_DELIMITERS:
            yield Dialect(delimiter, "none")


def is_figure(cell: str) -> bool:
    """Return whether a cell looks like a number or a date, as a column's name seldom does."""
    return bool(_NUMBER_OR_DATE.fullmatch(cell))


def _usual_width(table: list[list[str]]) -> tuple[int, int]:
    """Return the commonest number of fields, and how many rows have it."""
    widths = list(map(len, table))
    width = max(statistics.multimode(widths))
    return width, widths.count(width)


def _fit(sample: _Sample) -> tuple[float, int]:
    """Return a delimiter's score: the share of rows of the usual width, or 0 for one column.

    Quotes left in fields break a tie, because a wrong delimiter cuts through quoted fields.
    """
    width, count = _usual_width(sample.table)
    quotes = sum(field.count('"') for row in sample.table for field in row)
    return count / len(sample.table) if width > 1 else 0, -quotes


def _starts_with_title(table: list[list[str]]) -> bool:
    """Return whether the first row is a title or names groups of columns, above a header."""
    names, (width, count) = table[0], _usual_width(table)
    filled, depth = sum(map(bool, names)), 5
    is_titled = filled <= 1 < width and (len(names) == 1 or width > 2)
    # Merged cells over groups of columns leave gaps, which the names below them do not have.
    if count > 1 and "" in names[1:] and all(table[1]):
        is_titled = is_titled or _names_groups(table)
        depth = depth if filled <= 1 else 1
    below = (table[n:] for n in range(1, depth + 1))
    return is_titled and count > 1 and any(_starts_with_header(rest, False) for rest in below)


def _names_groups(table: list[list[str]]) -> bool:
    """Return whether a first row with gaps is over the header, and is not the header itself."""
    if any(_NUMBER_OR_DATE.fullmatch(name) or _COLUMN_WORDS.fullmatch(name) for name in table[0]):
        return False
    return not _starts_with_header(table[2:], False)  # Else the second row is like the rest.


def _starts_with_header(table: list[list[str]], is_shared: bool) -> bool:
    """Return whether the first row is plainly a header. `is_shared`: another file has it too."""
    if not table or any(map(_NUMBER_OR_DATE.fullmatch, table[0])):
        # Columns named by years or numbers still show by being the same in every file.
        return is_shared and not all(map(_NUMBER_OR_DATE.fullmatch, table[0]))
    if is_shared or any(map(_COLUMN_WORDS.fullmatch, table[0])):
        return True
    for name, *cells in itertools.zip_longest(*table, fillvalue=""):
        cells = [cell for cell in cells if cell.lower() not in _MISSING]
        if name.lower() not in _MISSING and cells and all(map(_NUMBER_OR_DATE.fullmatch, cells)):
            return True
    return False

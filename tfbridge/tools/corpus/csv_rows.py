"""Cutting CSV into rows without rewriting them, and recognising its delimiter and header.

`csv.Sniffer` is not used: it takes decimal commas for delimiters, and headers above words for data.
"""

from __future__ import annotations

import csv
import itertools
import re
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from tfbridge.errors import ArgumentError, InputError
from tfbridge.tools.corpus.decoding import Opener, text_chunks
from tfbridge.tools.corpus.pipes import open_input

_DELIMITERS = "\t;|,"  # In a tie the rarer wins: commas also turn up inside fields.
_SAMPLE_ROWS, _SAMPLE_LINES = 50, 1000
_MAX_ROW = 64 << 20
_FIELD_LIMIT_LOCK = threading.Lock()
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_NUMBER_OR_DATE = re.compile(r"[-+(]?[$€£]?\.?\d[-+\d.,:/ eETZ]*[%)]?")
_MISSING = {"", "na", "n/a", "nan", "null", "none", "?", "-"}
_COLUMN_WORDS = re.compile(
    r"(.*[ _])?(id|name|text|label|title|date|class|category|description|path|filename|url)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Layout:
    """The delimiter, header row (or None) and encoding that the files of one table share."""

    delimiter: str
    header: str | None = None
    encoding: str | None = None
    is_spaced: bool = False  # Whether spaces after a delimiter are no part of the `fields`.

    def fields(self, row: str) -> list[str]:
        """Return the values in a row's text."""
        with _reader([row], self.delimiter, self.is_spaced) as reader:
            return list(next(reader))

    def rows(
        self, path: str, opener: Opener = open_input, on_repeats: Callable[[int], Any] = int
    ) -> Iterator[list[str]]:
        """Yield batches of the rows' text, without line ends, blank lines and headers.

        Joined files repeat their header. `on_repeats` is told the numbers of such rows.
        """
        header = None
        for rows in _batches(path, self.delimiter, self.encoding, opener):
            if self.header and rows:
                if header is None:
                    header = rows.pop(0)  # Each file may quote it in its own way.
                if repeats := rows.count(header):
                    on_repeats(repeats)
                    rows = [row for row in rows if row != header]
            yield rows


def header_line(layout: Layout | None) -> bytes:
    """Return the bytes that start each shard of a table: its header, if it has one."""
    return f"{layout.header}\n".encode() if layout and layout.header else b""


class _Sample(NamedTuple):
    """The start of a file: its first row as text, and the stripped fields of its first rows."""

    path: str
    delimiter: str
    top: str
    table: list[list[str]]


def find_layout(
    paths: Sequence[str],
    header: bool | None,
    delimiter: str | None = None,
    encoding: str | None = None,
    opener: Opener = open_input,
) -> Layout:
    """Return the layout that the files share, judging by their first rows.

    `header=None` means that nobody said, so files that plainly have one are an error.
    """
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ArgumentError(f'the delimiter must be one character or "tab", not {delimiter!r}')
    samples = [s for path in paths if (s := _sample(path, delimiter, encoding, opener))]
    if not samples:
        raise InputError(f"{paths[0]} holds no rows")
    first = next((sample for sample in samples if len(sample.table[0]) > 1), samples[0])
    for path, own_delimiter, top, table in samples:
        if own_delimiter != first.delimiter and len(table[0]) > 1:
            raise InputError(
                f"{path} is separated by {own_delimiter!r}, and {first.path} by "
                f"{first.delimiter!r}. Save them alike, or name the right one with --delimiter."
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
    return Layout(first.delimiter, first.top if header else None, encoding)


def _sample(path: str, given: str | None, encoding: str | None, opener: Opener) -> _Sample | None:
    """Return a file's start under the delimiter that gives the most even rows, or None if empty."""
    text = next(text_chunks(path, encoding, opener, _MAX_ROW), "")
    if hint := _EXCEL_HINT.match(text):
        given, text = given or hint[1], text[hint.end() :]
    if not text.strip():
        return None
    text = "\n".join(re.sub(r"\A[ \n]*\n", "", text).split("\n")[:_SAMPLE_LINES])
    samples = []
    for delimiter in given or _DELIMITERS:
        rows = [row for row in _cut(text, delimiter) if row.strip(" \n")][:_SAMPLE_ROWS]
        table = [[field.strip() for field in Layout(delimiter).fields(row)] for row in rows]
        samples.append(_Sample(path, delimiter, rows[0], table))
    best = max(samples, key=_fit)
    return best if _fit(best)[0] else samples[-1]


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


def _batches(
    path: str, delimiter: str, encoding: str | None, opener: Opener
) -> Iterator[list[str]]:
    """Yield lists of a file's rows, without blank ones and Excel's `sep=` line."""
    rest, lines = "", 0
    for chunk in text_chunks(path, encoding, opener, _MAX_ROW):
        hint = None if lines else _EXCEL_HINT.match(chunk)
        lines += chunk.count("\n")
        rows = _cut(rest + chunk[hint.end() if hint else 0 :], delimiter)
        if len(rest := rows.pop()) > _MAX_ROW:
            break
        yield [row for row in rows if row.strip(" ")]
    if rest:
        line = 1 + lines - rest.count("\n")
        raise InputError(
            f"{path}: line {line}: the row that starts {rest[:40]!r} has a quote that is not "
            "closed, or is over 64 MB long. Close the quote, or double it inside a quoted field."
        )


def _cut(text: str, delimiter: str) -> list[str]:
    """Return the text of each row. The last has no line end yet, and is often empty."""
    lines = text.split("\n")
    if '"' not in text:  # Only a quoted field can hold a line break.
        return lines
    # A line with no quote can neither open nor close such a field, so it is not worth parsing.
    with _reader([line if '"' in line else "" for line in lines], delimiter) as reader:
        ends = [reader.line_num for _ in reader]
    if len(ends) == len(lines):
        return lines
    return ["\n".join(lines[start:end]) for start, end in zip([0, *ends], ends)]


@contextmanager
def _reader(lines: list[str], delimiter: str, is_spaced: bool = False) -> Iterator[Any]:
    """Give a `csv.reader` that takes fields of any row's length.

    The limit on fields belongs to the whole process, so it is put back, by one thread at a time.
    """
    with _FIELD_LIMIT_LOCK:
        limit = csv.field_size_limit(3 * _MAX_ROW)
        try:
            yield csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced)
        finally:
            csv.field_size_limit(limit)

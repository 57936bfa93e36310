"""Detecting how a CSV file is quoted, by trying each way of reading it.

The quotings are described in `csv_dialect.py`. A reading is *valid* if no quote is malformed and
all rows have as many cells as the first.
"""

from __future__ import annotations

import csv
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfbridge.errors import InputError
from tfbridge.tools.inputs.csv_dialect import QUOTING_ADVICE, Dialect, QuotingError, RowSplitter

ChunkReader = Callable[[], Iterator[str]]  # Each call reads a file's text from its start.

# Files with these follow the CSV standard. With any other delimiter, many have no quoting at all.
STANDARD_DELIMITERS = ",;"

_CONVINCING_QUOTED_FIELDS = 50
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_LETTER = re.compile(r"[^\W\deE_]")  # Numbers have none, except for an exponent.


def refuse_escaped_quotes(path: str, read_chunks: ChunkReader, dialect: Dialect) -> None:
    """Raise if a file is valid when backslashes escape its quotes, as it then has other cells."""
    for quoting in "spark", "backslash":
        if _escapes_every_quote(path, read_chunks, dataclasses.replace(dialect, quoting=quoting)):
            raise InputError(
                f'{path} seems to escape its quotes with backslashes, as in \\". If so, pass '
                f"--quoting {quoting}. If the backslashes are ordinary text, pass --quoting "
                "double, or --quoting none if the quotes are too."
            )


def is_evidently_quoted(sample: str, dialect: Dialect) -> bool:
    """Return whether some rows have so many well quoted fields that the rest need no trial."""
    num_quoted_fields = sample.count(f'{dialect.delimiter}"') + sample.count('\n"')
    if num_quoted_fields < _CONVINCING_QUOTED_FIELDS:
        return False
    try:
        unfinished_row = dialect.split_rows(sample)[-1]
        whole_rows = sample.removesuffix(unfinished_row)
        quoting = detect_quoting("", lambda: iter([whole_rows]), dialect, needs_cells=True)
    except (csv.Error, InputError):
        return False
    return quoting == "double"


def detect_quoting(
    path: str, read_chunks: ChunkReader, dialect: Dialect, needs_cells: bool
) -> str | None:
    """Return "double" or "none" for a file that may be either, or None if it does not matter.

    Raise if it matters and cannot be told. Without `needs_cells`, only the ends of rows matter.
    """
    try:
        quoted = _try_quoted(path, read_chunks, dialect)
    except QuotingError:
        if _try_unquoted(path, read_chunks, dialect).is_even:
            return "none"
        raise
    style = _QuoteStyle(dialect)
    unquoted = _try_unquoted(path, read_chunks, dialect, style)
    if quoted.is_even and not unquoted.is_even:
        return "double"
    if unquoted.is_even and not quoted.is_even:
        return "none"
    if quoted.num_rows != unquoted.num_rows:
        raise InputError(
            f"{path} has {quoted.num_rows:,} row(s) if its quotes enclose fields, and "
            f"{unquoted.num_rows:,} if not. {QUOTING_ADVICE}"
        )
    if not style.first_quoted_cell:
        return None
    if style.is_from_csv_writer():
        return "double"
    if not needs_cells:
        return None
    raise InputError(
        f"{path} has the field {style.first_quoted_cell[:60]!r}, whose quotes may be part of its "
        f"text. {QUOTING_ADVICE}"
    )


class _Trial(NamedTuple):
    """The result of reading a file in one way."""

    is_even: bool  # Whether all rows have equally many cells.
    num_rows: int


class _QuoteStyle:
    """Tracks where a file's quotes stand, to tell whether a CSV writer put them there.

    A writer quotes all text, or just the cells that need it. Excel also quotes every cell that has
    a comma. No writer leaves a quote in a *bare* cell, which is one that does not start with one.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._delimiter = dialect.delimiter
        # Each pattern starts at the delimiter before a cell.
        delimiter = re.escape(dialect.delimiter)
        opening = f'{delimiter} *"' if dialect.is_spaced else f'{delimiter}"'
        self._quoted_cell = re.compile(f"{opening}[^{delimiter}]*")
        self._needlessly_quoted = re.compile(f'{opening}[^",{delimiter}]*"{delimiter}')
        # Where the last pattern finds nothing, this finds the cells that are quoted for a comma.
        self._quoted_for_comma = re.compile(f'{opening}[^"{delimiter}]*"{delimiter}')

        self.first_quoted_cell = ""
        self._is_first_row_all_quoted: bool | None = None  # None until there is a row.
        self._has_needless_quotes = False
        self._has_quoted_comma = False
        self._has_bare_quote = False
        self._has_bare_comma = False
        self._has_bare_word = False

    def add(self, rows: list[str]) -> None:
        """Look at more rows, which have no line breaks in them."""
        if self._is_first_row_all_quoted is None and rows:
            bare_in_first_row = self._quoted_cell.sub("", self._delimiter + rows[0])
            self._is_first_row_all_quoted = not bare_in_first_row.strip(self._delimiter)

        text = self._delimiter.join(["", *rows, ""])
        if not self.first_quoted_cell and (match := self._quoted_cell.search(text)):
            self.first_quoted_cell = match[0].removeprefix(self._delimiter)
        if not self._has_needless_quotes:
            self._has_needless_quotes = bool(self._needlessly_quoted.search(text))
        if not self._has_quoted_comma:
            self._has_quoted_comma = bool(self._quoted_for_comma.search(text))

        bare_cells = self._quoted_cell.sub("", text)
        if not self._has_bare_quote:
            self._has_bare_quote = '"' in bare_cells
        if not self._has_bare_comma:
            self._has_bare_comma = "," in bare_cells
        if not self._has_bare_word:
            self._has_bare_word = bool(_LETTER.search(bare_cells))

    def is_from_csv_writer(self) -> bool:
        """Return whether the quotes so far are where a CSV writer puts them."""
        if self._has_bare_quote:
            return False
        quotes_all_text = self._is_first_row_all_quoted or not self._has_bare_word
        if quotes_all_text:
            return True
        quotes_only_some_commas = self._has_quoted_comma and self._has_bare_comma
        return not (self._has_needless_quotes or quotes_only_some_commas)


def _read_rows(path: str, read_chunks: ChunkReader, dialect: Dialect) -> Iterator[list[str]]:
    """Yield a file's rows, in a list for each chunk."""
    splitter = RowSplitter(path)
    for chunk in read_chunks():
        yield splitter.feed(chunk, dialect)
    splitter.finish()


def _try_quoted(path: str, read_chunks: ChunkReader, dialect: Dialect) -> _Trial:
    """Read a file with quotes that enclose fields. Malformed ones raise `QuotingError`."""
    widths: set[int] = set()
    num_rows = 0
    for rows in _read_rows(path, read_chunks, dialect):
        widths.update(map(len, dialect.cells(row for row in rows if '"' in row)))
        widths.update(row.count(dialect.delimiter) + 1 for row in rows if '"' not in row)
        num_rows += len(rows)
    return _Trial(is_even=len(widths) <= 1, num_rows=num_rows)


def _try_unquoted(
    path: str, read_chunks: ChunkReader, dialect: Dialect, style: _QuoteStyle | None = None
) -> _Trial:
    """Read a file with a row on each line, and show the rows to `style`."""
    delimiter_counts: set[int] = set()
    num_rows = 0
    for rows in _read_rows(path, read_chunks, Dialect(dialect.delimiter, "none")):
        delimiter_counts.update([row.count(dialect.delimiter) for row in rows])
        num_rows += len(rows)
        if style:
            style.add(rows)
    return _Trial(is_even=len(delimiter_counts) <= 1, num_rows=num_rows)


def _escapes_every_quote(path: str, read_chunks: ChunkReader, dialect: Dialect) -> bool:
    """Return whether a reading is valid, and its cells have quotes, which are all escaped."""
    widths: set[int] = set()
    total_quotes = 0
    try:
        for rows in _read_rows(path, read_chunks, dialect):
            table = dialect.cells(rows)
            widths.update(map(len, table))
            num_quotes = sum(cell.count('"') for cells in table for cell in cells)
            escapes = _ESCAPE.findall(dialect.normalize_escapes("\n".join(rows)))
            if len(widths) > 1 or num_quotes != escapes.count('\\"'):
                return False
            total_quotes += num_quotes
    except QuotingError:
        return False
    return total_quotes > 0

"""Telling how a CSV file is quoted, by trying each way of reading it.

A reading is *valid* if no quote is malformed and all rows have as many cells as the first.
"""

from __future__ import annotations

import csv
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tfbridge.errors import InputError
from tfbridge.tools.inputs.csv_dialect import CHOOSE_QUOTING, Dialect, QuotingError, RowCutter

Chunks = Callable[[], Iterator[str]]  # Reads the file from its start.

# Files with these follow the CSV standard. With any other delimiter, many have no quoting at all.
STANDARD_DELIMITERS = ",;"

_CONVINCING_FIELDS = 50
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_LETTER = re.compile(r"[^\W\deE_]")  # Numbers have none, except for an exponent.


def refuse_escaped_quotes(path: str, chunks: Chunks, dialect: Dialect) -> None:
    """Raise if a file is valid where backslashes escape its quotes, as it then has other cells."""
    for quoting in "spark", "backslash":
        if _escapes_every_quote(path, chunks, dataclasses.replace(dialect, quoting=quoting)):
            raise InputError(
                f'{path} seems to escape its quotes with backslashes, as in \\". If so, pass '
                f"--quoting {quoting}. If the backslashes are ordinary text, pass --quoting "
                "double, or --quoting none if the quotes are too."
            )


def is_plainly_quoted(sample: str, dialect: Dialect) -> bool:
    """Return whether some rows have enough well quoted fields to spare a trial of the rest."""
    if sample.count(f'{dialect.delimiter}"') + sample.count('\n"') < _CONVINCING_FIELDS:
        return False
    try:
        whole_rows = sample.removesuffix(dialect.cut(sample)[-1])
        return detect_quoting("", lambda: iter([whole_rows]), dialect, True) == "double"
    except (csv.Error, InputError):
        return False


def detect_quoting(path: str, chunks: Chunks, dialect: Dialect, needs_cells: bool) -> str | None:
    """Return "double" or "none" for a file that may be either, or None if it does not matter.

    Without `needs_cells`, it matters only where the rows end.
    """
    try:
        quoted = _try_quoted(path, chunks, dialect)
    except QuotingError:
        if _try_unquoted(path, chunks, dialect).is_even:
            return "none"
        raise
    style = _QuoteStyle(dialect)
    unquoted = _try_unquoted(path, chunks, dialect, style)
    if quoted.is_even != unquoted.is_even:
        return "double" if quoted.is_even else "none"
    if quoted.num_rows != unquoted.num_rows:
        problem = (
            f"has {quoted.num_rows:,} row(s) if its quotes enclose fields, and "
            f"{unquoted.num_rows:,} if not"
        )
    elif not style.example:
        return None
    elif style.is_from_csv_writer:
        return "double"
    elif not needs_cells:
        return None
    else:
        problem = f"has the field {style.example[:60]!r}, whose quotes may be part of its text"
    raise InputError(f"{path} {problem}. {CHOOSE_QUOTING}")


class _Trial(NamedTuple):
    """What one way of reading a file gave."""

    is_even: bool  # Whether all rows have equally many cells.
    num_rows: int


class _QuoteStyle:
    """Where a file's quotes stand, and whether a program that quotes would have put them there.

    Such a program quotes all text, or just the cells that need it. Excel also quotes every cell
    that has a comma. None leaves a quote in a cell that is not quoted.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._delimiter = dialect.delimiter
        mark = re.escape(dialect.delimiter)
        opening = f'{mark} *"' if dialect.is_spaced else f'{mark}"'
        self._quoted_cell = re.compile(f"{opening}[^{mark}]*")
        self._needless = re.compile(f'{opening}[^",{mark}]*"{mark}')
        self._for_comma = re.compile(f'{opening}[^"{mark}]*"{mark}')
        self.example = ""  # A cell that starts with a quote.
        self._quotes_first_row: bool | None = None
        self._has_needless = self._has_quoted_comma = False
        self._has_bare_quote = self._has_bare_comma = self._has_bare_word = False

    def add(self, rows: list[str]) -> None:
        """Look at more rows, which have no line breaks in them."""
        text = self._delimiter.join(["", *rows, ""])
        if self._quotes_first_row is None and rows:
            first = self._quoted_cell.sub("", self._delimiter + rows[0])
            self._quotes_first_row = not first.strip(self._delimiter)
        if not self.example and (cell := self._quoted_cell.search(text)):
            self.example = cell[0][1:]
        self._has_needless = self._has_needless or bool(self._needless.search(text))
        self._has_quoted_comma = self._has_quoted_comma or bool(self._for_comma.search(text))
        bare = self._quoted_cell.sub("", text)
        self._has_bare_quote = self._has_bare_quote or '"' in bare
        self._has_bare_comma = self._has_bare_comma or "," in bare
        self._has_bare_word = self._has_bare_word or bool(_LETTER.search(bare))

    @property
    def is_from_csv_writer(self) -> bool:
        """Whether the quotes are as such a program puts them."""
        if self._has_bare_quote:
            return False
        if self._quotes_first_row or not self._has_bare_word:
            return True
        return not (self._has_needless or (self._has_quoted_comma and self._has_bare_comma))


def _batches(path: str, chunks: Chunks, dialect: Dialect) -> Iterator[list[str]]:
    cutter = RowCutter(path)
    for chunk in chunks():
        yield cutter.feed(chunk, dialect)
    cutter.finish()


def _try_quoted(path: str, chunks: Chunks, dialect: Dialect) -> _Trial:
    """Read a file with quotes that enclose fields. Malformed ones raise `QuotingError`."""
    widths: set[int] = set()
    num_rows = 0
    for rows in _batches(path, chunks, dialect):
        widths.update(map(len, dialect.cells(row for row in rows if '"' in row)))
        widths.update(row.count(dialect.delimiter) + 1 for row in rows if '"' not in row)
        num_rows += len(rows)
    return _Trial(len(widths) <= 1, num_rows)


def _try_unquoted(
    path: str, chunks: Chunks, dialect: Dialect, style: _QuoteStyle | None = None
) -> _Trial:
    """Read a file with a row on each line, and add the rows to `style`."""
    widths: set[int] = set()
    num_rows = 0
    for rows in _batches(path, chunks, Dialect(dialect.delimiter, "none")):
        widths.update([row.count(dialect.delimiter) for row in rows])
        num_rows += len(rows)
        if style:
            style.add(rows)
    return _Trial(len(widths) <= 1, num_rows)


def _escapes_every_quote(path: str, chunks: Chunks, dialect: Dialect) -> bool:
    """Return whether a reading is valid, and its cells have quotes, which are all escaped."""
    widths: set[int] = set()
    has_quotes = False
    try:
        for rows in _batches(path, chunks, dialect):
            table = dialect.cells(rows)
            widths.update(map(len, table))
            quotes = sum(cell.count('"') for cells in table for cell in cells)
            escapes = _ESCAPE.findall(dialect.normalize_escapes("\n".join(rows)))
            if len(widths) > 1 or quotes != escapes.count('\\"'):
                return False
            has_quotes = has_quotes or quotes > 0
    except QuotingError:
        return False
    return has_quotes

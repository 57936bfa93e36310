"""Parsing CSV of a known dialect, strictly, with the `csv` module.

There are four *quotings*. "double" is the standard, with "" for a quote inside a quoted field. With
"none", quotes are ordinary text. "spark" has backslash escapes inside quoted fields, and
"backslash" has them in any field.
"""

from __future__ import annotations

import csv
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from tfbridge.errors import InputError

QUOTINGS = "double", "none", "spark", "backslash"
MAX_ROW = 64 << 20  # In characters.
QUOTING_ADVICE = (
    'Say how it is quoted with --quoting: none if quotes are ordinary text, double for "" in '
    'quoted fields, spark for \\" in quoted fields, or backslash for escapes in any field.'
)

_FIELD_LIMIT_LOCK = threading.Lock()


class QuotingError(InputError):
    """A file's quotes break the rules of the dialect in which it is being read."""


class _MalformedRow(csv.Error):
    """Some text has malformed quoting, in the row that starts on the line `line_index`, from 0."""

    def __init__(self, line_index: int) -> None:
        super().__init__(line_index)
        self.line_index = line_index


class _CsvReader(Protocol):
    """What `csv.reader` returns, whose type has no public name."""

    @property
    def line_num(self) -> int: ...

    def __iter__(self) -> Iterator[list[str]]: ...


@dataclass(frozen=True)
class Dialect:
    """How the text of a table is split into rows and cells."""

    delimiter: str
    quoting: str = "double"  # One of `QUOTINGS`.
    is_spaced: bool = False  # Whether spaces after a delimiter are no part of the next cell.

    @property
    def has_escapes(self) -> bool:
        """Whether a backslash can escape the character after it."""
        return self.quoting in ("spark", "backslash")

    def cells(self, rows: Iterable[str], strict: bool = True) -> list[list[str]]:
        """Return the cells of each row, given the rows' text."""
        if self.has_escapes:
            rows = (self.normalize_escapes(row) + "\n" for row in rows)
        with self._open_reader(rows, strict) as reader:
            return list(reader)

    def split_rows(self, text: str, strict: bool = True) -> list[str]:
        """Return the text of each row. The last has no line end yet, and is often empty.

        Malformed quoting raises a `csv.Error`.
        """
        lines = text.split("\n")
        if self.has_escapes:
            lines_to_parse = self.normalize_escapes(text).split("\n")
        elif self.quoting == "double" and '"' in text:
            # A line with no quote can neither open nor close a field, so it is not worth parsing.
            lines_to_parse = [line if '"' in line else "" for line in lines]
        else:
            return lines
        bounds = [0]  # The lines on which the rows start, and the one after the last row.
        with self._open_reader(lines_to_parse, strict) as reader:
            try:
                bounds.extend(reader.line_num for _ in reader)
            except csv.Error:
                if reader.line_num < len(lines):
                    raise _MalformedRow(bounds[-1]) from None
                bounds.append(len(lines))  # The row may be completed by the text that follows.
        if len(bounds) > len(lines):  # Every line is a row.
            return lines
        return ["\n".join(lines[start:end]) for start, end in zip(bounds, bounds[1:])]

    def normalize_escapes(self, text: str) -> str:
        """Return the text of whole rows, with each backslash that escapes nothing doubled.

        The `csv` module would drop such a backslash, as from a Windows path.
        """
        if "\\" not in text:
            return text
        delimiter = re.escape(self.delimiter)
        if self.quoting == "backslash":
            return _double_lone_backslashes(text, delimiter + "\n")

        def replace(match: re.Match[str]) -> str:
            if match[0] == "\\":  # Outside quotes, where Spark has no escapes.
                return "\\\\"
            return _double_lone_backslashes(match[0])

        quoted_field = rf'(?<![^\n{delimiter}])"[^"\\]*(?:\\.[^"\\]*)*'
        return re.sub(rf"{quoted_field}|\\", replace, text, flags=re.DOTALL)

    @contextmanager
    def _open_reader(self, lines: Iterable[str], strict: bool) -> Iterator[_CsvReader]:
        """Provide a `csv.reader` that accepts a field as long as any row.

        The limit on fields is global, so one thread at a time raises it and then restores it.
        """
        with _FIELD_LIMIT_LOCK:
            old_limit = csv.field_size_limit(3 * MAX_ROW)
            try:
                yield csv.reader(
                    lines,
                    delimiter=self.delimiter,
                    quoting=csv.QUOTE_NONE if self.quoting == "none" else csv.QUOTE_MINIMAL,
                    escapechar="\\" if self.has_escapes else None,
                    skipinitialspace=self.is_spaced,
                    strict=strict,
                )
            finally:
                csv.field_size_limit(old_limit)


class RowSplitter:
    """Splits one file's text into rows, a chunk at a time."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._unfinished_row = ""
        self._line_number = 1  # On which the unfinished row starts.

    def feed(self, chunk: str, dialect: Dialect) -> list[str]:
        """Return the rows that end in the next chunk, without blank ones."""
        text = self._unfinished_row + chunk
        try:
            *rows, self._unfinished_row = dialect.split_rows(text)
        except _MalformedRow as error:
            row = text.split("\n")[error.line_index]
            problem = "has a quoted field whose closing quote is not at the field's end"
            raise self._error(self._line_number + error.line_index, row, problem) from None
        self._line_number += text.count("\n") - self._unfinished_row.count("\n")
        if len(self._unfinished_row) > MAX_ROW:
            raise self._unfinished_row_error()
        return [row for row in rows if row.strip(" ")]

    def finish(self) -> None:
        """Raise if the last row is not complete."""
        if self._unfinished_row:
            raise self._unfinished_row_error()

    def _unfinished_row_error(self) -> QuotingError:
        problem = "has a quote that is not closed, or is over 64 MB long"
        return self._error(self._line_number, self._unfinished_row, problem)

    def _error(self, line_number: int, row: str, problem: str) -> QuotingError:
        return QuotingError(
            f"{self._path}: line {line_number}: the row that starts {row[:40]!r} {problem}. Mend "
            f"the row, if the file is otherwise right. {QUOTING_ADVICE}"
        )


def _double_lone_backslashes(text: str, escapable: str = "") -> str:
    """Double each backslash that is not followed by a quote, a backslash or one of `escapable`."""
    pattern = rf'\\["\\{escapable}]?'
    # An escape matches as two characters and stays. A lone backslash is padded with another.
    return re.sub(pattern, lambda match: match[0].ljust(2, "\\"), text)

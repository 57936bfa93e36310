"""Parsing CSV of a known dialect, strictly, with the `csv` module."""

from __future__ import annotations

import csv
import functools
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tfbridge.errors import InputError

QUOTINGS = "double", "none", "spark", "backslash"
MAX_ROW = 64 << 20
CHOOSE_QUOTING = (
    'Say how it is quoted with --quoting: none if quotes are ordinary text, double for "" in '
    'quoted fields, spark for \\" in quoted fields, or backslash for escapes in any field.'
)

_FIELD_LIMIT_LOCK = threading.Lock()


class QuotingError(InputError):
    """A file's quotes break the rules of the dialect in which it is being read."""


@dataclass(frozen=True)
class Dialect:
    """How the text of a table is cut into rows and cells."""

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
        with self._reader(rows, strict) as reader:
            return list(reader)

    def cut(self, text: str, strict: bool = True) -> list[str]:
        """Return the text of each row. The last has no line end yet, and is often empty.

        Malformed quoting raises `csv.Error`, with the index of the line on which the row starts.
        """
        lines = text.split("\n")
        if self.has_escapes:
            parsed = self.normalize_escapes(text).split("\n")
        elif self.quoting == "double" and '"' in text:
            # A line with no quote can neither open nor close a field, so it is not worth parsing.
            parsed = [line if '"' in line else "" for line in lines]
        else:
            return lines
        ends = [0]
        with self._reader(parsed, strict) as reader:
            try:
                ends.extend(reader.line_num for _ in reader)
            except csv.Error:
                if reader.line_num < len(lines):
                    raise csv.Error(ends[-1]) from None
                ends.append(len(lines))  # The row may be completed by the text that follows.
        if len(ends) > len(lines):
            return lines
        return ["\n".join(lines[start:end]) for start, end in zip(ends, ends[1:])]

    def normalize_escapes(self, text: str) -> str:
        """Return whole rows' text with each backslash that escapes nothing doubled.

        The `csv` module would drop it, as from a Windows path. Spark escapes only inside quotes.
        """
        if "\\" not in text:
            return text
        delimiter = re.escape(self.delimiter)
        if self.quoting == "backslash":
            return _double_lone_backslashes(text, delimiter + "\n")

        def replacement(match: re.Match[str]) -> str:
            return "\\\\" if match[0] == "\\" else _double_lone_backslashes(match[0])

        quoted_field = rf'(?<![^\n{delimiter}])"[^"\\]*(?:\\.[^"\\]*)*'
        return re.sub(rf"{quoted_field}|\\", replacement, text, flags=re.DOTALL)

    @contextmanager
    def _reader(self, lines: Iterable[str], strict: bool) -> Iterator[Any]:
        """Give a `csv.reader` that takes fields of any row's length.

        The limit on fields is the whole process's, so it is put back, by one thread at a time.
        """
        make_reader = functools.partial(
            csv.reader,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_NONE if self.quoting == "none" else csv.QUOTE_MINIMAL,
            escapechar="\\" if self.has_escapes else None,
            skipinitialspace=self.is_spaced,
            strict=strict,
        )
        with _FIELD_LIMIT_LOCK:
            limit = csv.field_size_limit(3 * MAX_ROW)
            try:
                yield make_reader(lines)
            finally:
                csv.field_size_limit(limit)


class RowCutter:
    """Cuts one file's text into rows, a chunk at a time."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._rest = ""
        self._line = 1  # On which `_rest` starts.

    def feed(self, chunk: str, dialect: Dialect) -> list[str]:
        """Return the rows that end in the next chunk, without blank ones."""
        text = self._rest + chunk
        try:
            *rows, self._rest = dialect.cut(text)
        except csv.Error as error:
            index = error.args[0]
            row = text.split("\n")[index]
            problem = "has a quoted field whose closing quote is not at the field's end"
            raise self._error(self._line + index, row, problem) from None
        self._line += text.count("\n") - self._rest.count("\n")
        if len(self._rest) > MAX_ROW:
            self.finish()
        return [row for row in rows if row.strip(" ")]

    def finish(self) -> None:
        """Raise if the last row is not complete."""
        if self._rest:
            problem = "has a quote that is not closed, or is over 64 MB long"
            raise self._error(self._line, self._rest, problem)

    def _error(self, line: int, row: str, problem: str) -> QuotingError:
        return QuotingError(
            f"{self._path}: line {line}: the row that starts {row[:40]!r} {problem}. Mend the row, "
            f"if the file is otherwise right. {CHOOSE_QUOTING}"
        )


def _double_lone_backslashes(text: str, escapable: str = "") -> str:
    """Double each backslash that is not followed by a quote, a backslash or one of `escapable`."""
    pattern = rf'\\["\\{escapable}]?'
    return re.sub(pattern, lambda match: match[0].ljust(2, "\\"), text)

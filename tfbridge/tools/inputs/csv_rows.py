"""Reading the rows of CSV files that make one table, without rewriting them."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tfbridge.errors import ArgumentError, InputError, require_choice
from tfbridge.tools.inputs import csv_quoting
from tfbridge.tools.inputs.csv_dialect import MAX_ROW, QUOTINGS, Dialect, RowCutter
from tfbridge.tools.inputs.decoding import Opener, line_chunks
from tfbridge.tools.inputs.pipes import open_input

EXCEL_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)


@dataclasses.dataclass
class CsvOptions:
    """What the user said of a table's files. None means that it is to be detected."""

    header: bool | None = None
    delimiter: str | None = None
    quoting: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        require_choice("quoting", self.quoting, (None, *QUOTINGS))
        if self.delimiter in ("tab", "\\t"):
            self.delimiter = "\t"
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ArgumentError(
                f'the delimiter must be one character or "tab", not {self.delimiter!r}'
            )


class Rows(NamedTuple):
    """The text of some rows, without line ends, and the dialect that gives their cells."""

    texts: list[str]
    dialect: Dialect

    def cells(self) -> list[list[str]]:
        """Return the cells of each row."""
        return self.dialect.cells(self.texts)


class CsvTable:
    """A reader of files that share a dialect, an encoding, and a `header` row or None.

    If the user named no quoting, it is checked or detected at a file's first doubtful quote, so
    that other files are read only once. `quotings` has a file for each that was detected.
    Without `needs_cells`, quoting matters only where it decides the ends of rows.
    """

    def __init__(
        self, dialect: Dialect, header: str | None, options: CsvOptions, needs_cells: bool
    ) -> None:
        self.dialect = dialect
        self.header = header
        self.quotings: dict[str, str] = {}
        self._options = options
        self._needs_cells = needs_cells
        self._detected: dict[str, Dialect] = {}
        self._checked_for_escapes: set[str] = set()

    def rows(
        self, path: str, opener: Opener = open_input, on_repeats: Callable[[int], Any] = int
    ) -> Iterator[Rows]:
        """Yield batches of a file's rows, without blank lines and headers.

        Joined files repeat their header. `on_repeats` is told the numbers of such rows.
        """
        header = None
        for texts, dialect in self.all_rows(path, opener):
            if self.header and texts:
                if header is None:
                    header = texts.pop(0)  # Each file may quote it in its own way.
                # In a single column, such a row is more likely a word that the header is too.
                if dialect.delimiter in header and (repeats := texts.count(header)):
                    on_repeats(repeats)
                    texts = [text for text in texts if text != header]
            yield Rows(texts, dialect)

    def all_rows(self, path: str, opener: Opener = open_input) -> Iterator[Rows]:
        """Yield batches of a file's rows, with its header, and without blank lines."""
        chunks = functools.partial(self._chunks, path, opener)
        cutter = RowCutter(path)
        dialect = self.dialect
        for chunk in chunks():
            if self._options.quoting is None and '"' in chunk:
                dialect = self._dialect_of(path, chunks, chunk)
            yield Rows(cutter.feed(chunk, dialect), dialect)
        cutter.finish()

    def _chunks(self, path: str, opener: Opener) -> Iterator[str]:
        """Yield a file's text, with a blank line in place of Excel's `sep=` line."""
        chunks = line_chunks(path, self._options.encoding, opener, MAX_ROW)
        first = next(chunks, "")
        hint = EXCEL_HINT.match(first)
        yield first[hint.end() - 1 :] if hint else first
        yield from chunks

    def _dialect_of(self, path: str, chunks: csv_quoting.Chunks, chunk: str) -> Dialect:
        """Return the dialect of a file that has quotes in `chunk`."""
        if path not in self._checked_for_escapes and '\\"' in chunk:
            csv_quoting.refuse_escaped_quotes(path, chunks, self.dialect)
            self._checked_for_escapes.add(path)
        if self.dialect.delimiter in csv_quoting.STANDARD_DELIMITERS:
            return self.dialect
        if path not in self._detected:
            quoting: str | None = "double"
            if not csv_quoting.is_plainly_quoted(chunk, self.dialect):
                quoting = csv_quoting.detect_quoting(path, chunks, self.dialect, self._needs_cells)
            if quoting:
                self.quotings.setdefault(quoting, path)
                require_one_quoting(self.quotings)
            self._detected[path] = dataclasses.replace(self.dialect, quoting=quoting or "none")
        return self._detected[path]


def require_one_quoting(quotings: Mapping[str, str]) -> None:
    """Raise if the files of a table were detected to have different quotings."""
    if len(quotings) > 1:
        raise InputError(
            f"{quotings['double']} seems to have quoted fields, and {quotings['none']} has quotes "
            "as ordinary text. If they are all text, pass --quoting none. Otherwise give the two "
            "kinds of file in separate runs."
        )


def header_line(table: CsvTable | None) -> bytes:
    """Return the bytes that start each shard of a table: its header, if it has one."""
    return f"{table.header}\n".encode() if table and table.header else b""

"""Reading the rows of CSV files that make one table, with each row's text left as it is."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tfbridge.errors import ArgumentError, InputError, require_choice
from tfbridge.tools.inputs import csv_quoting
from tfbridge.tools.inputs.csv_dialect import MAX_ROW, QUOTINGS, Dialect, RowSplitter
from tfbridge.tools.inputs.decoding import Opener, read_line_chunks
from tfbridge.tools.inputs.pipes import open_input

# A first line such as `sep=;`, which tells Excel the delimiter.
EXCEL_HINT = re.compile(r'"?sep=(?P<delimiter>.)"?\n', re.IGNORECASE)


@dataclasses.dataclass
class CsvOptions:
    """The user's description of a table's files. None means that it is to be detected."""

    header: bool | None = None
    delimiter: str | None = None
    quoting: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        require_choice("quoting", self.quoting, (None, *QUOTINGS))
        if self.delimiter is None:
            return
        if self.delimiter in ("tab", "\\t"):
            self.delimiter = "\t"
        if len(self.delimiter) != 1 or self.delimiter in '"\r\n':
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
    that files without one are read only once. Without `needs_cells`, quoting matters only where it
    decides the ends of rows.
    """

    def __init__(
        self, dialect: Dialect, header: str | None, options: CsvOptions, needs_cells: bool
    ) -> None:
        self.dialect = dialect
        self.header = header
        self.quotings: dict[str, str] = {}  # For each detected quoting, the first file with it.
        self._options = options
        self._needs_cells = needs_cells
        self._detected_dialects: dict[str, Dialect] = {}  # By path.
        self._checked_for_escapes: set[str] = set()

    def rows(
        self,
        path: str,
        opener: Opener = open_input,
        on_repeats: Callable[[int], object] | None = None,
    ) -> Iterator[Rows]:
        """Yield batches of a file's rows, without blank lines and headers.

        Files that were concatenated repeat their header. `on_repeats` is called with the number of
        such rows in each batch that has any.
        """
        header = None
        for texts, dialect in self.all_rows(path, opener):
            if self.header and texts:
                if header is None:
                    header = texts.pop(0)  # Each file may quote it in its own way.
                # In a single column, a row that equals the header is more likely just that word.
                if dialect.delimiter in header and (num_repeats := texts.count(header)):
                    if on_repeats is not None:
                        on_repeats(num_repeats)
                    texts = [text for text in texts if text != header]
            yield Rows(texts, dialect)

    def all_rows(self, path: str, opener: Opener = open_input) -> Iterator[Rows]:
        """Yield batches of a file's rows, with its header, and without blank lines."""
        read_chunks = functools.partial(self._read_chunks, path, opener)
        splitter = RowSplitter(path)
        dialect = self.dialect
        for chunk in read_chunks():
            if self._options.quoting is None and '"' in chunk:
                dialect = self._choose_dialect(path, read_chunks, chunk)
            yield Rows(splitter.feed(chunk, dialect), dialect)
        splitter.finish()

    def _read_chunks(self, path: str, opener: Opener) -> Iterator[str]:
        """Yield a file's text, without Excel's `sep=` line."""
        chunks = read_line_chunks(path, self._options.encoding, opener, MAX_ROW)
        first_chunk = next(chunks, "")
        if hint := EXCEL_HINT.match(first_chunk):
            # Its line end stays, so that the other lines keep their numbers.
            first_chunk = first_chunk[hint.end() - 1 :]
        yield first_chunk
        yield from chunks

    def _choose_dialect(
        self, path: str, read_chunks: csv_quoting.ChunkReader, chunk: str
    ) -> Dialect:
        """Return the dialect of a file that has quotes in `chunk`."""
        if path not in self._checked_for_escapes and '\\"' in chunk:
            csv_quoting.refuse_escaped_quotes(path, read_chunks, self.dialect)
            self._checked_for_escapes.add(path)
        if self.dialect.delimiter in csv_quoting.STANDARD_DELIMITERS:
            return self.dialect
        if path not in self._detected_dialects:
            quoting = self._detect_quoting(path, read_chunks, chunk)
            self._detected_dialects[path] = dataclasses.replace(self.dialect, quoting=quoting)
        return self._detected_dialects[path]

    def _detect_quoting(self, path: str, read_chunks: csv_quoting.ChunkReader, chunk: str) -> str:
        """Return a file's quoting. Raise if it differs from that of an earlier file."""
        quoting: str | None
        if csv_quoting.is_evidently_quoted(chunk, self.dialect):
            quoting = "double"
        else:
            quoting = csv_quoting.detect_quoting(path, read_chunks, self.dialect, self._needs_cells)
        if quoting is None:  # Either would do, so it conflicts with no other file.
            return "none"
        self.quotings.setdefault(quoting, path)
        require_one_quoting(self.quotings)
        return quoting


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
    if table is None or not table.header:
        return b""
    return f"{table.header}\n".encode()

"""Cutting CSV into rows without rewriting them, and recognising its delimiter and header."""

from __future__ import annotations

import csv
import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from tfbridge.errors import ArgumentError, InputError
from tfbridge.tools.corpus.decoding import open_bytes, text_chunks

Opener = Callable[[str], IO[bytes]]

_DELIMITERS = "\t;|,"  # In a tie the rarer wins: commas also turn up inside fields.
_SAMPLE_ROWS, _SAMPLE_FIELD = 50, 4096
_MAX_ROW = 64 << 20
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_NUMBER_OR_DATE = re.compile(r"[-+(]?[$€£]?\.?\d[-+\d.,:/ eETZ]*[%)]?")
_MISSING = {"", "na", "n/a", "nan", "null", "none", "?", "-"}
_COLUMN_WORDS = re.compile(
    r"(.*[ _])?(id|name|text|label|title|date|class|category|description|path|filename|url)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Layout:
    """What the files of one table have in common. `header` is a row, or None."""

    delimiter: str
    header: str | None = None
    encoding: str | None = None

    def fields(self, row: str) -> list[str]:
        return next(csv.reader([row[:_SAMPLE_FIELD]], delimiter=self.delimiter))

    def rows(self, path: str, opener: Opener = open_bytes) -> Iterator[list[str]]:
        """Yield batches of the rows' text, without line ends, blank lines and headers."""
        is_header_due = self.header is not None
        with opener(path) as file:
            for rows in _rows(path, text_chunks(path, file, self.encoding), self.delimiter):
                if is_header_due and rows:
                    header, is_header_due = rows[0], False
                # Files that were joined repeat their header.
                yield [row for row in rows if row != header] if self.header and rows else rows


def find_layout(
    paths: Sequence[str],
    header: bool | None,
    delimiter: str | None = None,
    encoding: str | None = None,
    opener: Opener = open_bytes,
) -> Layout:
    """`header=None` means that nobody said, so files that plainly have one are an error."""
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ArgumentError(f'the delimiter must be one character or "tab", not {delimiter!r}')
    samples = [s for path in paths if (s := _sample(path, delimiter, encoding, opener)).rows]
    if not samples:
        raise InputError(f"{paths[0]} holds no rows")
    first = next((sample for sample in samples if len(sample.table[0]) > 1), samples[0])
    for sample in samples:
        if sample.delimiter != first.delimiter and len(sample.table[0]) > 1:
            raise InputError(
                f"{sample.path} is separated by {sample.delimiter!r}, and {first.path} by "
                f"{first.delimiter!r}. Save them alike, or name the right one with --delimiter."
            )
        if header is not False:
            _refuse_title(sample)
        if header and sample.names != first.names:
            raise InputError(
                f"{sample.path} starts with {sample.rows[0][:80]!r}, and {first.path} with "
                f"{first.rows[0][:80]!r}. With --header, all files need the same columns."
            )
        is_shared = sample is not first and sample.names == first.names
        if header is None and _starts_with_header(sample, is_shared):
            raise InputError(
                f"{sample.path} seems to start with a header, {sample.rows[0][:80]!r}. Pass "
                "--header to put it at the top of every shard, or --no-header if it is data."
            )
    return Layout(first.delimiter, first.rows[0] if header else None, encoding)


@dataclass(frozen=True)
class _Sample:
    path: str
    delimiter: str
    rows: list[str]

    @functools.cached_property
    def table(self) -> list[list[str]]:
        return [Layout(self.delimiter).fields(row) for row in self.rows]

    @property
    def names(self) -> list[str]:
        return [field.strip() for field in self.table[0]]

    @property
    def usual_width(self) -> tuple[int, int]:
        """The commonest number of fields, and how many rows have it."""
        widths = Counter(map(len, self.table))
        return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))

    @property
    def fit(self) -> tuple[bool, float]:
        width, count = self.usual_width
        return width > 1, count / max(len(self.rows), 1)


def _sample(path: str, delimiter: str | None, encoding: str | None, opener: Opener) -> _Sample:
    with opener(path) as file:
        text = next(text_chunks(path, file, encoding), "")
    if delimiter is None and (hint := _EXCEL_HINT.match(text)):
        delimiter = hint[1]
    text = _EXCEL_HINT.sub("", text, 1) if _EXCEL_HINT.match(text) else text
    text = "\n".join(text.lstrip("\n").split("\n", 20 * _SAMPLE_ROWS)[: 20 * _SAMPLE_ROWS]) + "\n"
    samples = [
        _Sample(path, candidate, _cut(text, candidate)[0][:_SAMPLE_ROWS] or text.split("\n")[:1])
        for candidate in delimiter or _DELIMITERS
    ]
    best = max(samples, key=lambda sample: sample.fit)
    if not text.strip():
        return _Sample(path, best.delimiter, [])
    return best if best.fit[0] else samples[-1]


def _refuse_title(sample: _Sample) -> None:
    width, count = sample.usual_width
    filled = sum(map(bool, sample.names))
    is_titled = filled <= 1 < width and (len(sample.names) == 1 or width > 2)
    below = [_Sample(sample.path, sample.delimiter, sample.rows[n:]) for n in range(1, 6)]
    # Merged cells over groups of columns leave gaps, which the names below them do not have.
    if count > 1 and "" in sample.names[1:] and all(below[0].names):
        is_titled = is_titled or not any(map(_NUMBER_OR_DATE.fullmatch, sample.names))
        below = below if filled <= 1 else below[:1]
    if is_titled and count > 1 and any(_starts_with_header(rest, False) for rest in below):
        raise InputError(
            f"{sample.path} seems to have a title or comment above its header, "
            f"{sample.rows[0][:80]!r}. Remove it, or pass --no-header to keep every row as data."
        )


def _starts_with_header(sample: _Sample, is_shared: bool) -> bool:
    if not sample.rows or any(map(_NUMBER_OR_DATE.fullmatch, sample.names)):
        # Columns named by years or numbers still show by being the same in every file.
        return is_shared and not all(map(_NUMBER_OR_DATE.fullmatch, sample.names))
    if is_shared or any(map(_COLUMN_WORDS.fullmatch, sample.names)):
        return True
    for column, name in enumerate(sample.names):
        cells = [row[column].strip() for row in sample.table[1:] if column < len(row)]
        cells = [cell for cell in cells if cell.lower() not in _MISSING]
        if name.lower() not in _MISSING and cells and all(map(_NUMBER_OR_DATE.fullmatch, cells)):
            return True
    return False


def _rows(path: str, chunks: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    rest, line = "", 1
    for number, chunk in enumerate(chunks):
        if number == 0 and (hint := _EXCEL_HINT.match(chunk)):
            chunk, line = chunk[hint.end() :], 2
        line += rest.count("\n") + chunk.count("\n")
        rows, rest = _cut(rest + chunk, delimiter)
        line -= rest.count("\n")
        if len(rest) > _MAX_ROW:
            break
        yield rows
    if rest:
        raise InputError(
            f"{path}: line {line}: the row that starts {rest[:40]!r} has a quote that is not "
            "closed, or is over 64 MB long. Close the quote, or double it inside a quoted field."
        )


def _cut(text: str, delimiter: str) -> tuple[list[str], str]:
    """Return the whole rows in `text` that are not blank, and the unfinished rest."""
    if "\n" in "".join(_quoted_pattern(delimiter).findall(text)):
        ended = _row_pattern(delimiter).findall(text)
        rest, rows = text[sum(map(len, ended)) :], [row[:-1] for row in ended]
    else:
        rows = text.split("\n")
        rest = rows.pop()
    if "" in rows or "\n " in text or text.startswith(" "):
        rows = [row for row in rows if row.strip(" ")]
    return rows, rest


@functools.cache
def _quoted_pattern(delimiter: str) -> re.Pattern[str]:
    """Quoted fields, closed or not. It starts with a literal, so it skips other text quickly."""
    return re.compile(rf'"(?<![^\n{re.escape(delimiter)}]")[^"]*(?:""[^"]*)*"?')


@functools.cache
def _row_pattern(delimiter: str) -> re.Pattern[str]:
    """A quote opens a field only at its start. What is no whole row matches as an empty group."""
    inside_field = rf"[^\n{re.escape(delimiter)}]"
    quoted = rf'(?<!{inside_field})"[^"]*(?:""[^"]*)*"(?!")'
    return re.compile(rf'([^"\n]*(?:(?:{quoted}|(?<={inside_field})")[^"\n]*)*\n)|(?s:.+)')

"""Numbers as spreadsheets write them: with either decimal mark, and with groups of digits."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import pyarrow.compute as pc

_DECIMAL_COMMA = re.compile(r"[-+]?(\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+)")  # Not 1,234.
_DECIMAL_POINT = re.compile(r"[-+]?(\d*\.(\d{1,2}|\d{4,})|(0?|\d{4,})\.\d+)")  # Not 1.234.
_GROUPING_COMMA = re.compile(r"[-+]?[1-9]\d{0,2}((,\d{2,3})+,\d{3}(\.\d+)?|,\d{3}\.\d+)")
_SAMPLE_VALUES = 100
_OTHER_SEPARATORS = " \u00a0\u202f'\u2019"


class DecimalMark(NamedTuple):
    """A file's decimal mark, and whether the user or the file's cells have confirmed it."""

    char: str = "."
    is_certain: bool = False
    may_be_comma: bool = False  # Whether the delimiter is one that goes with decimal commas.


def decimal_mark(delimiter: str, cells: list[str]) -> DecimalMark:
    """Return the decimal mark of a file that starts with these cells.

    Only spreadsheets' semicolons go with a comma for sure. Between tabs, 8,20 is as often two
    labels.
    """
    if any(map(_DECIMAL_POINT.fullmatch, cells)) or any(map(_GROUPING_COMMA.fullmatch, cells)):
        return DecimalMark(".", is_certain=True)
    if delimiter == ";" and any(map(_DECIMAL_COMMA.fullmatch, cells)):
        return DecimalMark(",", is_certain=True)
    return DecimalMark(may_be_comma=delimiter == ";")


def ambiguous_pattern(mark: DecimalMark, is_integer: bool) -> str | None:
    """Return the pattern of the numbers whose value depends on a mark that is not certain."""
    if mark.is_certain:
        return None
    # As an integer, 1,234 can only be grouped. Beside semicolons, 12.000 may still be either.
    separators = "," * (not is_integer) + "." * mark.may_be_comma
    return f"^[-+]?[1-9][0-9]{{0,2}}[{separators}][0-9]{{3}}$" if separators else None


def without_grouping(values: Any, point: str) -> Any:
    """Return an array of text with the separators removed from numbers such as 2,192,098."""
    separator = f"[{',' if point == '.' else '.'}{_OTHER_SEPARATORS}]"
    groups = (
        f"(({separator}[0-9]{{3}})*|({separator}[0-9]{{2}})+){separator}[0-9]{{3}}"  # Or lakhs.
    )
    is_grouped = pc.match_substring_regex(
        values, f"^[-+]?[1-9][0-9]{{0,2}}{groups}([{point}][0-9]*)?$"
    )
    if not pc.any(is_grouped).as_py():
        return values
    return pc.if_else(is_grouped, pc.replace_substring_regex(values, separator, ""), values)


def without_plain_grouping(values: Any, is_integer: bool) -> Any:
    """Return the same for text that has no --decimal option. What is ambiguous stays as it is."""
    mark = decimal_mark("", values[:_SAMPLE_VALUES].to_pylist())
    pattern = ambiguous_pattern(mark, is_integer)
    if pattern and pc.any(pc.match_substring_regex(values, pattern)).as_py():
        return values
    return without_grouping(values, mark.char)

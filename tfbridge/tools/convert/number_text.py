"""Reading numbers as spreadsheets write them: with either decimal mark, and with grouped digits."""

from __future__ import annotations

import re
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

# Numbers that show which decimal mark they have.
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+)")  # Not 1,234.
_DECIMAL_POINT = re.compile(r"[-+]?(\d*\.(\d{1,2}|\d{4,})|(0?|\d{4,})\.\d+)")  # Not 1.234.
_GROUPING_COMMA = re.compile(r"[-+]?[1-9]\d{0,2}((,\d{2,3})+,\d{3}(\.\d+)?|,\d{3}\.\d+)")

_SAMPLE_VALUES = 100
_OTHER_SEPARATORS = " \u00a0\u202f'\u2019"  # Spaces and apostrophes also group digits.


class DecimalMark(NamedTuple):
    """A file's decimal mark, and whether the user or the file's cells have confirmed it."""

    char: str = "."
    is_certain: bool = False
    may_be_comma: bool = False  # Whether the delimiter is one that goes with decimal commas.


def detect_decimal_mark(delimiter: str, cells: list[str]) -> DecimalMark:
    """Return the decimal mark of a file that starts with these cells.

    A comma is inferred only beside semicolons, as spreadsheets write them. Between tabs, 8,20 is
    just as often two labels.
    """
    if any(map(_DECIMAL_POINT.fullmatch, cells)) or any(map(_GROUPING_COMMA.fullmatch, cells)):
        return DecimalMark(".", is_certain=True)
    if delimiter == ";" and any(map(_DECIMAL_COMMA.fullmatch, cells)):
        return DecimalMark(",", is_certain=True)
    return DecimalMark(may_be_comma=delimiter == ";")


def ambiguous_pattern(mark: DecimalMark, is_integer: bool) -> str | None:
    """Return the pattern of the numbers whose value depends on an uncertain mark, if any does."""
    if mark.is_certain:
        return None
    separators = ""
    if not is_integer:  # As an integer, 1,234 can only be grouped.
        separators += ","
    if mark.may_be_comma:  # Beside semicolons, 12.000 may be either, even as an integer.
        separators += "."
    if not separators:
        return None
    return f"^[-+]?[1-9][0-9]{{0,2}}[{separators}][0-9]{{3}}$"


def remove_grouping(values: pa.Array, point: str) -> pa.Array:
    """Return an array of text with the separators removed from numbers such as 2,192,098.

    `point` is the decimal mark.
    """
    other_mark = "," if point == "." else "."
    separator = f"[{other_mark}{_OTHER_SEPARATORS}]"
    three_digits = f"{separator}[0-9]{{3}}"
    two_digits = f"{separator}[0-9]{{2}}"  # As in lakhs: 21,92,098.
    groups = f"(({three_digits})*|({two_digits})+){three_digits}"
    pattern = f"^[-+]?[1-9][0-9]{{0,2}}{groups}([{point}][0-9]*)?$"
    is_grouped = pc.match_substring_regex(values, pattern)
    if not pc.any(is_grouped).as_py():
        return values
    return pc.if_else(is_grouped, pc.replace_substring_regex(values, separator, ""), values)


def remove_unambiguous_grouping(values: pa.Array, is_integer: bool) -> pa.Array:
    """Remove the separators from numbers in text that is not from CSV, and so has no --decimal.

    If any number can be read in two ways, all the text stays as it is.
    """
    mark = detect_decimal_mark("", values[:_SAMPLE_VALUES].to_pylist())
    pattern = ambiguous_pattern(mark, is_integer)
    if pattern and pc.any(pc.match_substring_regex(values, pattern)).as_py():
        return values
    return remove_grouping(values, mark.char)

"""Columns from the cells of CSV, whose types have to be told from their text.

pyarrow's own guess looks at one block, and takes 007 for 7 and some text for times. Here a batch
says which kinds its cells fit, and the survey of all rows chooses.
"""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfbridge.tools.convert import arrow_values
from tfbridge.tools.convert.arrow_values import bytes_in, mask_of
from tfbridge.tools.convert.columns import Batch, Cells, Facts, Nesting, option
from tfbridge.tools.convert.number_text import DecimalMark, ambiguous_pattern, without_grouping

_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL", "None", "\\N"]
_WHOLE = "(0|[1-9][0-9]*)"  # With a leading zero it is a code, such as a postcode.
_FRACTION = "(?i)^[-+]?(({whole}([{point}][0-9]*)?|[{point}][0-9]+)(e[-+]?[0-9]+)?|inf(inity)?)$"
_BOOLEAN = "(?i)^(true|false)$"
_SPACE, _MONEY = "[ \u00a0\u202f]", "[$€£¥]"
# As spreadsheets show numbers: grouped, with either decimal mark, as money or as a percentage.
_FORMATTED = (
    f"^[-+(\u2212]?({_MONEY}{_SPACE}?-?)?([0-9]{{1,3}}(([,.'\u2019]|{_SPACE})[0-9]{{2,3}})*"
    f"([,.'\u2019]|{_SPACE})[0-9]{{3}}|[0-9]+)([.,][0-9]+)?([eE][-+]?[0-9]+)?"
    f"({_SPACE}?(%|{_MONEY}))?[-)]?$"
)


def add_cells(batch: Batch, key: str, cells: Any, mark: DecimalMark) -> None:
    """Add an array of text with a cell for each row, as numbers if all of them are."""
    batch.keys.add(key)
    point = mark.char
    wanted, least = batch.choices.types.get(key), batch.choices.widened.get(key)
    if wanted in ("text", "json"):
        return arrow_values.add_column(batch, key, pc.if_else(pc.equal(cells, ""), None, cells))
    trimmed = pc.utf8_trim_whitespace(cells)
    is_missing = mask_of(pc.is_in(trimmed, pa.array(_MISSING)))
    nesting, values = batch.all_rows().without(is_missing), trimmed.filter(pa.array(~is_missing))
    if wanted:
        return batch.add_numbers(key, nesting, _asked_for(batch, key, nesting, values, mark))
    counts = Cells(len(values), len(values))
    is_plain = _matches(values, _FRACTION.format(whole=_WHOLE, point=point))
    numbers = _parsed(values, point) if is_plain.all() else None
    if least != "text" and not len(values):
        if pc.any(pc.not_equal(cells, "")).as_py():  # In a column of text, NA is Namibia.
            batch.facts.append((key, Facts("missing", frozenset(), "", 0, ())))
    elif least != "text" and numbers is not None:
        fits = frozenset({"float32", "text", *["int64"] * (numbers.dtype.kind != "f")})
        batch.add_numbers(key, nesting, numbers, fits=fits, cells=counts)
    elif least != "text" and not is_plain.any() and _matches(values, _BOOLEAN).all():
        truths = mask_of(pc.equal(pc.utf8_lower(values), "true"))
        batch.add_numbers(key, nesting, truths, kind="bool", fits=frozenset({"bool", "text"}))
    else:
        if numbers is None:
            odd = int(
                is_plain.argmin() if not is_plain.all() else np.argmax(pc.utf8_length(values))
            )
            is_numeric = is_plain | _matches(values, _FORMATTED)
            starts_with_word = batch.numbers[nesting.rows[0]] == 1 and not is_numeric[0]
            first_odd = f"{batch.place(nesting, odd)} has {values[odd].as_py()[:40]!r}"
            counts = Cells(len(values), int(is_numeric.sum()), int(starts_with_word), first_odd)
        is_empty = mask_of(pc.equal(cells, ""))
        text = bytes_in(cells.filter(pa.array(~is_empty)))
        batch.add_bytes(key, batch.all_rows().without(is_empty), *text, cells=counts)


def _asked_for(batch: Batch, key: str, nesting: Nesting, values: Any, mark: DecimalMark) -> Any:
    """Return the numbers in a column whose type the user gave."""
    point = mark.char
    pattern = ambiguous_pattern(mark, is_integer="int" in batch.choices.types[key])
    if pattern and (is_ambiguous := _matches(values, pattern)).any():
        place = int(is_ambiguous.argmax())
        advice = "Name the decimal mark with --decimal . or --decimal , (decimal=)."
        problem = f"{values[place].as_py()!r} can be read in two ways. {advice}"
        raise batch.error(key, nesting, place, problem)
    values = without_grouping(values, point)
    is_number = _matches(values, _FRACTION.format(whole="[0-9]+", point=point))
    if not is_number.all():
        place = int(is_number.argmin())
        advice = f"Mend it, name the decimal mark with --decimal, or pass {option(key, 'text')}."
        problem = f"expected a number, found {values[place].as_py()[:40]!r}. {advice}"
        raise batch.error(key, nesting, place, problem)
    numbers = _parsed(values, point)
    if numbers is None and "float" not in batch.choices.types[key]:
        problem = f"a number does not fit in 64 bits. Keep it with {option(key, 'text')}."
        raise batch.error(key, nesting, int(np.argmax(pc.utf8_length(values))), problem)
    if numbers is None:
        return pc.replace_substring(values, point, ".").cast("float64").to_numpy()
    return numbers


def _parsed(values: Any, point: str) -> Any:
    """The numbers in an array of text, or None if a whole one does not fit in 64 bits."""
    values = pc.utf8_ltrim(values, "+")
    if not pc.all(pc.ascii_is_decimal(pc.utf8_ltrim(values, "-")), min_count=0).as_py():
        values = pc.replace_substring(values, point, ".") if point != "." else values
        floats = values.cast("float64").to_numpy()
        is_large = np.abs(floats) >= 2**53
        large = values.filter(is_large).to_pylist() if is_large.any() else []
        is_rounded = any(
            text.lstrip("-").isdigit() and Decimal(text) != float(text) for text in large
        )
        return None if is_rounded else floats
    for dtype in "int64", "uint64":
        try:
            return values.cast(dtype).to_numpy()
        except pa.ArrowInvalid:
            continue
    return None


def _matches(values: Any, pattern: str) -> Any:
    return mask_of(pc.match_substring_regex(values, pattern))

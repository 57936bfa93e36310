"""Adding columns of CSV cells to a batch, with types that are inferred from their text.

pyarrow's own inference looks at one block, and takes 007 for 7 and some text for times. Here each
batch reports which types its cells fit, and `survey.py` chooses one that fits all rows.
"""

from __future__ import annotations

import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfbridge.arrays import Array, Mask
from tfbridge.tools.convert import arrow_values
from tfbridge.tools.convert.arrow_values import to_bounds_and_data, to_mask
from tfbridge.tools.convert.choices import type_option
from tfbridge.tools.convert.columns import EXACT_INTEGER_LIMIT, Batch, Nesting
from tfbridge.tools.convert.key_stats import CellCounts, KeyStats, StatsHints
from tfbridge.tools.convert.number_text import DecimalMark, ambiguous_pattern, remove_grouping

_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL", "None", "\\N"]
_MAX_SHOWN_CHARACTERS = 40

# Templates and patterns for Arrow's regular expressions.
_NUMBER = "(?i)^[-+]?(({whole}([{point}][0-9]*)?|[{point}][0-9]+)(e[-+]?[0-9]+)?|inf(inity)?)$"
_NO_LEADING_ZERO = "(0|[1-9][0-9]*)"  # With one it is a code, such as a postcode.
_BOOLEAN = "(?i)^(true|false)$"
_SPACE = "[ \u00a0\u202f]"
_MONEY = "[$€£¥]"
# As spreadsheets show numbers: grouped, with either decimal mark, as money or as a percentage.
_FORMATTED_NUMBER = (
    f"^[-+(\u2212]?({_MONEY}{_SPACE}?-?)?([0-9]{{1,3}}(([,.'\u2019]|{_SPACE})[0-9]{{2,3}})*"
    f"([,.'\u2019]|{_SPACE})[0-9]{{3}}|[0-9]+)([.,][0-9]+)?([eE][-+]?[0-9]+)?"
    f"({_SPACE}?(%|{_MONEY}))?[-)]?$"
)


def add_cells(batch: Batch, key: str, cells: pa.StringArray, mark: DecimalMark) -> None:
    """Add a cell for each row: as the requested type, or as numbers or booleans if all of them are.

    An empty cell is a null. Outside a column of text, so is a cell such as NA.
    """
    batch.seen_keys.add(key)
    requested = batch.choices.types.get(key)
    if requested in ("text", "json"):
        arrow_values.add_column(batch, key, pc.if_else(pc.equal(cells, ""), None, cells))
        return
    trimmed = pc.utf8_trim_whitespace(cells)
    is_missing = to_mask(pc.is_in(trimmed, pa.array(_MISSING)))
    nesting = batch.all_rows().drop_nulls(is_missing)
    values = trimmed.filter(pa.array(~is_missing))
    if requested:
        batch.add_numbers(key, nesting, _parse_requested(batch, key, nesting, values, mark))
    else:
        _add_inferred(batch, key, cells, nesting, values, mark)


def _add_inferred(
    batch: Batch,
    key: str,
    cells: pa.StringArray,
    nesting: Nesting,
    values: pa.StringArray,
    mark: DecimalMark,
) -> None:
    """Add cells as the narrowest type that fits. `values` are those not missing, trimmed."""
    may_narrow = batch.choices.widened.get(key) != "text"
    if may_narrow and not len(values):
        # If the column turns out to be text, these cells are values: NA is Namibia.
        if pc.any(pc.not_equal(cells, "")).as_py():
            stats = KeyStats("missing", frozenset(), location="", num_rows=0, sizes=())
            batch.stats.append((key, stats))
        return

    is_plain = _matches(values, _NUMBER.format(whole=_NO_LEADING_ZERO, point=mark.char))
    numbers = None
    if is_plain.all():
        numbers = _parse_numbers(values, mark.char)

    if numbers is not None:
        counts = CellCounts(total=len(values), numeric=len(values))
        if may_narrow:
            _add_numbers(batch, key, nesting, numbers, counts)
        else:
            _add_text(batch, key, cells, counts)
    elif may_narrow and not is_plain.any() and _matches(values, _BOOLEAN).all():
        is_true = to_mask(pc.equal(pc.utf8_lower(values), "true"))
        hints = StatsHints(kind="bool", fitting_kinds=frozenset({"bool", "text"}))
        batch.add_numbers(key, nesting, is_true, hints)
    else:
        _add_text(batch, key, cells, _count_cells(batch, nesting, values, is_plain))


def _add_numbers(
    batch: Batch, key: str, nesting: Nesting, numbers: Array, counts: CellCounts
) -> None:
    fitting_kinds = {"float32", "text"}
    if numbers.dtype.kind != "f":
        fitting_kinds.add("int64")
    hints = StatsHints(fitting_kinds=frozenset(fitting_kinds), cells=counts)
    batch.add_numbers(key, nesting, numbers, hints)


def _add_text(batch: Batch, key: str, cells: pa.StringArray, counts: CellCounts) -> None:
    is_empty = to_mask(pc.equal(cells, ""))
    bounds, data = to_bounds_and_data(cells.filter(pa.array(~is_empty)))
    nesting = batch.all_rows().drop_nulls(is_empty)
    batch.add_bytes(key, nesting, bounds, data, StatsHints(cells=counts))


def _count_cells(
    batch: Batch, nesting: Nesting, values: pa.StringArray, is_plain: Mask
) -> CellCounts:
    """Count the numbers among values that cannot all be parsed, and find one to blame."""
    # If all are plain numbers, then one is too large.
    odd_item = _index_of_longest(values) if is_plain.all() else int(is_plain.argmin())
    odd_text = values[odd_item].as_py()[:_MAX_SHOWN_CHARACTERS]
    is_numeric = is_plain | _matches(values, _FORMATTED_NUMBER)
    starts_file = batch.row_numbers[nesting.rows[0]] == 1
    return CellCounts(
        total=len(values),
        numeric=int(is_numeric.sum()),
        leading_words=int(starts_file and not is_numeric[0]),
        first_odd=f"{batch.describe_item(nesting, odd_item)} has {odd_text!r}",
        is_first_odd_integer=bool(re.fullmatch(r"[-+]?\d+", odd_text)),
    )


def _parse_requested(
    batch: Batch, key: str, nesting: Nesting, values: pa.StringArray, mark: DecimalMark
) -> Array:
    """Return the numbers in a column whose type the user gave. Raise if a cell holds none."""
    requested = batch.choices.types[key]
    pattern = ambiguous_pattern(mark, is_integer="int" in requested)
    if pattern:
        is_ambiguous = _matches(values, pattern)
        if is_ambiguous.any():
            item = int(is_ambiguous.argmax())
            advice = "Name the decimal mark with --decimal . or --decimal , (decimal=)."
            problem = f"{values[item].as_py()!r} can be read in two ways. {advice}"
            raise batch.error(key, nesting, item, problem)

    values = remove_grouping(values, mark.char)
    is_number = _matches(values, _NUMBER.format(whole="[0-9]+", point=mark.char))
    if not is_number.all():
        item = int(is_number.argmin())
        problem = (
            f"expected a number, found {values[item].as_py()[:_MAX_SHOWN_CHARACTERS]!r}. Mend it, "
            f"name the decimal mark with --decimal, or pass {type_option(key, 'text')}."
        )
        raise batch.error(key, nesting, item, problem)

    numbers = _parse_numbers(values, mark.char)
    if numbers is not None:
        return numbers
    if "float" not in requested:
        problem = f"a number does not fit in 64 bits. Keep it with {type_option(key, 'text')}."
        raise batch.error(key, nesting, _index_of_longest(values), problem)
    rounded: Array = pc.replace_substring(values, mark.char, ".").cast("float64").to_numpy()
    return rounded


def _parse_numbers(values: pa.StringArray, point: str) -> Array | None:
    """Return the numbers in an array of text, or None if 64 bits cannot hold an integer in it."""
    values = pc.utf8_ltrim(values, "+")
    is_integer = pc.ascii_is_decimal(pc.utf8_ltrim(values, "-"))
    if not pc.all(is_integer, min_count=0).as_py():
        return _parse_floats(values, point)
    for dtype in "int64", "uint64":
        try:
            integers: Array = values.cast(dtype).to_numpy()
        except pa.ArrowInvalid:
            continue
        return integers
    return None


def _parse_floats(values: pa.StringArray, point: str) -> Array | None:
    """Return an array of text as float64, or None if that rounds an integer in it."""
    if point != ".":
        values = pc.replace_substring(values, point, ".")
    floats: Array = values.cast("float64").to_numpy()
    is_large = np.abs(floats) >= EXACT_INTEGER_LIMIT
    if is_large.any():
        for text in values.filter(is_large).to_pylist():
            if text.lstrip("-").isdigit() and Decimal(text) != float(text):
                return None
    return floats


def _index_of_longest(values: pa.StringArray) -> int:
    return int(np.argmax(pc.utf8_length(values)))


def _matches(values: pa.StringArray, pattern: str) -> Mask:
    return to_mask(pc.match_substring_regex(values, pattern))

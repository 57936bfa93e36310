"""Finding the rows of a JSON file: its lines, or the items of an array."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfbridge.errors import InputError
from tfbridge.tools.inputs.decoding import decoded_chunks, ending_of, lines_in
from tfbridge.tools.inputs.json_cursor import DECODER, Cursor, ValueTooLarge

JSON_ENDINGS = ".jsonl", ".ndjson", ".json"
# The start of an object, or of an array of them.
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*["}]')

_USUAL_ARRAY_KEYS = {"data", "examples", "items", "records", "results", "rows"}
_MAX_DEPTH = 3  # Of the arrays that an error suggests.
_AS_LINES = "pass --input-format jsonl"


class JsonOptions(NamedTuple):
    """What is known of a JSON file before it is read."""

    encoding: str | None = None
    array_key: str | None = None  # Of the rows in a file that is one object, as "a" or "a/b".
    is_lines: bool = False  # Whether the user said that it is JSON Lines.
    is_alone: bool = True  # Whether it is the only input.


class JsonRows(NamedTuple):
    """The number and text of each row, and the word for what is numbered: "line" or "item"."""

    unit: str
    rows: Iterator[tuple[int, str]]


def read_json(path: str, options: JsonOptions) -> JsonRows:
    """Return the rows of JSON Lines, of an array, or of objects that follow one another.

    The file is read once, so it may be a pipe. One that is a single object is refused, unless
    `options` name an array in it or it is plainly one row of a larger table.
    """
    cursor = Cursor(path, decoded_chunks(path, options.encoding))
    if cursor.peek() == "[":
        return JsonRows("item", enumerate(_items(cursor)))
    if options.array_key is not None:
        return JsonRows("item", enumerate(_items_under(path, cursor, options.array_key)))
    first_line = cursor.line
    if options.is_lines or cursor.peek() != "{":
        return JsonRows("line", lines_in(cursor.rest(), first_line))
    try:
        first, text = cursor.value()
    except ValueTooLarge as error:
        raise InputError(
            f"{error} If it holds an array of rows, name that with --array-key. If it is one line "
            f"of JSON Lines, {_AS_LINES}. If pandas wrote it, save it with orient='records'."
        ) from None
    has_more = bool(cursor.peek())
    if not (has_more or _is_one_row(path, first, options.is_alone)):
        raise _one_object(path, first, is_one_line="\n" not in text)
    if "\n" in text:  # Indented, as jq prints them.
        return JsonRows("item", enumerate(itertools.chain([text], _values(cursor))))
    gap = "\n" * (cursor.line - first_line)
    return JsonRows("line", lines_in(itertools.chain([text, gap], cursor.rest()), first_line))


def parse_row(path: str, unit: str, number: int, text: str) -> Any:
    """Return the value of one row's text."""
    try:
        if text[0] == "{" and text[-1] == "}":  # Spares the search for white space around it.
            value, end = DECODER.raw_decode(text)
            if end == len(text):
                return value
        return DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: {unit} {number}: expected one JSON object, found {text[:40]!r} "
            f"({getattr(error, 'msg', error)}). Put each object on a line of its own."
        ) from None


def _items(cursor: Cursor) -> Iterator[str]:
    """Yield the items of an array, and of any that were joined to it."""
    while cursor.peek():
        for _ in cursor.items():
            yield cursor.value()[1]


def _values(cursor: Cursor) -> Iterator[str]:
    while cursor.peek():
        yield cursor.value()[1]


def _items_under(path: str, cursor: Cursor, key: str) -> Iterator[str]:
    """Yield the items of the array under `key` in each of the file's objects."""
    while cursor.peek():
        yield from _search(path, cursor, key)


def _search(path: str, cursor: Cursor, key: str) -> Iterator[str]:
    """Read one object, and yield the items under `key`. Raise if it has no such array."""
    others: list[str] = []
    is_found = False
    for name in cursor.members():
        if name == key and cursor.peek() == "[":
            is_found = True
            yield from (cursor.value()[1] for _ in cursor.items())
        elif key.startswith(f"{name}/") and cursor.peek() == "{":
            is_found = True
            yield from _search(path, cursor, key[len(name) + 1 :])
        else:
            others = [*others, name][:20]
            cursor.skip()
    if not is_found:
        raise InputError(
            f"{path}: expected an array under {key!r}, found an object with the keys {others}. "
            "Name one that holds an array with --array-key."
        )


def _is_one_row(path: str, value: dict[str, Any], is_alone: bool) -> bool:
    """Return whether the object that is all of a file is a row, and not a table."""
    arrays = list(_arrays_of_objects(value))
    if ending_of(path) in (".jsonl", ".ndjson"):
        return not (_pandas_orient(value) or _USUAL_ARRAY_KEYS.intersection(arrays))
    # Spark names its JSON Lines part-00000.json, and a part may have one row.
    has_scalar = not all(isinstance(member, (dict, list)) for member in value.values())
    return has_scalar and not (is_alone or arrays)


def _arrays_of_objects(value: dict[str, Any], depth: int = _MAX_DEPTH) -> Iterator[str]:
    """Yield the keys, as "a" or "a/b", of the arrays that start with an object."""
    for key, member in value.items():
        if isinstance(member, list) and member and isinstance(member[0], dict):
            yield key
        elif isinstance(member, dict) and depth > 1:
            yield from (f"{key}/{inner}" for inner in _arrays_of_objects(member, depth - 1))


def _pandas_orient(value: dict[str, Any]) -> str | None:
    """Return the `orient` with which pandas seems to have written an object."""
    if value.keys() in ({"columns", "data"}, {"columns", "data", "index"}):
        return "split"
    members = list(value.values())
    if not members or not all(isinstance(member, dict) and member for member in members):
        return None
    if any(member.keys() != members[0].keys() for member in members):
        return None
    if all(map(str.isdigit, members[0])):
        return "columns"
    if all(map(str.isdigit, value)):
        return "index"
    return "columns" if len(members) > 1 else None


def _one_object(path: str, value: dict[str, Any], is_one_line: bool) -> InputError:
    """Return the error for a file that is one object, with the ways to get rows from it."""
    arrays = sorted(_arrays_of_objects(value), key=lambda key: key not in _USUAL_ARRAY_KEYS)
    if orient := _pandas_orient(value):
        advice = (
            f"If pandas wrote it, load it with pandas.read_json(path, orient={orient!r}), and save "
            "that with to_json(path, orient='records')."
        )
    elif arrays:
        flags = " or ".join(f"--array-key {shlex.quote(key)}" for key in arrays[:5])
        advice = f"Name the array that holds the rows, as with {flags}."
    else:
        advice = (
            "If its keys are columns, give pyarrow.table(json.load(file)) to write_records. If one "
            "of them holds an array of rows, name it with --array-key."
        )
    as_row = _AS_LINES if is_one_line else "put [ and ] around it"
    return InputError(
        f"{path} is one JSON object, with the keys {list(value)[:10]}, and not an array of rows. "
        f"{advice} If it is a single row, {as_row}."
    )

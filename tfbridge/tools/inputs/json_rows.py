"""Finding the rows of a JSON file: its lines, or the items of an array."""

from __future__ import annotations

import itertools
import re
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

from tfbridge.errors import InputError
from tfbridge.tools.inputs.decoding import decoded_chunks, file_extension, split_lines
from tfbridge.tools.inputs.json_cursor import DECODER, Cursor, ValueTooLarge, describe_json_error

JSON_EXTENSIONS = ".jsonl", ".ndjson", ".json"
# The start of an object, or of an array of them.
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*["}]')

_USUAL_ARRAY_KEYS = {"data", "examples", "items", "records", "results", "rows"}
_MAX_ARRAY_DEPTH = 3  # Of the arrays that an error suggests.
_MAX_SUGGESTED_ARRAYS = 5
_MAX_LISTED_KEYS = 20
_JSONL_ADVICE = "pass --input-format jsonl"


class JsonOptions(NamedTuple):
    """What is known of a JSON file before it is read."""

    encoding: str | None = None
    array_key: str | None = None  # Of the rows in a file that is one object, as "a" or "a/b".
    is_lines: bool = False  # Whether the user said that it is JSON Lines.
    is_only_input: bool = True


class JsonRows(NamedTuple):
    """The rows of a JSON file, not yet parsed."""

    unit: str  # What the numbers count, for messages: "line", from 1, or "item", from 0.
    rows: Iterator[tuple[int, str]]  # The number and the text of each.


def read_json(path: str, options: JsonOptions) -> JsonRows:
    """Return the rows of JSON Lines, of an array, or of objects that follow one another.

    The file is read once, so it may be a pipe. One that is a single object is refused, unless
    `options` name an array in it or it is evidently one row of a larger table.
    """
    cursor = Cursor(path, decoded_chunks(path, options.encoding))
    if cursor.peek() == "[":
        return JsonRows("item", enumerate(_read_array_items(cursor)))
    if options.array_key is not None:
        return JsonRows("item", enumerate(_read_items_under(path, cursor, options.array_key)))
    if options.is_lines or cursor.peek() != "{":
        return JsonRows("line", split_lines(cursor.remaining_chunks(), cursor.line_number))
    return _read_objects(path, cursor, options.is_only_input)


def parse_row(path: str, unit: str, number: int, text: str) -> Any:
    """Return the value of one row's text. The other arguments locate it for an error."""
    try:
        if text[0] == "{" and text[-1] == "}":  # Spares the search for white space around it.
            value, end = DECODER.raw_decode(text)
            if end == len(text):
                return value
        return DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: {unit} {number}: expected one JSON object, found {text[:40]!r} "
            f"({describe_json_error(error)}). Put each object on a line of its own."
        ) from None


def _read_objects(path: str, cursor: Cursor, is_only_input: bool) -> JsonRows:
    """Return the rows of a file that starts with an object. That object shows what the file is."""
    first_line = cursor.line_number
    try:
        first_object, first_text = cursor.read_value()
    except ValueTooLarge as error:
        raise InputError(
            f"{error} If it holds an array of rows, name that with --array-key. If it is one line "
            f"of JSON Lines, {_JSONL_ADVICE}. If pandas wrote it, save it with orient='records'."
        ) from None
    is_one_line = "\n" not in first_text
    is_whole_file = not cursor.peek()
    if is_whole_file and not _is_one_row(path, first_object, is_only_input):
        raise _single_object_error(path, first_object, is_one_line)
    if not is_one_line:  # Indented, as jq prints them.
        texts = itertools.chain([first_text], _read_values(cursor))
        return JsonRows("item", enumerate(texts))
    skipped_line_ends = "\n" * (cursor.line_number - first_line)
    chunks = itertools.chain([first_text, skipped_line_ends], cursor.remaining_chunks())
    return JsonRows("line", split_lines(chunks, first_line))


def _read_array_items(cursor: Cursor) -> Iterator[str]:
    """Yield the text of each item of an array, and of any arrays that follow it."""
    while cursor.peek():
        for _ in cursor.enter_array():
            _, text = cursor.read_value()
            yield text


def _read_values(cursor: Cursor) -> Iterator[str]:
    """Yield the text of each remaining value."""
    while cursor.peek():
        _, text = cursor.read_value()
        yield text


def _read_items_under(path: str, cursor: Cursor, key: str) -> Iterator[str]:
    """Yield the text of each item of the array under `key`, in each of the file's objects."""
    while cursor.peek():
        yield from _search_object(path, cursor, key)


def _search_object(path: str, cursor: Cursor, key: str) -> Iterator[str]:
    """Read one object, and yield the items under `key`. Raise if it has no such array."""
    other_keys: list[str] = []
    is_found = False
    for name in cursor.enter_object():
        if name == key and cursor.peek() == "[":
            is_found = True
            for _ in cursor.enter_array():
                _, text = cursor.read_value()
                yield text
        elif key.startswith(f"{name}/") and cursor.peek() == "{":
            is_found = True
            yield from _search_object(path, cursor, key.removeprefix(f"{name}/"))
        else:
            if len(other_keys) < _MAX_LISTED_KEYS:
                other_keys.append(name)
            cursor.skip_value()
    if not is_found:
        raise InputError(
            f"{path}: expected an array under {key!r}, found an object with the keys {other_keys}. "
            "Name one that holds an array with --array-key."
        )


def _is_one_row(path: str, json_object: dict[str, object], is_only_input: bool) -> bool:
    """Return whether the object that is all of a file is a row, and not a table."""
    array_keys = list(_find_arrays_of_objects(json_object))
    if file_extension(path) in (".jsonl", ".ndjson"):
        if _guess_pandas_orient(json_object):
            return False
        return _USUAL_ARRAY_KEYS.isdisjoint(array_keys)
    # Spark names its JSON Lines part-00000.json, and a part may have one row.
    has_scalar = not all(isinstance(member, (dict, list)) for member in json_object.values())
    return has_scalar and not is_only_input and not array_keys


def _find_arrays_of_objects(
    json_object: dict[str, object], depth: int = _MAX_ARRAY_DEPTH
) -> Iterator[str]:
    """Yield the keys, as "a" or "a/b", of the arrays that start with an object."""
    for key, member in json_object.items():
        if isinstance(member, list) and member and isinstance(member[0], dict):
            yield key
        elif isinstance(member, dict) and depth > 1:
            for inner_key in _find_arrays_of_objects(member, depth - 1):
                yield f"{key}/{inner_key}"


def _guess_pandas_orient(json_object: dict[str, Any]) -> str | None:
    """Return the `orient` with which pandas seems to have written an object, if it seems to."""
    if json_object.keys() in ({"columns", "data"}, {"columns", "data", "index"}):
        return "split"
    members = list(json_object.values())
    if not members or not all(isinstance(member, dict) and member for member in members):
        return None
    inner_keys = members[0].keys()
    if any(member.keys() != inner_keys for member in members):
        return None
    if all(map(str.isdigit, inner_keys)):
        return "columns"
    if all(map(str.isdigit, json_object)):
        return "index"
    if len(members) > 1:
        return "columns"
    return None


def _single_object_error(
    path: str, json_object: dict[str, object], is_one_line: bool
) -> InputError:
    """Return the error for a file that is one object, with the ways to get rows from it."""
    array_keys = list(_find_arrays_of_objects(json_object))
    array_keys.sort(key=lambda key: key not in _USUAL_ARRAY_KEYS)  # The usual ones first.
    if orient := _guess_pandas_orient(json_object):
        advice = (
            f"If pandas wrote it, load it with pandas.read_json(path, orient={orient!r}), and save "
            "that with to_json(path, orient='records')."
        )
    elif array_keys:
        flags = [f"--array-key {shlex.quote(key)}" for key in array_keys[:_MAX_SUGGESTED_ARRAYS]]
        advice = f"Name the array that holds the rows, as with {' or '.join(flags)}."
    else:
        advice = (
            "If its keys are columns, give pyarrow.table(json.load(file)) to write_records. If one "
            "of them holds an array of rows, name it with --array-key."
        )
    one_row_advice = _JSONL_ADVICE if is_one_line else "put [ and ] around it"
    return InputError(
        f"{path} is one JSON object, with the keys {list(json_object)[:10]}, and not an array of "
        f"rows. {advice} If it is a single row, {one_row_advice}."
    )

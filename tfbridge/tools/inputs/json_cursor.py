"""Stepping through JSON that may be too large for memory, one inner value at a time."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from tfbridge.errors import InputError

# Not strict, because people leave tabs in their strings.
DECODER = json.JSONDecoder(strict=False)
MAX_VALUE = 64 << 20  # In characters.

_NOT_SPACE = re.compile(r"[^ \t\n]")
_LOOKAHEAD = 32  # A number that ends this close to the end of the text may go on in the next chunk.


class ValueTooLarge(InputError):
    """One JSON value has more than `MAX_VALUE` characters."""


class Cursor:
    """A position in the JSON text that comes in `chunks`. It only moves forward."""

    def __init__(self, path: str, chunks: Iterator[str]) -> None:
        self._path = path
        self._chunks = chunks
        self._text = ""  # The part that is in memory.
        self._position = 0  # In `_text`.
        self._first_line = 1  # On which `_text` starts.

    @property
    def line_number(self) -> int:
        """The number of the line that the cursor is on, from 1."""
        return self._first_line + self._text.count("\n", 0, self._position)

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end."""
        while not (match := _NOT_SPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = match.start()
        return match[0]

    def remaining_chunks(self) -> Iterator[str]:
        """Return the text from here on, in chunks."""
        return itertools.chain([self._text[self._position :]], self._chunks)

    def read_value(self) -> tuple[Any, str]:
        """Read the next value, and return it with its text."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._position)
            except (ValueError, RecursionError) as error:
                if len(self._text) - self._position > MAX_VALUE:
                    raise self._too_large_error(error) from None
                if self._read_more():  # The value may just be incomplete.
                    continue
                self._position = getattr(error, "pos", self._position)
                raise self._error(f"valid JSON ({describe_json_error(error)})") from None
            if end + _LOOKAHEAD < len(self._text) or not self._read_more():
                text = self._text[self._position : end]
                self._position = end
                return value, text

    def enter_array(self) -> Iterator[None]:
        """Enter an array, and yield before each item, which the caller must read."""
        return self._enter("[", "]")

    def enter_object(self) -> Iterator[str]:
        """Enter an object, and yield each key before its value, which the caller must read."""
        for _ in self._enter("{", "}"):
            if self.peek() != '"':
                raise self._error("a key")
            key, _ = self.read_value()
            self._expect(":")
            yield key

    def skip_value(self) -> None:
        """Pass over the next value. If it is an array or an object, it may exceed `MAX_VALUE`."""
        first_character = self.peek()
        if first_character == "[":
            for _ in self.enter_array():
                self.read_value()
        elif first_character == "{":
            for _ in self.enter_object():
                self.read_value()
        else:
            self.read_value()

    def _enter(self, opening: str, closing: str) -> Iterator[None]:
        """Read the brackets and commas of an array or an object, and yield before each element."""
        self._expect(opening)
        if self.peek() == closing:
            self._expect(closing)
            return
        yield
        while self._expect("," + closing) == ",":
            yield

    def _expect(self, choices: str) -> str:
        """Read and return one character, which must be one of `choices`."""
        character = self.peek()
        if not character or character not in choices:
            raise self._error(" or ".join(map(repr, choices)))
        self._position += 1
        return character

    def _read_more(self) -> bool:
        """Read more text, and return whether there was any.

        It doubles the unread text, so that a long value is parsed only a few times.
        """
        unread = self._text[self._position :]
        new_chunks: list[str] = []
        new_size = 0
        for chunk in self._chunks:
            new_chunks.append(chunk)
            new_size += len(chunk)
            if new_size > len(unread) or new_size + len(unread) > MAX_VALUE:
                break
        if not new_chunks:
            return False
        self._first_line = self.line_number
        self._text = "".join([unread, *new_chunks])
        self._position = 0
        return True

    def _error(self, expected: str) -> InputError:
        next_text = self._text[self._position : self._position + 40]
        found = repr(next_text) if next_text else "the end"
        return InputError(
            f"{self._path}: line {self.line_number}: expected {expected}, found {found}. Mend the "
            "file, or copy it again if it is cut."
        )

    def _too_large_error(self, cause: Exception) -> ValueTooLarge:
        return ValueTooLarge(
            f"{self._path}: line {self.line_number}: expected a JSON value of up to "
            f"{MAX_VALUE >> 20} MB, found one that is larger or malformed "
            f"({describe_json_error(cause)})."
        )


def describe_json_error(error: Exception) -> str:
    """Return the decoder's message, without its position, which is not one in the file."""
    return str(getattr(error, "msg", error))

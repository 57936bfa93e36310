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
MAX_VALUE = 64 << 20

_NOT_SPACE = re.compile(r"[^ \t\n]")
_LOOKAHEAD = 32  # A number that ends this close to the end of the text may go on.


class ValueTooLarge(InputError):
    """One JSON value has more than `MAX_VALUE` characters."""


class Cursor:
    """A position in the JSON text that comes in `chunks`."""

    def __init__(self, path: str, chunks: Iterator[str]) -> None:
        self._path = path
        self._chunks = chunks
        self._text = ""
        self._position = 0
        self._first_line = 1  # On which `_text` starts.

    @property
    def line(self) -> int:
        """The number of the line that it is on."""
        return self._first_line + self._text.count("\n", 0, self._position)

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def rest(self) -> Iterator[str]:
        """Return the text from here on, in chunks."""
        return itertools.chain([self._text[self._position :]], self._chunks)

    def value(self) -> tuple[Any, str]:
        """Read the next value, and return it with its text."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._position)
            except (ValueError, RecursionError) as error:
                if len(self._text) - self._position > MAX_VALUE:
                    raise self._too_large(error) from None
                if self._read_more():
                    continue
                self._position = getattr(error, "pos", self._position)
                raise self._error(f"valid JSON ({getattr(error, 'msg', error)})") from None
            if end + _LOOKAHEAD < len(self._text) or not self._read_more():
                text = self._text[self._position : end]
                self._position = end
                return value, text

    def items(self) -> Iterator[None]:
        """Enter an array, and stop before each item, which the caller must read."""
        return self._inside("[", "]")

    def members(self) -> Iterator[str]:
        """Enter an object, and yield each key before its value, which the caller must read."""
        for _ in self._inside("{", "}"):
            if self.peek() != '"':
                raise self._error("a key")
            key, _ = self.value()
            self._take(":")
            yield key

    def skip(self) -> None:
        """Pass over the next value. An array or an object may be larger than one value can be."""
        if (start := self.peek()) not in ("[", "{"):
            self.value()
            return
        for _ in self.items() if start == "[" else self.members():
            self.value()

    def _inside(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() == closing:
            self._take(closing)
            return
        yield
        while self._take("," + closing) == ",":
            yield

    def _take(self, choices: str) -> str:
        """Read one character, which must be one of `choices`."""
        found = self.peek()
        if not found or found not in choices:
            raise self._error(" or ".join(map(repr, choices)))
        self._position += 1
        return found

    def _read_more(self) -> bool:
        """Double the unread text, so that a long value is parsed few times. False at the end."""
        unread = self._text[self._position :]
        added: list[str] = []
        size = 0
        for chunk in self._chunks:
            added.append(chunk)
            size += len(chunk)
            if size > len(unread) or size + len(unread) > MAX_VALUE:
                break
        if added:
            self._first_line = self.line
            self._text = "".join([unread, *added])
            self._position = 0
        return bool(added)

    def _error(self, expected: str) -> InputError:
        found = self._text[self._position : self._position + 40]
        return InputError(
            f"{self._path}: line {self.line}: expected {expected}, found "
            f"{repr(found) if found else 'the end'}. Mend the file, or copy it again if it is cut."
        )

    def _too_large(self, error: Exception) -> ValueTooLarge:
        return ValueTooLarge(
            f"{self._path}: line {self.line}: expected a JSON value of up to {MAX_VALUE >> 20} MB, "
            f"found one that is larger or malformed ({getattr(error, 'msg', error)})."
        )

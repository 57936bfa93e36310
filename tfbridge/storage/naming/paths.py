"""Sorting and comparing lists of paths by their text, without a system call for each path."""

from __future__ import annotations

import os
import re

from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import Location
from tfbridge.storage.naming.shard_sets import common_start

_NUMBER = re.compile(r"[0-9]+")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


def base_names(files: list[Location]) -> list[str]:
    return [file.rpartition("/")[2] for file in files]


def ancestors(paths: list[Location]) -> set[str]:
    """Return every directory above any of the paths, without a trailing slash."""
    directories = set()
    for parent in {path.rstrip("/").rpartition("/")[0] for path in paths}:
        while parent and parent not in directories:
            directories.add(parent)
            parent = parent.rpartition("/")[0]
    return directories


def containing_none(directories: list[Location], paths: list[Location]) -> list[Location]:
    """Return the directories that have none of the paths below them."""
    if not directories:
        return []
    containing = ancestors(paths)
    return [directory for directory in directories if directory.rstrip("/") not in containing]


def make_absolute(paths: list[Location]) -> list[Location]:
    """Return the `Location.absolute` of each path."""
    if all(path.is_remote or path[0] == "/" for path in paths):
        return paths
    prefix = os.path.join(os.getcwd(), "")
    return [
        path if path.is_remote or path[0] == "/" else LocalPath(prefix + path) for path in paths
    ]


def natural_sort_keys(texts: list[str]) -> list[str]:
    """Return keys that sort texts by the value of their numbers, so that "a9" precedes "a10".

    Texts that are equal in that way, as "a1" and "a01" are, sort as plain text.
    """
    num_shared = len(common_start(texts).rstrip("0123456789"))
    keys = [text[num_shared:] for text in texts]
    # Each key with its digits set to 0, and ended by a NUL.
    templates = "\0".join(keys).encode(errors="surrogatepass").translate(_DIGITS_TO_ZERO) + b"\0"
    first_template = templates[: templates.index(0) + 1]
    if templates == first_template * len(keys):
        return keys  # They differ only in digits, as padded names do, so they sort as text.
    max_digits = 1
    while b"0" * (max_digits + 1) in templates:
        max_digits += 1

    def pad(number: re.Match[str]) -> str:
        return "\0" + number[0].zfill(max_digits)  # No name has a NUL, and it sorts first.

    return [f"{_NUMBER.sub(pad, key)}\0\0{key}" for key in keys]

"""Finding whether an output file would replace an input, or be taken for one the next time."""

from __future__ import annotations

import fnmatch
import glob
import os
from collections.abc import Sequence

from tfbridge.storage.discovery import SHARD_COUNT, locate
from tfbridge.storage.naming import sidecars


class Inputs:
    """The files, directories, globs and "name@N" that a command reads, as the user named them."""

    def __init__(self, names: Sequence[str]) -> None:
        self._name_by_real_path: dict[str, str] = {}  # For the files that exist.
        self._patterns: list[tuple[str, list[str]]] = []  # A name, and a glob split at slashes.
        for name in names:
            if locate(name).is_remote:
                self._add_remote(name)
            else:
                self._add_local(name)

    def find_matching_input(self, path: str) -> str | None:
        """Return the input that matches `path`, or None. The path need not exist yet."""
        resolved = path
        if not locate(path).is_remote:
            directory, file_name = os.path.split(path)
            resolved = os.path.join(os.path.realpath(directory), file_name)
        if name := self._name_by_real_path.get(os.path.realpath(path)):
            return name
        parts = resolved.split("/")
        for name, pattern in self._patterns:
            if _matches(pattern, parts):
                return name
        return None

    def _add_remote(self, name: str) -> None:
        # It may name a file or a directory.
        for pattern in (name, _as_glob(name), f"{name.rstrip('/')}/*"):
            self._patterns.append((name, pattern.split("/")))

    def _add_local(self, name: str) -> None:
        pattern = _as_glob(name)
        deeper_pattern = f"{pattern}/*"
        patterns = [pattern]
        matches = glob.glob(pattern, recursive=True)
        files = [path for path in matches if not os.path.isdir(path)]
        if os.path.isdir(name):
            if matches and not files:  # It has only folders, as of the classes of images.
                patterns = [deeper_pattern]
        elif len(files) < len(matches) and not _has_data(files):
            # With no data among its files, a glob reads the directories that it matches.
            patterns.append(deeper_pattern)
            matches += glob.glob(deeper_pattern, recursive=True)
        # An input may be a link to a file that is about to be replaced.
        for path in matches:
            self._name_by_real_path[os.path.realpath(path)] = name
        if not os.path.isfile(name):
            self._patterns += [(name, _resolve_and_split(pattern)) for pattern in patterns]


def _has_data(files: list[str]) -> bool:
    data, _, _ = sidecars.classify_files(files, has_sidecars=True)
    return bool(data)


def _as_glob(name: str) -> str:
    """Return a glob that matches the files that an input stands for."""
    if os.path.exists(name):
        if os.path.isdir(name):
            return os.path.join(glob.escape(name), "*")
        return glob.escape(name)
    if match := SHARD_COUNT.fullmatch(name):
        prefix, count, suffix = match.groups("")
        ending = f"-of-{int(count):05d}{suffix}"
        return f"{glob.escape(prefix)}-*{glob.escape(ending)}"
    return name


def _resolve_and_split(pattern: str) -> list[str]:
    """Return the parts of a glob, with what precedes the first wildcard made a real path."""
    parts = pattern.split(os.sep)
    num_literal = 0
    while num_literal < len(parts) and not glob.has_magic(parts[num_literal]):
        num_literal += 1
    literal_start = "".join(part + os.sep for part in parts[:num_literal])
    root = os.path.realpath(literal_start or os.curdir)
    root_parts = glob.escape(root).rstrip(os.sep).split(os.sep)
    return root_parts + [part for part in parts[num_literal:] if part]


def _matches(patterns: list[str], parts: list[str]) -> bool:
    """Return whether the parts of a glob match the parts of a path."""
    if not patterns or not parts:
        return not patterns and not parts
    if patterns[0] == "**":
        rest = patterns[1:] or ["*"]
        return any(_matches(rest, parts[num_skipped:]) for num_skipped in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], patterns[0]) and _matches(patterns[1:], parts[1:])

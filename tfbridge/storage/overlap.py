"""Whether writing a file would replace an input, or be taken for one the next time."""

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
        self._files: dict[str, str] = {}
        self._patterns: list[tuple[str, list[str]]] = []
        for name in names:
            if locate(name).is_remote:  # It may name a file or a directory.
                for pattern in name, _as_glob(name), f"{name.rstrip('/')}/*":
                    self._patterns.append((name, pattern.split("/")))
                continue
            pattern = _as_glob(name)
            found, patterns = glob.glob(pattern, recursive=True), [pattern]
            files, inside = [own for own in found if not os.path.isdir(own)], f"{pattern}/*"
            if os.path.isdir(name):
                patterns = [inside] if found and not files else patterns  # Folders of classes.
            elif len(files) < len(found) and not sidecars.sift(files, True)[0]:
                patterns.append(inside)  # With no data among its files, a glob reads directories.
                found += glob.glob(inside, recursive=True)
            # An input may be a link to a file that is about to be replaced.
            self._files.update(dict.fromkeys(map(os.path.realpath, found), name))
            if not os.path.isfile(name):
                self._patterns += [(name, _resolved_parts(own)) for own in patterns]

    def covering(self, path: str) -> str | None:
        """The name that stands for `path`, which need not exist yet."""
        directory, last = os.path.split(path)
        parts = (
            path if locate(path).is_remote else os.path.join(os.path.realpath(directory), last)
        ).split("/")
        matching = (name for name, pattern in self._patterns if _matches(pattern, parts))
        return self._files.get(os.path.realpath(path)) or next(matching, None)


def _as_glob(name: str) -> str:
    if os.path.exists(name):
        return os.path.join(glob.escape(name), "*") if os.path.isdir(name) else glob.escape(name)
    if counted := SHARD_COUNT.fullmatch(name):
        ending = f"-of-{int(counted['count']):05d}{counted['suffix'] or ''}"
        return f"{glob.escape(counted['prefix'])}-*{glob.escape(ending)}"
    return name


def _resolved_parts(pattern: str) -> list[str]:
    parts = pattern.split(os.sep)
    fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    root = os.path.realpath(os.sep.join([*parts[:fixed], ""]) or os.curdir)
    return [*glob.escape(root).rstrip(os.sep).split(os.sep), *filter(None, parts[fixed:])]


def _matches(patterns: list[str], parts: list[str]) -> bool:
    if not patterns or not parts:
        return not patterns and not parts
    if patterns[0] == "**":
        return any(_matches(patterns[1:] or ["*"], parts[n:]) for n in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], patterns[0]) and _matches(patterns[1:], parts[1:])

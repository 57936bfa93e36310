"""From what a user names to a list of files that is the same on every host."""

from __future__ import annotations

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, Union

from tfbridge.errors import ArgumentError, MissingDataError
from tfbridge.storage.files import existing
from tfbridge.storage.remote import CONNECTIONS, Url, as_url

Path = Union[str, "os.PathLike[str]"]
Paths = Union[Path, Iterable[Path]]
Name = TypeVar("Name", bound=str)

INDEX_SUFFIX = ".tfbindex"

_SIDECAR = re.compile(
    r".*\.(json|pbtxt|idx|index|tfindex|tfbindex|crc|md5|sha256)"
    r"|(.*[._-])?(labels?|label_?map|classes|synsets?)\.txt|license(\.txt|\.md)?|.*_\$folder\$",
    re.IGNORECASE,
)
_SHARD = re.compile(r"(?P<prefix>.*?)(?P<number>\d+)(?P<tail>-of-(?P<count>\d+).*)")
SHARD_COUNT = re.compile(r"(?P<prefix>.+)@(?P<count>[1-9]\d*)(?P<suffix>\.[^/]*)?")


def find_files(
    paths: Paths,
    storage_options: Mapping[str, Any] | None = None,
    on_sidecar: Callable[[str], Any] = str,
) -> list[str]:
    """Expand files, directories, globs and "name@N" into absolute paths. A list keeps its order."""
    names = listed(paths, storage_options)
    if not any(isinstance(name, Url) for name in names):
        return [file for name in names for file in _expand_anywhere(name, on_sidecar)]
    with ThreadPoolExecutor(CONNECTIONS, "tfbridge-open") as pool:
        return [
            file
            for files in pool.map(lambda name: _expand_anywhere(name, on_sidecar), names)
            for file in files
        ]


def listed(paths: Paths, storage_options: Mapping[str, Any] | None = None) -> list[str]:
    """What the user named, as a list of str that is not expanded yet."""
    if isinstance(paths, (set, frozenset)):
        raise ArgumentError("paths is a set, whose order differs between ranks; pass sorted(paths)")
    is_single = isinstance(paths, (str, bytes)) or not isinstance(paths, Iterable)
    names = []
    for path in [paths] if is_single else paths:  # type: ignore[union-attr]
        if not isinstance(path, (str, bytes, os.PathLike)):
            raise ArgumentError(f"paths must be a path or a list of paths, found {path!r}")
        url = as_url(path, storage_options)
        names.append(url or os.path.expanduser(os.fsdecode(path).removeprefix("file://")))
    if not names:
        raise MissingDataError("paths is empty: name at least one file, directory or glob")
    return names


def find_sources(paths: Paths) -> list[str]:
    """Like `find_files`, for files of any kind: a directory gives all that is not hidden."""
    files = []
    for path in listed(paths):
        if isinstance(path, Url):
            files += find_files(path / "[!_.]*" if path.is_dir() else path)
            continue
        pattern = os.path.join(glob.escape(path), "[!_]*") if os.path.isdir(path) else path
        if not any(map(os.path.isfile, glob.glob(pattern))) and os.path.isdir(path):
            raise MissingDataError(f"{path} holds no files; subdirectories are not searched")
        files += find_files(pattern)
    return files


def _expand_anywhere(path: str, on_sidecar: Callable[[str], Any]) -> list[str]:
    if isinstance(path, Url):
        return list(_expand_url(path))
    return [os.path.join(os.getcwd(), file) for file in _expand(path, on_sidecar)]


def _expand_url(url: Url) -> list[Url]:
    is_pattern = glob.has_magic(url) and not url.is_web
    if not is_pattern and (found := url if url.size is not None else url.found()):
        return [found]
    if counted := SHARD_COUNT.fullmatch(url.name):
        count, suffix = int(counted["count"]), counted["suffix"] or ""
        names = (f"{counted['prefix']}-{n:05d}-of-{count:05d}{suffix}" for n in range(count))
        with ThreadPoolExecutor(CONNECTIONS, "tfbridge-open") as pool:
            return list(pool.map(existing, (url.parent / name for name in names)))
    if not is_pattern and url.is_dir():
        return _remote_directory(url)
    matches = dict(url.matches() if is_pattern else [])
    # As in a shell, a pattern passes over hidden files.
    matches = {
        own: kind for own, kind in matches.items() if own.name[0] != "." or url.name[0] == "."
    }
    if not matches:
        hint = ' A web server lists nothing: give each file, or "name@N".' * url.is_web
        raise MissingDataError(f"{url} matches no file or directory.{hint}")
    ordered = _sorted_naturally(matches)
    files = [match for match in ordered if not matches[match]]
    return files or [file for match in ordered for file in _remote_directory(match)]


def _remote_directory(directory: Url) -> list[Url]:
    entries = [entry for entry in (directory / "*").matches() if entry[0].name[0] != "."]
    files = {url.name: url for url, is_dir in entries if not is_dir and not _is_sidecar(url.name)}
    subdirectories = [url.name for url, is_dir in entries if is_dir]
    return [files[name] for name in _shard_names(str(directory), list(files), subdirectories)]


def _is_sidecar(name: str) -> bool:
    return name.startswith("_") or bool(_SIDECAR.fullmatch(name))


def _expand(path: str, on_sidecar: Callable[[str], Any]) -> list[str]:
    if os.path.isdir(path):
        return _directory(path, on_sidecar)
    if os.path.exists(path):
        return [path]
    if counted := SHARD_COUNT.fullmatch(path):
        return _counted(counted["prefix"], int(counted["count"]), counted["suffix"] or "")
    matches = _sorted_naturally(set(glob.glob(path, recursive=True)))
    if not matches:
        raise MissingDataError(
            f"{path} matches no file or directory (the working directory is {os.getcwd()})"
        )
    # `**` matches directories as well as their files, which must not be read twice.
    files = [match for match in matches if not os.path.isdir(match)]
    return files or [file for match in matches for file in _directory(match, on_sidecar)]


def _counted(prefix: str, count: int, suffix: str) -> list[str]:
    files = []
    for number in range(count):
        files.append(f"{prefix}-{number:05d}-of-{count:05d}{suffix}")
        if not os.path.exists(files[-1]):
            raise MissingDataError(
                f"{files[-1]} is missing from {prefix}@{count}{suffix}. "
                "Restore it, or read the shards that exist with a glob."
            )
    return files


def _directory(directory: str, on_sidecar: Callable[[str], Any]) -> list[str]:
    names, subdirectories = [], []
    with os.scandir(directory) as listing:
        for entry in listing:
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                subdirectories.append(entry.name)
            elif _is_sidecar(entry.name):
                on_sidecar(entry.path)
            else:
                names.append(entry.name)
    return [
        os.path.join(directory, name) for name in _shard_names(directory, names, subdirectories)
    ]


def _shard_names(directory: str, names: list[str], subdirectories: list[str]) -> list[str]:
    if not names:
        advice = ""
        if subdirectories:
            example = os.path.join(directory, min(subdirectories))
            advice = f" Subdirectories are not searched: name one, such as {example}"
        raise MissingDataError(f"{directory} holds no TFRecord files.{advice}")
    _check_one_complete_set(directory, names)
    return _sorted_naturally(names)


def _check_one_complete_set(directory: str, names: list[str]) -> None:
    sets: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
    for name in names:
        if shard := _SHARD.fullmatch(name):
            pattern = f"{glob.escape(shard['prefix'])}*{glob.escape(shard['tail'])}"
            sets[pattern, int(shard["count"])].add(int(shard["number"]))
    patterns = [os.path.join(glob.escape(directory), pattern) for pattern, _ in sorted(sets)]
    if len(sets) > 1:
        raise ArgumentError(
            f"{directory} holds {len(sets)} sets of shards. Choose one with a glob: "
            + " or ".join(f'"{pattern}"' for pattern in patterns[:4])
        )
    for (_, count), numbers in sets.items():
        first = int(count in numbers and 0 not in numbers)  # Some tools count from 1.
        missing = next((n for n in range(first, first + count) if n not in numbers), None)
        if missing is not None:
            raise MissingDataError(
                f"{directory} holds {len(numbers)} of {count} shards: number {missing} is missing. "
                f'Restore it, or read the rest on purpose with the glob "{patterns[0]}"'
            )


def _sorted_naturally(names: Iterable[Name]) -> list[Name]:
    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"([0-9]+)", name)
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], name

    return sorted(names, key=key)

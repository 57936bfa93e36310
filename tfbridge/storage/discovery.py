"""From what a user names to a list of files that is the same on every host."""

from __future__ import annotations

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO, Union

from tfbridge.errors import ArgumentError, MissingDataError
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import Location, any_remote, each
from tfbridge.storage.remote import URL, Url

INDEX_SUFFIX = ".tfbindex"

_SIDECAR = re.compile(
    r".*\.(json|pbtxt|idx|index|tfindex|tfbindex|crc|md5|sha256)"
    r"|(.*[._-])?(labels?|label_?map|classes|synsets?)\.txt|license(\.txt|\.md)?|.*_\$folder\$",
    re.IGNORECASE,
)
_SHARD = re.compile(r"(?P<prefix>.*?)(?P<number>\d+)(?P<tail>-of-(?P<count>\d+).*)")
SHARD_COUNT = re.compile(r"(?P<prefix>.+)@(?P<count>[1-9]\d*)(?P<suffix>\.[^/]*)?")


Path = Union[str, "os.PathLike[str]"]
Paths = Union[Path, Iterable[Path]]


def locate(path: Path | bytes, storage_options: Mapping[str, Any] | None = None) -> Location:
    """The `Location` that a path or URL names. A `Url` keeps its options unless given any."""
    if isinstance(path, Url):
        return path if storage_options is None else Url(path.full, storage_options)
    name = os.fsdecode(path).removeprefix("file://")
    if URL.fullmatch(name):
        return Url(name, storage_options or {})
    return LocalPath(os.path.expanduser(name))


def open_file(path: Path) -> BinaryIO:
    """Open a local or remote file for reading."""
    return locate(path).open()


def find_files(
    paths: Paths,
    storage_options: Mapping[str, Any] | None = None,
    on_sidecar: Callable[[Location], Any] = str,
) -> list[Location]:
    """The files that files, directories, globs and "name@N" stand for. A list keeps its order.

    `on_sidecar` is told of each marker or sidecar in a directory, which is passed over.
    """
    names = listed(paths, storage_options)
    found = each(lambda name: _expand(name, on_sidecar), names, any_remote(names))
    return [file.absolute() for files in found for file in files]


def listed(paths: Paths, storage_options: Mapping[str, Any] | None = None) -> list[Location]:
    """What the user named, as a list that is not expanded yet."""
    if isinstance(paths, (set, frozenset)):
        raise ArgumentError("paths is a set, whose order differs between ranks; pass sorted(paths)")
    is_single = isinstance(paths, (str, bytes)) or not isinstance(paths, Iterable)
    names = []
    for path in [paths] if is_single else paths:  # type: ignore[union-attr]
        if not isinstance(path, (str, bytes, os.PathLike)):
            raise ArgumentError(f"paths must be a path or a list of paths, found {path!r}")
        names.append(locate(path, storage_options))
    if not names:
        raise MissingDataError("paths is empty: name at least one file, directory or glob")
    return names


def find_sources(paths: Paths, with_markers: bool = False) -> list[Location]:
    """Like `find_files`, for files of any kind: a directory gives all that is not hidden.

    Names that start with an underscore, such as _SUCCESS, are left out unless `with_markers`.
    """
    files, pattern = [], "*" if with_markers else "[!_]*"
    for path in listed(paths):
        if path.is_pattern or not path.is_dir():
            files += find_files(path)
        elif inside := [file for file, is_dir in path.glob(pattern).items() if not is_dir]:
            files += [file.absolute() for file in _sorted_naturally(inside)]
        else:
            raise MissingDataError(f"{path} holds no files; subdirectories are not searched")
    return files


def shard_names(prefix: str, count: int, suffix: str) -> Iterator[str]:
    """The names that "PREFIX@COUNTSUFFIX" stands for."""
    return (f"{prefix}-{number:05d}-of-{count:05d}{suffix}" for number in range(count))


def _expand(path: Location, on_sidecar: Callable[[Location], Any]) -> list[Location]:
    if not path.is_pattern:
        if found := path.found():
            return [found]
        if path.is_dir():
            return _directory(path, on_sidecar)
    if counted := SHARD_COUNT.fullmatch(path.name):
        return _counted(path, counted["prefix"], int(counted["count"]), counted["suffix"] or "")
    if not (matches := path.matches() if path.is_pattern else {}):
        hint = "" if path.is_remote else f" (the working directory is {os.getcwd()})"
        if getattr(path, "is_web", False):
            hint = '. A web server lists nothing: give each file, or "name@N".'
        raise MissingDataError(f"{path} matches no file or directory{hint}")
    # `**` matches directories as well as their files, which must not be read twice.
    ordered = _sorted_naturally(matches)
    files = [match for match in ordered if not matches[match]]
    return files or [file for match in ordered for file in _directory(match, on_sidecar)]


def _counted(path: Location, prefix: str, count: int, suffix: str) -> list[Location]:
    def existing(name: str) -> Location:
        if found := (path.parent / name).found():
            return found
        raise MissingDataError(
            f"{path.parent / name} is missing from {path}. Restore it, or read the shards that "
            "exist with a glob."
        )

    return each(existing, shard_names(prefix, count, suffix), path.is_remote)


def _directory(directory: Location, on_sidecar: Callable[[Location], Any]) -> list[Location]:
    files, subdirectories = [], []
    for entry, is_dir in directory.entries().items():
        if is_dir:
            subdirectories.append(entry)
        elif entry.name.startswith("_") or _SIDECAR.fullmatch(entry.name):
            on_sidecar(entry)
        else:
            files.append(entry)
    if not files:
        advice = ""
        if subdirectories:
            advice = f" Subdirectories are not searched: name one, such as {min(subdirectories)}"
        raise MissingDataError(f"{directory} holds no TFRecord files.{advice}")
    _check_one_complete_set(directory, [file.name for file in files])
    return _sorted_naturally(files)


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


def _sorted_naturally(names: Iterable[Location]) -> list[Location]:
    def key(name: str) -> tuple[list[str | int], str]:
        parts = re.split(r"([0-9]+)", name)
        return [int(part) if i % 2 else part for i, part in enumerate(parts)], name

    return sorted(names, key=key)

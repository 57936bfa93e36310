"""From what a user names to a list of files that is the same on every host."""

from __future__ import annotations

import glob
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, Union

from tfbridge.errors import ArgumentError, MissingDataError
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import Location, any_remote, each
from tfbridge.storage.naming import sidecars
from tfbridge.storage.naming.listing import Listing
from tfbridge.storage.naming.shard_sets import AS_MEANT
from tfbridge.storage.remote import URL, Url

INDEX_SUFFIX = ".tfbindex"
_MAX_SEARCHED = 32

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
    paths: Paths, listing: Listing, storage_options: Mapping[str, Any] | None = None
) -> list[Location]:
    """The files that files, directories, globs and "name@N" stand for. A list keeps its order.

    A file that is named outright is always among them. `listing` learns what was passed over.
    """
    names = listed(paths, storage_options)
    listing.is_of_list = not _is_single(paths)
    found = each(lambda name: _expand(name, listing), names, any_remote(names))
    files = [file for own in found for file in own]
    if len(names) > 1:
        listing.take_back(files)
    return files


def listed(paths: Paths, storage_options: Mapping[str, Any] | None = None) -> list[Location]:
    """What the user named, as a list that is not expanded yet."""
    if isinstance(paths, (set, frozenset)):
        raise ArgumentError("paths is a set, whose order differs between ranks; pass sorted(paths)")
    names = []
    for path in [paths] if _is_single(paths) else paths:  # type: ignore[union-attr]
        if not isinstance(path, (str, bytes, os.PathLike)):
            raise ArgumentError(f"paths must be a path or a list of paths, found {path!r}")
        names.append(locate(path, storage_options))
    if not names:
        raise MissingDataError("paths is empty: name at least one file, directory or glob")
    return names


def find_sources(paths: Paths, with_markers: bool = False) -> list[Location]:
    """Return the files of any kind that a tool is to join, as `find_files` does.

    It is an error if a subdirectory holds more like them, and a warning if others are passed over.
    `with_markers` takes every name that starts with an underscore, except those that jobs leave.
    """
    listing = Listing("documents" if with_markers else "sources", for_joining=True)
    files = find_files(paths, listing)
    _refuse_more_below(listing.passed_directories, files)
    missed = [own for own in listing.passed_files if not sidecars.is_marker(own.name)]
    missed = [own for own in missed if not sidecars.is_aside(own.parent.name)]
    missed += [own for own in listing.passed_directories if not sidecars.is_aside(own.name)]
    if missed:
        more = f", with {len(missed) - 1:,} more" if len(missed) > 1 else ""
        listing.remarks.append(
            f"{min(missed)} is passed over{more}. To read it, name it as well. To leave it out "
            "on purpose, choose the files with a glob that does not match it."
        )
    for remark in listing.remarks:
        warnings.warn(remark, stacklevel=2)
    return files


def _refuse_more_below(directories: list[Location], files: list[Location]) -> None:
    """Raise if a directory that is not searched holds a file with the ending of an input."""
    endings = {os.path.splitext(file)[1] for file in files}
    pending = list(directories)
    for directory in itertools.islice(pending, _MAX_SEARCHED):
        if sidecars.is_aside(directory.name) or sidecars.is_work_directory(directory.name):
            continue
        for path, is_directory in directory.entries().items():
            if is_directory:
                pending.append(path)
            elif os.path.splitext(path)[1] in endings and not sidecars.is_marker(path.name):
                raise ArgumentError(
                    f"{path} is like the inputs, but its directory is not searched. To read it, "
                    f'add the glob "{os.path.join(glob.escape(directory), "**")}". To leave it out '
                    "on purpose, choose the files with a glob that does not match its directory."
                )


def shard_names(prefix: str, count: int, suffix: str) -> Iterator[str]:
    """The names that "PREFIX@COUNTSUFFIX" stands for."""
    return (f"{prefix}-{number:05d}-of-{count:05d}{suffix}" for number in range(count))


def _is_single(paths: Paths) -> bool:
    return isinstance(paths, (str, bytes)) or not isinstance(paths, Iterable)


def _expand(path: Location, listing: Listing) -> list[Location]:
    if not (is_pattern := path.is_pattern):
        if found := path.found():
            return [found.absolute()]
        if path.is_dir():
            return listing.in_directory(path)
    if counted := SHARD_COUNT.fullmatch(path.name):
        prefix, count, suffix = counted.groups("")
        return _counted(path.absolute(), prefix, int(count), suffix)
    if not (matches := path.matches() if is_pattern else {}):
        hint = "" if path.is_remote else f" (the working directory is {os.getcwd()})"
        if getattr(path, "is_web", False):
            hint = '. A web server lists nothing: give each file, or "name@N".'
        raise MissingDataError(f"{path} matches no file or directory{hint}")
    return listing.among(path, matches)


def _counted(path: Location, prefix: str, count: int, suffix: str) -> list[Location]:
    def existing(name: str) -> Location:
        if found := (path.parent / name).found():
            return found
        raise MissingDataError(
            f"{path.parent / name} is missing from {path}. Restore it. To read the shards that "
            f'exist, {AS_MEANT}: ["{path.parent / glob.escape(prefix)}-*-of-{count:05d}{suffix}"]'
        )

    return each(existing, shard_names(prefix, count, suffix), path.is_remote)

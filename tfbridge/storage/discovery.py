"""Expanding the paths that a user gives to a list of files that is the same on every host.

A path may be a file, a directory, a glob, or "name@N", which stands for the N shards
name-00000-of-0000N and on.
"""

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
from tfbridge.storage.location import Location, any_remote, map_maybe_threaded
from tfbridge.storage.naming import sidecars
from tfbridge.storage.naming.listing import Listing
from tfbridge.storage.naming.shard_sets import PASS_A_LIST
from tfbridge.storage.remote import URL, Url

INDEX_SUFFIX = ".tfbindex"
SHARD_COUNT = re.compile(r"(?P<prefix>.+)@(?P<count>[1-9]\d*)(?P<suffix>\.[^/]*)?")
_MAX_SEARCHED_DIRECTORIES = 32

Path = Union[str, "os.PathLike[str]"]
Paths = Union[Path, Iterable[Path]]


def locate(path: Path | bytes, storage_options: Mapping[str, Any] | None = None) -> Location:
    """Return the `Location` of a path or URL. A `Url` keeps its options unless others are given."""
    if isinstance(path, Url):
        if storage_options is None:
            return path
        return Url(path.full, storage_options)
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
    """Return the files that files, directories, globs and "name@N" stand for, in the given order.

    A file that is named outright is always among them. `listing` records what was ignored.
    """
    locations = locate_all(paths, storage_options)
    listing.is_from_list = not _is_single(paths)
    expansions = map_maybe_threaded(
        lambda path: _expand(path, listing), locations, any_remote(locations)
    )
    files = list(itertools.chain.from_iterable(expansions))
    if len(locations) > 1:
        listing.unignore(files)
    return files


def locate_all(paths: Paths, storage_options: Mapping[str, Any] | None = None) -> list[Location]:
    """Return the `Location` of each path that the user gave, without expanding any."""
    if isinstance(paths, (set, frozenset)):
        raise ArgumentError("paths is a set, whose order differs between ranks; pass sorted(paths)")
    locations = []
    for path in [paths] if _is_single(paths) else paths:  # type: ignore[union-attr]
        if not isinstance(path, (str, bytes, os.PathLike)):
            raise ArgumentError(f"paths must be a path or a list of paths, found {path!r}")
        locations.append(locate(path, storage_options))
    if not locations:
        raise MissingDataError("paths is empty: name at least one file, directory or glob")
    return locations


def find_sources(paths: Paths, with_markers: bool = False) -> list[Location]:
    """Return the files of any format that a tool is to join, as `find_files` does.

    It is an error if a subdirectory holds more like them, and a warning if others are ignored.
    `with_markers` takes every name that starts with an underscore, except those that jobs leave.
    """
    listing = Listing("documents" if with_markers else "sources", for_joining=True)
    files = find_files(paths, listing)
    _refuse_similar_files_below(listing.ignored_directories, files)
    if missed := _possible_data_ignored_by(listing):
        more = ""
        if len(missed) > 1:
            more = f", with {len(missed) - 1:,} more"
        listing.warning_messages.append(
            f"{min(missed)} is passed over{more}. To read it, name it as well. To leave it out "
            "on purpose, choose the files with a glob that does not match it."
        )
    for message in listing.warning_messages:
        warnings.warn(message, stacklevel=2)
    return files


def shard_names(prefix: str, count: int, suffix: str) -> Iterator[str]:
    """Return the names that "PREFIX@COUNTSUFFIX" stands for."""
    return (f"{prefix}-{number:05d}-of-{count:05d}{suffix}" for number in range(count))


def _possible_data_ignored_by(listing: Listing) -> list[Location]:
    """Return the ignored files and directories whose names do not rule out that they are data."""
    files = [
        file
        for file in listing.ignored_files
        if not sidecars.is_marker(file.name)
        and not sidecars.is_auxiliary_directory(file.parent.name)
    ]
    directories = [
        path
        for path in listing.ignored_directories
        if not sidecars.is_auxiliary_directory(path.name)
    ]
    return files + directories


def _refuse_similar_files_below(directories: list[Location], files: list[Location]) -> None:
    """Raise if one of these ignored directories holds a file with the extension of an input."""
    extensions = {os.path.splitext(file)[1] for file in files}
    queue = list(directories)  # It grows during the loop.
    for directory in itertools.islice(queue, _MAX_SEARCHED_DIRECTORIES):
        if sidecars.is_auxiliary_directory(directory.name) or sidecars.is_work_directory(
            directory.name
        ):
            continue
        for path, is_directory in directory.entries().items():
            if is_directory:
                queue.append(path)
            elif os.path.splitext(path)[1] in extensions and not sidecars.is_marker(path.name):
                raise ArgumentError(
                    f"{path} is like the inputs, but its directory is not searched. To read it, "
                    f'add the glob "{os.path.join(glob.escape(directory), "**")}". To leave it out '
                    "on purpose, choose the files with a glob that does not match its directory."
                )


def _is_single(paths: Paths) -> bool:
    return isinstance(paths, (str, bytes)) or not isinstance(paths, Iterable)


def _expand(path: Location, listing: Listing) -> list[Location]:
    """Return the files that one path stands for."""
    is_pattern = path.is_pattern
    if not is_pattern:
        if file := path.found():
            return [file.absolute()]
        if path.is_dir():
            return listing.data_in_directory(path)
    if match := SHARD_COUNT.fullmatch(path.name):
        prefix, count, suffix = match.groups("")
        return _expand_shard_count(path.absolute(), prefix, int(count), suffix)
    if is_pattern:
        matches = path.matches()
        if matches:
            return listing.data_in_matches(path, matches)
    raise _no_match_error(path)


def _no_match_error(path: Location) -> MissingDataError:
    hint = ""
    if not path.is_remote:
        hint = f" (the working directory is {os.getcwd()})"
    elif isinstance(path, Url) and path.is_web:
        hint = '. A web server lists nothing: give each file, or "name@N".'
    return MissingDataError(f"{path} matches no file or directory{hint}")


def _expand_shard_count(path: Location, prefix: str, count: int, suffix: str) -> list[Location]:
    """Return the shards of "name@N", or raise if one is missing."""

    def find_shard(name: str) -> Location:
        if shard := (path.parent / name).found():
            return shard
        raise MissingDataError(
            f"{path.parent / name} is missing from {path}. Restore it. To read the shards that "
            f"exist, {PASS_A_LIST}: "
            f'["{path.parent / glob.escape(prefix)}-*-of-{count:05d}{suffix}"]'
        )

    return map_maybe_threaded(find_shard, shard_names(prefix, count, suffix), path.is_remote)

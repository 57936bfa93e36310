"""Choosing the data in a directory or among a glob's matches, in an order that every host shares.

`sidecars.py` says which names are data, which are doubtful, and which are markers or sidecars.
There may be a million files, so nothing here makes a system call or a request for each.
"""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable

from tfbridge.errors import ArgumentError, MissingDataError
from tfbridge.storage.location import Location, map_maybe_threaded
from tfbridge.storage.naming import shard_sets, sidecars
from tfbridge.storage.naming.paths import (
    ancestors,
    base_names,
    containing_none,
    make_absolute,
    natural_sort_keys,
)


class Listing:
    """Lists directories and globs, and records what it ignores. Threads may share it.

    Args:
        kind: what is listed. "shards" are TFRecord files. "sources" and "documents" are the inputs
            of tools, among which JSON is data. "documents" may also start with an underscore.
        for_dataset: whether a dataset reads the files. Then files of different splits are an
            error, and not only a warning, unless the user gave a list.
        for_joining: whether a tool writes all the files as one dataset. Then a directory with
            different splits is an error too. A glob is trusted, since a shell may have expanded it.
    """

    def __init__(
        self, kind: str = "shards", for_dataset: bool = False, for_joining: bool = False
    ) -> None:
        self._kind = kind
        self.for_joining = for_joining
        self._for_dataset = for_dataset
        self.is_from_list = False  # Whether the user gave a list, which is trusted.
        self.ignored_files: list[Location] = []
        self.ignored_directories: list[Location] = []
        self.warning_messages: list[str] = []  # For the caller to issue as warnings.

    @property
    def passed_over(self) -> list[str]:
        """All the files and directories that were ignored, as reports name them."""
        ignored = dict.fromkeys(self.ignored_files + self.ignored_directories)
        return [path.reported for path in _sorted_naturally(ignored)]

    @property
    def is_strict(self) -> bool:
        """Whether it is an error if the files seem to be the wrong ones."""
        return self._for_dataset and not self.is_from_list

    def data_in_directory(self, directory: Location) -> list[Location]:
        """Return the data files of a directory that the user named."""
        files, subdirectories = self._list_directory(directory, has_sidecars=self._kind == "shards")
        if not files:
            recursive_glob = os.path.join(glob.escape(directory), "**")
            raise self._no_data_error(directory, subdirectories, recursive_glob)
        self.ignored_directories += make_absolute(subdirectories)
        # Source code has its train.py and test.py.
        if self._kind != "documents" and self._checks_directories:
            problem = shard_sets.describe_mixed_splits(
                directory, base_names(files), takes_globs=self.for_joining
            )
            self._report(problem)
        return make_absolute(files)

    def data_in_matches(self, pattern: Location, matches: dict[Location, bool]) -> list[Location]:
        """Return the data among a glob's files or, if there is none, in its directories.

        `matches` says of each match whether it is a directory.
        """
        data = self._choose_among_matches(pattern, matches)
        if self.is_strict:
            root, _, _ = shard_sets.common_start(list(map(str, data))).rpartition("/")
            names = [path[len(root) :].lstrip("/") for path in data]
            self._report(shard_sets.describe_mixed_splits(root, names, pattern))
        return make_absolute(data)

    def unignore(self, files: list[Location]) -> None:
        """Stop counting as ignored these files, which are read after all, and their directories."""
        if not (self.ignored_files or self.ignored_directories):
            return
        read = {*map(str, files), *ancestors(files)}
        for ignored in (self.ignored_files, self.ignored_directories):
            ignored[:] = [path for path in ignored if path.rstrip("/") not in read]

    @property
    def _checks_directories(self) -> bool:
        # A command always has a list, and must still notice a missing shard.
        return not (self._for_dataset and self.is_from_list)

    def _report(self, problem: str | None) -> None:
        """Raise the problem, if there is one, or keep it as a warning."""
        if not problem:
            return
        if self.is_strict or self.for_joining:
            raise ArgumentError(problem)
        self.warning_messages.append(problem)

    def _classify(
        self, files: list[Location], has_sidecars: bool
    ) -> tuple[list[Location], list[Location], list[Location]]:
        """Divide files into data, doubtful ones and others. Parquet beside shards is no data."""
        data, doubtful, others = sidecars.classify_files(files, has_sidecars)
        if self._kind != "shards" or not has_sidecars:
            return data, doubtful, others
        tables = [path for path in data if path.endswith(sidecars.TABLE_SUFFIX)]
        if 0 < len(tables) < len(data):
            data = [path for path in data if not path.endswith(sidecars.TABLE_SUFFIX)]
            others += tables
        return data, doubtful, others

    def _choose_among_matches(
        self, pattern: Location, matches: dict[Location, bool]
    ) -> list[Location]:
        files, directories = _files_and_directories(self._drop_work_directories(pattern, matches))
        wants_sidecars = sidecars.is_sidecar(pattern.name)  # As *.index does.
        has_sidecars = self._kind == "shards" and not wants_sidecars
        data, doubtful, others = self._classify(files, has_sidecars)
        if not (data or doubtful or directories):
            # With nothing to describe, what is named like a sidecar is the data.
            specs = [file for file in files if file.endswith(sidecars.SPEC_SUFFIX)]
            data, doubtful, others = sidecars.classify_files(
                set(files).difference(specs), has_sidecars=False
            )
            others += specs
        # `**` matches directories as well as their files, which must not be read twice.
        directories = containing_none(directories, files)
        if data or not directories:
            data = data + doubtful
            doubtful = []
        self.ignored_files += make_absolute(doubtful + others)
        if data:
            self.ignored_directories += make_absolute(containing_none(directories, directories))
            if self._kind == "shards" and not self.is_from_list:
                _check_shard_sets(pattern, data)
            return _sorted_naturally(data)
        data = self._data_in_matched_directories(pattern, _sorted_naturally(directories), matches)
        if not data:
            raise MissingDataError(
                f"{pattern} matches no data, but only markers, sidecars or directories without "
                f"any, such as {min(matches)}. To read a file whatever its name, name it."
            )
        return data

    def _data_in_matched_directories(
        self, pattern: Location, directories: list[Location], matches: Iterable[Location]
    ) -> list[Location]:
        """Return the data files of the directories that a glob matched, such as partitions."""
        matched = {path.rstrip("/") for path in matches}
        listings = map_maybe_threaded(
            lambda directory: self._list_directory(directory, has_sidecars=True),
            directories,
            at_once=pattern.is_remote,
        )
        data = []
        for directory, (files, subdirectories) in zip(directories, listings):
            unmatched = [path for path in subdirectories if str(path) not in matched]
            if not files and _without_work_directories(unmatched):
                raise self._no_data_error(directory, unmatched, f"{pattern.rstrip('/')}/**")
            self.ignored_directories += make_absolute(unmatched)
            data += files
        return data

    def _list_directory(
        self, directory: Location, has_sidecars: bool
    ) -> tuple[list[Location], list[Location]]:
        """Return a directory's data files in order, and its subdirectories."""
        files, subdirectories = _files_and_directories(directory.entries())
        data, doubtful, others = self._classify(files, has_sidecars)
        if not data and self._kind != "shards":  # Spark writes JSON Lines as part-00000.json.
            has_sidecars = False
            data, doubtful, others = sidecars.classify_files(files, has_sidecars)
        if self._kind == "documents":  # Such as __init__.py.
            data = data + doubtful
            doubtful = []
        self.ignored_files += make_absolute(doubtful + others)
        if has_sidecars and self._checks_directories:
            shard_sets.check_one_complete_set(directory, base_names(data))
        return _sorted_naturally(data), subdirectories

    def _drop_work_directories(
        self, pattern: Location, matches: dict[Location, bool]
    ) -> dict[Location, bool]:
        """Return the matches, less those in hidden directories or in ones such as _temporary."""
        # For each match, the directory that it is, or else the one that it is in.
        folders = [path if is_dir else path.rpartition("/")[0] for path, is_dir in matches.items()]
        hidden, working = _find_unwanted_directories(pattern, set(folders))
        if not (hidden or working):
            return matches
        kept = {}
        ignored = {}
        for (path, is_dir), folder in zip(matches.items(), folders):
            if folder in hidden:
                continue
            if folder in working:
                ignored[path] = is_dir
            else:
                kept[path] = is_dir
        files, directories = _files_and_directories(ignored)
        self.ignored_files += make_absolute(files)
        self.ignored_directories += make_absolute(containing_none(directories, list(ignored)))
        return kept

    def _no_data_error(
        self, directory: Location, subdirectories: list[Location], recursive_glob: str
    ) -> MissingDataError:
        advice = ""
        if candidates := _without_work_directories(subdirectories):
            advice = (
                f" Subdirectories are not searched: name one, such as {min(candidates)}, or "
                f'read them all with the glob "{recursive_glob}"'
            )
        else:
            ignored = [file for file in self.ignored_files if file.parent == directory.absolute()]
            if ignored:
                advice = f" To read a file that is passed over, such as {min(ignored)}, name it."
        wanted = "TFRecord files" if self._kind == "shards" else "files to read"
        return MissingDataError(f"{directory} holds no {wanted}.{advice}")


def _check_shard_sets(pattern: Location, files: list[Location]) -> None:
    """Raise unless the shards that a glob matched in each directory are one complete set."""
    by_directory: dict[str, list[Location]] = {}
    for file in files:
        if "-of-" in file:
            by_directory.setdefault(file.rpartition("/")[0], []).append(file)
    for shards in by_directory.values():
        shard_sets.check_one_complete_set(shards[0].parent, base_names(shards), pattern)


def _find_unwanted_directories(
    pattern: Location, directories: set[str]
) -> tuple[set[str], set[str]]:
    """Return the directories reached through a hidden one, and those through a work directory.

    Only where a wildcard led counts, and not what the glob asks for by name.
    """
    pattern_parts = [part for part in pattern.parts if part]
    first_wildcard = next(i for i, part in enumerate(pattern_parts) if glob.has_magic(part))
    # Some stores' globs enter hidden directories, where unfinished output is.
    wants_hidden = any(part.startswith(".") for part in pattern_parts[first_wildcard:])
    hidden = set()
    working = set()
    for directory in directories:
        parts = [part for part in directory.split("/") if part]
        for part in parts[first_wildcard:]:
            if not wants_hidden and part.startswith("."):
                hidden.add(directory)
            elif sidecars.is_work_directory(part) and part not in pattern_parts:
                working.add(directory)
    return hidden, working


def _files_and_directories(entries: dict[Location, bool]) -> tuple[list[Location], list[Location]]:
    files = [path for path, is_dir in entries.items() if not is_dir]
    directories = [path for path, is_dir in entries.items() if is_dir]
    return files, directories


def _without_work_directories(directories: list[Location]) -> list[Location]:
    return [path for path in directories if not sidecars.is_work_directory(path.name)]


def _sorted_naturally(paths: Iterable[Location]) -> list[Location]:
    """Sort paths by the value of their numbers, so that part-9 precedes part-10."""
    paths = list(paths)
    keys = natural_sort_keys(list(map(str, paths)))
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return [paths[index] for index in order]

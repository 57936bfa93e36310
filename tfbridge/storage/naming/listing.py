"""What is data in a directory or among a glob's matches, in an order that every host shares.

There may be a million files, so nothing here makes a system call or a request for each.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable

from tfbridge.errors import ArgumentError, MissingDataError
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import Location, each
from tfbridge.storage.naming import shard_sets, sidecars

_NUMBER = re.compile(r"[0-9]+")
_WITHOUT_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)


class Listing:
    """Lists directories and globs, and keeps note of what it passes over. Threads may share it.

    `kind` is "shards", or else "sources" or "documents", among which JSON is no sidecar. `remarks`
    are for the caller to warn of. A listing `for_dataset` refuses to join splits, where others only
    remark on it. One `for_joining` is for a tool that writes all its inputs as one dataset. It
    refuses such a directory too, and takes a glob as meant, since a shell may have expanded it.
    """

    def __init__(
        self, kind: str = "shards", for_dataset: bool = False, for_joining: bool = False
    ) -> None:
        self._kind = kind
        self.for_joining = for_joining
        self._for_dataset = for_dataset
        self.is_of_list = False  # Whether the user gave a list, which is taken as meant.
        self.passed_files: list[Location] = []
        self.passed_directories: list[Location] = []
        self.remarks: list[str] = []

    @property
    def passed_over(self) -> list[str]:
        """All that was passed over, as reports hold it."""
        passed = dict.fromkeys(self.passed_files + self.passed_directories)
        return [own.reported for own in _sorted_naturally(passed)]

    @property
    def is_strict(self) -> bool:
        """Whether what seems to be the wrong files is an error."""
        return self._for_dataset and not self.is_of_list

    @property
    def _checks_directories(self) -> bool:
        # A command always has a list, and must still notice a missing shard.
        return not (self._for_dataset and self.is_of_list)

    def in_directory(self, directory: Location) -> list[Location]:
        """The data of a directory that the user named."""
        files, subdirectories = self._directory(directory, self._kind == "shards")
        if not files:
            raise self._empty(directory, subdirectories, os.path.join(glob.escape(directory), "**"))
        self.passed_directories += _absolute(subdirectories)
        # Source code has its train.py and test.py.
        if self._kind != "documents" and self._checks_directories:
            problem = shard_sets.joined_splits(directory, _names(files), None, self.for_joining)
            self._raise_or_remark(problem)
        return _absolute(files)

    def among(self, pattern: Location, matches: dict[Location, bool]) -> list[Location]:
        """The data among a glob's files or, if there is none, in its directories."""
        data = self._matched_data(pattern, matches)
        if self.is_strict:
            root = shard_sets.common_start([*map(str, data)]).rpartition("/")[0]
            names = [path[len(root) :].lstrip("/") for path in data]
            self._raise_or_remark(shard_sets.joined_splits(root, names, pattern))
        return _absolute(data)

    def _raise_or_remark(self, problem: str | None) -> None:
        if problem and (self.is_strict or self.for_joining):
            raise ArgumentError(problem)
        self.remarks += filter(None, [problem])

    def _sift(
        self, files: list[Location], has_sidecars: bool
    ) -> tuple[list[Location], list[Location], list[Location]]:
        """Divide files into data, doubtful ones and others. Parquet beside shards is no data."""
        data, doubtful, others = sidecars.sift(files, has_sidecars)
        if self._kind != "shards" or not has_sidecars:
            return data, doubtful, others
        tables = [path for path in data if path.endswith(sidecars.TABLE_SUFFIX)]
        if 0 < len(tables) < len(data):
            data = [path for path in data if not path.endswith(sidecars.TABLE_SUFFIX)]
            others += tables
        return data, doubtful, others

    def _check_sets(self, pattern: Location, files: list[Location]) -> None:
        """Check a glob's files in each directory as that directory's would be checked."""
        by_directory: dict[str, list[Location]] = {}
        for file in files:
            if "-of-" in file:
                by_directory.setdefault(file.rpartition("/")[0], []).append(file)
        for inside in by_directory.values():
            shard_sets.check_one_complete_set(inside[0].parent, _names(inside), pattern)

    def _matched_data(self, pattern: Location, matches: dict[Location, bool]) -> list[Location]:
        files, directories = _divided(self._outside_work_directories(pattern, matches))
        is_asked_for = sidecars.is_sidecar(pattern.name)  # As by *.index.
        data, doubtful, others = self._sift(files, self._kind == "shards" and not is_asked_for)
        if not (data or doubtful or directories):  # With nothing to describe, they are the data.
            specs = [own for own in files if own.endswith(sidecars.SPEC_SUFFIX)]
            data, doubtful, others = sidecars.sift(set(files).difference(specs), False)
            others += specs
        # `**` matches directories as well as their files, which must not be read twice.
        directories = _holding_none(directories, files)
        if data or not directories:
            data, doubtful = data + doubtful, []
        self.passed_files += _absolute(doubtful + others)
        if data:
            self.passed_directories += _absolute(_holding_none(directories, directories))
            if self._kind == "shards" and not self.is_of_list:
                self._check_sets(pattern, data)
            return _sorted_naturally(data)
        if not (data := self._in_partitions(pattern, _sorted_naturally(directories), matches)):
            raise MissingDataError(
                f"{pattern} matches no data, but only markers, sidecars or directories without "
                f"any, such as {min(matches)}. To read a file whatever its name, name it."
            )
        return data

    def take_back(self, files: list[Location]) -> None:
        """Take back what was passed over if it is, or holds, one of these files that are read."""
        if self.passed_files or self.passed_directories:
            read = {*map(str, files), *_ancestors(files)}
            for passed in self.passed_files, self.passed_directories:
                passed[:] = [own for own in passed if own.rstrip("/") not in read]

    def _in_partitions(
        self, pattern: Location, directories: list[Location], matches: Iterable[Location]
    ) -> list[Location]:
        files, matched = [], {own.rstrip("/") for own in matches}
        listings = each(lambda own: self._directory(own, True), directories, pattern.is_remote)
        for directory, (inside, subdirectories) in zip(directories, listings):
            subdirectories = [own for own in subdirectories if str(own) not in matched]
            if not inside and _ordinary(subdirectories):
                raise self._empty(directory, subdirectories, f"{pattern.rstrip('/')}/**")
            self.passed_directories += _absolute(subdirectories)
            files += inside
        return files

    def _directory(
        self, directory: Location, has_sidecars: bool
    ) -> tuple[list[Location], list[Location]]:
        """A directory's data in order, and its subdirectories."""
        files, subdirectories = _divided(directory.entries())
        data, doubtful, others = self._sift(files, has_sidecars)
        if not data and self._kind != "shards":  # Spark writes JSON Lines as part-00000.json.
            data, doubtful, others = sidecars.sift(files, has_sidecars := False)
        if self._kind == "documents":  # Such as __init__.py.
            data, doubtful = data + doubtful, []
        self.passed_files += _absolute(doubtful + others)
        if has_sidecars and self._checks_directories:
            shard_sets.check_one_complete_set(directory, _names(data))
        return _sorted_naturally(data), subdirectories

    def _outside_work_directories(
        self, pattern: Location, matches: dict[Location, bool]
    ) -> dict[Location, bool]:
        """The matches, less those to which a wildcard led through such as _temporary."""
        parts = list(filter(None, pattern.parts))
        fixed = next(n for n, part in enumerate(parts) if glob.has_magic(part))
        # Some stores' globs enter hidden directories, where unfinished output is.
        hides = not any(part.startswith(".") for part in parts[fixed:])
        homes = [own if is_dir else own.rpartition("/")[0] for own, is_dir in matches.items()]
        hidden, working = set(), set()
        for home in set(homes):
            for part in list(filter(None, home.split("/")))[fixed:]:
                if hides and part.startswith("."):
                    hidden.add(home)
                elif sidecars.is_work_directory(part) and part not in parts:
                    working.add(home)
        if not (hidden or working):
            return matches
        kept, passed = dict[Location, bool](), dict[Location, bool]()
        for (own, is_dir), home in zip(matches.items(), homes):
            if home not in hidden:
                (passed if home in working else kept)[own] = is_dir
        files, directories = _divided(passed)
        self.passed_files += _absolute(files)
        self.passed_directories += _absolute(_holding_none(directories, list(passed)))
        return kept

    def _empty(
        self, directory: Location, subdirectories: list[Location], below: str
    ) -> MissingDataError:
        advice = ""
        if subdirectories := _ordinary(subdirectories):
            advice = (
                f" Subdirectories are not searched: name one, such as {min(subdirectories)}, or "
                f'read them all with the glob "{below}"'
            )
        elif passed := [own for own in self.passed_files if own.parent == directory.absolute()]:
            advice = f" To read a file that is passed over, such as {min(passed)}, name it."
        wanted = "TFRecord files" if self._kind == "shards" else "files to read"
        return MissingDataError(f"{directory} holds no {wanted}.{advice}")


def _divided(listing: dict[Location, bool]) -> tuple[list[Location], list[Location]]:
    """The files of a listing, and its directories."""
    files = [own for own, is_dir in listing.items() if not is_dir]
    return files, [own for own, is_dir in listing.items() if is_dir]


def _ordinary(directories: list[Location]) -> list[Location]:
    return [own for own in directories if not sidecars.is_work_directory(own.name)]


def _names(files: list[Location]) -> list[str]:
    return [file.rpartition("/")[2] for file in files]


def _holding_none(directories: list[Location], paths: list[Location]) -> list[Location]:
    """The directories that have none of the paths below them."""
    entered = _ancestors(paths) if directories else set()
    return [own for own in directories if own.rstrip("/") not in entered]


def _ancestors(paths: list[Location]) -> set[str]:
    found = set()
    for parent in {path.rstrip("/").rpartition("/")[0] for path in paths}:
        while parent and parent not in found:
            found.add(parent)
            parent = parent.rpartition("/")[0]
    return found


def _absolute(paths: list[Location]) -> list[Location]:
    """`Location.absolute` of each, without a system call for each."""
    if all(path.is_remote or path[0] == "/" for path in paths):
        return paths
    here = os.path.join(os.getcwd(), "")
    return [own if own.is_remote or own[0] == "/" else LocalPath(here + own) for own in paths]


def _sorted_naturally(names: Iterable[Location]) -> list[Location]:
    """In the order of the text between numbers and of the numbers' values, and then as text."""
    names = list(names)
    texts = list(map(str, names))
    start = len(shard_sets.common_start(texts).rstrip("0123456789"))
    keys = [text[start:] for text in texts]
    shapes = "\0".join(keys).encode(errors="surrogatepass").translate(_WITHOUT_DIGITS) + b"\0"
    # Where names differ only in digits, as padded ones do, they sort as text.
    if shapes != shapes[: shapes.index(0) + 1] * len(keys):
        width = 1
        while b"0" * (width + 1) in shapes:
            width += 1

        def padded(number: re.Match[str]) -> str:
            return "\0" + number[0].zfill(width)  # No name has a NUL, and it sorts first.

        keys = [f"{_NUMBER.sub(padded, key)}\0\0{key}" for key in keys]
    return [names[at] for at in sorted(range(len(keys)), key=keys.__getitem__)]

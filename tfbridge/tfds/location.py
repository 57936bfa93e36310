"""Finding a prepared dataset's directory from its name.

TFDS keeps a dataset in ROOT/name/version or ROOT/name/config/version, where the root is its data
directory. A directory holds a prepared dataset if it has a dataset_info.json.
"""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tfbridge.errors import ArgumentError, MissingDataError
from tfbridge.storage import discovery
from tfbridge.storage.location import Location
from tfbridge.tfds.info import INFO_FILE, read_info
from tfbridge.tfds.protojson import as_str, get_field, open_json

_REFERENCE = re.compile(
    r"(?P<name>\w+)"
    r"(?:/(?P<config>[\w+.-]+))?"
    r"(?::(?P<version>(?:\d+|\*)(?:\.(?:\d+|\*)){2}))?"
)
VERSION = re.compile(r"\d+\.\d+\.\d+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=.)(?=[A-Z][a-z0-9])")
_MAX_DATASETS_LISTED = 12


class Reference(NamedTuple):
    """A dataset's name as TFDS writes it: "name/config:version", the last two optional."""

    name: str
    config: str | None
    version: str | None

    def __str__(self) -> str:
        text = self.name
        if self.config:
            text += f"/{self.config}"
        if self.version:
            text += f":{self.version}"
        return text

    def allows(self, version: str) -> bool:
        """Return whether `version` matches ours, which may have wildcards or be None for any."""
        return fnmatch.fnmatchcase(version, self.version or "*")


class Missing(NamedTuple):
    """A dataset that is not prepared under `root`. Its str is the message that says so."""

    reference: Reference
    root: Location

    def __str__(self) -> str:
        if self.root.is_remote:
            return f"{self.reference} is not prepared in {self.root}."
        names = self._prepared_datasets()
        listed = ", ".join(names[:_MAX_DATASETS_LISTED]) or "nothing"
        if len(names) > _MAX_DATASETS_LISTED:
            listed += ", ..."
        return f"{self.reference} is not prepared in {self.root}, which has {listed}."

    def _prepared_datasets(self) -> list[str]:
        """Return the names of this dataset's configs and versions, or else of all datasets."""
        directory = self.root / self.reference.name
        if directory.is_dir():
            info_files = list(directory.glob(f"**/{INFO_FILE}"))
        else:
            info_files = list(self.root.glob(f"*/*/{INFO_FILE}"))
            info_files += self.root.glob(f"*/*/*/{INFO_FILE}")
        folders = [Path(path.parent).relative_to(self.root) for path in sorted(info_files)]
        return [
            f"{folder.parent}:{folder.name}" for folder in folders if VERSION.fullmatch(folder.name)
        ]


def locate(
    name: str | os.PathLike[str] | None,
    path: str | os.PathLike[str] | None,
    storage_options: Mapping[str, Any] | None,
) -> Location | Missing:
    """Return the directory of the dataset `name` under the data directory `path`, or `Missing`.

    `name` may also be a directory or a URL. It may be None if `path` is the dataset's directory.
    """
    root = _data_directory(path, storage_options)
    if name is None:
        if not _is_prepared(root):
            raise ArgumentError(f"{root} holds no {INFO_FILE}, so the dataset needs a name")
        return root

    url = discovery.locate(name, storage_options)
    if url.is_remote:
        if not _is_prepared(url):
            raise MissingDataError(f"{url} holds no {INFO_FILE}. Name the version's directory.")
        return url

    name = os.fspath(name)
    if path is not None and not os.path.isabs(os.path.expanduser(name)):
        directory = _make_absolute(root / name)
    else:
        directory = _make_absolute(name)
    if _is_prepared(directory):
        return directory
    if not _REFERENCE.fullmatch(name) and not directory.is_remote and directory.is_dir():
        return _find_in_directory(directory)
    return _find_by_reference(name, root)


def _data_directory(
    path: str | os.PathLike[str] | None, storage_options: Mapping[str, Any] | None
) -> Location:
    if path is None:
        default = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
        return _make_absolute(default, storage_options)
    root = _make_absolute(path, storage_options)
    if not (root.is_remote or root.is_dir()):
        raise MissingDataError(f"dataset_path {root} is not a directory. Correct it, or create it.")
    return root


def _find_by_reference(name: str, root: Location) -> Location | Missing:
    """Look up "name/config:version" under the root, and failing that as a directory's name."""
    reference = _parse_reference(name)
    if _is_prepared(root):
        _require_match(root, reference)
        return root
    if newest := _find_newest_version(root / reference.name, reference):
        return newest

    in_working_directory = _make_absolute(name)
    under_root = root / name
    if in_working_directory.is_dir() and not _is_same_path(in_working_directory, under_root):
        return _find_in_directory(in_working_directory, reference)
    # TFDS makes its own directories below the root, which hold no files until a version is done.
    if not root.is_remote and under_root.is_dir() and _holds_files(under_root):
        return _find_in_directory(under_root, reference)
    return Missing(reference, root)


def _find_in_directory(directory: Location, reference: Reference | None = None) -> Location:
    """Return the prepared dataset in a directory that the user named, or raise.

    TFDS is never asked to prepare one there.
    """
    if _is_prepared(directory):
        return directory
    if newest := _find_newest_version(directory, Reference(directory.name, None, None)):
        return newest
    message = (
        f"the directory {directory} holds no {INFO_FILE}, and no version that has one. Name the "
        "directory that holds it, or read plain shards with TFRecordShards."
    )
    if reference is not None:
        message += f' To have TFDS prepare a dataset of that name, pass "{reference}:*.*.*".'
    raise MissingDataError(message)


def _find_newest_version(directory: Location, reference: Reference) -> Location | None:
    """Return the newest version that the reference allows, of its config or the default one."""
    config = reference.config
    defaults_file = directory / ".config" / "metadata.json"
    if config is None and defaults_file.is_file():
        with open_json(defaults_file) as content:
            config = as_str(get_field(content, "default_config_name", ""))
    versions = [
        path.parent
        for path in (directory / (config or "")).glob(f"*/{INFO_FILE}")
        if VERSION.fullmatch(path.parent.name) and reference.allows(path.parent.name)
    ]
    return max(versions, key=_version_numbers, default=None)


def _version_numbers(directory: Location) -> list[int]:
    return [int(number) for number in directory.name.split(".")]


def _parse_reference(name: str) -> Reference:
    match = _REFERENCE.fullmatch(name)
    if match is None:
        raise MissingDataError(
            f'{name!r} is neither "name", "name/config" or "name/config:1.*.*", nor a directory '
            f"that holds {INFO_FILE}"
        )
    snake_case = _CAMEL_CASE_BOUNDARY.sub("_", match["name"]).lower()
    return Reference(snake_case, match["config"], match["version"])


def _require_match(directory: Location, reference: Reference) -> None:
    """Raise unless the dataset in `directory` is the one that the reference names."""
    info = read_info(directory)
    has_name = reference.name in (info.name, *directory.parts[-3:])
    has_config = reference.config in (None, info.config)
    if not (has_name and has_config and reference.allows(info.version)):
        actual = Reference(info.name, info.config, info.version)
        raise ArgumentError(f"{directory} holds {actual}, not {reference}. Correct one of them.")


def _is_prepared(directory: Location) -> bool:
    return (directory / INFO_FILE).is_file()


def _holds_files(directory: Location) -> bool:
    return any(not is_directory for is_directory in directory.entries().values())


def _is_same_path(first: Location, second: Location) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _make_absolute(
    path: discovery.Path, storage_options: Mapping[str, Any] | None = None
) -> Location:
    location = discovery.locate(path, storage_options)
    if location.is_remote:
        return location
    return discovery.locate(Path(location).absolute())

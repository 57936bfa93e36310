"""Finding a prepared dataset's directory from its name."""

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
from tfbridge.tfds import protojson
from tfbridge.tfds.info import INFO_FILE, read_info

_REFERENCE = re.compile(r"(\w+)(?:/([\w+.-]+))?(?::((?:\d+|\*)(?:\.(?:\d+|\*)){2}))?")
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=.)(?=[A-Z][a-z0-9])")


class Reference(NamedTuple):
    """A dataset's name as TFDS writes it: "name/config:version", the last two optional."""

    name: str
    config: str | None
    version: str | None

    def __str__(self) -> str:
        config, version = self.config and f"/{self.config}", self.version and f":{self.version}"
        return f"{self.name}{config or ''}{version or ''}"

    def allows(self, version: str) -> bool:
        """Whether `version` matches this one, which may have wildcards or be None for any."""
        return fnmatch.fnmatchcase(version, self.version or "*")


class Missing(NamedTuple):
    """A dataset that is not prepared under `root`. Its str is the message that says so."""

    reference: Reference
    root: Location

    def __str__(self) -> str:
        if self.root.is_remote:
            return f"{self.reference} is not prepared in {self.root}."
        own = self.root / self.reference.name
        found = own.glob(f"**/{INFO_FILE}") if own.is_dir() else self.root.glob(f"*/*/{INFO_FILE}")
        others = {} if own.is_dir() else self.root.glob(f"*/*/*/{INFO_FILE}")
        folders = [Path(path.parent).relative_to(self.root) for path in sorted([*found, *others])]
        names = [f"{f.parent}:{f.name}" for f in folders if _VERSION.fullmatch(f.name)]
        listed = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
        return f"{self.reference} is not prepared in {self.root}, which has {listed or 'nothing'}."


def locate(
    name: str | os.PathLike[str] | None,
    path: str | os.PathLike[str] | None,
    storage_options: Mapping[str, Any] | None,
) -> Location | Missing:
    """The directory of the dataset `name` under the data directory `path`, or `Missing`."""
    given = (os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets") if path is None else path
    root = _absolute(given, storage_options)
    if path is not None and not (root.is_remote or root.is_dir()):
        raise MissingDataError(f"dataset_path {root} is not a directory. Correct it, or create it.")
    if name is not None and (url := discovery.locate(name, storage_options)).is_remote:
        if not (url / INFO_FILE).is_file():
            raise MissingDataError(f"{url} holds no {INFO_FILE}. Name the version's directory.")
        return url
    if name is None and (root / INFO_FILE).is_file():
        return root
    if name is None:
        raise ArgumentError(f"{root} holds no {INFO_FILE}, so the dataset needs a name")
    is_relative = path is not None and not os.path.isabs(os.path.expanduser(name))
    named = _absolute(root / os.fspath(name) if is_relative else name)
    if (named / INFO_FILE).is_file():
        return named
    if not _REFERENCE.fullmatch(os.fspath(name)) and not named.is_remote and named.is_dir():
        return _within(named)
    reference = _parsed(os.fspath(name))
    if (root / INFO_FILE).is_file():
        return _if_named(root, reference)
    if found := _newest(root / reference.name, reference):
        return found
    # TFDS makes its own directories below the root, which hold no files until a version is done.
    here, under_root = _absolute(name), root / os.fspath(name)
    if here.is_dir() and os.path.realpath(here) != os.path.realpath(under_root):
        return _within(here, reference)
    if not root.is_remote and under_root.is_dir() and not all(under_root.entries().values()):
        return _within(under_root, reference)
    return Missing(reference, root)


def _within(directory: Location, reference: Reference | None = None) -> Location:
    """Return the prepared dataset in a directory that the user named. It is never prepared."""
    if (directory / INFO_FILE).is_file():
        return directory
    if found := _newest(directory, Reference(directory.name, None, None)):
        return found
    otherwise = f' To have TFDS prepare a dataset of that name, pass "{reference}:*.*.*".'
    raise MissingDataError(
        f"the directory {directory} holds no {INFO_FILE}, and no version that has one. Name the "
        "directory that holds it, or read plain shards with TFRecordShards."
        + (otherwise if reference else "")
    )


def _absolute(path: discovery.Path, storage_options: Mapping[str, Any] | None = None) -> Location:
    place = discovery.locate(path, storage_options)
    return place if place.is_remote else discovery.locate(Path(place).absolute())


def _parsed(name: str) -> Reference:
    match = _REFERENCE.fullmatch(name)
    if match is None:
        raise MissingDataError(
            f'{name!r} is neither "name", "name/config" or "name/config:1.*.*", nor a directory '
            f"that holds {INFO_FILE}"
        )
    return Reference(_WORD_START.sub("_", match[1]).lower(), match[2], match[3])


def _if_named(directory: Location, reference: Reference) -> Location:
    info = read_info(directory)
    is_named = reference.name in (info.name, *directory.parts[-3:])
    if is_named and reference.config in (None, info.config) and reference.allows(info.version):
        return directory
    found = Reference(info.name, info.config, info.version)
    raise ArgumentError(f"{directory} holds {found}, not {reference}. Correct one of them.")


def _newest(directory: Location, reference: Reference) -> Location | None:
    config, defaults = reference.config, directory / ".config" / "metadata.json"
    if config is None and defaults.is_file():
        with protojson.reading(defaults) as content:
            config = protojson.text(protojson.field(content, "default_config_name", ""))
    versions = [
        path.parent
        for path in (directory / (config or "")).glob(f"*/{INFO_FILE}")
        if _VERSION.fullmatch(path.parent.name) and reference.allows(path.parent.name)
    ]
    return max(versions, key=lambda path: list(map(int, path.name.split("."))), default=None)

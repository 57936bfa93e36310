"""From a path or URL to its `Location`. Only this module tells the two apart by their spelling."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO, Union

from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import Location
from tfbridge.storage.remote import URL, Url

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

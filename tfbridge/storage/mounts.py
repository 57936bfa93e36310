"""Finding what a directory's file system allows, and replacing files within those limits.

A bucket that is mounted as a directory may refuse to append to a file, rename it or remove it.
"""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tfbridge.errors import StorageError

# How the names of these kinds of file system start.
_BUCKETS = "gcsfuse", "s3fs", "rclone", "goofys", "geesefs", "blobfuse", "mountpoint-s3"
_NETWORKS = "nfs", "cifs", "smb", *_BUCKETS
_CLUSTERS = "lustre", "gpfs", "beegfs", "ceph", "glusterfs", "wekafs", "panfs", "juicefs"
_MAX_NAME_CHARACTERS = 48  # Of a file's name, in its temporary name.


class Abilities(NamedTuple):
    """What can be done to a file that has been written and closed."""

    can_append: bool  # Cheaply: where a mounted bucket does it, it uploads the object again.
    can_rename: bool
    can_remove: bool

    def move_into_place(self, source: str, path: str) -> None:
        """Give a finished file the name `path`."""
        if self.can_rename:
            os.replace(source, path)
        else:
            copy_into_place(source, path)

    def require_removal(self, path: str) -> None:
        """Raise if `path` could not be replaced."""
        if not self.can_remove:
            raise StorageError(
                f"{path} exists, and files there cannot be removed. Allow that, or write elsewhere."
            )


class _Mount(NamedTuple):
    device: str
    point: str
    kind: str


@functools.lru_cache(1024)
def probe_abilities(directory: str) -> Abilities:
    """Find what a directory allows, by trying each operation on a hidden file."""
    trial = Path(temporary_name(os.path.join(directory, "trial")))
    renamed = Path(temporary_name(os.path.join(directory, "trial")))
    try:
        trial.write_bytes(b"")
    except OSError as error:
        raise OSError(error.errno, error.strerror, directory) from None

    def append() -> None:
        with trial.open("r+b") as file:
            file.write(b"\0")

    can_append = not is_bucket(directory) and _attempt(append)
    can_rename = _attempt(lambda: os.replace(trial, renamed))
    leftover = renamed if can_rename else trial
    can_remove = _attempt(leftover.unlink)
    return Abilities(can_append, can_rename, can_remove)


def is_bucket(path: str) -> bool:
    """Return whether a path is on a mounted bucket."""
    kind = network_mount(path)
    return kind is not None and kind.startswith(_BUCKETS)


def network_mount(path: str) -> str | None:
    """Return the kind of network file system or mounted bucket that a path is on, or None."""
    kind = _mount_kind(path)
    if kind.startswith(_NETWORKS):
        return kind
    return None


def is_shared_by_hosts(path: str) -> bool:
    """Return whether a path is on a kind of file system that several hosts mount."""
    return _mount_kind(path).startswith((*_NETWORKS, *_CLUSTERS))


def _mount_kind(path: str) -> str:
    """Return the kind of file system that a path is on, or "" if that cannot be told."""
    try:
        mount = _find_mount(path)
    except (OSError, ValueError):
        return ""
    if mount.kind == "fuse":
        return mount.device
    return mount.kind.removeprefix("fuse.")


def _find_mount(path: str) -> _Mount:
    """Return the mount that a path is on. Raise OSError or ValueError if that cannot be told."""
    lines = Path("/proc/mounts").read_text().splitlines()
    real_path = Path(os.path.realpath(path))
    mounts_above = []
    for line in reversed(lines):  # A later mount hides an earlier one at the same point.
        device, point, kind, *_ = line.split()
        if real_path.is_relative_to(point):
            mounts_above.append(_Mount(device, point, kind))
    return max(mounts_above, key=lambda mount: len(mount.point))


def copy_into_place(source: str, path: str) -> None:
    """Move a file to `path` by one sequential copy, for where nothing can be renamed."""
    Path(path).unlink(missing_ok=True)
    try:
        shutil.copyfile(source, path)
    except BaseException:
        _attempt(Path(path).unlink)
        raise
    os.unlink(source)


def temporary_name(path: str) -> str:
    """Return a new hidden name beside `path`. Globs ignore it, and a rename from it is atomic."""
    directory, name = os.path.split(path)
    return os.path.join(directory, f".{name[:_MAX_NAME_CHARACTERS]}.{uuid.uuid4().hex}.tmp")


class Replacement:
    """A `temporary` name under which to write a file, until `publish` gives it the name `path`."""

    def __init__(self, path: str) -> None:
        directory, name = os.path.split(os.path.abspath(path))
        os.makedirs(directory, exist_ok=True)
        self._path = path
        self._abilities = probe_abilities(directory)
        if not self._abilities.can_rename:
            if os.path.exists(path):
                self._abilities.require_removal(path)
            directory = tempfile.gettempdir()
        self.temporary = temporary_name(os.path.join(directory, name))

    def publish(self) -> None:
        self._abilities.move_into_place(self.temporary, self._path)

    def clear(self) -> None:
        """Remove the temporary file, if it is still there."""
        _attempt(Path(self.temporary).unlink)


def _attempt(action: Callable[[], object]) -> bool:
    """Run an action, and return whether it raised no OSError."""
    try:
        action()
    except OSError:
        return False
    return True

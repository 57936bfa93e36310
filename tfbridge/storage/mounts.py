"""What the file system of a directory allows, which for a mounted bucket is little."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tfbridge.errors import StorageError

_BUCKETS = "gcsfuse", "s3fs", "rclone", "goofys", "geesefs", "blobfuse", "mountpoint-s3"
_NETWORKS = "nfs", "cifs", "smb", *_BUCKETS


class Abilities(NamedTuple):
    """What can be done to a file that has been written and closed."""

    can_append: bool  # Cheaply: where a mounted bucket does it, it uploads the object again.
    can_rename: bool
    can_remove: bool

    def place(self, source: str, path: str) -> None:
        """Give a finished file the name `path`."""
        (os.replace if self.can_rename else copy_into_place)(source, path)

    def require_removal(self, path: str) -> None:
        """Raise if `path` could not be replaced."""
        if not self.can_remove:
            raise StorageError(
                f"{path} exists, and files there cannot be removed. Allow that, or write elsewhere."
            )


@functools.lru_cache(1024)
def abilities(directory: str) -> Abilities:
    """The abilities of a directory, found by trying each on a hidden file."""
    first, second = (Path(temporary_name(os.path.join(directory, "trial"))) for _ in range(2))
    try:
        first.write_bytes(b"")
    except OSError as error:
        raise OSError(error.errno, error.strerror, directory) from None

    def append() -> None:
        with first.open("r+b") as file:
            file.write(b"\0")

    can_append = not is_bucket(directory) and _succeeds(append)
    can_rename = _succeeds(lambda: os.replace(first, second))
    return Abilities(can_append, can_rename, _succeeds((second if can_rename else first).unlink))


def is_bucket(path: str) -> bool:
    """Whether a path is on a mounted bucket."""
    return (network_mount(path) or "").startswith(_BUCKETS)


def network_mount(path: str) -> str | None:
    """The kind of network file system or mounted bucket that a path is on, or None."""
    with contextlib.suppress(OSError, ValueError):
        mounts = [line.split()[:3] for line in Path("/proc/mounts").read_text().splitlines()]
        real = Path(os.path.realpath(path))
        above = (own for own in reversed(mounts) if real.is_relative_to(own[1]))
        device, _, kind = max(above, key=lambda own: len(own[1]))
        kind = device if kind == "fuse" else kind.removeprefix("fuse.")
        return kind if kind.startswith(_NETWORKS) else None
    return None


def copy_into_place(source: str, path: str) -> None:
    """Give a file's content the name `path` in one pass of writes, where nothing can be renamed."""
    Path(path).unlink(missing_ok=True)
    try:
        shutil.copyfile(source, path)
    except BaseException:
        _succeeds(Path(path).unlink)
        raise
    os.unlink(source)


def temporary_name(path: str) -> str:
    """A new hidden name beside `path`: globs pass over it, and a rename from it is atomic."""
    directory, name = os.path.split(path)
    return os.path.join(directory, f".{name[:48]}.{uuid.uuid4().hex}.tmp")


class Replacement:
    """A `temporary` name under which to write a file, until `publish` gives it the name `path`."""

    def __init__(self, path: str) -> None:
        directory, name = os.path.split(os.path.abspath(path))
        os.makedirs(directory, exist_ok=True)
        self._path, self._abilities = path, abilities(directory)
        if not self._abilities.can_rename:
            if os.path.exists(path):
                self._abilities.require_removal(path)
            directory = tempfile.gettempdir()
        self.temporary = temporary_name(os.path.join(directory, name))

    def publish(self) -> None:
        self._abilities.place(self.temporary, self._path)

    def clear(self) -> None:
        _succeeds(Path(self.temporary).unlink)


def _succeeds(action: Callable[[], object]) -> bool:
    try:
        action()
    except OSError:
        return False
    return True

"""Any store that fsspec can open, and the operations that the others specialise."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

from tfbridge.host import upstream
from tfbridge.storage import retries

Result = TypeVar("Result")

# Indexes are found by the version, so the order of these must stay.
_VERSION_KEYS = "generation", "ETag", "etag", "Last-Modified", "mtime", "LastModified"


class Stat(NamedTuple):
    """What a store says of a name. The version is empty where it gives none."""

    size: int
    version: str
    is_dir: bool = False


class OtherVersion(OSError):
    """A store did not answer with the version that was asked for."""

    def __init__(self, wanted: object, found: object = "another") -> None:
        super().__init__(f"version {wanted} was asked for, and the store has {found}")


class Store:
    """One process's access to a bucket or host. Its methods raise the client's own errors.

    This one cannot pin a read, so it asks for the version after each.
    """

    PACKAGE: ClassVar[str | None] = None  # What to install, if that is not an extra of fsspec.
    CLIENT_RETRIES: ClassVar[bool] = False  # Then tries of ours would multiply with its own.
    ADVICE: ClassVar[str] = "Check the URL, the credentials and storage_options."

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        self._origin, self._options = origin, options
        self._systems: dict[str, Any] = {}
        self._connecting = threading.Lock()

    def call(self, url: str, action: Callable[[Any, str], Result]) -> Result:
        """`action(file_system, path)`, tried again by the client or else here."""

        def attempt() -> Result:
            system = self._system()
            return action(system, upstream.path_within(system, url))

        return attempt() if self.CLIENT_RETRIES else retries.retried(attempt)

    def stat(self, url: str) -> Stat:
        return self._stat_of(self.call(url, lambda fs, key: fs.info(key)))

    def glob(self, root: str, pattern: str) -> dict[str, Stat]:
        """What matches a pattern, by its path below `root`, which ends with a slash."""
        found = self.call(root + pattern, lambda fs, key: fs.glob(key, detail=True))
        above = upstream.path_within(self._system(), root).strip("/")
        return {
            key.lstrip("/").removeprefix(above).lstrip("/"): self._stat_of(info)
            for key, info in found.items()
            if not key.endswith("/")
        }

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        """Bytes `start` to `end`, as they are stored, of the version in `stat`."""

        def attempt(system: Any, key: str) -> bytes:
            data = system.cat_file(key, start=start, end=end)
            if (now := self._stat_of(system.info(key))) != stat:
                raise OtherVersion(stat.version, now.version)
            return complete(data, stat, end - start)

        return self.call(url, attempt)

    def forget(self, url: str) -> None:
        """Drop whatever is remembered of a name, so that a change to it is noticed."""

    def _system(self, **settings: Any) -> Any:
        """The file system. A `settings` that is a dict adds to the user's option of that name."""
        if (name := repr(settings)) not in self._systems:
            options = {**self._options, "skip_instance_cache": True, "use_listings_cache": False}
            for key, value in settings.items():
                options[key] = {**value, **(options.get(key) or {})}
            with self._connecting:
                self._systems[name] = self._systems.get(name) or self._connect(options)
        return self._systems[name]

    def _connect(self, options: dict[str, Any]) -> Any:
        import fsspec

        return fsspec.core.url_to_fs(self._origin, **options)[0]

    def _stat_of(self, info: Mapping[str, Any]) -> Stat:
        if info["type"] == "file" and info.get("size") is None:
            raise OSError("the server does not give its size; download the files first")
        return Stat(int(info.get("size") or 0), self._version_in(info), info["type"] == "directory")

    def _version_in(self, info: Mapping[str, Any]) -> str:
        return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


def complete(data: bytes, stat: Stat, wanted: int) -> bytes:
    """The body of the reply to a request for `wanted` bytes, unless it has another length."""
    if len(data) == wanted:
        return data
    if len(data) == stat.size:
        raise ranges_ignored()
    raise ConnectionError(f"{len(data)} of {wanted} bytes arrived")


def ranges_ignored() -> OSError:
    return OSError("the server ignores Range requests; download the files first")


def byte_range(start: int, end: int) -> str:
    """The value of a Range header."""
    return f"bytes={start}-{end - 1}"


def bare(tag: str) -> str:
    """An ETag without the marks that listings and proxies add or drop."""
    return tag.removeprefix("W/").strip('"')

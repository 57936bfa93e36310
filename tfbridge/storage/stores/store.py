"""Access to any store that fsspec can open. The classes for particular stores specialise it.

The client is the library that talks to a store, such as s3fs. A read is pinned if it can only give
the bytes of one version of a file.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

from tfbridge.host import upstream
from tfbridge.storage import retries

Result = TypeVar("Result")

# The first of these that a file has is its version. Indexes are found by that, so keep the order.
_VERSION_KEYS = "generation", "ETag", "etag", "Last-Modified", "mtime", "LastModified"


class Stat(NamedTuple):
    """What a store says of a file or directory. The version is empty where it gives none."""

    size: int
    version: str
    is_dir: bool = False


class OtherVersion(OSError):
    """A store did not answer with the version that was asked for."""

    def __init__(self, wanted: object, found: object = "another") -> None:
        super().__init__(f"version {wanted} was asked for, and the store has {found}")


class Store:
    """One process's access to a bucket or host. Its methods raise the client's own errors.

    This base class cannot pin a read, so it checks the version after each.
    """

    PACKAGE: ClassVar[str | None] = None  # What to install, if that is not an extra of fsspec.
    CLIENT_RETRIES: ClassVar[bool] = False  # If it does, our retries would multiply with its own.
    ADVICE: ClassVar[str] = "Check the URL, the credentials and storage_options."

    def __init__(self, origin: str, options: Mapping[str, Any]) -> None:
        self._origin = origin
        self._options = options
        self._file_systems: dict[str, Any] = {}  # By the repr of their default options.
        self._connect_lock = threading.Lock()

    def call(self, url: str, action: Callable[[Any, str], Result]) -> Result:
        """Return `action(file_system, path)`. It is retried by the client, or else here."""

        def attempt() -> Result:
            fs = self._file_system()
            return action(fs, upstream.path_within(fs, url))

        if self.CLIENT_RETRIES:
            return attempt()
        return retries.call_with_retries(attempt)

    def stat(self, url: str) -> Stat:
        return self._parse_stat(self.call(url, lambda fs, key: fs.info(key)))

    def glob(self, root: str, pattern: str) -> dict[str, Stat]:
        """Return what matches a pattern, by its path below `root`, which ends with a slash."""
        infos = self.call(root + pattern, lambda fs, key: fs.glob(key, detail=True))
        root_key = upstream.path_within(self._file_system(), root).strip("/")
        return {
            key.lstrip("/").removeprefix(root_key).lstrip("/"): self._parse_stat(info)
            for key, info in infos.items()
            if not key.endswith("/")
        }

    def read(self, url: str, stat: Stat, start: int, end: int) -> bytes:
        """Read bytes `start` to `end`, as they are stored, of the version in `stat`."""

        def attempt(fs: Any, key: str) -> bytes:
            data = fs.cat_file(key, start=start, end=end)
            current = self._parse_stat(fs.info(key))
            if current != stat:
                raise OtherVersion(stat.version, current.version)
            return require_length(data, stat, end - start)

        return self.call(url, attempt)

    def forget(self, url: str) -> None:
        """Drop whatever is cached about a URL, so that a change to its file is noticed."""

    def _file_system(self, **defaults: dict[str, object]) -> Any:
        """Return the fsspec file system, connecting on the first call with these `defaults`.

        Each of them is a dict that fills in the user's option of the same name.
        """
        key = repr(defaults)
        if key not in self._file_systems:
            options = {**self._options, "skip_instance_cache": True, "use_listings_cache": False}
            for name, default in defaults.items():
                given = options.get(name) or {}
                options[name] = {**default, **given}
            with self._connect_lock:
                if key not in self._file_systems:
                    self._file_systems[key] = self._connect(options)
        return self._file_systems[key]

    def _connect(self, options: dict[str, Any]) -> Any:
        import fsspec

        fs, _ = fsspec.core.url_to_fs(self._origin, **options)
        return fs

    def _parse_stat(self, info: Mapping[str, Any]) -> Stat:
        """Convert fsspec's description of a file or directory."""
        if info["type"] == "file" and info.get("size") is None:
            raise OSError("the server does not give its size; download the files first")
        size = int(info.get("size") or 0)
        return Stat(size, self._parse_version(info), is_dir=info["type"] == "directory")

    def _parse_version(self, info: Mapping[str, Any]) -> str:
        for key in _VERSION_KEYS:
            if info.get(key):
                return str(info[key])
        return ""


def require_length(data: bytes, stat: Stat, length: int) -> bytes:
    """Return the body of the reply to a request for `length` bytes, or raise if it is not that."""
    if len(data) == length:
        return data
    if len(data) == stat.size:
        raise ranges_ignored_error()
    raise ConnectionError(f"{len(data)} of {length} bytes arrived")


def ranges_ignored_error() -> OSError:
    return OSError("the server ignores Range requests; download the files first")


def range_header(start: int, end: int) -> str:
    """Return the value of the Range header for the bytes from `start` up to `end`."""
    return f"bytes={start}-{end - 1}"


def normalize_etag(etag: str) -> str:
    """Return an ETag without the quotes and the weak mark that listings and proxies add or drop."""
    return etag.removeprefix("W/").strip('"')

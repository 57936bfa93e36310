"""Files in object stores and on web servers, through fsspec."""

from __future__ import annotations

import glob
import os
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, TypeVar
from urllib.parse import unquote

from tfbridge.errors import ArgumentError, CorruptRecordError, MissingDataError, StorageError
from tfbridge.host import upstream
from tfbridge.storage import retries
from tfbridge.storage.chunks import ranged_file
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.location import CHUNK_BYTES, CONNECTIONS, Location, each

Result = TypeVar("Result")

_REQUEST_BYTES = 8 << 20
URL = re.compile(r"(?P<scheme>[a-zA-Z][\w+.:-]*)://(?:(?P<user>[^/]*)@)?(?P<rest>.*)", re.DOTALL)
_DRIVERS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
_VERSION_KEYS = "generation", "ETag", "etag", "Last-Modified", "mtime", "LastModified"

_clients: weakref.WeakValueDictionary[str, _Client] = weakref.WeakValueDictionary()


class _Client:
    """The fsspec file system of one origin, made anew in each process.

    One that a fork inherits has lost its threads.
    """

    def __init__(self, origin: str, options: dict[str, Any]) -> None:
        self._origin, self._options = origin, options
        self._systems: dict[int, Any] = {}

    def file_system(self) -> Any:
        import fsspec

        if os.getpid() not in self._systems:
            fresh = {"skip_instance_cache": True, "use_listings_cache": False}
            made = fsspec.core.url_to_fs(self._origin, **{**self._options, **fresh})[0]
            self._systems.setdefault(os.getpid(), made)
        return self._systems[os.getpid()]


class Url(Location):
    """A remote `Location`. Its version is the store's generation, ETag or date.

    As a string it has no user, password or query, so that no message can show them.
    """

    is_remote = True
    full: str
    options: dict[str, Any]
    cache: tuple[DiskCache, bytes] | None  # With what identifies the file there.
    _client: _Client

    def __new__(cls, full: str, options: Mapping[str, Any], facts: Any = (0, None, None)) -> Url:
        scheme, user, rest = URL.fullmatch(full).groups()  # type: ignore[union-attr]
        is_web = scheme.lower().rpartition(":")[2] in ("http", "https")
        shown, _, query = rest.partition("?") if is_web else (rest, "", "")
        self = super().__new__(cls, f"{scheme}://{shown}")
        self.full, self.options = full, dict(options)
        self.size, self.version, self.cache = facts
        own: dict[str, Any] = dict(options)
        if is_web:  # A signed URL must be sent as it is, and a range must count stored bytes.
            headers = {"Accept-Encoding": "identity", **own.get("headers", {})}
            own = {"encoded": bool(query), **own, "headers": headers}
        elif scheme in ("s3", "s3a"):
            pool = {"max_pool_connections": CONNECTIONS}
            own["config_kwargs"] = {**pool, **own.get("config_kwargs", {})}
        origin = f"{scheme}://{f'{user}@' if user else ''}{shown.partition('/')[0]}"
        self._client = _clients.setdefault(repr((origin, own)), _Client(origin, own))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self.full, self.options, (self.size, self.version, self.cache))

    def __eq__(self, other: object) -> bool:
        return self.full == other.full if isinstance(other, Url) else str(self) == other

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> Url:
        return self.edited(lambda path: f"{path.rstrip('/')}/{name}".rstrip("/"))

    def edited(self, change: Callable[[str], str]) -> Url:
        """Another path with the same credentials."""
        path, mark, query = self.full.partition("?") if self.is_web else (self.full, "", "")
        return Url(change(path) + mark + query, self.options)

    @property
    def is_web(self) -> bool:
        return self.lower().startswith(("http://", "https://"))

    @property
    def is_pattern(self) -> bool:
        return glob.has_magic(self) and not self.is_web

    @property
    def parent(self) -> Url:
        return self.edited(lambda path: path.rstrip("/").rpartition("/")[0])

    def is_dir(self) -> bool:
        return not self.is_web and (self._info() or {}).get("type") == "directory"

    def found(self) -> Url | None:
        return self._current() if self.version is None else self

    def pinned(self) -> Url:
        if (found := self.found()) is None:
            raise MissingDataError(f"{self} does not exist")
        return found

    def matches(self) -> dict[Location, bool]:
        if self.is_web:  # Web servers list nothing.
            return {}
        base, listing = self.call(lambda fs, key: (key, fs.glob(key, detail=True)))
        origin = self.full.rstrip("/").removesuffix(base.strip("/"))
        return {
            Url(origin + key.strip("/"), self.options)._with(info): info["type"] == "directory"
            for key, info in listing.items()
            if not key.endswith("/")
            if self.name.startswith(".") or not key.rpartition("/")[2].startswith(".")
        }

    def read_bytes(self) -> bytes:
        return self.call(lambda fs, key: bytes(fs.cat_file(key)))

    def write_bytes(self, data: bytes) -> None:
        self.call(lambda fs, key: fs.pipe_file(key, data))

    def open(self, chunk_bytes: int = CHUNK_BYTES, is_checked: bool = True) -> BinaryIO:
        url = self.pinned()
        return ranged_file(url._read if is_checked else url._download, url.size, chunk_bytes)

    def read_into(self, offset: int, into: memoryview) -> None:
        def request(at: int) -> None:
            part = into[at : at + _REQUEST_BYTES]
            part[:] = self._read(offset + at, offset + at + len(part))

        each(request, range(0, len(into), _REQUEST_BYTES), len(into) > _REQUEST_BYTES)

    def stamp(self, count: int) -> tuple[int, bytes]:
        return 0, self.version.encode()

    def descriptor(self) -> int:
        return -1

    def cached(self, cache: DiskCache | None, identity: bytes) -> Url:
        own = cache and (cache, identity + self.encode(errors="surrogateescape"))
        return Url(self.full, self.options, (self.size, self.version, own))

    def _read(self, start: int, end: int) -> bytes:
        if self.cache is None:
            return self._checked_download(start, end)
        return self.cache[0].read(self.cache[1], self.size, self._checked_download, start, end)

    def _checked_download(self, start: int, end: int) -> bytes:
        data = self._download(start, end)
        self._check_unchanged()
        return data

    def _download(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        if start >= end:  # S3 would send the whole object.
            return b""

        def attempt(fs: Any, key: str) -> bytes:
            data: bytes = fs.cat_file(key, start=start, end=end)
            if len(data) != end - start:
                self._check_unchanged()
                if len(data) == self.size:
                    raise OSError("the server ignores Range requests; download the files first")
                raise ConnectionError(f"{len(data)} of {end - start} bytes arrived")
            return data

        try:
            return self.call(attempt)
        except (MissingDataError, StorageError) as error:
            if not getattr(error, "is_transient", False):
                self._check_unchanged()
            raise

    def call(self, action: Callable[[Any, str], Result]) -> Result:
        """Run `action(file_system, path)`, with retries, and with errors that keep secrets."""
        try:
            system = self._client.file_system()
            return retries.retried(lambda: action(system, upstream.path_within(system, self.full)))
        except (CorruptRecordError, StorageError):
            raise
        except Exception as error:
            failure = self._worded(error)
        raise failure  # Out here it has no link to the original, which may quote the URL.

    def _info(self) -> dict[str, Any] | None:
        try:
            return self.call(lambda fs, key: dict(fs.info(key)))
        except MissingDataError:
            return None

    def _with(self, info: Mapping[str, Any]) -> Url:
        if info["type"] == "file" and info.get("size") is None:
            raise StorageError(f"{self}: the server does not give its size. Download it first.")
        version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
        return Url(self.full, self.options, (int(info.get("size") or 0), version, None))

    def _current(self) -> Url | None:
        info = self._info()
        return self._with(info) if info and info["type"] == "file" else None

    def _check_unchanged(self) -> None:
        now = self._current()
        if now is None or (now.size, now.version) != (self.size, self.version):
            raise self.changed(None if now is None else now.size)

    def _worded(self, error: Exception) -> Exception:
        scheme, status = self.partition("://")[0], retries.status_of(error)
        if isinstance(error, ImportError):
            driver = _DRIVERS.get(scheme, f"fsspec[{scheme}]")
            return ArgumentError(f"{scheme}:// needs a package: pip install '{driver}'")
        is_transient = retries.is_transient(error)
        is_vague = isinstance(error, FileNotFoundError)  # The web's client says so of any failure.
        if is_vague and (status == 404 or error.__cause__ is None):
            return MissingDataError(f"{self} does not exist")
        cause = retries.root_cause(error) if is_vague else error
        advice = "Check the URL, the credentials and storage_options."
        if is_transient:
            advice = f"It was tried {retries.ATTEMPTS} times. Check the network and the server."
        problem = self._scrubbed(f"{type(cause).__name__}: {cause}")
        failure = StorageError(f"{self}: {problem.rstrip('.')}. {advice}")
        failure.is_transient = is_transient
        return failure

    def _scrubbed(self, message: str) -> str:
        message = re.sub(
            r"(://)[^/\s]*@", r"\1", re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", message)
        )
        user = URL.fullmatch(self.full)["user"] or ""  # type: ignore[index]
        query = self.full.partition("?")[2] if self.is_web else ""
        secrets = [*user.split(":"), *re.findall(r"=([^&]+)", query), *_strings(self.options)]
        secrets += [value for name, value in os.environ.items() if re.search("KEY|TOKEN", name)]
        for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
            message = message.replace(secret, "***") if len(secret) >= 6 else message
        return message


def _strings(options: Any) -> list[str]:
    if isinstance(options, Mapping):
        options = [value for name, value in options.items() if name != "endpoint_url"]
    if isinstance(options, (list, tuple)):
        return [text for value in options for text in _strings(value)]
    return [options] if isinstance(options, str) else []

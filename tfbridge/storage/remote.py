"""Files in object stores and on web servers, through fsspec."""

from __future__ import annotations

import os
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

from tfbridge.errors import ArgumentError, CorruptRecordError, MissingDataError, StorageError
from tfbridge.host import upstream
from tfbridge.storage import retries

Result = TypeVar("Result")

CONNECTIONS = 32
_URL = re.compile(r"(?P<scheme>[a-zA-Z][\w+.:-]*)://(?:(?P<user>[^/]*)@)?(?P<rest>.*)", re.DOTALL)
_DRIVERS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
_VERSION_KEYS = "generation", "ETag", "etag", "Last-Modified", "mtime", "LastModified"

_clients: weakref.WeakValueDictionary[str, _Client] = weakref.WeakValueDictionary()


def as_url(path: Any, options: Mapping[str, Any] | None = None) -> Url | None:
    """None for a local path."""
    if isinstance(path, Url):
        return path if options is None else Url(path.full, options)
    is_url = isinstance(path, str) and _URL.fullmatch(path) and not path.startswith("file://")
    return Url(path, options or {}) if is_url else None


class _Client:
    """One file system for each process: those that a fork inherits have lost their threads."""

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


class Url(str):
    """As a string it has no user, password or query, so that no message can show them.

    It has the part of `pathlib.Path`'s interface that we use.
    """

    full: str
    options: dict[str, Any]
    size: int | None
    version: str
    _client: _Client

    def __new__(cls, full: str, options: Mapping[str, Any], facts: Any = (None, "")) -> Url:
        scheme, user, rest = _URL.fullmatch(full).groups()  # type: ignore[union-attr]
        is_web = scheme.lower().rpartition(":")[2] in ("http", "https")
        shown, _, query = rest.partition("?") if is_web else (rest, "", "")
        self = super().__new__(cls, f"{scheme}://{shown}")
        self.full, self.options, (self.size, self.version) = full, dict(options), facts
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
        return Url, (self.full, self.options, (self.size, self.version))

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
    def name(self) -> str:
        return self.parts[-1]

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.rstrip("/").split("/"))

    @property
    def parent(self) -> Url:
        return self.edited(lambda path: path.rstrip("/").rpartition("/")[0])

    def is_file(self) -> bool:
        return self.found() is not None

    def is_dir(self) -> bool:
        return not self.is_web and (self._info() or {}).get("type") == "directory"

    def found(self) -> Url | None:
        """The file with its present size and version, which reads then insist on."""
        info = self._info()
        return self._with(info) if info and info["type"] == "file" else None

    def glob(self, pattern: str) -> list[Url]:
        return [url for url, _ in (self / pattern).matches()]

    def matches(self) -> list[tuple[Url, bool]]:
        """What this pattern matches, and whether each is a directory. Web servers list nothing."""
        if self.is_web:
            return []
        base, listing = self.call(lambda fs, key: (key, fs.glob(key, detail=True)))
        origin = self.full.rstrip("/").removesuffix(base.strip("/"))
        return [
            (Url(origin + key.strip("/"), self.options)._with(info), info["type"] == "directory")
            for key, info in listing.items()
            if not key.endswith("/")
        ]

    def read_bytes(self) -> bytes:
        return self.call(lambda fs, key: bytes(fs.cat_file(key)))

    def read_text(self, encoding: str) -> str:
        return self.read_bytes().decode(encoding).replace("\r\n", "\n").replace("\r", "\n")

    def write_bytes(self, data: bytes) -> None:
        self.call(lambda fs, key: fs.pipe_file(key, data))

    def read(self, start: int, end: int, is_checked: bool = True) -> bytes:
        """Of a file that `found` gave. With `is_checked`, never bytes of a later version."""
        end = min(end, self.size or 0)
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
            data = self.call(attempt)
        except (MissingDataError, StorageError) as error:
            if not getattr(error, "is_transient", False):
                self._check_unchanged()
            raise
        if is_checked:
            self._check_unchanged()
        return data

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
        return Url(self.full, self.options, (int(info.get("size") or 0), version))

    def _check_unchanged(self) -> None:
        now = self.found()
        if now is None or (now.size, now.version) != (self.size, self.version):
            raise CorruptRecordError(
                f"{self} has changed since the dataset was created (it had {self.size} bytes, and "
                f"{f'has {now.size}' if now else 'is gone'}). Create the dataset again once "
                "nothing writes to the file."
            )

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
        user = _URL.fullmatch(self.full)["user"] or ""  # type: ignore[index]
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

"""Files in object stores and on web servers, through fsspec."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, TypeVar
from urllib.parse import unquote

from tfbridge.errors import (
    ArgumentError,
    CorruptRecordError,
    MissingDataError,
    StorageError,
    TFBridgeError,
)
from tfbridge.storage import retries
from tfbridge.storage.chunks import ranged_file
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.location import CHUNK_BYTES, Glimpse, Location, each
from tfbridge.storage.stores.azure import Azure
from tfbridge.storage.stores.gcs import Gcs, GcsOverGrpc, is_grpc_asked_for
from tfbridge.storage.stores.hub import Hub
from tfbridge.storage.stores.s3 import S3, VERSION_MARK
from tfbridge.storage.stores.store import Stat, Store
from tfbridge.storage.stores.web import Web

Result = TypeVar("Result")

_REQUEST_BYTES = 8 << 20
URL = re.compile(r"(?P<scheme>[a-zA-Z][\w+.:-]*)://(?:(?P<user>[^/]*)@)?(?P<rest>.*)", re.DOTALL)
_STORES: dict[str, type[Store]] = {
    **dict.fromkeys(("s3", "s3a"), S3),
    **dict.fromkeys(("gs", "gcs"), Gcs),
    **dict.fromkeys(("az", "abfs", "abfss"), Azure),
    **dict.fromkeys(("http", "https"), Web),
    "hf": Hub,
}
_UNPINNED = 0, None, None

_origins: weakref.WeakValueDictionary[str, _Origin] = weakref.WeakValueDictionary()


class _Origin:
    """A bucket or host. Each process has a `Store` of its own, as a fork loses the threads."""

    def __init__(self, kind: type[Store], name: str, options: dict[str, Any]) -> None:
        self._kind, self._name, self._options = kind, name, options
        self._stores: dict[int, Store] = {}

    @property
    def store(self) -> Store:
        if os.getpid() not in self._stores:
            self._stores.setdefault(os.getpid(), self._kind(self._name, self._options))
        return self._stores[os.getpid()]


class Url(Location):
    """A remote `Location`. Its version is the store's generation, ETag, hash or date.

    As a string it has no user, password or query, so that no message can show them.
    """

    is_remote = True
    full: str
    options: dict[str, Any]
    cache: tuple[DiskCache, bytes] | None  # With what identifies the file there.
    _origin: _Origin

    def __new__(cls, full: str, options: Mapping[str, Any], facts: Any = None) -> Url:
        """`facts` are the size, version and cache. A name that a user gives has none."""
        scheme, user, rest = URL.fullmatch(full).groups()  # type: ignore[union-attr]
        kind = _STORES.get(scheme.lower(), Store)
        kind = GcsOverGrpc if kind is Gcs and is_grpc_asked_for() else kind
        is_web = scheme.lower().rpartition(":")[2] in ("http", "https")
        shown, _, query = rest.partition("?") if is_web else (rest, "", "")
        user = f"{user}@" if user else ""
        # Azure's URLs have the container in the user's place.
        self = super().__new__(cls, f"{scheme}://{user * (kind is Azure)}{shown}")
        self.full, self.options = full, dict(options)
        self.size, self.version, self.cache = facts or _UNPINNED
        own: dict[str, Any] = dict(options)
        if is_web:  # A signed URL must be sent as it is, and a range must count stored bytes.
            headers = {"Accept-Encoding": "identity", **own.get("headers", {})}
            own = {"encoded": bool(query), **own, "headers": headers}
        origin = kind, f"{scheme}://{user}{shown.partition('/')[0]}", own
        self._origin = _origins.setdefault(repr(origin), _Origin(*origin))
        if facts is None:
            self.forget()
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
        return Url(change(path) + mark + query, self.options, _UNPINNED)

    @property
    def is_web(self) -> bool:
        return self.lower().startswith(("http://", "https://"))

    @property
    def is_pattern(self) -> bool:
        return glob.has_magic(self.partition(VERSION_MARK)[0]) and not self.is_web

    @property
    def parent(self) -> Url:
        return self.edited(lambda path: path.rstrip("/").rpartition("/")[0])

    def is_dir(self) -> bool:
        return not self.is_web and (stat := self._stat()) is not None and stat.is_dir

    def found(self) -> Url | None:
        return self._current() if self.version is None else self

    def pinned(self) -> Url:
        if (found := self.found()) is None:
            raise MissingDataError(f"{self} does not exist")
        return found

    def matches(self) -> dict[Location, bool]:
        if self.is_web:  # Web servers list nothing.
            return {}
        fixed = re.split(r"[*?[]", self.full)[0]
        root = fixed[: fixed.rindex("/") + 1]
        try:
            listing = self._ask(lambda store: store.glob(root, self.full[len(root) :]))
        except MissingDataError:
            return {}
        return {
            Url(root + name, self.options, (size, version, None)): is_dir
            for name, (size, version, is_dir) in listing.items()
            if self.name.startswith(".") or not name.rpartition("/")[2].startswith(".")
        }

    def read_bytes(self) -> bytes:
        return self.call(lambda fs, key: bytes(fs.cat_file(key)))

    def write_bytes(self, data: bytes) -> None:
        self.call(lambda fs, key: fs.pipe_file(key, data))

    def open(self, chunk_bytes: int = CHUNK_BYTES) -> BinaryIO:
        url = self.pinned()
        return ranged_file(url._read, url.size, chunk_bytes)

    def read_into(self, offset: int, into: memoryview) -> None:
        def request(at: int) -> None:
            part = into[at : at + _REQUEST_BYTES]
            part[:] = self._read(offset + at, offset + at + len(part))

        each(request, range(0, len(into), _REQUEST_BYTES), len(into) > _REQUEST_BYTES)

    def glimpse(self, head_bytes: int, tail_bytes: int) -> Glimpse:
        return Glimpse(self._read(0, head_bytes), 0, self.version.encode())

    def descriptor(self) -> int:
        return -1

    def cached(self, cache: DiskCache | None, identity: bytes) -> Url:
        own = cache and (cache, identity + self.encode(errors="surrogateescape"))
        return Url(self.full, self.options, (self.size, self.version, own))

    def evict(self, start: int, end: int) -> bool:
        return self.cache is not None and self.cache[0].evict(self.cache[1], self.size, start, end)

    def forget(self) -> None:
        self._origin.store.forget(self.full)

    def changed(self, size: int | None) -> CorruptRecordError:
        error = super().changed(size)
        if self.is_web and size == self.size:
            error.args = (
                f"{error} If nothing did, mirrors answer at this address with different ETags or "
                "dates: name one of them.",
            )
        return error

    def call(self, action: Callable[[Any, str], Result]) -> Result:
        """Run `action(file_system, path)`, with retries, and with errors that keep secrets."""
        return self._ask(lambda store: store.call(self.full, action))

    def _read(self, start: int, end: int) -> bytes:
        if self.cache is None:
            return self._download(start, end)
        return self.cache[0].read(self.cache[1], self.size, self._download, start, end)

    def _download(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        if start >= end:  # S3 would send the whole object.
            return b""
        pin = Stat(self.size, self.version)
        try:
            return self._ask(lambda store: store.read(self.full, pin, start, end))
        except (MissingDataError, StorageError) as error:
            if isinstance(error, StorageError) and (error.is_transient or error.is_denied):
                raise
            failure = error
        # Stores have many ways to refuse a version that is gone.
        with contextlib.suppress(StorageError):
            self.forget()
            now = self._current()
            if now is None or (now.size, now.version) != (self.size, self.version):
                raise self.changed(None if now is None else now.size)
        raise failure

    def _ask(self, action: Callable[[Store], Result]) -> Result:
        try:
            return action(self._origin.store)
        except TFBridgeError:
            raise
        except Exception as error:
            failure = self._worded(error)
        raise failure  # Out here it has no link to the original, which may quote the URL.

    def _stat(self) -> Stat | None:
        try:
            return self._ask(lambda store: store.stat(self.full))
        except MissingDataError:
            return None

    def _current(self) -> Url | None:
        if (stat := self._stat()) is None or stat.is_dir:
            return None
        return Url(self.full, self.options, (stat.size, stat.version, None))

    def _worded(self, error: Exception) -> Exception:
        scheme, status = self.partition("://")[0], retries.status_of(error)
        store = self._origin.store
        if isinstance(error, ImportError):
            package = store.PACKAGE or f"fsspec[{scheme}]"
            return ArgumentError(f"{scheme}:// needs a package: pip install '{package}'")
        is_transient = retries.is_transient(error)
        is_vague = isinstance(error, FileNotFoundError)  # Some clients say so of any failure.
        if status == 404 or (is_vague and error.__cause__ is None):
            return MissingDataError(f"{self} does not exist")
        cause = retries.root_cause(error) if is_vague else error
        advice = store.ADVICE
        if is_transient:
            advice = "It was tried several times. Check the network and the server."
        problem = " ".join(self._scrubbed(f"{type(cause).__name__}: {cause}").split())
        failure = StorageError(f"{self}: {problem.rstrip('.')}. {advice}")
        failure.is_transient, failure.is_denied = is_transient, status in (401, 403)
        return failure

    def _scrubbed(self, message: str) -> str:
        message = re.sub(
            r"(://)[^/\s]*@", r"\1", re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", message)
        )
        user = URL.fullmatch(self.full)["user"] or ""  # type: ignore[index]
        user = "" if f"://{user}@" in self else user
        query = self.full.partition("?")[2] if self.is_web else ""
        secrets = [*user.split(":"), *re.findall(r"=([^&]+)", query), *_strings(self.options)]
        secrets += [value for name, value in os.environ.items() if re.search("KEY|TOKEN", name)]
        for secret in sorted({*secrets, *map(unquote, secrets)}, key=len, reverse=True):
            message = message.replace(secret, "***") if len(secret) >= 6 else message
        return message


def _strings(options: Any) -> list[str]:
    if isinstance(options, Mapping):
        options = [value for name, value in options.items() if not name.startswith("endpoint")]
    if isinstance(options, (list, tuple)):
        return [text for value in options for text in _strings(value)]
    return [options] if isinstance(options, str) else []

"""Files in object stores and on web servers, through fsspec.

A pinned URL carries the size and the version that its file had. Reads through it raise if those
have changed. What differs between stores is in `stores/`.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import weakref
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, BinaryIO, Optional, TypeVar
from urllib.parse import unquote

from tfbridge.errors import (
    ArgumentError,
    CorruptRecordError,
    MissingDataError,
    StorageError,
    TFBridgeError,
)
from tfbridge.storage import retries
from tfbridge.storage.chunks import open_chunked
from tfbridge.storage.disk_cache import DiskCache
from tfbridge.storage.location import CHUNK_BYTES, FileSamples, Location, map_maybe_threaded
from tfbridge.storage.stores.azure import Azure
from tfbridge.storage.stores.gcs import Gcs, GcsOverGrpc, is_grpc_requested
from tfbridge.storage.stores.hub import Hub
from tfbridge.storage.stores.s3 import S3, VERSION_MARK
from tfbridge.storage.stores.store import Stat, Store
from tfbridge.storage.stores.web import Web

Result = TypeVar("Result")
# A `Url`'s size, version and cache. Stored pickles hold this as a plain tuple.
_PinnedState = tuple[int, Optional[str], Optional[tuple[DiskCache, bytes]]]

URL = re.compile(r"(?P<scheme>[a-zA-Z][\w+.:-]*)://(?:(?P<user>[^/]*)@)?(?P<rest>.*)", re.DOTALL)
_REQUEST_BYTES = 8 << 20
_MIN_SECRET_LENGTH = 6
_STORES: dict[str, type[Store]] = {
    "s3": S3,
    "s3a": S3,
    "gs": Gcs,
    "gcs": Gcs,
    "az": Azure,
    "abfs": Azure,
    "abfss": Azure,
    "http": Web,
    "https": Web,
    "hf": Hub,
}
_UNPINNED: _PinnedState = (0, None, None)

_origins: weakref.WeakValueDictionary[str, _Origin] = weakref.WeakValueDictionary()


class _Origin:
    """A bucket or host. Each process has a `Store` of its own, as a fork loses the threads."""

    def __init__(self, store_class: type[Store], name: str, options: dict[str, Any]) -> None:
        self._store_class = store_class
        self._name = name
        self._options = options
        self._store_by_pid: dict[int, Store] = {}

    @property
    def store(self) -> Store:
        pid = os.getpid()
        if pid not in self._store_by_pid:
            # Another thread may get here too, and both must use the same one.
            self._store_by_pid.setdefault(pid, self._store_class(self._name, self._options))
        return self._store_by_pid[pid]


class Url(Location):
    """A remote `Location`. Its version is the store's generation, ETag, hash or date.

    As a string it has no user, password or query, so that no message can show them.
    """

    is_remote = True
    full: str  # With the user, password and query.
    options: dict[str, Any]
    cache: tuple[DiskCache, bytes] | None  # With what identifies the file there.
    _origin: _Origin

    def __new__(
        cls, full: str, options: Mapping[str, Any], state: _PinnedState | None = None
    ) -> Url:
        """Create a URL. One that a user gives has no `state`, and is looked up afresh."""
        scheme, user, rest = URL.fullmatch(full).groups("")  # type: ignore[union-attr]
        store_class = _store_class_for(scheme)
        path = rest
        client_options = dict(options)
        if _is_http(scheme):
            path, _, query = rest.partition("?")
            client_options = _options_for_http(options, has_query=bool(query))
        user_prefix = f"{user}@" if user else ""
        if store_class is Azure:  # Its URLs have the container in the user's place.
            self = super().__new__(cls, f"{scheme}://{user_prefix}{path}")
        else:
            self = super().__new__(cls, f"{scheme}://{path}")
        self.full = full
        self.options = dict(options)
        self.size, self.version, self.cache = state or _UNPINNED
        host = path.partition("/")[0]
        self._origin = _find_origin(store_class, f"{scheme}://{user_prefix}{host}", client_options)
        if state is None:
            self.forget()
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return Url, (self.full, self.options, (self.size, self.version, self.cache))

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Url):
            return self.full == other.full
        return str(self) == other

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> Url:
        return self._with_path(lambda path: f"{path.rstrip('/')}/{name}".rstrip("/"))

    @property
    def is_web(self) -> bool:
        return self.lower().startswith(("http://", "https://"))

    @property
    def is_pattern(self) -> bool:
        path, _, _ = self.partition(VERSION_MARK)
        return glob.has_magic(path) and not self.is_web

    @property
    def parent(self) -> Url:
        return self._with_path(lambda path: path.rstrip("/").rpartition("/")[0])

    def is_dir(self) -> bool:
        if self.is_web:
            return False
        stat = self._stat()
        return stat is not None and stat.is_dir

    def found(self) -> Url | None:
        if self.version is None:
            return self._pin_current_version()
        return self

    def pinned(self) -> Url:
        file = self.found()
        if file is None:
            raise MissingDataError(f"{self} does not exist")
        return file

    def matches(self) -> dict[Location, bool]:
        if self.is_web:  # Web servers list nothing.
            return {}
        before_wildcard = re.split(r"[*?[]", self.full)[0]
        root = before_wildcard[: before_wildcard.rindex("/") + 1]
        pattern = self.full[len(root) :]
        try:
            listing = self._use_store(lambda store: store.glob(root, pattern))
        except MissingDataError:
            return {}
        wants_hidden = self.name.startswith(".")
        matches: dict[Location, bool] = {}
        for path, stat in listing.items():
            is_hidden = path.rpartition("/")[2].startswith(".")
            if wants_hidden or not is_hidden:
                url = Url(root + path, self.options, (stat.size, stat.version, None))
                matches[url] = stat.is_dir
        return matches

    def read_bytes(self) -> bytes:
        return self.call(lambda fs, key: bytes(fs.cat_file(key)))

    def write_bytes(self, data: bytes) -> None:
        self.call(lambda fs, key: fs.pipe_file(key, data))

    def open(self, chunk_bytes: int = CHUNK_BYTES) -> BinaryIO:
        url = self.pinned()
        return open_chunked(url._read, url.size, chunk_bytes)

    def read_into(self, offset: int, into: memoryview) -> None:
        def read_part(start: int) -> None:
            part = into[start : start + _REQUEST_BYTES]
            part[:] = self._read(offset + start, offset + start + len(part))

        starts = range(0, len(into), _REQUEST_BYTES)
        map_maybe_threaded(read_part, starts, at_once=len(starts) > 1)

    def read_samples(self, head_bytes: int, tail_bytes: int) -> FileSamples:
        return FileSamples(head=self._read(0, head_bytes), modified=0, tail=self.version.encode())

    def descriptor(self) -> int:
        return -1

    def cached(self, cache: DiskCache | None, identity: bytes) -> Url:
        cache_and_identity = None
        if cache is not None:
            cache_and_identity = (cache, identity + self.encode(errors="surrogateescape"))
        return Url(self.full, self.options, (self.size, self.version, cache_and_identity))

    def evict(self, start: int, end: int) -> bool:
        if self.cache is None:
            return False
        cache, identity = self.cache
        return cache.evict(identity, self.size, start, end)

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
        """Run `action(file_system, path)`, with retries, and with errors that show no secrets."""
        return self._use_store(lambda store: store.call(self.full, action))

    def _with_path(self, change: Callable[[str], str]) -> Url:
        """Return this URL with `change` applied to its path, and with the same credentials."""
        if not self.is_web:
            return Url(change(self.full), self.options, _UNPINNED)
        path, question_mark, query = self.full.partition("?")
        return Url(change(path) + question_mark + query, self.options, _UNPINNED)

    def _read(self, start: int, end: int) -> bytes:
        if self.cache is None:
            return self._download(start, end)
        cache, identity = self.cache
        return cache.read(identity, self.size, self._download, start, end)

    def _download(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        if start >= end:  # S3 would send the whole object.
            return b""
        pinned = Stat(self.size, self.version)
        try:
            return self._use_store(lambda store: store.read(self.full, pinned, start, end))
        except (MissingDataError, StorageError) as error:
            if isinstance(error, StorageError) and (error.is_transient or error.is_denied):
                raise
            failure = error
        # Stores have many ways to refuse a version that is gone.
        with contextlib.suppress(StorageError):
            self._require_unchanged()
        raise failure

    def _require_unchanged(self) -> None:
        self.forget()
        current = self._pin_current_version()
        if current is None:
            raise self.changed(None)
        if current.size != self.size or current.version != self.version:
            raise self.changed(current.size)

    def _use_store(self, action: Callable[[Store], Result]) -> Result:
        """Return `action(store)`. Raise the client's errors as ours."""
        try:
            return action(self._origin.store)
        except TFBridgeError:
            raise
        except Exception as error:
            failure = self._translate_error(error)
        raise failure  # Out here it has no link to the original, which may quote the URL.

    def _stat(self) -> Stat | None:
        try:
            return self._use_store(lambda store: store.stat(self.full))
        except MissingDataError:
            return None

    def _pin_current_version(self) -> Url | None:
        """Return the file as the store has it now, or None if there is no such file."""
        stat = self._stat()
        if stat is None or stat.is_dir:
            return None
        return Url(self.full, self.options, (stat.size, stat.version, None))

    def _translate_error(self, error: Exception) -> Exception:
        """Return our error for one of the store's client."""
        status = retries.status_of(error)
        store = self._origin.store
        if isinstance(error, ImportError):
            scheme, _, _ = self.partition("://")
            package = store.PACKAGE or f"fsspec[{scheme}]"
            return ArgumentError(f"{scheme}:// needs a package: pip install '{package}'")
        is_transient = retries.is_transient(error)
        is_vague = isinstance(error, FileNotFoundError)  # Some clients raise it for any failure.
        if status == HTTPStatus.NOT_FOUND or (is_vague and error.__cause__ is None):
            return MissingDataError(f"{self} does not exist")
        cause = retries.root_cause(error) if is_vague else error
        advice = store.ADVICE
        if is_transient:
            advice = "It was tried several times. Check the network and the server."
        problem = self._redact(f"{type(cause).__name__}: {cause}")
        one_line = " ".join(problem.split()).rstrip(".")
        failure = StorageError(f"{self}: {one_line}. {advice}")
        failure.is_transient = is_transient
        failure.is_denied = status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        return failure

    def _redact(self, message: str) -> str:
        """Remove credentials from a client's message."""
        message = re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", message)  # The query of any URL.
        message = re.sub(r"(://)[^/\s]*@", r"\1", message)  # Its user and password.
        for secret in sorted(self._possible_secrets(), key=len, reverse=True):
            if len(secret) >= _MIN_SECRET_LENGTH:
                message = message.replace(secret, "***")
        return message

    def _possible_secrets(self) -> set[str]:
        """Return what may be a credential in this URL, its options or the environment."""
        secrets: list[str] = []
        user = URL.fullmatch(self.full)["user"]  # type: ignore[index]
        if user and f"://{user}@" not in self:  # Azure's container is shown, and is no secret.
            secrets += user.split(":")
        if self.is_web:
            _, _, query = self.full.partition("?")
            secrets += re.findall(r"=([^&]+)", query)
        secrets += _strings_in(self.options)
        secrets += [value for name, value in os.environ.items() if re.search("KEY|TOKEN", name)]
        return {*secrets, *map(unquote, secrets)}


def _store_class_for(scheme: str) -> type[Store]:
    store_class = _STORES.get(scheme.lower(), Store)
    if store_class is Gcs and is_grpc_requested():
        return GcsOverGrpc
    return store_class


def _is_http(scheme: str) -> bool:
    """Return whether a scheme is HTTP, or a chain such as "simplecache::https" that ends in it."""
    return scheme.lower().rpartition(":")[2] in ("http", "https")


def _options_for_http(options: Mapping[str, Any], has_query: bool) -> dict[str, Any]:
    # A signed URL must be sent as it is, and a range must count stored bytes.
    headers = {"Accept-Encoding": "identity", **options.get("headers", {})}
    return {"encoded": has_query, **options, "headers": headers}


def _find_origin(store_class: type[Store], name: str, options: dict[str, Any]) -> _Origin:
    """Return the `_Origin` that all URLs with this bucket or host and these options share."""
    key = repr((store_class, name, options))
    return _origins.setdefault(key, _Origin(store_class, name, options))


def _strings_in(options: object) -> list[str]:
    """Return every string in nested options, except for endpoints."""
    if isinstance(options, str):
        return [options]
    if isinstance(options, Mapping):
        options = [value for name, value in options.items() if not name.startswith("endpoint")]
    strings = []
    if isinstance(options, (list, tuple)):
        for value in options:
            strings += _strings_in(value)
    return strings

"""Where stored indexes lie: each in a file of its own or, for many small shards, in bundles."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Optional, TypeVar

from tfbridge.errors import CorruptRecordError, StorageError
from tfbridge.records.format.shard import Shard
from tfbridge.sidecars.bundles import Bundles, bundle_of
from tfbridge.storage import locks
from tfbridge.storage.discovery import INDEX_SUFFIX
from tfbridge.storage.location import Location
from tfbridge.storage.mounts import is_bucket

DAMAGED = ".damaged"  # The kind of index that only datasets which skip damage use.

# From so many shards on, a lock and a file for each index would cost more than the scans.
MANY, _SMALL_SHARD, _SMALL_INDEX = 1000, 32 << 20, 2048

Found = TypeVar("Found")
Opened = Callable[[bytes], Any]
Glanced = Optional[Callable[[Location], Any]]
Put = Callable[[Shard, str, bytes], None]  # Takes a shard, the kind of its index, and the index.


class IndexCache:
    """The indexes with one `tag` in some directories, as bytes.

    They are read from the nearest, and written to the first that allows it. What none takes stays
    in memory, and `write_error` says why.
    """

    def __init__(self, directories: Sequence[Location], tag: str, salvages: bool) -> None:
        self._directories, self._tag = directories, tag
        self._nearest_first = sorted(directories, key=lambda own: own.is_remote)
        self._bundles = {own: Bundles(own, tag) for own in self._nearest_first}
        self._kinds = ("", DAMAGED) if salvages else ("",)
        self._unsaved: dict[str, bytes] = {}
        self.has_many = False
        self.write_error: OSError | None = None

    def expect(self, shards: Sequence[Shard]) -> None:
        """Say which shards a dataset has, which decides whether their indexes are bundled."""
        self.has_many |= len(shards) >= MANY

    def find(
        self,
        shard: Shard,
        opened: Callable[[bytes], Found | None],
        glanced: Callable[[Location], Found | None] | None = None,
    ) -> Found | None:
        """The first result of `opened` on a stored index that is not None.

        `glanced` gives the same from a pinned file, without reading all of it.
        """
        # A few of very many shards may be opened by themselves, and the other way round.
        ways = self._in_bundles, self._in_files
        for way in ways if self.has_many else reversed(ways):
            found: Found | None = way(shard, opened, glanced)
            if found is not None:
                return found
        unsaved = (self._unsaved.get(self._name(shard, kind)) for kind in self._kinds)
        return next(map(opened, filter(None, unsaved)), None) if self._unsaved else None

    def lock_groups(self, shards: Sequence[Shard]) -> list[list[Shard]]:
        """The shards in groups that share a lock: those of one bundle, or one by itself."""
        lots: dict[object, list[Shard]] = {}
        for shard in shards:
            key = bundle_of(shard) if self._is_bundled(shard) else shard
            lots.setdefault(key, []).append(shard)
        return list(lots.values())

    @contextlib.contextmanager
    def locked(self, lot: list[Shard], patience: float) -> Iterator[bool]:
        """Hold a lot's lock if the file system allows, and yield whether somebody else has it."""
        number, is_bundled, is_busy = bundle_of(lot[0]), self._is_bundled(lot[0]), False
        bundle = self._bundles[self._directories[0]].path(number)
        name = bundle.name if is_bundled else self._name(lot[0], "")
        path = pathlib.Path(self._lock_directory / f".{name}.lock")
        with contextlib.ExitStack() as held:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(locks.claim(str(path), locks.open_file, patience))
                held.callback(_remove, path)
            except BlockingIOError:
                is_busy = True
            except PermissionError:  # Another user's lock, or directory.
                pass
            except OSError:  # A file system without locks.
                held.callback(_remove, path)
            for bundles in self._bundles.values() if is_bundled else ():
                bundles.forget(number)  # The last holder may have added to it.
            yield is_busy

    @contextlib.contextmanager
    def filling(self, lot: list[Shard], must_store: bool = False) -> Iterator[Put]:
        """A block in which to put a lot's indexes. `must_store` allows only the first directory."""
        pending: dict[str, bytes] = {}

        def store(indexes: dict[str, bytes], write: Callable[[Location], None]) -> None:
            for directory in self._directories:
                try:
                    return write(directory)
                except OSError as error:
                    if must_store:
                        raise
                    self.write_error = self.write_error or error
            self._unsaved.update(indexes)

        def put(shard: Shard, kind: str, data: bytes) -> None:
            name = self._name(shard, kind)
            if self._is_bundled(shard) and not kind and len(data) <= _SMALL_INDEX:
                pending[name] = data
            else:
                store({name: data}, lambda directory: (directory / name).write_bytes(data))

        try:
            yield put
        finally:
            if pending:
                store(pending, lambda own: self._bundles[own].add(bundle_of(lot[0]), pending))

    @functools.cached_property
    def _lock_directory(self) -> Location:
        """The first that is no bucket, mounted or not. The last is the user's own cache."""
        shared = (own for own in self._directories[:-1] if not (own.is_remote or is_bucket(own)))
        return next(shared, self._directories[-1])

    def _is_bundled(self, shard: Shard) -> bool:
        return self.has_many and shard.size <= _SMALL_SHARD

    def _name(self, shard: Shard, kind: str) -> str:
        stem = os.fsdecode(os.fsencode(shard.path.rpartition("/")[2])[:150])
        return f"{stem}.{shard.fingerprint.hex()}{self._tag}{kind}{INDEX_SUFFIX}"

    def _in_bundles(self, shard: Shard, opened: Opened, _: Glanced) -> Any:
        for bundles in self._bundles.values() if shard.size <= _SMALL_SHARD else ():
            data = bundles.find(bundle_of(shard), self._name(shard, ""))
            if data and (found := opened(data)) is not None:
                return found
        return None

    def _in_files(self, shard: Shard, opened: Opened, glanced: Glanced) -> Any:
        names = [self._name(shard, kind) for kind in self._kinds]
        for path in (own / name for name in names for own in self._nearest_first):
            try:
                found = glanced(path.pinned()) if glanced else self._opened_file(path, opened)
            except StorageError:  # A store that fails is no reason to scan everything.
                raise
            except (OSError, CorruptRecordError):  # It is missing, or is just being replaced.
                continue
            if found is not None:
                return found
        return None

    def _opened_file(self, path: Location, opened: Opened) -> Any:
        found = opened(data := path.read_bytes())
        if found is not None and (nearest := self._nearest_first[0] / path.name) != path:
            with contextlib.suppress(OSError):
                nearest.write_bytes(data)
        return found


def _remove(lock: pathlib.Path) -> None:
    with contextlib.suppress(OSError):
        lock.unlink()

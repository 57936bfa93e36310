"""Finding, locking and writing the stored indexes of shards, as bytes.

An index is in a file of its own or, in a dataset of many small shards, in a *bundle* with others.
Its name has a *tag*, which says what it describes, and a *suffix*, which is `DAMAGED` or empty.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tfbridge.errors import CorruptRecordError, StorageError
from tfbridge.records.format.shard import Shard
from tfbridge.sidecars.bundles import Bundles, bundle_of
from tfbridge.storage import locks
from tfbridge.storage.discovery import INDEX_SUFFIX
from tfbridge.storage.location import Location
from tfbridge.storage.mounts import is_bucket

DAMAGED = ".damaged"  # The suffix of an index that only datasets which skip damage use.

# From so many shards on, a lock and a file for each index would cost more than the scans.
MANY_SHARDS = 1000
_MAX_BUNDLED_SHARD_BYTES = 32 << 20
_MAX_BUNDLED_INDEX_BYTES = 2048
_MAX_STEM_BYTES = 150  # Of the shard's name, in that of its index.

Found = TypeVar("Found")
Put = Callable[[Shard, str, bytes], None]  # Takes a shard, the suffix of its index, and the index.


class IndexCache:
    """The indexes with one `tag` in some directories.

    They are read from local directories before remote ones, and written to the first that allows
    it. What none takes stays in memory, and `write_error` says why. With `salvages`, the indexes of
    damaged shards are found too.
    """

    def __init__(self, directories: Sequence[Location], tag: str, salvages: bool) -> None:
        self._directories = directories
        self._tag = tag
        self._nearest_first = sorted(directories, key=lambda directory: directory.is_remote)
        self._bundles = {directory: Bundles(directory, tag) for directory in self._nearest_first}
        self._suffixes = ("", DAMAGED) if salvages else ("",)
        self._unsaved: dict[str, bytes] = {}
        self.has_many = False
        self.write_error: OSError | None = None

    def expect(self, shards: Sequence[Shard]) -> None:
        """Say which shards a dataset has, which decides whether their indexes are bundled."""
        if len(shards) >= MANY_SHARDS:
            self.has_many = True

    def find(
        self,
        shard: Shard,
        parse: Callable[[bytes], Found | None],
        read_header: Callable[[Location], Found | None] | None = None,
    ) -> Found | None:
        """Return the first result that is not None of `parse` on a stored index of the shard.

        `read_header` gives the same result from a pinned file, without reading all of it.
        """
        # A few of very many shards may be opened by themselves, and the other way round. So both
        # places are searched, the likelier first.
        if self.has_many:
            found = self._find_in_bundles(shard, parse)
            if found is None:
                found = self._find_in_files(shard, parse, read_header)
        else:
            found = self._find_in_files(shard, parse, read_header)
            if found is None:
                found = self._find_in_bundles(shard, parse)
        if found is None and self._unsaved:
            found = self._find_in_memory(shard, parse)
        return found

    def lock_groups(self, shards: Sequence[Shard]) -> list[list[Shard]]:
        """Split the shards into groups that share a lock: those of one bundle, or one by itself."""
        groups: dict[int | Shard, list[Shard]] = {}
        for shard in shards:
            key = bundle_of(shard) if self._is_bundled(shard) else shard
            groups.setdefault(key, []).append(shard)
        return list(groups.values())

    @contextlib.contextmanager
    def locked(self, group: list[Shard], patience: float) -> Iterator[bool]:
        """Hold a group's lock, if the file system allows. Wait up to `patience` seconds for it.

        Yield whether somebody else still has it.
        """
        path = self._lock_path(group[0])
        is_busy = False
        with contextlib.ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locks.acquire(str(path), locks.open_file, patience))
                stack.callback(_remove_lock_file, path)
            except BlockingIOError:
                is_busy = True
            except PermissionError:  # Another user's lock, or directory.
                pass
            except OSError:  # A file system without locks.
                stack.callback(_remove_lock_file, path)
            if self._is_bundled(group[0]):
                for bundles in self._bundles.values():
                    bundles.forget(bundle_of(group[0]))  # The last holder may have added to it.
            yield is_busy

    @contextlib.contextmanager
    def storing(self, group: list[Shard], must_store: bool = False) -> Iterator[Put]:
        """Yield a function that stores an index of a group's shard. A bundle is written on exit.

        With `must_store`, only the first directory will do, and a failure there is raised.
        """
        pending: dict[str, bytes] = {}

        def put(shard: Shard, suffix: str, data: bytes) -> None:
            name = self._index_name(shard, suffix)

            def write_file(directory: Location) -> None:
                (directory / name).write_bytes(data)

            if self._is_bundled(shard) and not suffix and len(data) <= _MAX_BUNDLED_INDEX_BYTES:
                pending[name] = data
            else:
                self._store({name: data}, write_file, must_store)

        def write_bundle(directory: Location) -> None:
            self._bundles[directory].add(bundle_of(group[0]), pending)

        try:
            yield put
        finally:
            if pending:
                self._store(pending, write_bundle, must_store)

    def _store(
        self, indexes: dict[str, bytes], write: Callable[[Location], None], must_store: bool
    ) -> None:
        """Call `write` with each directory until it succeeds. Else keep the indexes in memory."""
        for directory in self._directories:
            try:
                write(directory)
                return
            except OSError as error:
                if must_store:
                    raise
                if self.write_error is None:
                    self.write_error = error
        self._unsaved.update(indexes)

    def _lock_path(self, shard: Shard) -> pathlib.Path:
        if self._is_bundled(shard):
            name = self._bundles[self._directories[0]].path(bundle_of(shard)).name
        else:
            name = self._index_name(shard, "")
        return pathlib.Path(self._lock_directory / f".{name}.lock")

    @functools.cached_property
    def _lock_directory(self) -> Location:
        """The first directory that is no bucket, mounted or not. The last is the user's cache."""
        for directory in self._directories[:-1]:
            if not (directory.is_remote or is_bucket(directory)):
                return directory
        return self._directories[-1]

    def _is_bundled(self, shard: Shard) -> bool:
        return self.has_many and shard.size <= _MAX_BUNDLED_SHARD_BYTES

    def _index_name(self, shard: Shard, suffix: str) -> str:
        shard_name = shard.path.rpartition("/")[2]
        stem = os.fsdecode(os.fsencode(shard_name)[:_MAX_STEM_BYTES])
        return f"{stem}.{shard.fingerprint.hex()}{self._tag}{suffix}{INDEX_SUFFIX}"

    def _find_in_bundles(
        self, shard: Shard, parse: Callable[[bytes], Found | None]
    ) -> Found | None:
        if shard.size > _MAX_BUNDLED_SHARD_BYTES:
            return None
        for bundles in self._bundles.values():
            data = bundles.find(bundle_of(shard), self._index_name(shard, ""))
            if not data:
                continue
            found = parse(data)
            if found is not None:
                return found
        return None

    def _find_in_files(
        self,
        shard: Shard,
        parse: Callable[[bytes], Found | None],
        read_header: Callable[[Location], Found | None] | None,
    ) -> Found | None:
        for path in self._index_paths(shard):
            try:
                if read_header is None:
                    found = self._parse_file(path, parse)
                else:
                    found = read_header(path.pinned())
            except StorageError:  # A store that fails is no reason to scan everything.
                raise
            except (OSError, CorruptRecordError):  # It is missing, or is just being replaced.
                continue
            if found is not None:
                return found
        return None

    def _find_in_memory(self, shard: Shard, parse: Callable[[bytes], Found | None]) -> Found | None:
        for suffix in self._suffixes:
            if data := self._unsaved.get(self._index_name(shard, suffix)):
                return parse(data)
        return None

    def _index_paths(self, shard: Shard) -> Iterator[Location]:
        for suffix in self._suffixes:
            name = self._index_name(shard, suffix)
            for directory in self._nearest_first:
                yield directory / name

    def _parse_file(self, path: Location, parse: Callable[[bytes], Found | None]) -> Found | None:
        """Parse an index file. If it is valid, copy it to the nearest directory for next time."""
        data = path.read_bytes()
        found = parse(data)
        if found is None:
            return None
        nearest = self._nearest_first[0] / path.name
        if nearest != path:
            with contextlib.suppress(OSError):
                nearest.write_bytes(data)
        return found


def _remove_lock_file(path: pathlib.Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()

"""Keeping indexes, where ranks that start together divide the work of building them."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import filelock
import numpy as np
import platformdirs
from tqdm import tqdm

from tfbridge.arrays import Ints
from tfbridge.errors import CorruptRecordError, StorageError
from tfbridge.records.format import index
from tfbridge.records.format.index_bundles import Bundles, bundle_of
from tfbridge.records.format.shard import Shard
from tfbridge.storage.discovery import INDEX_SUFFIX, Path, locate
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import Location, each

# Scanning waits on storage far more than it computes.
_SCAN_THREADS, _TINY_FILE = 8, 1 << 16
# A lock only saves work, as files appear atomically. So a stuck holder is not waited for forever.
_PATIENCE_SECONDS = 120.0
_LARGE_REMOTE_SCAN = 4 << 30
_KEPT_OFFSETS = 1 << 17
# From so many files on, a lock and a file for each index would cost more than the scans.
_MANY, _SMALL_FILE, _SMALL_INDEX = 1000, 32 << 20, 2048


class Extent(NamedTuple):
    """The size of a shard, with its offsets if those were at hand and are few."""

    num_records: int
    num_bytes: int  # Uncompressed.
    offsets: Ints | None = None


def user_cache() -> Location:
    """The directory in which indexes and downloads are kept by default."""
    cache = os.environ.get("TFBRIDGE_CACHE") or platformdirs.user_cache_dir("tfbridge")
    return LocalPath(os.path.expanduser(cache))


class IndexStore:
    """The indexes in `index_dir` and in the user's cache, which are built when they are missing.

    With `salvages`, a damaged file gets an index too, under a name that only such stores use.
    Here an index is a shard's offsets. A subclass for another kind replaces `_TAG`, and the
    methods from `offsets` to `_needs_whole`.
    """

    _TAG = ""

    def __init__(
        self,
        index_dir: Path | None,
        salvages: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.directories = [user_cache() / "indexes"]
        if index_dir is not None:
            self.directories.insert(0, locate(index_dir, storage_options))
        self._nearest_first = sorted(self.directories, key=lambda own: own.is_remote)
        self._kinds = ("", ".damaged") if salvages else ("",)
        self._max_kept, self._is_many = 0, False
        self._write_error: OSError | None = None
        self._unsaved: dict[Shard, Any] = {}

    def extents(self, shards: Sequence[Shard]) -> list[Extent]:
        """The extent of each shard. Indexes that are missing are built and stored."""
        distinct = list(dict.fromkeys(shards))
        is_remote = self.directories[0].is_remote
        self._max_kept = _KEPT_OFFSETS // max(len(distinct), 1)
        self._is_many |= len(distinct) >= _MANY
        found = dict(zip(distinct, each(self._stored_extent, distinct, is_remote)))
        _warn_of_scanning([shard for shard, extent in found.items() if extent is None])
        # Ranks first take what nobody else is building, and only then wait for each other.
        for patience in (0.0, _PATIENCE_SECONDS):
            lots = self._lots([shard for shard, extent in found.items() if extent is None])
            if is_remote:  # Hosts have no lock in common, so each takes an order of its own.
                random.SystemRandom().shuffle(lots)
            found.update(_with_progress(functools.partial(self._built, patience=patience), lots))
        if self._write_error:
            warnings.warn(
                f"cannot store indexes in {self.directories[0]} ({self._write_error}), so the "
                "files may be scanned again next time. Point index_dir or TFBRIDGE_CACHE at a "
                "writable directory.",
                stacklevel=2,
            )
        return [found[shard] for shard in shards]  # type: ignore[misc]

    def whole(self, shard: Shard) -> Any:
        """A shard's index, which is built if it is missing or damaged."""
        if self._is_evident(shard):
            return np.array([0, shard.size])
        found = self._load(shard)
        return (
            self._build([shard], _PATIENCE_SECONDS, lambda _, whole: whole)[shard]
            if found is None
            else found
        )

    def save(self, shards: Sequence[Shard], whole_of: Callable[[Shard], Any]) -> None:
        """Store the index that `whole_of` gives for each where datasets look first, or raise."""
        self._is_many |= len(shards) >= _MANY
        for lot in self._lots(shards):
            bundled: dict[str, bytes] = {}
            for shard in lot:
                whole = whole_of(shard)
                if not self._is_evident(shard):
                    self._store(self.directories[0], shard, "", whole, bundled)
            if bundled:
                with _locked(self._lock(lot[0]), _PATIENCE_SECONDS):
                    self._bundles[self.directories[0]].add(bundle_of(lot[0]), bundled)

    def offsets(self, shard: Shard) -> Ints:
        return self.whole(shard)  # type: ignore[no-any-return]

    def _scan(self, shard: Shard, is_damaged: bool) -> Any:
        return index.scan_damaged(shard) if is_damaged else index.scan(shard)

    def _serialize(self, shard: Shard, whole: Any) -> bytes:
        return index.serialize(shard, whole)

    def _deserialize(self, shard: Shard, data: bytes) -> Any:
        return index.deserialize(shard, data)

    def _extent(self, shard: Shard, whole: Any) -> Extent:
        return Extent(
            len(whole) - 1, int(whole[-1]), whole if len(whole) <= self._max_kept else None
        )

    def _glance(self, shard: Shard, path: Location) -> Extent | None:
        """The extent, from as little as will do of a pinned index, or None if that is unusable."""
        with path.open(index.PREAMBLE_BYTES, is_checked=False) as file:
            count = index.count_in(shard, file.read(index.PREAMBLE_BYTES), path.size)
        return None if count is None else Extent(count, shard.size)

    def _needs_whole(self, shard: Shard) -> bool:
        """Whether a glance would not give the extent."""
        return shard.compression is not None

    def _name(self, shard: Shard, kind: str) -> str:
        stem = os.fsdecode(os.fsencode(shard.path.rpartition("/")[2])[:150])
        return f"{stem}.{shard.fingerprint.hex()}{self._TAG}{kind}{INDEX_SUFFIX}"

    def _places(self, shard: Shard) -> list[Location]:
        names = [self._name(shard, kind) for kind in self._kinds]
        return [own / name for name in names for own in self._nearest_first]

    @functools.cached_property
    def _bundles(self) -> dict[Location, Bundles]:
        return {own: Bundles(own, self._TAG) for own in self._nearest_first}

    def _is_evident(self, shard: Shard) -> bool:
        """Whether the index is known from opening the shard, and so is not stored."""
        return shard.is_one_record and self._is_many and not self._TAG

    def _goes_in_bundle(self, shard: Shard) -> bool:
        return self._is_many and shard.size <= _SMALL_FILE

    def _lots(self, shards: Sequence[Shard]) -> list[list[Shard]]:
        """The shards in groups that are built under one lock: those of a bundle, or one."""
        lots: dict[object, list[Shard]] = {}
        for shard in shards:
            lots.setdefault(bundle_of(shard) if self._goes_in_bundle(shard) else shard, []).append(
                shard
            )
        return list(lots.values())

    def _lock(self, shard: Shard) -> str:
        bundle = self._bundles[self._nearest_first[0]].path(bundle_of(shard))
        name = bundle.name if self._goes_in_bundle(shard) else self._name(shard, "")
        return bundle.parent / f".{name}.lock"

    def _stored_extent(self, shard: Shard) -> Extent | None:
        if self._is_evident(shard):
            return Extent(1, shard.size)
        return self._stored(shard, self._extent_in_file, functools.partial(self._extent, shard))  # type: ignore[no-any-return]

    def _load(self, shard: Shard) -> Any:
        found = self._stored(shard, self._from_file, lambda whole: whole)
        return self._unsaved.get(shard) if found is None else found

    def _stored(
        self, shard: Shard, from_file: Callable[[Shard], Any], kept: Callable[[Any], Any]
    ) -> Any:
        """What `from_file` gives, or what is `kept` of a bundled index. The likelier goes first."""
        if not self._is_many and (found := from_file(shard)) is not None:
            return found
        if (whole := self._from_bundle(shard)) is not None:
            return kept(whole)
        return from_file(shard) if self._is_many else None

    def _extent_in_file(self, shard: Shard) -> Extent | None:
        if self._needs_whole(shard):
            return None if (whole := self._from_file(shard)) is None else self._extent(shard, whole)
        for path in self._places(shard):
            with _unless_unreadable():
                if (extent := self._glance(shard, path.pinned())) is not None:
                    return extent
        return None

    def _from_file(self, shard: Shard) -> Any:
        for path in self._places(shard):
            with _unless_unreadable():
                if (whole := self._deserialize(shard, data := path.read_bytes())) is not None:
                    if (nearest := self._nearest_first[0] / path.name) != path:
                        with contextlib.suppress(OSError):
                            nearest.write_bytes(data)
                    return whole
        return None

    def _from_bundle(self, shard: Shard) -> Any:
        for bundles in self._bundles.values() if shard.size <= _SMALL_FILE else ():
            data = bundles.find(bundle_of(shard), self._name(shard, ""))
            if data and (whole := self._deserialize(shard, data)) is not None:
                return whole
        return None

    def _built(self, lot: list[Shard], patience: float) -> dict[Shard, Any]:
        return self._build(lot, patience, self._extent)

    def _build(
        self, lot: list[Shard], patience: float, kept: Callable[[Shard, Any], Any]
    ) -> dict[Shard, Any]:
        """What is `kept` of each index, or nothing if another has the lock and patience is 0."""
        results: dict[Shard, Any] = {}
        bundled: dict[str, bytes] = {}
        with _locked(self._lock(lot[0]), patience) as is_busy:
            if is_busy and not patience:
                return results
            for bundles in self._bundles.values() if self._goes_in_bundle(lot[0]) else ():
                bundles.reread(bundle_of(lot[0]))
            for shard in lot:
                if (whole := self._load(shard)) is None:
                    whole, kind = self._scanned(shard)
                    store = functools.partial(
                        self._store, shard=shard, kind=kind, whole=whole, bundled=bundled
                    )
                    if not self._somewhere(store):
                        self._unsaved[shard] = whole
                results[shard] = kept(shard, whole)
            if bundled and not self._somewhere(
                lambda own: self._bundles[own].add(bundle_of(lot[0]), bundled)
            ):
                for shard in lot:
                    if data := bundled.get(self._name(shard, "")):
                        self._unsaved[shard] = self._deserialize(shard, data)
        return results

    def _scanned(self, shard: Shard) -> tuple[Any, str]:
        """A new index, and its kind."""
        try:
            return self._scan(shard, False), ""
        except CorruptRecordError:
            shard.path.evict(0, shard.size)
            if len(self._kinds) == 1:
                raise
        return self._scan(shard, True), self._kinds[1]

    def _store(
        self, directory: Location, shard: Shard, kind: str, whole: Any, bundled: dict[str, bytes]
    ) -> None:
        """Write an index to its own file, or add it to those that are to be `bundled`."""
        name, data = self._name(shard, kind), self._serialize(shard, whole)
        if self._goes_in_bundle(shard) and not kind and len(data) <= _SMALL_INDEX:
            bundled[name] = data
        else:
            (directory / name).write_bytes(data)

    def _somewhere(self, write: Callable[[Location], None]) -> bool:
        """Write to the first directory that allows it, and say whether one did."""
        for directory in self.directories:
            try:
                write(directory)
                return True
            except OSError as error:
                self._write_error = self._write_error or error
        return False


def _with_progress(
    work: Callable[[list[Shard]], dict[Shard, Any]], lots: list[list[Shard]]
) -> dict[Shard, Any]:
    results: dict[Shard, Any] = {}
    if shards := [shard for lot in lots for shard in lot]:
        # Opening has brought tiny files into the page cache, and threads would only trade the GIL.
        is_cached = all(own.size <= _TINY_FILE and not own.path.is_remote for own in shards)
        bar = tqdm(None, "Indexing", len(shards), leave=False, disable=None, delay=2)
        with bar, ThreadPoolExecutor(1 if is_cached else _SCAN_THREADS, "tfbridge-index") as pool:
            for some in pool.map(work, lots):
                results.update(some)
                bar.update(len(some))
    return results


def _warn_of_scanning(shards: list[Shard]) -> None:
    if (size := sum(shard.size for shard in shards if shard.path.is_remote)) > _LARGE_REMOTE_SCAN:
        warnings.warn(
            f"indexing {size / 2**30:.0f} GiB of remote shards, which downloads them once. So that "
            "no other host has to, keep the indexes in a shared directory or bucket: index_dir=.",
            stacklevel=3,
        )


@contextlib.contextmanager
def _unless_unreadable() -> Iterator[None]:
    """A block that a missing index ends. A store that fails is no reason to scan everything."""
    try:
        yield
    except StorageError:
        raise
    except OSError:
        pass


@contextlib.contextmanager
def _locked(name: str, patience: float) -> Iterator[bool]:
    """Hold the lock if the file system allows, and yield whether somebody else has it."""
    with contextlib.ExitStack() as held:
        path, is_busy = pathlib.Path(name), False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(path, timeout=patience))
            held.callback(path.unlink, missing_ok=True)
        except filelock.Timeout:
            is_busy = True
        except (OSError, NotImplementedError):
            pass
        yield is_busy

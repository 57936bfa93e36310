"""Finding indexes, where ranks that start together divide the work of building them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import platformdirs
from tqdm import tqdm

from tfbridge.arrays import Ints
from tfbridge.errors import CorruptRecordError
from tfbridge.records.format import index
from tfbridge.records.format.indexes.shelf import DAMAGED, Shelf
from tfbridge.records.format.shard import Shard
from tfbridge.storage.discovery import Path, locate
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import Location, each

# Scanning waits on storage far more than it computes.
_SCAN_THREADS, _TINY_FILE = 8, 1 << 16
# A lock only saves work, as files appear atomically. So a stuck holder is not waited for forever.
_PATIENCE_SECONDS = 120.0
_LARGE_REMOTE_SCAN = 4 << 30
_KEPT_OFFSETS = 1 << 17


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
        self._shelf, self._salvages = Shelf(self.directories, self._TAG, salvages), salvages
        self._max_kept = 0

    def extents(self, shards: Sequence[Shard]) -> list[Extent]:
        """The extent of each shard. Indexes that are missing are built and stored."""
        distinct = list(dict.fromkeys(shards))
        is_remote = self.directories[0].is_remote
        self._max_kept = _KEPT_OFFSETS // max(len(distinct), 1)
        self._shelf.expect(distinct)
        found = dict(zip(distinct, each(self._stored_extent, distinct, is_remote)))
        _warn_of_scanning([shard for shard, extent in found.items() if extent is None])
        # Ranks first take what nobody else is building, and only then wait for each other.
        for patience in (0.0, _PATIENCE_SECONDS):
            lots = self._shelf.lots([shard for shard, extent in found.items() if extent is None])
            if is_remote:  # Hosts have no lock in common, so each takes an order of its own.
                random.SystemRandom().shuffle(lots)
            build = functools.partial(self._build, patience=patience, kept=self._extent)
            found.update(_with_progress(build, lots))
        if error := self._shelf.write_error:
            warnings.warn(
                f"cannot store indexes in {self.directories[0]} ({error}), so the "
                "files may be scanned again next time. Point index_dir or TFBRIDGE_CACHE at a "
                "writable directory.",
                stacklevel=2,
            )
        return [found[shard] for shard in shards]

    def whole(self, shard: Shard) -> Any:
        """A shard's index, which is built if it is missing or damaged."""
        if self._is_evident(shard):
            return np.array([0, shard.size])
        if (found := self._load(shard)) is not None:
            return found
        return self._build([shard], _PATIENCE_SECONDS, lambda _, whole: whole)[shard]

    def save(self, shards: Sequence[Shard], whole_of: Callable[[Shard], Any]) -> None:
        """Store the index that `whole_of` gives for each where datasets look first, or raise."""
        self._shelf.expect(shards)
        for lot in self._shelf.lots(shards):
            with self._shelf.filling(lot, must_store=True) as put:
                for shard in lot:
                    whole = whole_of(shard)
                    if not self._is_evident(shard):
                        put(shard, "", self._serialize(shard, whole))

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
        with path.open(index.PREAMBLE_BYTES) as file:
            count = index.count_in(shard, file.read(index.PREAMBLE_BYTES), path.size)
        return None if count is None else Extent(count, shard.size)

    def _needs_whole(self, shard: Shard) -> bool:
        """Whether a glance would not give the extent."""
        return shard.compression is not None

    def _is_evident(self, shard: Shard) -> bool:
        """Whether the index is known from opening the shard, and so is not stored."""
        return shard.is_one_record and self._shelf.has_many and not self._TAG

    def _stored_extent(self, shard: Shard) -> Any:
        if self._is_evident(shard):
            return Extent(1, shard.size)
        return find_sidecar(shard, self._extent_under)

    def _extent_under(self, shard: Shard) -> Any:
        def opened(data: bytes) -> Extent | None:
            whole = self._deserialize(shard, data)
            return None if whole is None else self._extent(shard, whole)

        glanced = None if self._needs_whole(shard) else functools.partial(self._glance, shard)
        return self._shelf.find(shard, opened, glanced)

    def _load(self, shard: Shard) -> Any:
        return find_sidecar(shard, self._whole_under)

    def _whole_under(self, shard: Shard) -> Any:
        return self._shelf.find(shard, functools.partial(self._deserialize, shard))

    def _build(
        self, lot: list[Shard], patience: float, kept: Callable[[Shard, Any], Any]
    ) -> dict[Shard, Any]:
        """What is `kept` of each index, or nothing if another has the lock and patience is 0."""
        results: dict[Shard, Any] = {}
        with self._shelf.locked(lot, patience) as is_busy, self._shelf.filling(lot) as put:
            for shard in () if is_busy and not patience else lot:
                if (whole := self._load(shard)) is None:
                    whole, kind = self._scanned(shard)
                    put(shard, kind, self._serialize(shard, whole))
                results[shard] = kept(shard, whole)
        return results

    def _scanned(self, shard: Shard) -> tuple[Any, str]:
        """A new index, and its kind."""
        try:
            return self._scan(shard, False), ""
        except CorruptRecordError:
            shard.path.evict(0, shard.size)
            if not self._salvages:
                raise
        return self._scan(shard, True), DAMAGED


def find_sidecar(shard: Shard, find: Callable[[Shard], Any]) -> Any:
    """Return what `find` gives for a shard, or else for it under its fingerprint of version 0.1.

    That fingerprint is blind to the middle of a file. So the first time that it finds a sidecar,
    the file's samples are noted in the user's cache, and it is trusted only while they match.
    """
    found = find(shard)
    if found is not None or shard.ends_fingerprint in (b"", shard.fingerprint):
        return found
    found = find(shard.known_by_ends())
    if found is None:
        return None
    name = hashlib.sha256(os.fsencode(shard.path.name) + shard.ends_fingerprint).hexdigest()[:32]
    note = user_cache() / "samples" / "v1" / name
    with contextlib.suppress(OSError):
        return found if note.read_bytes() == shard.samples else None
    with contextlib.suppress(OSError):
        note.write_bytes(shard.samples)
    return found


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

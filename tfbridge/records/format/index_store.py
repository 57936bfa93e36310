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
import platformdirs
from tqdm import tqdm

from tfbridge.arrays import Ints
from tfbridge.errors import CorruptRecordError, StorageError
from tfbridge.records.format import index
from tfbridge.records.format.shard import Shard
from tfbridge.storage.discovery import INDEX_SUFFIX, Path, locate
from tfbridge.storage.local import LocalPath
from tfbridge.storage.location import CONNECTIONS, Location

# Scanning waits on storage far more than it computes.
_SCAN_THREADS = 8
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
        self._nearest_first = sorted(self.directories, key=lambda own: own.is_remote)
        self._kinds = ("", ".damaged") if salvages else ("",)
        self._max_kept = 0
        self._write_error: OSError | None = None
        self._unsaved: dict[Shard, Any] = {}

    def extents(self, shards: Sequence[Shard]) -> list[Extent]:
        """The extent of each shard. Indexes that are missing are built and stored."""
        distinct = list(dict.fromkeys(shards))
        is_remote = self.directories[0].is_remote
        self._max_kept = _KEPT_OFFSETS // max(len(distinct), 1)
        found = _each(self._stored_extent, distinct, CONNECTIONS if is_remote else 0)
        _warn_of_scanning([shard for shard in distinct if found[shard] is None])
        # Ranks first take what nobody else is building, and only then wait for each other.
        for patience in (0.0, _PATIENCE_SECONDS):
            missing = [shard for shard, extent in found.items() if extent is None]
            if is_remote:  # Hosts have no lock in common, so each takes an order of its own.
                random.SystemRandom().shuffle(missing)
            extent = functools.partial(self._built_extent, patience=patience)
            found.update(_each(extent, missing, _SCAN_THREADS))
        if self._write_error:
            warnings.warn(
                f"cannot store indexes in {self.directories[0]} ({self._write_error}), so the "
                "files may be scanned again next time. Point index_dir or TFBRIDGE_CACHE at a "
                "writable directory.",
                stacklevel=2,
            )
        return [found[shard] for shard in shards]

    def whole(self, shard: Shard) -> Any:
        """A shard's index, which is built if it is missing or damaged."""
        found = self._load(shard)
        return self._build(shard, _PATIENCE_SECONDS) if found is None else found

    def save(self, shard: Shard, whole: Any) -> None:
        """Store an index where datasets look first, or raise."""
        (self.directories[0] / self._name(shard, "")).write_bytes(self._serialize(shard, whole))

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
        stem = os.fsdecode(os.fsencode(os.path.basename(shard.path))[:150])
        return f"{stem}.{shard.fingerprint.hex()}{self._TAG}{kind}{INDEX_SUFFIX}"

    def _places(self, shard: Shard) -> list[Location]:
        names = [self._name(shard, kind) for kind in self._kinds]
        return [own / name for name in names for own in self._nearest_first]

    def _stored_extent(self, shard: Shard) -> Extent | None:
        if self._needs_whole(shard):
            return None if (whole := self._load(shard)) is None else self._extent(shard, whole)
        for path in self._places(shard):
            with _unless_unreadable():
                if (extent := self._glance(shard, path.pinned())) is not None:
                    return extent
        return None

    def _load(self, shard: Shard) -> Any:
        for path in self._places(shard):
            with _unless_unreadable():
                if (whole := self._deserialize(shard, data := path.read_bytes())) is not None:
                    if (nearest := self._nearest_first[0] / path.name) != path:
                        with contextlib.suppress(OSError):
                            nearest.write_bytes(data)
                    return whole
        return self._unsaved.get(shard)

    def _built_extent(self, shard: Shard, patience: float) -> Extent | None:
        whole = self._build(shard, patience)
        return None if whole is None else self._extent(shard, whole)

    def _build(self, shard: Shard, patience: float) -> Any:
        lock = self._nearest_first[0] / f".{self._name(shard, '')}.lock"
        with _locked(lock, patience) as is_busy:
            if is_busy and not patience:
                return None
            if (whole := self._load(shard)) is not None:
                return whole
            try:
                whole, kind = self._scan(shard, False), ""
            except CorruptRecordError:
                if len(self._kinds) == 1:
                    raise
                whole, kind = self._scan(shard, True), self._kinds[1]
            for directory in self.directories:
                try:
                    (directory / self._name(shard, kind)).write_bytes(self._serialize(shard, whole))
                    return whole
                except OSError as error:
                    self._write_error = self._write_error or error
            return self._unsaved.setdefault(shard, whole)


def _each(work: Callable[[Shard], Any], shards: list[Shard], threads: int) -> dict[Shard, Any]:
    if not (threads and shards):
        return {shard: work(shard) for shard in shards}
    with ThreadPoolExecutor(threads, "tfbridge-index") as pool:
        results = pool.map(work, shards)
        bar = tqdm(results, "Indexing", len(shards), leave=False, disable=None, delay=2)
        return dict(zip(shards, list(bar)))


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

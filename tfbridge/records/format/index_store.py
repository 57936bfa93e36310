"""Keeping indexes, where ranks that start together divide the work of building them."""

from __future__ import annotations

import contextlib
import os
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import platformdirs
from tqdm import tqdm

from tfbridge.arrays import Ints
from tfbridge.errors import CorruptRecordError, MissingDataError
from tfbridge.records.format import index
from tfbridge.records.format.shard import Shard
from tfbridge.records.format.writer import temporary_name
from tfbridge.storage.discovery import INDEX_SUFFIX
from tfbridge.storage.remote import CONNECTIONS, Url, as_url

# Scanning waits on storage far more than it computes.
_SCAN_THREADS = 8
# A lock only saves work, as files appear atomically. So a stuck holder is not waited for forever.
_PATIENCE_SECONDS = 120.0
_LARGE_REMOTE_SCAN = 4 << 30


class Extent(NamedTuple):
    num_records: int
    num_bytes: int  # Uncompressed.

    @classmethod
    def of(cls, offsets: Ints) -> Extent:
        return cls(len(offsets) - 1, int(offsets[-1]))


def user_cache() -> Path:
    cache = os.environ.get("TFBRIDGE_CACHE") or platformdirs.user_cache_dir("tfbridge")
    return Path(os.path.expanduser(cache))


class IndexStore:
    """With `salvages`, a damaged file gets an index too, under a name that only such stores use."""

    def __init__(
        self,
        index_dir: str | os.PathLike[str] | None,
        salvages: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.directories: list[Any] = [user_cache() / "indexes"]
        if index_dir is not None:
            url = as_url(index_dir, storage_options)
            self.directories.insert(0, url or Path(os.path.expanduser(index_dir)))
        self._kinds = ("", ".damaged") if salvages else ("",)
        self._write_error: OSError | None = None
        self._unsaved: dict[Shard, Ints] = {}

    def extents(self, shards: Sequence[Shard]) -> list[Extent]:
        """Build and store the indexes that are missing. None stays in memory."""
        distinct = list(dict.fromkeys(shards))
        is_remote = isinstance(self.directories[0], Url)
        found = _each(self._stored_extent, distinct, CONNECTIONS if is_remote else 0)
        _warn_of_scanning([shard for shard in distinct if found[shard] is None])
        # Ranks first take what nobody else is building, and only then wait for each other.
        for patience in (0.0, _PATIENCE_SECONDS):
            missing = [shard for shard, extent in found.items() if extent is None]
            if is_remote:  # Hosts have no lock in common, so each takes an order of its own.
                random.SystemRandom().shuffle(missing)
            found.update(_each(lambda s, p=patience: self._extent(s, p), missing, _SCAN_THREADS))  # type: ignore[misc]
        if self._write_error:
            warnings.warn(
                f"cannot store indexes in {self.directories[0]} ({self._write_error}), so the "
                "files may be scanned again next time. Point index_dir or TFBRIDGE_CACHE at a "
                "writable directory.",
                stacklevel=2,
            )
        return [found[shard] for shard in shards]

    def offsets(self, shard: Shard) -> Ints:
        offsets = self._load(shard)
        return self._build(shard, _PATIENCE_SECONDS) if offsets is None else offsets  # type: ignore[return-value]

    def save(self, shard: Shard, offsets: Ints) -> None:
        """Store an index where datasets look first, or raise."""
        _write(self.directories[0] / _name(shard, ""), index.serialize(shard, offsets))

    def _places(self, shard: Shard) -> list[Any]:
        """A remote directory is asked last."""
        ordered = sorted(self.directories, key=lambda directory: isinstance(directory, Url))
        return [directory / _name(shard, kind) for kind in self._kinds for directory in ordered]

    def _stored_extent(self, shard: Shard) -> Extent | None:
        if shard.compression:
            offsets = self._load(shard)
            return None if offsets is None else Extent.of(offsets)
        for path in self._places(shard):
            if (count := index.count_in(shard, *_preamble(path))) is not None:
                return Extent(count, shard.size)
        return None

    def _load(self, shard: Shard) -> Ints | None:
        for path in self._places(shard):
            try:
                data = path.read_bytes()
            except OSError as error:
                if isinstance(path, Url) and not isinstance(error, MissingDataError):
                    raise
                continue
            if (offsets := index.deserialize(shard, data)) is not None:
                if path.parent != self._local:
                    with contextlib.suppress(OSError):
                        _write(self._local / path.name, data)
                return offsets
        return self._unsaved.get(shard)

    @property
    def _local(self) -> Path:
        return next(directory for directory in self.directories if isinstance(directory, Path))

    def _extent(self, shard: Shard, patience: float) -> Extent | None:
        offsets = self._build(shard, patience)
        return None if offsets is None else Extent.of(offsets)

    def _build(self, shard: Shard, patience: float) -> Ints | None:
        with _locked(self._local / f".{_name(shard, '')}.lock", patience) as is_busy:
            if is_busy and not patience:
                return None
            if (offsets := self._load(shard)) is not None:
                return offsets
            try:
                offsets, kind = index.scan(shard), ""
            except CorruptRecordError:
                if len(self._kinds) == 1:
                    raise
                offsets, kind = index.scan_damaged(shard), self._kinds[1]
            for directory in self.directories:
                try:
                    _write(directory / _name(shard, kind), index.serialize(shard, offsets))
                    return offsets
                except OSError as error:
                    self._write_error = self._write_error or error
            return self._unsaved.setdefault(shard, offsets)


def _each(work: Callable[[Shard], Any], shards: list[Shard], threads: int) -> dict[Shard, Any]:
    if not (threads and shards):
        return {shard: work(shard) for shard in shards}
    with ThreadPoolExecutor(threads, "tfbridge-index") as pool:
        results = pool.map(work, shards)
        bar = tqdm(results, "Indexing", len(shards), leave=False, disable=None, delay=2)
        return dict(zip(shards, list(bar)))


def _warn_of_scanning(shards: list[Shard]) -> None:
    if (size := sum(shard.size for shard in shards if shard.is_remote)) > _LARGE_REMOTE_SCAN:
        warnings.warn(
            f"indexing {size / 2**30:.0f} GiB of remote shards, which downloads them once. So that "
            "no other host has to, keep the indexes in a shared directory or bucket: index_dir=.",
            stacklevel=3,
        )


def _name(shard: Shard, kind: str) -> str:
    stem = os.fsdecode(os.fsencode(os.path.basename(shard.path))[:150])
    return f"{stem}.{shard.fingerprint.hex()}{kind}{INDEX_SUFFIX}"


def _preamble(path: Any) -> tuple[bytes, int]:
    """And the file's size."""
    if isinstance(path, Url):
        url = path.found()
        return (url.read(0, index.PREAMBLE_BYTES, False), url.size or 0) if url else (b"", 0)
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(index.PREAMBLE_BYTES), os.fstat(file.fileno()).st_size
    except OSError:
        return b"", 0


def _write(final: Any, data: bytes) -> None:
    if isinstance(final, Url):
        return final.write_bytes(data)
    final.parent.mkdir(parents=True, exist_ok=True)
    temporary = Path(temporary_name(str(final)))
    try:
        temporary.write_bytes(data)
        temporary.replace(final)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(path: Path, patience: float) -> Iterator[bool]:
    """Hold the lock if the file system allows, and yield whether somebody else has it."""
    with contextlib.ExitStack() as held:
        is_busy = False
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(filelock.FileLock(path, timeout=patience))
            held.callback(path.unlink, missing_ok=True)
        except filelock.Timeout:
            is_busy = True
        except (OSError, NotImplementedError):
            pass
        yield is_busy

"""Keeping indexes on disk, where ranks that start together divide the work of building them."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import platformdirs
from numpy.typing import NDArray
from tqdm import tqdm

from tfbridge.records import index
from tfbridge.records.discovery import INDEX_SUFFIX
from tfbridge.records.index import Shard
from tfbridge.records.writer import temporary_name

# Scanning waits on storage far more than it computes.
_SCAN_THREADS = 8
# A lock only saves work, as files appear atomically. So a stuck holder is not waited for forever.
_PATIENCE_SECONDS = 120.0


def load_offsets(
    shards: list[Shard], index_dir: str | os.PathLike[str] | None
) -> list[NDArray[np.int64]]:
    """Return each shard's record offsets, building and storing those that are not stored yet."""
    store = _Store(index_dir)
    found = {shard: store.load(shard) for shard in shards}
    # Ranks first take what nobody else is building, and only then wait for each other.
    for patience in (0.0, _PATIENCE_SECONDS):
        missing = [shard for shard, offsets in found.items() if offsets is None]
        if missing:
            found.update(zip(missing, store.build_all(missing, patience)))
    if store.write_error:
        warnings.warn(
            f"cannot store indexes in {store.directories[0]} ({store.write_error}), so the files "
            "may be scanned again next time. Point index_dir or TFBRIDGE_CACHE at a writable "
            "directory.",
            stacklevel=2,
        )
    return [offsets for shard in shards if (offsets := found[shard]) is not None]


def save_offsets(
    shard: Shard, offsets: NDArray[np.int64], index_dir: str | os.PathLike[str] | None
) -> Path:
    """Store an index where datasets look first, or raise. Returns that directory."""
    directory = _Store(index_dir).directories[0]
    _write(directory, shard, offsets)
    return directory


class _Store:
    def __init__(self, index_dir: str | os.PathLike[str] | None) -> None:
        cache = os.environ.get("TFBRIDGE_CACHE") or platformdirs.user_cache_dir("tfbridge")
        self.directories = [Path(os.path.expanduser(cache), "indexes")]
        if index_dir is not None:
            self.directories.insert(0, Path(os.path.expanduser(index_dir)))
        self.write_error: OSError | None = None

    def load(self, shard: Shard) -> NDArray[np.int64] | None:
        for directory in self.directories:
            try:
                offsets = index.deserialize(shard, (directory / _name(shard)).read_bytes())
            except OSError:
                continue
            if offsets is not None:
                if directory != self.directories[0]:
                    with contextlib.suppress(OSError):
                        _write(self.directories[0], shard, offsets)
                return offsets
        return None

    def build_all(self, shards: list[Shard], patience: float) -> list[NDArray[np.int64] | None]:
        with ThreadPoolExecutor(_SCAN_THREADS, "tfbridge-index") as pool:
            built = pool.map(lambda shard: self._build(shard, patience), shards)
            return list(tqdm(built, "Indexing", len(shards), leave=False, disable=None, delay=2))

    def _build(self, shard: Shard, patience: float) -> NDArray[np.int64] | None:
        with _locked(self.directories[0] / f".{_name(shard)}.lock", patience) as is_busy:
            if is_busy and not patience:
                return None
            offsets = self.load(shard)
            if offsets is None:
                offsets = index.scan(shard)
                self._save(shard, offsets)
            return offsets

    def _save(self, shard: Shard, offsets: NDArray[np.int64]) -> None:
        for directory in self.directories:
            try:
                return _write(directory, shard, offsets)
            except OSError as error:
                self.write_error = self.write_error or error


def _name(shard: Shard) -> str:
    stem = os.fsdecode(os.fsencode(os.path.basename(shard.path))[:150])
    return f"{stem}.{shard.fingerprint.hex()}{INDEX_SUFFIX}"


def _write(directory: Path, shard: Shard, offsets: NDArray[np.int64]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    final = directory / _name(shard)
    temporary = Path(temporary_name(str(final)))
    try:
        temporary.write_bytes(index.serialize(shard, offsets))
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

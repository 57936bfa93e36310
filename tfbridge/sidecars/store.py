"""`SidecarStore`: finding, building and keeping whatever is derived from a shard."""

from __future__ import annotations

import functools
import random
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from tqdm import tqdm

from tfbridge.errors import CorruptRecordError
from tfbridge.records.format.shard import Shard
from tfbridge.sidecars.fingerprints import find_under_any_fingerprint
from tfbridge.sidecars.index_cache import DAMAGED, IndexCache
from tfbridge.sidecars.user_cache import user_cache
from tfbridge.storage.discovery import Path, locate
from tfbridge.storage.location import Location, map_maybe_threaded

Sidecar = TypeVar("Sidecar")
Summary = TypeVar("Summary", covariant=True)
Result = TypeVar("Result")

_TINY_FILE_BYTES = 1 << 16
_LARGE_REMOTE_SCAN_BYTES = 4 << 30


class Codec(Protocol[Sidecar, Summary]):
    """One kind of sidecar: how to make it from a shard, and how it is stored.

    A summary is the small part that a dataset needs of every shard when it is created.
    """

    @property
    def tag(self) -> str:
        """The part of a file's name that tells this kind from the others, such as ".frames"."""

    def scan(self, shard: Shard, is_damaged: bool) -> Sidecar:
        """Read the shard. With `is_damaged`, go past damage and do not raise."""

    def serialize(self, shard: Shard, sidecar: Sidecar) -> bytes:
        """Return the stored form."""

    def deserialize(self, shard: Shard, data: bytes) -> Sidecar | None:
        """Return a stored sidecar, or None if it is damaged, or of another shard or version."""

    def summarize(self, shard: Shard, sidecar: Sidecar) -> Summary:
        """Return the summary of a whole sidecar."""

    def header_reader(self, shard: Shard) -> Callable[[Location], Summary | None] | None:
        """Return a function that reads the summary from the start of a file, if that has it."""


class ScanOptions(NamedTuple):
    """How a store builds the sidecars that are missing.

    Attributes:
        num_shards: how many are scanned at once. Most scans wait on storage more than they compute.
        patience: the seconds to wait for another process's scan. Its lock only saves work, as files
            appear atomically, so a stuck holder is not waited for forever.
        shows_progress: false if the codec has a progress bar of its own.
    """

    num_shards: int = 8
    patience: float = 120.0
    shows_progress: bool = True


def sidecar_directories(
    index_dir: Path | None, storage_options: Mapping[str, Any] | None = None
) -> list[Location]:
    """Return where sidecars are kept: in `index_dir` if it is given, and in the user's cache."""
    default = user_cache() / "indexes"
    return [default] if index_dir is None else [locate(index_dir, storage_options), default]


class SidecarStore(Generic[Sidecar, Summary]):
    """The sidecars of one kind in some directories. It builds and stores those that are missing.

    Ranks that start together divide that work. With `salvages`, a damaged shard gets a sidecar
    too, under a name that only such stores use.
    """

    scan_options = ScanOptions()

    def __init__(
        self, codec: Codec[Sidecar, Summary], directories: Sequence[Location], salvages: bool
    ) -> None:
        self.directories = directories
        self._codec = codec
        self._salvages = salvages
        self._files = IndexCache(directories, codec.tag, salvages)

    @property
    def has_many_shards(self) -> bool:
        """Whether there are so many that small sidecars are kept in bundles."""
        return self._files.has_many

    def expect(self, shards: Sequence[Shard]) -> None:
        """Say which shards a dataset has, where only some of them will be asked for."""
        self._files.expect(shards)

    def summaries(self, shards: Sequence[Shard]) -> dict[Shard, Summary]:
        """Return the summary of each shard's sidecar."""
        shards = list(dict.fromkeys(shards))
        self.expect(shards)
        is_remote = self.directories[0].is_remote
        stored = zip(shards, map_maybe_threaded(self._find_summary, shards, is_remote))
        found = {shard: summary for shard, summary in stored if summary is not None}
        _warn_of_large_download([shard for shard in shards if shard not in found])
        # Ranks first take what nobody else is building, and only then wait for each other.
        for patience in (0.0, self.scan_options.patience):
            groups = self._files.lock_groups([shard for shard in shards if shard not in found])
            if is_remote:  # Hosts have no lock in common, so each takes an order of its own.
                random.SystemRandom().shuffle(groups)
            build = functools.partial(self._build, patience=patience, keep=self._codec.summarize)
            found.update(self._build_groups(build, groups))
        if error := self._files.write_error:
            warnings.warn(
                f"cannot store indexes in {self.directories[0]} ({error}), so the "
                "files may be scanned again next time. Point index_dir or TFBRIDGE_CACHE at a "
                "writable directory.",
                stacklevel=2,
            )
        return found

    def load(self, shard: Shard) -> Sidecar:
        """Return a shard's whole sidecar."""
        sidecar = self._find(shard)
        if sidecar is None:
            patience = self.scan_options.patience
            sidecar = self._build([shard], patience, lambda _, built: built)[shard]
        return sidecar

    def save(self, shards: Sequence[Shard], sidecar_of: Callable[[Shard], Sidecar]) -> None:
        """Store each shard's sidecar in the first directory, or raise if that fails."""
        self.expect(shards)
        for group in self._files.lock_groups(shards):
            with self._files.storing(group, must_store=True) as put:
                for shard in group:
                    put(shard, "", self._codec.serialize(shard, sidecar_of(shard)))

    def _find(self, shard: Shard) -> Sidecar | None:
        def find(known_as: Shard) -> Sidecar | None:
            return self._files.find(known_as, functools.partial(self._codec.deserialize, known_as))

        return find_under_any_fingerprint(shard, find)

    def _find_summary(self, shard: Shard) -> Summary | None:
        codec = self._codec

        def find(known_as: Shard) -> Summary | None:
            def summarize(data: bytes) -> Summary | None:
                sidecar = codec.deserialize(known_as, data)
                return None if sidecar is None else codec.summarize(known_as, sidecar)

            return self._files.find(known_as, summarize, codec.header_reader(known_as))

        return find_under_any_fingerprint(shard, find)

    def _build_groups(
        self, build: Callable[[list[Shard]], dict[Shard, Result]], groups: list[list[Shard]]
    ) -> dict[Shard, Result]:
        """Call `build` for each group, on threads and with a progress bar."""
        shards = [shard for group in groups for shard in group]
        results: dict[Shard, Result] = {}
        if not shards:
            return results
        # Opening has brought tiny files into the page cache, and threads would only trade the GIL.
        are_cached = all(
            shard.size <= _TINY_FILE_BYTES and not shard.path.is_remote for shard in shards
        )
        num_threads = 1 if are_cached else self.scan_options.num_shards
        # With None, tqdm shows the bar only on a terminal.
        is_hidden = None if self.scan_options.shows_progress else True
        bar = tqdm(None, "Indexing", len(shards), leave=False, disable=is_hidden, delay=2)
        with bar, ThreadPoolExecutor(num_threads, "tfbridge-index") as pool:
            try:
                for built in pool.map(build, groups):
                    results.update(built)
                    bar.update(len(built))
            except BaseException:
                self._cancel_scans()
                raise
        return results

    def _cancel_scans(self) -> None:
        """Make the running scans end early, after an error or Ctrl-C. Short ones need not."""

    def _build(
        self, group: list[Shard], patience: float, keep: Callable[[Shard, Sidecar], Result]
    ) -> dict[Shard, Result]:
        """Build the sidecars of shards that share a lock, and return what `keep` makes of each.

        With no patience, it returns nothing if another process has the lock.
        """
        results: dict[Shard, Result] = {}
        with self._files.locked(group, patience) as is_busy, self._files.storing(group) as put:
            if is_busy and not patience:
                return results
            for shard in group:
                sidecar = self._find(shard)  # The last holder of the lock may have built it.
                if sidecar is None:
                    sidecar, suffix = self._scan(shard)
                    put(shard, suffix, self._codec.serialize(shard, sidecar))
                results[shard] = keep(shard, sidecar)
        return results

    def _scan(self, shard: Shard) -> tuple[Sidecar, str]:
        """Return a new sidecar, and the suffix of its name."""
        try:
            return self._codec.scan(shard, is_damaged=False), ""
        except CorruptRecordError:
            shard.path.evict(0, shard.size)  # The damage may be in the disk cache alone.
            if not self._salvages:
                raise
        return self._codec.scan(shard, is_damaged=True), DAMAGED


def _warn_of_large_download(shards: list[Shard]) -> None:
    num_bytes = sum(shard.size for shard in shards if shard.path.is_remote)
    if num_bytes > _LARGE_REMOTE_SCAN_BYTES:
        warnings.warn(
            f"indexing {num_bytes / 2**30:.0f} GiB of remote shards, which downloads them once. So "
            "that no other host has to, keep the indexes in a shared directory or bucket: "
            "index_dir=.",
            stacklevel=3,
        )

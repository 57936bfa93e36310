"""The groups of arguments that the dataset constructors share. Each is checked as it is created.

Three more are defined where they are used: `Placement`, `Batching` and `Resources`.
"""

from __future__ import annotations

import functools
import pathlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tfbridge.errors import ArgumentError, require_bytes, require_choice, require_int
from tfbridge.pipeline.protocols import SourceInfo
from tfbridge.pipeline.wrappers.skip_log import SkipLog
from tfbridge.plan.stream import default_window
from tfbridge.records.sources.catalog import Catalog, RecordIndex, ShardSlices
from tfbridge.sidecars.user_cache import user_cache
from tfbridge.storage.discovery import Path, Paths
from tfbridge.storage.disk_cache import DiskCache


@dataclass(frozen=True)
class OrderOptions:
    """A dataset's `shuffle`, `seed` and `shuffle_window`."""

    shuffle: bool | str
    seed: int = 0
    window: int | None = None

    def __post_init__(self) -> None:
        require_choice("shuffle", self.shuffle, (False, True, "stream"))
        object.__setattr__(self, "seed", require_int("seed", self.seed))
        if self.window is not None:
            if not self.is_streamed:
                raise ArgumentError('shuffle_window needs shuffle="stream"')
            object.__setattr__(self, "window", require_int("shuffle_window", self.window, 1))

    @property
    def is_streamed(self) -> bool:
        return self.shuffle == "stream"

    def window_size(self, num_samples: int, num_bytes: int) -> int:
        """Return the samples in a window of a streaming shuffle, or 0 for any other order."""
        if not self.is_streamed:
            return 0
        return self.window or default_window(num_samples, num_bytes)

    def window_for(self, num_samples: int, source: SourceInfo) -> int:
        """Return `window_size`, and warn where a global shuffle should have been a stream."""
        if self.shuffle and not self.is_streamed:
            warn_of_slow_shuffle(source, stacklevel=4)
        return self.window_size(num_samples, source.num_bytes)


@dataclass(frozen=True)
class ErrorOptions:
    """A dataset's `on_error` and `max_skipped`."""

    on_error: str = "raise"
    max_skipped: float | None = None

    def __post_init__(self) -> None:
        require_choice("on_error", self.on_error, ("raise", "skip"))
        if self.max_skipped is not None and not self.skips:
            raise ArgumentError('max_skipped needs on_error="skip"')

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"

    def create_skip_log(self) -> SkipLog | None:
        """Return a new count of skipped records, or None if damage is an error."""
        return SkipLog(self.max_skipped) if self.skips else None


@dataclass(frozen=True)
class StorageOptions:
    """A dataset's `index_dir`, `storage_options`, `disk_cache` and `disk_cache_dir`."""

    index_dir: Path | None = None
    fsspec_options: Mapping[str, Any] | None = None
    disk_cache_bytes: int | None = None
    disk_cache_dir: Path | None = None

    def __post_init__(self) -> None:
        if self.disk_cache_bytes is not None:
            checked = require_bytes("disk_cache", self.disk_cache_bytes)
            object.__setattr__(self, "disk_cache_bytes", checked)
        elif self.disk_cache_dir is not None:
            raise ArgumentError("disk_cache_dir needs disk_cache, the bytes that it may hold")

    def open_catalog(
        self,
        paths: Paths | ShardSlices,
        skips_damage: bool = False,
        is_streamed: bool = False,
        index: RecordIndex | None = None,
    ) -> Catalog:
        """Find the files, and index those that need it. That may take long.

        `index` replaces the usual index of record offsets.
        """
        return Catalog(
            paths,
            index_dir=self.index_dir,
            storage_options=self.fsspec_options,
            disk_cache=self._disk_cache(),
            salvages=skips_damage,
            is_sequential=is_streamed,
            index=index,
        )

    def lazy_catalog(
        self, paths: Paths | ShardSlices, skips_damage: bool = False, is_streamed: bool = False
    ) -> Callable[[], Catalog]:
        """Return a function that opens the catalog at its first call, and then keeps it."""
        return functools.cache(lambda: self.open_catalog(paths, skips_damage, is_streamed))

    def _disk_cache(self) -> DiskCache | None:
        if not self.disk_cache_bytes:
            return None
        directory = self.disk_cache_dir
        if directory is None:
            directory = user_cache() / "downloads"
        return DiskCache(pathlib.Path(directory).expanduser().absolute(), self.disk_cache_bytes)


def warn_of_slow_shuffle(source: SourceInfo, stacklevel: int = 4) -> None:
    """Warn if random access to this source would be very slow."""
    if source.slowness:
        message = f'{source.slowness}. shuffle="stream" reads them in sequence.'
        warnings.warn(message, stacklevel=stacklevel)

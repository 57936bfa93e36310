"""Reading runs of consecutive records from a shard, going on from where the last run ended."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Ints
from tfbridge.errors import CorruptRecordError, RowError
from tfbridge.records.format import framing
from tfbridge.records.format.reading import payloads
from tfbridge.records.format.shard import Shard
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.fetch import frame_bounds, read_exactly
from tfbridge.storage.compression import Inflater

_REQUEST_BYTES, _SKIP_BYTES = 8 << 20, 1 << 20


class Run(NamedTuple):
    """Unchecked frames. Frame i is `data[bounds[i]:bounds[i + 1]]`."""

    data: memoryview
    bounds: Ints


class Cursor:
    """For one thread at a time. It keeps a file open only where that cannot seek."""

    def __init__(self, downloads: Executor) -> None:
        self._downloads, self._held = downloads, contextlib.ExitStack()
        self._shard: Shard | None = None
        self._file: Any = None
        self._source: Any = None
        self._position = 0

    def read(self, catalog: Catalog, first: int, count: int) -> Run:
        number = int(catalog.shards_of(first))
        shard, stretch = catalog.shards[number], catalog.stretches[number]
        within = stretch.records[first - int(catalog.first_records[number])]
        try:
            if catalog.is_indexed:
                run = self._indexed(catalog, shard, np.arange(first, first + count))
            else:
                frames = self._walked(shard, within, count)
                is_last = within + count == stretch.num_records
                if len(frames) < count or (is_last and next(self._source, None) is not None):
                    raise stretch.miscounted("fewer" if len(frames) < count else "more")
                run = Run(memoryview(b"".join(frames)), np.cumsum([0, *map(len, frames)]))
        except BaseException:
            self.close()
            raise
        if within + count == stretch.records.stop:
            self.close()
        return run

    def close(self) -> None:
        self._shard = self._file = self._source = None
        self._held.close()

    def _indexed(self, catalog: Catalog, shard: Shard, records: Ints) -> Run:
        _, starts, ends = catalog.spans(records)
        if not catalog.salvages:  # Otherwise it is refused, and skipped, when its turn comes.
            try:
                frame_bounds(ends - starts)
            except RowError as failure:
                raise catalog.located(failure, records) from None
        start = int(starts[0])
        data = np.empty(ends[-1] - start, np.uint8).data
        if shard.compression:
            self._inflate(shard, start, data, catalog.salvages)
        elif shard.is_remote:

            def download(at: int) -> None:
                into = data[at : at + _REQUEST_BYTES]
                into[:] = shard.download(start + at, start + at + len(into))

            list(self._downloads.map(download, range(0, len(data), _REQUEST_BYTES)))
        else:
            with shard.opened() as file:
                read_exactly(shard.path, file.fileno(), start, data)
        return Run(data, np.append(starts, ends[-1]) - start)

    def _reopened(self, shard: Shard, position: int) -> bool:
        if self._shard is shard and self._position <= position:
            return False
        self.close()
        self._shard, self._file, self._position = shard, self._held.enter_context(shard.open()), 0
        return True

    def _inflate(self, shard: Shard, start: int, into: memoryview, is_lenient: bool) -> None:
        if self._reopened(shard, start):
            inflater = Inflater(self._file, str(shard.compression), is_lenient=is_lenient)
            self._source = io.BufferedReader(inflater)
        try:
            for at in range(self._position, start, _SKIP_BYTES):
                self._source.read(min(_SKIP_BYTES, start - at))
            if self._source.readinto(into) < len(into):
                raise zlib.error("it is shorter than its index says")
        except (zlib.error, limits.Exceeded) as error:
            shard.check_file(self._file)
            problem = f"the {shard.compression} stream is damaged ({error}). {framing.RESTORE}"
            problem = str(error) if isinstance(error, limits.Exceeded) else problem
            raise CorruptRecordError(f"{shard.path}: {problem}") from None
        shard.check_file(self._file)
        self._position = start + len(into)

    def _walked(self, shard: Shard, first: int, count: int) -> list[bytes]:
        """With no index, the position counts records."""
        if self._reopened(shard, first):
            self._source = payloads(shard.path, self._file, None, shard.size)
        skipped, self._position = first - self._position, first + count
        found: Iterator[bytes] = itertools.islice(self._source, skipped, skipped + count)
        return [framing.header_for(len(own)) + own + framing.footer_for(own) for own in found]


def advise(catalog: Catalog, first: int, count: int) -> None:
    """Have the system read a run of a local file into its page cache."""
    (number, _), starts, ends = catalog.spans(np.array([first, first + count - 1]))
    if hasattr(os, "posix_fadvise"):
        with catalog.shards[number].open() as file:
            os.posix_fadvise(file.fileno(), starts[0], ends[1] - starts[0], os.POSIX_FADV_WILLNEED)

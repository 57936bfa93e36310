"""Random access to compressed shards, by decompressing each once into a nameless temporary file."""

from __future__ import annotations

import io
import shutil
import tempfile
import threading
import weakref
import zlib
from typing import IO

from tfbridge import limits
from tfbridge.errors import CorruptRecordError, StorageError
from tfbridge.records.format import framing
from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.compression import Inflater

# Threads that read ahead straddle a few shards at once.
_KEPT_IN_ORDER = 4


class Spool:
    """Closes when the last reader lets go of it, so that dropping it from a cache is safe."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile(prefix="tfbridge-")  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def fileno(self) -> int:
        return self.file.fileno()


class InflatedShards:
    """With `keep_all`, every shard goes into one file. Otherwise only the latest few are kept."""

    def __init__(self, catalog: Catalog, keep_all: bool) -> None:
        self._catalog = catalog
        self._keep_all = keep_all
        self._places: dict[int, tuple[Spool, int]] = {}
        self._lock = threading.Lock()

    def locate(self, number: int) -> tuple[Spool, int]:
        """Return the file that holds a shard's uncompressed bytes, and where they start."""
        if found := self._places.get(number):
            return found
        with self._lock:
            if number not in self._places:
                self._places[number] = self._inflate(number)
                if not self._keep_all and len(self._places) > _KEPT_IN_ORDER:
                    del self._places[next(iter(self._places))]
            return self._places[number]

    def _inflate(self, number: int) -> tuple[Spool, int]:
        shard = self._catalog.shards[number]
        is_shared = self._keep_all and self._places
        spool = next(iter(self._places.values()))[0] if is_shared else Spool()
        base = spool.file.seek(0, io.SEEK_END)
        with shard.opened() as file:
            try:
                source = Inflater(file, str(shard.compression), is_lenient=self._catalog.salvages)
                shutil.copyfileobj(source, spool.file)
                spool.file.flush()
            except zlib.error as error:
                raise CorruptRecordError(
                    f"{shard.path}: the {shard.compression} stream is damaged ({error}). "
                    + framing.RESTORE
                ) from None
            except limits.Exceeded as error:
                raise CorruptRecordError(f"{shard.path}: {error}") from None
            except StorageError:
                raise
            except OSError as error:
                raise OSError(
                    error.errno,
                    f"{error.strerror} while decompressing {shard.path} into "
                    f"{tempfile.gettempdir()} (TMPDIR chooses that directory)",
                ) from None
        return spool, base

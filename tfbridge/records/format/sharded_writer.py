"""Writing many records into a set of shards."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from tfbridge.errors import ArgumentError, require_int
from tfbridge.records.format.writer import framed
from tfbridge.storage.compression import checked_compression
from tfbridge.storage.remote import as_url
from tfbridge.storage.sink import Sink
from tfbridge.storage.staging import OutputSet, ShardNames

_BUFFER_BYTES, _MAX_SHARD_BUFFER = 32 << 20, 1 << 20


class ShardedWriter:
    """Writes PREFIX-00000-of-0000N and on, which appear only when the writer closes cleanly.

    Args:
        num_shards: deal the records in turn into this many shards.
        max_shard_bytes: instead, keep their order, and start a new shard before this size is
            passed. It counts bytes before compression; a larger record gets a shard of its own.
        overwrite: replace an earlier set of this prefix and suffix, whatever its shard count.
    """

    def __init__(
        self,
        prefix: str | os.PathLike[str],
        *,
        num_shards: int | None = None,
        max_shard_bytes: int | None = None,
        suffix: str = "",
        compression: str | None = None,
        overwrite: bool = False,
    ) -> None:
        if (num_shards is None) == (max_shard_bytes is None):
            raise ArgumentError("give one of num_shards and max_shard_bytes")
        count = 1 if num_shards is None else require_int("num_shards", num_shards, 1)
        if max_shard_bytes is not None:
            require_int("max_shard_bytes", max_shard_bytes, 1)
        self._max_bytes, self._compression = max_shard_bytes, checked_compression(compression)
        self._buffer = min(_BUFFER_BYTES // count, _MAX_SHARD_BUFFER)
        self._names = ShardNames(prefix, suffix)
        self._output = self._names.output_set(overwrite).__enter__()
        self._sinks = [self._new_sink(number) for number in range(count)]
        self._unclosed = weakref.finalize(
            self, _abandon, self._output, as_url(prefix) or prefix, os.getpid()
        )
        self.num_records = 0
        self.paths: list[str] = []  # Filled by a clean close.

    def write(self, record: bytes | Mapping[str, Any]) -> None:
        """Append a payload, or a mapping encoded as an Example."""
        if not self._unclosed.alive:
            raise ArgumentError("cannot write: the ShardedWriter is closed")
        frame = framed(record)
        try:
            self._sink_for(len(frame)).write(frame)
        except BaseException:
            self._release()  # Part of a frame may be out, so no later close may publish the set.
            raise
        self.num_records += 1

    def close(self) -> None:
        """Flush the shards to disk and give them their names."""
        if self.paths:
            return
        if not self._unclosed.alive:
            raise ArgumentError("the shards were not written, because of an earlier error")
        try:
            for sink in self._sinks if self._max_bytes is None else self._sinks[-1:]:
                sink.close()
            self.paths = self._output.publish(self._names.of(len(self._sinks)))
        finally:
            self._release()

    def __enter__(self) -> ShardedWriter:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._release()

    def _sink_for(self, size: int) -> Sink:
        if self._max_bytes is None:
            return self._sinks[self.num_records % len(self._sinks)]
        if self._sinks[-1].size and self._sinks[-1].size + size > self._max_bytes:
            self._sinks[-1].close()
            self._sinks.append(self._new_sink(len(self._sinks)))
        return self._sinks[-1]

    def _new_sink(self, number: int) -> Sink:
        return Sink(self._output.staged(number), self._compression, self._buffer)

    def _release(self) -> None:
        self._unclosed.detach()
        self._output.__exit__()


def _abandon(output: OutputSet, prefix: object, owner: int) -> None:
    if os.getpid() == owner:
        output.__exit__()
        warnings.warn(
            f"{prefix} was not written, because its ShardedWriter was never closed. "
            "Use the writer in a `with` block, or call close().",
            stacklevel=1,
        )

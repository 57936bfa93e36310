"""Writing one TFRecord file, or a set of shards, so that it appears whole or not at all.

Records go to temporary files. A clean close *publishes* those under their final names.
"""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tfbridge.errors import ArgumentError, require_int
from tfbridge.example.encode import encode_with_dtypes
from tfbridge.example.losses import KeyTypes
from tfbridge.records.format import framing
from tfbridge.storage.compression import checked_compression
from tfbridge.storage.discovery import Path, locate
from tfbridge.storage.mounts import Replacement
from tfbridge.storage.sink import Sink
from tfbridge.storage.staging import ShardNames

Self = TypeVar("Self", bound="_Writer")

_FILE_BUFFER_BYTES = 1 << 18
_TOTAL_SHARD_BUFFER_BYTES = 32 << 20
_MAX_SHARD_BUFFER_BYTES = 1 << 20


def frame_record(record: bytes | Mapping[str, object], key_types: KeyTypes | None = None) -> bytes:
    """Return a record as a file holds it, between its header and its footer.

    A mapping is encoded as an Example, whose dtypes must agree with those in `key_types`.
    """
    if isinstance(record, Mapping):
        payload, dtypes = encode_with_dtypes(record)
        if key_types is not None:
            key_types.add(dtypes)
    elif isinstance(record, (bytes, bytearray, memoryview)):
        payload = bytes(record)
    else:
        raise ArgumentError(
            f"a record is bytes or a mapping of features, not {type(record).__name__}"
        )
    return framing.header_for(len(payload)) + payload + framing.footer_for(payload)


class _Writer:
    """A writer whose output is published by a clean close, and removed by anything else.

    `clean_up` removes whatever has not been published. It must not refer to the writer.
    """

    def __init__(self, name: str, clean_up: Callable[[], object]) -> None:
        self._name = name
        self._clean_up = clean_up
        self._is_published = False
        self._key_types = KeyTypes()
        self._next_record = 0
        # It is alive for as long as the writer is open.
        self._finalizer = weakref.finalize(
            self, _finalize_unclosed, clean_up, name, type(self).__name__, os.getpid()
        )

    def write(self, record: bytes | Mapping[str, Any]) -> None:
        """Append `record`: a payload, or a mapping to encode as an Example.

        A mapping is refused if a key changes type, or if float32 would spoil a value. Nothing of it
        is then written, and the writer stays open.
        """
        if not self._finalizer.alive:
            raise ArgumentError(f"cannot write to {self._name}: the writer is closed")
        try:
            frame = frame_record(record, self._key_types)
        except ArgumentError as error:
            raise ArgumentError(f"{self._name}: record {self._next_record}: {error}") from None
        self._next_record += 1
        try:
            self._append(frame)
        except BaseException:
            self._release()  # Part of a frame may be out, so no later close may publish it.
            raise

    def close(self) -> None:
        """Flush the output to disk and give it its name."""
        if self._is_published:
            return
        if not self._finalizer.alive:
            raise ArgumentError(f"{self._name} was not written, because of an earlier error")
        try:
            self._publish()
            self._is_published = True
        finally:
            self._release()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._release()

    def _append(self, frame: bytes) -> None:
        raise NotImplementedError

    def _publish(self) -> None:
        raise NotImplementedError

    def _release(self) -> None:
        if self._finalizer.detach():
            self._clean_up()


class RecordWriter(_Writer):
    """A writer of one TFRecord file, which takes its name only when the writer closes cleanly.

    Until then, and for good if the `with` block raises, an older file of that name stays as it is.

    Args:
        path: a local file. Missing directories are made.
        compression: None, "gzip" or "zlib".
    """

    def __init__(self, path: Path, compression: str | None = None) -> None:
        compression = checked_compression(compression)
        given = locate(path)
        name = os.path.realpath(given)
        if given.is_remote or (os.path.exists(name) and not os.path.isfile(name)):
            raise ArgumentError(f"cannot write to {given}: name a regular local file")
        self._file = Replacement(name)
        self._sink = Sink(self._file.temporary, compression, _FILE_BUFFER_BYTES)
        super().__init__(name, functools.partial(_clean_up_file, self._sink, self._file))

    def _append(self, frame: bytes) -> None:
        self._sink.write(frame)

    def _publish(self) -> None:
        self._sink.close()
        self._file.publish()


class ShardedWriter(_Writer):
    """A writer of PREFIX-00000-of-0000N and on, which appear only when it closes cleanly.

    `num_records` counts what was written, and a clean close lists the shards in `paths`.

    Args:
        prefix: the start of the shards' names, in a local directory or a bucket.
        num_shards: deal the records in turn into this many shards.
        max_shard_bytes: instead, keep their order, and start a new shard before this size is
            passed. It counts bytes before compression; a larger record gets a shard of its own.
        suffix: the end of the shards' names.
        compression: None, "gzip" or "zlib".
        overwrite: replace an earlier set of this prefix and suffix, whatever its shard count.
    """

    def __init__(
        self,
        prefix: Path,
        *,
        num_shards: int | None = None,
        max_shard_bytes: int | None = None,
        suffix: str = "",
        compression: str | None = None,
        overwrite: bool = False,
    ) -> None:
        if (num_shards is None) == (max_shard_bytes is None):
            raise ArgumentError("give one of num_shards and max_shard_bytes")
        num_sinks = 1
        if num_shards is not None:
            num_sinks = require_int("num_shards", num_shards, 1)
        if max_shard_bytes is not None:
            require_int("max_shard_bytes", max_shard_bytes, 1)
        self._max_bytes = max_shard_bytes
        self._compression = checked_compression(compression)
        self._buffer_bytes = min(_TOTAL_SHARD_BUFFER_BYTES // num_sinks, _MAX_SHARD_BUFFER_BYTES)
        self._names = ShardNames(prefix, suffix)
        self._output = self._names.output_set(overwrite).__enter__()
        super().__init__(locate(prefix), self._output.__exit__)
        self._sinks = [self._new_sink(number) for number in range(num_sinks)]
        self.num_records = 0
        self.paths: list[str] = []

    def _append(self, frame: bytes) -> None:
        if self._max_bytes is None:
            sink = self._sinks[self.num_records % len(self._sinks)]
        else:
            sink = self._sinks[-1]
            if sink.size and sink.size + len(frame) > self._max_bytes:
                sink.close()
                sink = self._new_sink(len(self._sinks))
                self._sinks.append(sink)
        sink.write(frame)
        self.num_records += 1

    def _publish(self) -> None:
        if self._max_bytes is None:
            for sink in self._sinks:
                sink.close()
        else:
            self._sinks[-1].close()  # The others were closed as they filled up.
        self.paths = self._output.publish(self._names.of(len(self._sinks)))

    def _new_sink(self, number: int) -> Sink:
        return self._output.sink(number, self._compression, self._buffer_bytes)


def _clean_up_file(sink: Sink, file: Replacement) -> None:
    with contextlib.suppress(OSError):
        sink.abandon()
    file.clear()


def _finalize_unclosed(
    clean_up: Callable[[], object], name: str, class_name: str, owner_pid: int
) -> None:
    """Remove the output of a writer that was never closed, and warn. A forked child leaves it."""
    if os.getpid() == owner_pid:
        clean_up()
        warnings.warn(
            f"{name} was not written, because its {class_name} was never closed. "
            "Use the writer in a `with` block, or call close().",
            stacklevel=1,
        )

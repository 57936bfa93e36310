"""Writing one TFRecord file, or a set of shards, so that it appears whole or not at all.

Records go to temporary files. A clean close *publishes* those under their final names.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tfbridge.errors import ArgumentError, require_int
from tfbridge.example.losses import KeyTypes
from tfbridge.records.format.encoding import frame_record
from tfbridge.records.format.payloads import Payloads
from tfbridge.storage.compression import checked_compression
from tfbridge.storage.discovery import Path, locate
from tfbridge.storage.mounts import Replacement
from tfbridge.storage.sink import Sink
from tfbridge.storage.staging import ShardNames
from tfbridge.writing.batches import batch_columns
from tfbridge.writing.claims import claim_file
from tfbridge.writing.encoder import ColumnEncoder
from tfbridge.writing.shard_files import DealtShards, FilledShards
from tfbridge.writing.shard_sets import GroupSet, SetOptions, SingleProcessSet

Self = TypeVar("Self", bound="_Writer")
Framed = TypeVar("Framed", bytes, Payloads)

_FILE_BUFFER_BYTES = 1 << 18
_TOTAL_SHARD_BUFFER_BYTES = 32 << 20
_MAX_SHARD_BUFFER_BYTES = 1 << 20


class _Writer:
    """A writer whose output is published by a clean close, and removed by anything else.

    `clean_up` removes whatever has not been published, and is told why. It must not refer to the
    writer.
    """

    def __init__(
        self, name: str, files: FilledShards | DealtShards, clean_up: Callable[[str], object]
    ) -> None:
        self._name = name
        self._files = files
        self._clean_up = clean_up
        self._is_published = False
        self._key_types = KeyTypes()
        self._encoder = ColumnEncoder()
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
        self._require_open()
        try:
            frame = frame_record(record, self._key_types)
        except ArgumentError as error:
            raise ArgumentError(f"{self._name}: record {self._next_record}: {error}") from None
        self._append(self._files.add_frame, frame, num_records=1)

    def write_batch(self, batch: Mapping[str, Any], valid: Any = None) -> None:
        """Append a record for each row of `batch`, as `write` would, but many times faster.

        If any row is refused, nothing of the batch is written, and the writer stays open.

        Args:
            batch: for each key, a tensor on any device, an array, a `Ragged` or a list. All have
                the same number of rows.
            valid: a bool for each row, such as the mask of `remainder="mask"`. Only the rows where
                it is true are written.
        """
        self._require_open()
        try:
            columns, num_rows, dtypes = batch_columns(batch, valid)
            if not num_rows:
                return
            self._key_types.add(dtypes)
        except ArgumentError as error:
            where = f"{self._name}: the batch from record {self._next_record} on"
            raise ArgumentError(f"{where}: {error}") from None
        self._append(self._files.add_frames, self._encoder.encode(columns, num_rows), num_rows)

    def close(self) -> None:
        """Flush the output to disk and give it its name."""
        if self._is_published:
            return
        if not self._finalizer.alive:
            raise ArgumentError(f"{self._name} was not written, because of an earlier error")
        try:
            self._files.close()
            self._publish()
            self._is_published = True
        except BaseException as error:
            self._release(error)
            raise
        self._release(None)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self._release(sys.exc_info()[1])

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise ArgumentError(f"cannot write to {self._name}: the writer is closed")

    def _append(self, add: Callable[[Framed], None], framed: Framed, num_records: int) -> None:
        try:
            add(framed)
        except BaseException as error:
            self._release(error)  # Part of a frame may be out, so no later close may publish it.
            raise
        self._next_record += num_records

    def _publish(self) -> None:
        raise NotImplementedError

    def _release(self, error: BaseException | None) -> None:
        if self._finalizer.detach():
            self._clean_up(repr(error))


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
        sink = Sink(self._file.temporary, compression, _FILE_BUFFER_BYTES)
        clean_up = functools.partial(_clean_up_file, sink, self._file)
        super().__init__(name, DealtShards(lambda _: sink, num_shards=1), clean_up)

    def _publish(self) -> None:
        claim_file(self._name, self._file.temporary)
        self._file.publish()


class ShardedWriter(_Writer):
    """A writer of PREFIX-00000-of-0000N and on, which appear only when it closes cleanly.

    A clean close lists the set's shards in `paths`.

    Args:
        prefix: the start of the shards' names, in a local directory or a bucket.
        num_shards: deal the records in turn into this many shards.
        max_shard_bytes: instead, keep their order, and start a new shard before this size is
            passed. It counts bytes before compression; a larger record gets a shard of its own.
        suffix: the end of the shards' names.
        compression: None, "gzip" or "zlib".
        overwrite: replace an earlier set of this prefix and suffix, whatever its shard count.
        group: a process group or 1-D device mesh, or "local" for this host's ranks. All its ranks
            create a writer with the same arguments, and write one set, of `num_shards` in all. It
            appears when every writer has closed cleanly. Otherwise each rank gets an error.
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
        group: Any = None,
    ) -> None:
        if (num_shards is None) == (max_shard_bytes is None):
            raise ArgumentError("give one of num_shards and max_shard_bytes")
        if num_shards is not None:
            num_shards = require_int("num_shards", num_shards, 1)
        if max_shard_bytes is not None:
            max_shard_bytes = require_int("max_shard_bytes", max_shard_bytes, 1)
        names = ShardNames(prefix, suffix)
        options = SetOptions(names, num_shards, checked_compression(compression), overwrite)
        self._set = _open_set(options, group)

        num_sinks = self._set.num_shards or 1
        buffer_bytes = min(_TOTAL_SHARD_BUFFER_BYTES // num_sinks, _MAX_SHARD_BUFFER_BYTES)
        open_sink = functools.partial(self._set.sink, buffer_bytes=buffer_bytes)
        files: FilledShards | DealtShards
        if max_shard_bytes is None:
            files = DealtShards(open_sink, num_sinks)
        else:
            files = FilledShards(open_sink, max_shard_bytes)
        super().__init__(locate(prefix), files, self._set.clean_up)
        self.paths: list[str] = []

    @property
    def num_records(self) -> int:
        """The number of records that this process has written."""
        return self._next_record

    def _publish(self) -> None:
        self.paths = self._set.publish(self._files.lengths, self._key_types)


def _open_set(options: SetOptions, group: object) -> SingleProcessSet | GroupSet:
    if group is not None:
        from tfbridge.distributed.rank_group import join_ranks  # It needs torch.

        if ranks := join_ranks(group, f"{locate(options.names.path)} was not written"):
            return GroupSet(options, ranks)
    return SingleProcessSet(options)


def _clean_up_file(sink: Sink, file: Replacement, _reason: str) -> None:
    with contextlib.suppress(OSError):
        sink.abandon()
    file.clear()


def _finalize_unclosed(
    clean_up: Callable[[str], object], name: str, class_name: str, owner_pid: int
) -> None:
    """Remove the output of a writer that was never closed, and warn. A forked child leaves it."""
    if os.getpid() == owner_pid:
        clean_up(f"its {class_name} was never closed")
        warnings.warn(
            f"{name} was not written, because its {class_name} was never closed. "
            "Use the writer in a `with` block, or call close().",
            stacklevel=1,
        )

"""Where a `ShardedWriter` stages its shards, and how they get their names: alone, or among ranks.

Among ranks, the leader owns the output. Each rank delivers its shards to the leader's inbox, and
once all have, the leader publishes them. Until then nothing that is visible changes.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tfbridge.arrays import part_sizes, split_runs
from tfbridge.errors import ArgumentError
from tfbridge.example.losses import KeyTypes
from tfbridge.host.signals import termination_deferred
from tfbridge.storage.discovery import locate
from tfbridge.storage.location import Location
from tfbridge.storage.sink import Sink
from tfbridge.storage.staging import ShardNames, output_set
from tfbridge.writing.claims import claim_output

if TYPE_CHECKING:
    from tfbridge.distributed.rank_group import RankGroup


class SetOptions(NamedTuple):
    """What a `ShardedWriter` was told about its set. Without `num_shards`, sizes decide."""

    names: ShardNames
    num_shards: int | None
    compression: str | None
    overwrite: bool


class SingleProcessSet:
    """A set that one process writes. `num_shards` is how many it must stage, if that is fixed."""

    def __init__(self, options: SetOptions) -> None:
        claim_output(options.names.path)
        self.num_shards = options.num_shards
        self._options = options
        self._output = options.names.output_set(options.overwrite).__enter__()

    def sink(self, number: int, buffer_bytes: int) -> Sink:
        """Return the writer of a staged shard."""
        return self._output.sink(number, self._options.compression, buffer_bytes)

    def publish(self, lengths: Sequence[int], key_types: KeyTypes) -> list[str]:
        """Name the staged shards, which hold so many records each. Return the set's paths."""
        return self._output.publish(self._options.names.of(len(lengths)))

    def clean_up(self, reason: str) -> None:
        """Remove whatever has not been published. `reason` is why, for any other ranks."""
        self._output.__exit__()


class GroupSet:
    """One rank's part of a set that a group writes. It is used as a `SingleProcessSet` is."""

    def __init__(self, options: SetOptions, ranks: RankGroup) -> None:
        self._options = options
        self._ranks = ranks
        self._held = contextlib.ExitStack()
        self._inbox: Location | None = None  # None once this rank may no longer remove it.
        self.num_shards = None
        self._is_merged = False  # Whether the leader joins several ranks' files into one shard.
        if options.num_shards is not None:
            self._is_merged = options.num_shards < ranks.size
            self.num_shards = max(part_sizes(options.num_shards, ranks.size)[ranks.rank], 1)
        with self._failing_together():
            self._output = options.names.output_set(options.overwrite)
            inbox_name = ranks.ask_leader(self._settings(), self._open_output)
            self._inbox = self._find_inbox(inbox_name)
            name = f"rank-{ranks.rank}"
            part = output_set(self._inbox, name, rf"{name}-\d+", overwrite=False, inputs=())
            self._part = self._held.enter_context(part)

    def sink(self, number: int, buffer_bytes: int) -> Sink:
        compression = None if self._is_merged else self._options.compression
        with self._failing_together():
            self._ranks.raise_if_failed()
            return self._part.sink(number, compression, buffer_bytes)

    def publish(self, lengths: Sequence[int], key_types: KeyTypes) -> list[str]:
        ranks = self._ranks
        inbox = self._inbox
        assert inbox is not None, "a set that has failed is not published"
        names = [f"rank-{ranks.rank}-{number}" for number in range(len(lengths))]
        with self._failing_together():
            ranks.raise_if_failed()
            self._part.publish(names, holds_records=False)
            ranks.raise_if_failed()
            self._inbox = None  # From here on the leader may be publishing from it.
            delivery = {"lengths": dict(zip(names, lengths)), "dtypes": key_types.dtypes}
            paths: list[str] = ranks.ask_leader(
                delivery, lambda deliveries: self._publish_all(inbox, deliveries)
            )
        ranks.leave()
        return paths

    def clean_up(self, reason: str) -> None:
        self._ranks.fail(reason)
        self._held.close()
        if self._inbox is not None:  # This rank may have delivered after the leader cleaned up.
            self._output.remove_tree(self._inbox)
            self._inbox = None

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Tell the other ranks of an error in the block, and clean up."""
        try:
            try:
                yield
            except OSError:
                self._ranks.raise_if_failed()  # A rank that failed has then removed our files.
                raise
        except BaseException as error:
            self.clean_up(repr(error))
            raise

    def _settings(self) -> dict[str, object]:
        """Return the arguments that must be the same on all ranks."""
        options = self._options
        location = locate(options.names.path)
        return {
            "prefix and suffix": location if location.is_remote else os.path.abspath(location),
            "num_shards": options.num_shards,
            "compression": options.compression,
        }

    def _open_output(self, all_settings: list[dict[str, object]]) -> str:
        """On the leader, take the output and return the name of its inbox."""
        expected = all_settings[0]
        for rank, settings in enumerate(all_settings):
            for name, value in settings.items():
                if value != expected[name]:
                    raise ArgumentError(
                        f"ranks 0 and {rank} differ in {name}: {expected[name]!r} and {value!r}. "
                        "With group, give every rank's ShardedWriter the same arguments."
                    )
        claim_output(self._options.names.path)  # Against the leader of another group.
        return self._held.enter_context(self._output).open_inbox()

    def _find_inbox(self, name: str) -> Location:
        inbox = self._output.find_inbox(name)
        if inbox is None:
            self._ranks.raise_if_failed()
            raise ArgumentError(
                f"rank {self._ranks.rank} does not see what rank 0 writes in "
                f"{self._output.directory}. Write to a disk that all ranks share or to a bucket, "
                'or pass group="local" for a set on each host.'
            )
        return inbox

    def _publish_all(self, inbox: Location, deliveries: list[dict[str, Any]]) -> list[str]:
        """On the leader, publish what all ranks have delivered, and return the set's paths."""
        _require_same_dtypes(deliveries)
        lengths: dict[str, int] = {}
        for delivery in deliveries:
            lengths.update(delivery["lengths"])
        names = list(lengths)
        if self._options.num_shards is None:  # A rank with no records then adds no shard.
            names = [name for name in names if lengths[name]] or names[:1]
        present = {path.name: path for path in inbox.entries()}
        if missing := [name for name in names if name not in present]:
            raise ArgumentError(
                f"{inbox / missing[0]} has vanished. If another job writes the same set, wait for "
                "it, and run again."
            )
        files = [present[name] for name in names]
        num_shards = self._options.num_shards or len(files)
        if self._is_merged:
            self._stage_merged(split_runs(files, part_sizes(len(files), num_shards)))
            files = []
        # A launcher stops the leader as soon as any rank dies, and the old set is about to go.
        with termination_deferred():
            paths = self._output.publish(self._options.names.of(num_shards), delivered=files)
        self._held.close()  # So that no rank goes on to find hidden files among the shards.
        return paths

    def _stage_merged(self, files_by_shard: list[list[Location]]) -> None:
        for number, files in enumerate(files_by_shard):
            sink = self._output.sink(number, self._options.compression)
            for path in files:
                with path.pinned().open() as file:
                    shutil.copyfileobj(file, sink)
            sink.close()


def _require_same_dtypes(deliveries: list[dict[str, Any]]) -> None:
    key_types = KeyTypes()
    for rank, delivery in enumerate(deliveries):
        try:
            key_types.add(delivery["dtypes"])
        except ArgumentError as error:
            raise ArgumentError(f"rank {rank} disagrees with an earlier rank: {error}") from None

"""Going through the token counts of the records that are to be packed, in bounded memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints, chunks, run_bounds, run_index
from tfbridge.errors import FeatureError
from tfbridge.host.prefetch import Job, run_ahead
from tfbridge.plan.selection import Selection
from tfbridge.records.format.shard import Shard
from tfbridge.records.sources.catalog import Catalog
from tfbridge.text.packing.counts import DAMAGED, MISSING, TokenCounts


class DocumentChunk(NamedTuple):
    """Some consecutive documents.

    Attributes:
        first: the number of the first.
        counts: the tokens of each. A damaged one has none.
        damaged: the numbers of those that are damaged.
        stored, stored_rows: the counts that they come from, and which of its records each is.
    """

    first: int
    counts: Ints
    damaged: Ints
    stored: TokenCounts
    stored_rows: Ints


@dataclass(frozen=True)
class Documents:
    """The records of a catalog that are to be packed, numbered in the order of the `selection`."""

    catalog: Catalog
    selection: Selection | None
    key: str

    @property
    def size(self) -> int:
        return self.selection.size if self.selection else self.catalog.num_records

    @property
    def are_in_stored_order(self) -> bool:
        return self.selection is None or self.selection.is_ascending

    @property
    def shard_bounds(self) -> Ints:
        """The first document of each shard, and then the end. Out of order, all count as one."""
        if self.selection is None:
            return self.catalog.first_records
        if self.selection.is_ascending:
            return self.selection.count_before(self.catalog.first_records)
        return np.array([0, self.size])

    def records(self, documents: Ints) -> Ints:
        """Return the number of each document in the catalog."""
        return self.selection.stored(documents) if self.selection else documents

    def describe(self, document: int) -> str:
        """Say where a document is stored."""
        return self.catalog.describe(int(self.records(np.array([document]))[0]))

    def error(self, document: int, problem: str) -> FeatureError:
        """Return the error for a document that cannot be packed."""
        return FeatureError(f"{self.describe(document)}: feature {self.key!r}: {problem}")

    def read_counts(self, load: Callable[[Shard], TokenCounts]) -> Iterator[DocumentChunk]:
        """Yield all documents. In stored order, only a few shards' counts are held at a time."""
        catalog = self.catalog
        slice_starts = np.array([part.records.start for part in catalog.stretches])
        shifts = slice_starts - catalog.first_records[:-1]  # From a record to its row in its file.
        if not self.are_in_stored_order:
            stored = TokenCounts.joined(list(map(load, catalog.shards)))
            shifts += run_bounds([part.num_records for part in catalog.stretches])[:-1]
            for first, records in self._chunk_records(0, self.size):
                shards = run_index(catalog.first_records, records)
                yield self._chunk(first, stored, records + shifts[shards])
            return
        bounds = self.shard_bounds
        used = np.flatnonzero(np.diff(bounds)).tolist()
        jobs = (Job([functools.partial(load, catalog.shards[number])], list) for number in used)
        with contextlib.closing(run_ahead(jobs, num_threads=1)) as loaded:
            for number, (stored,) in zip(used, loaded):
                for first, records in self._chunk_records(bounds[number], bounds[number + 1]):
                    yield self._chunk(first, stored, records + shifts[number])

    def _chunk_records(self, start: int, stop: int) -> Iterator[tuple[int, Ints]]:
        """Yield some documents in chunks: the number of the first, and the record of each."""
        for numbers in chunks(range(start, stop)):
            yield numbers.start, self.records(np.arange(numbers.start, numbers.stop))

    def _chunk(self, first: int, stored: TokenCounts, stored_rows: Ints) -> DocumentChunk:
        counts = stored.counts.take(stored_rows).astype(np.int64)
        uncounted = np.flatnonzero(counts < 0)
        missing = uncounted[counts[uncounted] == MISSING]
        if len(missing):
            raise self.error(
                first + int(missing[0]),
                "expected a document, found the key absent. Name the right one with key=. To leave "
                f"such records out, call select(dataset.lengths({self.key!r}) > 0) before "
                "packed().",
            )
        damaged = uncounted[counts[uncounted] == DAMAGED]
        counts[damaged] = 0
        return DocumentChunk(first, counts, first + damaged, stored, stored_rows)

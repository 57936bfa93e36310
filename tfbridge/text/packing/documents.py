"""Going through the token counts of the records that are to be packed, in bounded memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints, chunks, run_bounds, run_index
from tfbridge.errors import FeatureError
from tfbridge.host.prefetch import map_in_order
from tfbridge.plan.sampling import Sampling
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
    """The records of a catalog that are to be packed. The `sampling` only selects and orders."""

    catalog: Catalog
    sampling: Sampling
    key: str

    @property
    def size(self) -> int:
        return self.sampling.num_samples

    @property
    def are_in_stored_order(self) -> bool:
        return not self.sampling.needs_random_access

    @property
    def shard_bounds(self) -> Ints:
        """The first document of each shard, and then the end. Out of order, all count as one."""
        return self.sampling.draw_bounds(self.catalog.first_records)

    def records(self, documents: Ints) -> Ints:
        """Return the number of each document in the catalog."""
        return self.sampling.stored(documents)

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
        used_shards = [catalog.shards[number] for number in used]
        with contextlib.closing(map_in_order(load, used_shards, max_threads=1)) as loaded:
            for number, stored in zip(used, loaded):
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

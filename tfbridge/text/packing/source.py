"""The source whose samples are packed rows. A row's payload is the passages of its documents."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.errors import RESTORE, CorruptRecordError, RowError, remap_error_rows
from tfbridge.example.encode import example_of_value
from tfbridge.features.cache import Cache
from tfbridge.pipeline.protocols import Prefetcher, Reader, SourceInfo
from tfbridge.pipeline.record_source import RecordSource
from tfbridge.pipeline.wrappers.caching import read_through_cache
from tfbridge.plan.schedule import BatchIndices
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.sources.record_windows import PayloadSlices
from tfbridge.text.packing.counts import BLOCK_BYTES, block_checksums, count_blocks
from tfbridge.text.packing.documents import Documents
from tfbridge.text.packing.fragments import Fragments, LongValues, Passages, RowPlan
from tfbridge.text.packing.prefetching import RowPrefetcher


class RowPayloads(NamedTuple):
    """What was read for some rows.

    Attributes:
        fragments: the parts of documents that fill the rows.
        passages: what must be decoded for those.
        payloads: an Example for each passage.
        sliced: the indexes of those that hold only their passage, and not the whole record.
        naming_records: turns a passage's `RowError` into its row's, which names the record.
    """

    fragments: Fragments
    passages: Passages
    payloads: Payloads
    sliced: Ints
    naming_records: Callable[[], contextlib.AbstractContextManager[None]]


@dataclass(frozen=True)
class PackedSource:
    """A `Source[RowPayloads]`. `dtype` is that of the documents, and `cache` holds payloads."""

    records: RecordSource
    cache: Cache | None
    documents: Documents
    dtype: str
    plan: RowPlan
    info: SourceInfo

    def open(self, shuffle: bool | str, num_workers: int = 1) -> Reader[RowPayloads]:
        if not self.documents.are_in_stored_order:
            shuffle = True
        return _RowReader(self, shuffle, num_workers)


class _RowReader:
    def __init__(self, source: PackedSource, shuffle: bool | str, num_workers: int) -> None:
        self._source = source
        self._plan = source.plan.with_kernels(source.records.backend)
        self._files = source.records.open(shuffle, num_workers)
        self._records: Reader[Payloads] = self._files
        if source.cache:
            self._records = read_through_cache(self._files, source.cache, source.records.backend)
        self.prefetcher: Prefetcher | None = None
        if prefetcher := self._records.prefetcher:
            self.prefetcher = RowPrefetcher(prefetcher, self._plan, source.documents)

    def read(self, indices: BatchIndices) -> RowPayloads:
        fragments, passages = self._plan.fragments(indices.records)
        naming_records = functools.partial(self._naming_records, fragments, passages)
        with naming_records():
            payloads, sliced = self._read_passages(passages)
        return RowPayloads(fragments, passages, payloads, sliced, naming_records)

    def sizes(self, samples: Ints) -> Ints:
        mean_size = self._source.info.num_bytes // self._plan.num_rows
        return np.broadcast_to(np.int64(mean_size), len(samples))

    def describe(self, sample: int) -> str:
        return f"packed row {sample}"

    def close(self) -> None:
        self._files.close()

    def _read_passages(self, passages: Passages) -> tuple[Payloads, Ints]:
        """Return an Example for each passage, and the indexes of those that are sliced."""
        records = self._source.documents.records(passages.documents)
        found = self._plan.find_sliced(passages)
        if found is None:
            return self._records.read(BatchIndices.of(records)), np.empty(0, np.int64)

        sliced, values = found
        with remap_error_rows(sliced):
            slices = self._read_slices(records[sliced], passages.rows(sliced), values)
        examples: dict[int, bytes | memoryview] = dict(zip(sliced.tolist(), slices))
        whole = np.delete(np.arange(len(records)), sliced)
        if len(whole):
            with remap_error_rows(whole):
                payloads = self._records.read(BatchIndices.of(records[whole]))
            for index, (start, end) in zip(whole.tolist(), payloads.spans()):
                examples[index] = payloads.buffer.data[start:end]
        return Payloads.joined([examples[index] for index in range(len(records))]), sliced

    def _read_slices(self, records: Ints, passages: Passages, values: LongValues) -> list[bytes]:
        """Read and check the blocks that hold some passages. Return an Example of each."""
        stop_bytes = np.minimum(passages.stop_bytes, values.sizes)
        first_blocks = passages.first_bytes // BLOCK_BYTES
        stop_blocks = count_blocks(stop_bytes)
        starts = first_blocks * BLOCK_BYTES
        sizes = np.minimum(stop_blocks * BLOCK_BYTES, values.sizes) - starts
        first_checksums = (values.first_checksums + first_blocks).tolist()

        def check(found: list[memoryview]) -> None:
            for index, (data, first) in enumerate(zip(found, first_checksums)):
                checksums = block_checksums(data)
                expected = values.checksums[first : first + len(checksums)].tolist()
                if len(data) != sizes[index] or checksums != expected:
                    problem = f"its bytes have changed since its tokens were counted. {RESTORE}"
                    raise RowError(index, CorruptRecordError(problem))

        blocks = self._files.read_slices(
            PayloadSlices(records, values.starts + starts, sizes), check
        )
        key = self._source.documents.key
        wanted = zip(
            blocks, (passages.first_bytes - starts).tolist(), (stop_bytes - starts).tolist()
        )
        return [
            example_of_value(key, self._source.dtype, data[start:stop])
            for data, start, stop in wanted
        ]

    @contextlib.contextmanager
    def _naming_records(self, fragments: Fragments, passages: Passages) -> Iterator[None]:
        try:
            yield
        except RowError as failure:
            location = self._source.documents.describe(int(passages.documents[failure.row]))
            error = failure.at(location)
            if isinstance(error, CorruptRecordError):
                error.shared_record = location
            first_fragment = (fragments.passages == failure.row).argmax()
            raise RowError(int(fragments.rows[first_fragment]), error) from None

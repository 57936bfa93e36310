"""Wrappers that keep the fields or payloads of records in shared memory, and read only the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.backends.selection import Backend
from tfbridge.errors import CorruptRecordError, RowError
from tfbridge.features import packing
from tfbridge.features.cache import Cache
from tfbridge.features.feature_trees import RAW
from tfbridge.features.fields import Field
from tfbridge.features.groups import Fields
from tfbridge.host.counters import READ, timed
from tfbridge.pipeline.field_parser import FieldDecoder, FieldParser, ReadFields
from tfbridge.pipeline.outputs import OutputSpec
from tfbridge.pipeline.protocols import (
    Decoder,
    JobLimits,
    MakeJob,
    PassContext,
    Prefetcher,
    Reader,
    ReaderWrapper,
    Source,
    SourceInfo,
)
from tfbridge.pipeline.record_source import RecordSource
from tfbridge.pipeline.wrappers.cache_budget import CacheBudget
from tfbridge.plan.schedule import BatchIndices, RecordRun
from tfbridge.records.format.payloads import Payloads
from tfbridge.records.sources.held_windows import NOT_PRELOADED, Preloaded

# An automatic cache decodes about this much, to estimate whether everything fits.
_SAMPLE_RECORDS = 16
_SAMPLE_BYTES = 4 << 20
# Copying this much from the cache is quicker than handing the job to a thread.
_MAX_QUICK_BYTES = 1 << 20


class CachedParts(NamedTuple):
    """A source and a decoder, and the cache that they use if there is one."""

    source: Source[Payloads]
    decoder: Decoder[Payloads]
    caches: tuple[Cache, ...] = ()


def add_cache(source: RecordSource, decoder: Decoder[Payloads], budget: CacheBudget) -> CachedParts:
    """Wrap both parts in a cache, unless it would hold nothing.

    It keeps the fields that the decoder asks for. If it asks for none, it keeps the payloads.
    """
    parser = FieldParser(RAW, source.backend)
    field_decoder = None
    if isinstance(decoder, FieldDecoder) and (tree := decoder.tree_to_cache()):
        field_decoder = decoder
        parser = replace(decoder.parser, tree=tree)
    cache = _create_cache(source, parser, budget)
    if cache is None:
        return CachedParts(source, decoder)
    if field_decoder is None:
        decoder = _CachedPayloadsDecoder(decoder, _CachedParser(parser, cache))
    else:
        fallback = field_decoder.parser if field_decoder.copies_fields else None
        cached_parser = _CachedParser(parser, cache, fallback)
        decoder = cast("Decoder[Payloads]", replace(field_decoder, parser=cached_parser))
    return CachedParts(_CachedSource(source, cache), decoder, (cache,))


def remove_payload_cache(
    source: Source[object], decoder: Decoder[Any]
) -> tuple[Source[object], Decoder[Any]]:
    """Return the parts that `add_cache` has wrapped in a cache of payloads, or else these."""
    if isinstance(source, _CachedSource) and isinstance(decoder, _CachedPayloadsDecoder):
        return source.source, decoder.decoder
    return source, decoder


def read_through_cache(
    reader: Reader[Payloads], cache: Cache, backend: Backend
) -> Reader[Payloads]:
    """Wrap a reader in the cache of payloads that `add_cache` has made for its source."""
    read_fields = _CachedParser(FieldParser(RAW, backend), cache).open()
    return _CachedPayloadsReader(_CacheAwareReader(reader, cache), read_fields)


def _create_cache(source: RecordSource, parser: FieldParser, budget: CacheBudget) -> Cache | None:
    # An automatic cache holds all or nothing: a part would only displace files in the page cache.
    if budget.is_automatic and not _all_records_fit(source, parser, budget.max_bytes):
        return None
    if not budget.max_bytes:
        return None
    leaves = parser.tree.leaves
    identity = source.catalog.identity, source.backend.name, leaves
    specs = [leaf.form for leaf in leaves]
    return budget.create_cache(identity, specs, source.catalog.num_records)


def _all_records_fit(source: RecordSource, parser: FieldParser, max_bytes: int) -> bool:
    """Decode a few records, and estimate from them whether all would fit in `max_bytes`."""
    catalog = source.catalog
    if not 0 < catalog.num_bytes <= max_bytes:
        return False
    count = _SAMPLE_BYTES * catalog.num_records // catalog.num_bytes
    count = min(max(count, 1), _SAMPLE_RECORDS)
    if catalog.is_indexed and not catalog.inflated_bytes:
        records = np.linspace(0, catalog.num_records - 1, count).astype(np.int64)
    else:  # Only the first ones are cheap to reach.
        records = np.arange(min(count, catalog.num_records))
    read_fields = replace(parser, backend=parser.backend.before_forking()).open()
    with contextlib.closing(source.open("stream")) as reader:
        if reader.prefetcher:
            reader.prefetcher.preload([(0, run) for run in records[:, None]], wants_memory=True)
        try:
            fields = read_fields(reader, BatchIndices.of(records))
        except (RowError, CorruptRecordError):
            return False  # The pass reports it, with its location.
    parts = [part for leaf, field in fields.items() for part in packing.pack(leaf.form, field)]
    sampled_bytes = sum(len(row) for part in parts for row in part)
    return sampled_bytes * catalog.num_records <= max_bytes * len(records)


class _CachedParser(FieldParser):
    """A parser that takes what it can from a cache, and stores the rest there.

    `fallback` is for decoders that copy their fields, and gives them images undecoded. It serves
    where an image cannot be decoded whole, because the decoder may need only an intact part.
    """

    def __init__(
        self, parser: FieldParser, cache: Cache, fallback: FieldParser | None = None
    ) -> None:
        super().__init__(parser.tree, parser.backend, parser.load_codecs)
        self._cache = cache
        self._fallback = fallback

    def open(self) -> ReadFields:
        read_uncached = super().open()
        read_fallback = self._fallback.open() if self._fallback else None
        fallback_leaves = self._fallback.tree.leaves if self._fallback else ()
        may_share = self._fallback is not None

        def read_fields(reader: Reader[Payloads], indices: BatchIndices) -> Fields:
            def read_misses(rows: Ints) -> list[Field]:
                fields = read_uncached(reader, indices.rows(rows))
                return [fields[leaf] for leaf in self.tree.leaves]

            try:
                with timed(READ):
                    fields = self._cache.get_or_decode(indices.records, read_misses, may_share)
            except RowError as failure:
                if read_fallback is None or not isinstance(failure.error, CorruptRecordError):
                    raise
                undecoded = read_fallback(reader, indices)
                fields = [undecoded[leaf] for leaf in fallback_leaves]
            return Fields(dict(zip(self.tree.leaves, fields)))

        return read_fields

    def is_cached(self, records: Ints) -> bool:
        return self._cache.holds(records)

    def is_quick(self, records: Ints) -> bool:
        is_small = self._cache.record_bytes * len(records) <= _MAX_QUICK_BYTES
        return is_small and self.is_cached(records)


@dataclass(frozen=True)
class _CachedPayloadsDecoder:
    """A `Decoder` whose payloads come through a cache."""

    decoder: Decoder[Payloads]
    payload_parser: FieldParser

    @property
    def output(self) -> OutputSpec:
        return self.decoder.output

    @property
    def job_limits(self) -> JobLimits:
        return self.decoder.job_limits

    def open(self, context: PassContext) -> MakeJob[Payloads]:
        make_job = self.decoder.open(context)
        read_fields = self.payload_parser.open()
        return lambda reader, indices: make_job(_CachedPayloadsReader(reader, read_fields), indices)


class _CachedPayloadsReader(ReaderWrapper[Payloads]):
    def __init__(self, reader: Reader[Payloads], read_fields: ReadFields) -> None:
        super().__init__(reader)
        self._read_fields = read_fields

    def read(self, indices: BatchIndices) -> Payloads:
        (field,) = self._read_fields(self.reader, indices).values()
        return Payloads.joined(field.values.tolist())


@dataclass(frozen=True)
class _CachedSource:
    """A `Source` whose readers do not prefetch cached records."""

    source: Source[Payloads]
    cache: Cache

    @property
    def info(self) -> SourceInfo:
        return self.source.info

    def open(self, shuffle: bool | str, num_workers: int = 1) -> Reader[Payloads]:
        return _CacheAwareReader(self.source.open(shuffle, num_workers), self.cache)


class _CacheAwareReader(ReaderWrapper[Payloads]):
    def __init__(self, reader: Reader[Payloads], cache: Cache) -> None:
        super().__init__(reader)
        self._cache = cache

    @property
    def prefetcher(self) -> Prefetcher | None:
        inner = self.reader.prefetcher
        return _UncachedPrefetcher(inner, self._cache) if inner else None


@dataclass(frozen=True)
class _UncachedPrefetcher:
    prefetcher: Prefetcher
    cache: Cache

    def advise(self, samples: Ints) -> None:
        self.prefetcher.advise(self.cache.uncached(samples))

    def preload(self, runs: Sequence[RecordRun], wants_memory: bool) -> Preloaded:
        if all(self.cache.holds(records) for _, records in runs):
            return NOT_PRELOADED
        return self.prefetcher.preload(runs, wants_memory)

"""`cache=`: wrappers that keep fields or payloads in shared memory, and read only the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.errors import ArgumentError, CorruptRecordError, RowError, require_bytes
from tfbridge.features import packing
from tfbridge.features.cache import MIN_LIMIT, Cache
from tfbridge.features.feature_trees import RAW, Reading
from tfbridge.features.fields import Field
from tfbridge.host.memory import total_memory
from tfbridge.pipeline.decoders import Fields, Parsing
from tfbridge.pipeline.parts import (
    Context,
    Decode,
    Decoder,
    Reader,
    ReaderWrapper,
    Source,
    WrappedSource,
)
from tfbridge.pipeline.sources import RecordSource
from tfbridge.plan.schedule import Run
from tfbridge.records.format.payloads import Payloads
from tfbridge.version import VERSION

_AUTO_SHARE = 4
_SAMPLE_RECORDS, _SAMPLE_BYTES = 16, 4 << 20
# Copying this much from the cache is quicker than handing the job to a thread.
_MAX_QUICK_BYTES = 1 << 20


def checked_limit(cache: Any) -> int | str:
    """A `cache=` argument as a number of bytes, or "auto"."""
    if isinstance(cache, str) and cache == "auto":
        return cache
    if cache is None or cache is False:
        return 0
    if isinstance(cache, (str, bool)):
        raise ArgumentError(f'cache must be a number of bytes, "auto" or None, not {cache!r}')
    return require_bytes("cache", cache)


def automatic_share() -> int:
    """The most bytes that "auto" takes."""
    return total_memory() // _AUTO_SHARE


def with_cache(
    source: RecordSource, decoder: Any, kept: Reading | None, limit: int | str
) -> tuple[Source, Decoder, tuple[Cache, ...]]:
    """The two parts wrapped in a cache, and that cache; or as they are, if it would hold nothing.

    It keeps the fields of `kept`, which replace those of the decoder's `parsing`. With None it
    keeps payloads, which suits any decoder.
    """
    reading, catalog, is_automatic = kept or RAW, source.catalog, isinstance(limit, str)
    # From the total, not from what is free, so that ranks agree on it and find one cache.
    size = _automatic_limit(source, reading) if isinstance(limit, str) else limit
    if size < MIN_LIMIT:
        return source, decoder, ()
    identity = repr((VERSION, catalog.identity, source.backend.name, reading.leaves))
    forms, size = [leaf.form for leaf in reading.leaves], min(size, total_memory())
    cache = Cache(identity, forms, catalog.num_records, size, is_automatic)
    # A recipe only reads its fields, where users may write to a tree's.
    is_recipe = decoder.traits.layout is not None
    uncached = decoder.parsing if kept and is_recipe else None
    parsing = _CachedParsing(reading, source.backend, cache, is_recipe, uncached)
    cached = replace(decoder, parsing=parsing) if kept else _Cached(decoder, parsing)
    return WrappedSource(source, partial(_sparing, cache)), cached, (cache,)


@dataclass(frozen=True)
class _CachedParsing(Parsing):
    cache: Cache
    may_share: bool
    # Gives a recipe the same fields with its images undecoded. It serves where one cannot be
    # decoded whole, because the recipe may need only a part of that.
    uncached: Parsing | None = None

    def open(self) -> Callable[[Reader, Ints], Fields]:
        fields_of = super().open()
        uncached_fields_of = self.uncached.open() if self.uncached else None

        def cached_fields_of(reader: Reader, samples: Ints) -> Fields:
            def read(misses: Ints) -> list[Field]:
                return list(fields_of(reader, misses).values())

            try:
                fields = self.cache.through(samples, read, self.may_share)
            except RowError as failure:
                if not (uncached_fields_of and isinstance(failure.error, CorruptRecordError)):
                    raise
                fields = list(uncached_fields_of(reader, samples).values())
            return dict(zip(self.reading.leaves, fields))

        return cached_fields_of

    def is_done(self, samples: Ints) -> bool:
        return self.cache.holds(samples)

    def is_quick(self, samples: Ints) -> bool:
        return self.cache.record_bytes * len(samples) <= _MAX_QUICK_BYTES and self.is_done(samples)


class _Cached:
    """A `Decoder` whose payloads come through a cache."""

    def __init__(self, decoder: Decoder, payloads: Parsing) -> None:
        self._decoder, self._payloads, self.traits = decoder, payloads, decoder.traits

    def open(self, context: Context) -> Decode:
        decode, fields_of = self._decoder.open(context), self._payloads.open()

        def read(reader: Reader, samples: Ints) -> Payloads:
            return Payloads.joined(fields_of(reader, samples)[RAW.tree].values.tolist())

        return lambda own, slots: decode(ReaderWrapper(own, read=partial(read, own)), slots)


def _sparing(cache: Cache, reader: Reader) -> Reader:
    """A reader that prepares for no reads that the cache will spare it."""

    def preload(key: int, runs: Sequence[Run], is_wanted: bool) -> bool:
        is_cached = all(cache.holds(records) for _, records in runs)
        return not is_cached and reader.preload(key, runs, is_wanted)

    def advise(samples: Ints) -> None:
        reader.advise(cache.lacking(samples))

    return ReaderWrapper(reader, preload=preload, advise=advise)


def _automatic_limit(source: RecordSource, reading: Reading) -> int:
    """The limit for "auto". Unless a sample says that all fits, 0: a part would displace files."""
    catalog, limit = source.catalog, automatic_share()
    if not 0 < catalog.num_bytes <= limit:
        return 0
    count = min(max(_SAMPLE_BYTES * catalog.num_records // catalog.num_bytes, 1), _SAMPLE_RECORDS)
    records = np.linspace(0, catalog.num_records - 1, count).astype(np.int64)
    if not catalog.is_indexed or catalog.inflated_bytes:  # Only the first ones are cheap to reach.
        records = np.arange(count := min(count, catalog.num_records))
    backend = source.backend.before_forking()
    with contextlib.closing(source.open("stream")) as reader:
        reader.preload(0, [(0, record) for record in records[:, None]], True)
        try:
            fields = Parsing(reading, backend).open()(reader, records)
        except (RowError, CorruptRecordError):
            return 0  # The pass reports it, with its place.
    parts = [part for leaf, field in fields.items() for part in packing.pack(leaf.form, field)]
    sampled_bytes = sum(len(row) for part in parts for row in part)
    return limit if sampled_bytes * catalog.num_records <= limit * count else 0

"""From `cache=` to a pipeline's cache."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import numpy as np

from tfbridge.errors import ArgumentError, CorruptRecordError, RowError, require_int
from tfbridge.features import packing
from tfbridge.features.cache import MIN_LIMIT, Cache
from tfbridge.features.feature_trees import Reading
from tfbridge.host.memory import total_memory
from tfbridge.pipeline.pipeline import Pipeline
from tfbridge.recipes.recipe import Recipe
from tfbridge.records.sources.held_windows import HeldWindows
from tfbridge.version import VERSION

_AUTO_SHARE = 4
_SAMPLE_RECORDS, _SAMPLE_BYTES = 16, 4 << 20


def checked_limit(cache: Any) -> int | str:
    if isinstance(cache, str) and cache == "auto":
        return cache
    if cache is None or cache is False:
        return 0
    if isinstance(cache, (str, bool)):
        raise ArgumentError(f'cache must be a number of bytes, "auto" or None, not {cache!r}')
    return checked_bytes("cache", cache)


def checked_bytes(name: str, size: Any) -> int:
    """Takes 8e9 as well."""
    return require_int(name, int(size) if isinstance(size, float) and size % 1 == 0 else size, 0)


def with_cache(pipeline: Pipeline, limit: int | str) -> Pipeline:
    is_automatic = isinstance(limit, str)
    # From the total, not from what is free, so that ranks agree on it and find one cache.
    size = _automatic_limit(pipeline) if isinstance(limit, str) else limit
    if size < MIN_LIMIT:
        return pipeline
    reads, catalog = pipeline.reads, pipeline.catalog
    what: Any = reads.leaves if isinstance(reads, Reading) else None
    what = reads._features() if isinstance(reads, Recipe) else what
    identity = repr((VERSION, catalog.identity, pipeline.backend, what))
    forms, size = pipeline.decoder().cached_forms(), min(size, total_memory())
    cache = Cache(identity, forms, catalog.num_records, size, is_automatic)
    return dataclasses.replace(pipeline, cache=cache)


def _automatic_limit(pipeline: Pipeline) -> int:
    """0 unless a sample says that everything fits, as a part would mostly displace the files."""
    catalog, limit = pipeline.catalog, total_memory() // _AUTO_SHARE
    stored_bytes = catalog.num_bytes
    if not 0 < stored_bytes <= limit:
        return 0
    count = min(max(_SAMPLE_BYTES * catalog.num_records // stored_bytes, 1), _SAMPLE_RECORDS)
    records = np.linspace(0, catalog.num_records - 1, count).astype(np.int64)
    if not catalog.is_indexed or catalog.inflated_bytes:  # Only the first ones are cheap to reach.
        records = np.arange(count := min(count, catalog.num_records))
    # TensorFlow must not start here, before workers are forked.
    backend = "python" if pipeline.backend == "tensorflow" else pipeline.backend
    with contextlib.closing(HeldWindows([catalog])) as windows:
        windows.load(0, [(0, record, 1) for record in records.tolist()])
        decoder = dataclasses.replace(pipeline, backend=backend).decoder(windows)
        try:
            fields = decoder.to_cache(records)
        except (RowError, CorruptRecordError):
            return 0  # The pass reports it, with its place.
    parts = [part for pair in zip(decoder.cached_forms(), fields) for part in packing.pack(*pair)]
    sampled_bytes = sum(len(row) for part in parts for row in part)
    return limit if sampled_bytes * catalog.num_records <= limit * count else 0

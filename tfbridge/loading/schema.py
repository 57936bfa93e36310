"""Guessing the keys for `features=None`, so that batches agree on their keys and dtypes."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfbridge.errors import CorruptRecordError, FeatureError
from tfbridge.example import decode, wire
from tfbridge.example.specs import Spec, VarLen
from tfbridge.records.catalog import Catalog
from tfbridge.records.stream import read_file

_MAX_SHARDS, _MAX_RECORDS, _MAX_BYTES = 64, 1024, 32 << 20


class Schema(NamedTuple):
    specs: dict[str, Spec]
    is_open: bool = False  # Keys beyond `specs` are read too.
    unset_keys: tuple[str, ...] = ()  # Seen, but never with a kind.


def sample_schema(catalog: Catalog) -> Schema:
    """Look at the first records of shards spread over the dataset: the same ones on every rank."""
    dtypes: dict[str, str | None] = {}
    has_lists, foreign_in = False, None
    for path, payload in _sample(catalog):
        record = (0, len(payload))
        with contextlib.suppress(CorruptRecordError):  # The pass reports it, with its place.
            for stored_key, feature in decode.entries(payload, record):
                key = decode.key_text(stored_key)
                dtypes[key] = dtypes.get(key) or decode.feature_lists(payload, feature)[0]
            if any(kind != wire.DELIMITED or n > 2 for n, kind, _ in wire.fields(payload, record)):
                foreign_in = foreign_in or path
            has_lists = has_lists or any(decode.entries(payload, record, decode.FEATURE_LISTS))
    if foreign_in and not dtypes:
        raise FeatureError(
            f"{foreign_in}: expected Examples, found other messages, with no features. "
            'Read the payloads with features="raw".'
        )
    if has_lists:
        warnings.warn(
            "the records are SequenceExamples, and only their context is read. For the feature "
            'lists, use features="raw" with transform=decode_sequence_example.',
            stacklevel=4,
        )
    specs: dict[str, Spec] = {key: VarLen(dtype) for key, dtype in sorted(dtypes.items()) if dtype}
    return Schema(specs, True, tuple(sorted(dtypes.keys() - specs.keys())))


def _sample(catalog: Catalog) -> Iterator[tuple[str, bytes]]:
    filled = np.flatnonzero(np.diff(catalog.first_records))
    chosen = filled[:: len(filled) // _MAX_SHARDS + 1]
    for number in chosen:
        path, budget = catalog.shards[number].path, _MAX_BYTES // len(chosen)
        with contextlib.suppress(CorruptRecordError):
            for payload in itertools.islice(read_file(path), _MAX_RECORDS // len(chosen)):
                yield path, payload
                budget -= len(payload)
                if budget < 0:
                    break

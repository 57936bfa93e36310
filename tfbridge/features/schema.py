"""Learning keys and dtypes from a sample, so that batches agree on them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbridge.errors import ArgumentError, CorruptRecordError, FeatureError
from tfbridge.example import decode, wire
from tfbridge.example.specs import Spec, VarLen
from tfbridge.features.fields import Leaf
from tfbridge.features.hints import StoredKeys
from tfbridge.records.format.reading import read_file
from tfbridge.records.sources.catalog import Catalog

_MAX_SHARDS, _MAX_RECORDS, _MAX_BYTES = 64, 1024, 32 << 20
_CHUNK_BYTES = 1 << 17
_GLANCE = 8, 128, 1 << 19  # The same three limits, for a look that every dataset pays for.


class Schema(NamedTuple):
    """The keys and dtypes found in a sample, for `features=None`. Other keys are read too."""

    specs: dict[str, Spec]
    unset_keys: tuple[str, ...]  # Seen, but never with a kind.


def sample_schema(catalog: Catalog) -> Schema:
    """Return the schema of a sample of the records.

    The sample is the first records of shards spread over the dataset: the same ones on every rank.
    """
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
            'lists, name them with FeatureList, or use features="raw" with '
            "transform=decode_sequence_example.",
            stacklevel=4,
        )
    specs: dict[str, Spec] = {key: VarLen(dtype) for key, dtype in sorted(dtypes.items()) if dtype}
    return Schema(specs, tuple(sorted(dtypes.keys() - specs.keys())))


def sample_values(catalog: Catalog, in_lists: bool = False) -> dict[str, list[Any]]:
    """For each key, its values in the sampled records, or in all steps of its feature list."""
    found: dict[str, list[Any]] = {}
    for _, payload in _sample(catalog):
        with contextlib.suppress(CorruptRecordError):
            context, lists = decode.decode_sequence_example(payload)
            for key, steps in (lists if in_lists else {k: [v] for k, v in context.items()}).items():
                found.setdefault(key, []).extend(step for step in steps if step is not None)
    return {key: values for key, values in sorted(found.items()) if values}


def first_records(catalog: Catalog, keys: Sequence[str]) -> list[dict[str, Any]]:
    """For each record of a small sample, the values of those of the `keys` that it holds."""
    records: list[dict[str, Any]] = []
    for _, payload in _sample(catalog, *_GLANCE):
        records.append({})
        with contextlib.suppress(CorruptRecordError):
            for key, feature in decode.entries(payload, (0, len(payload))):
                if (name := decode.key_text(key)) in keys:
                    decode.require_countable(payload, [(key, feature)], decode.FEATURES)
                    if (values := decode.value_of(payload, feature)) is not None:
                        records[-1][name] = values
    return records


def sample_keys(catalog: Catalog) -> list[str]:
    """The keys of the features and the feature lists in the sampled records."""
    keys = _stored_keys(catalog)
    return sorted(keys.features | keys.lists)


def warn_of_absent_keys(catalog: Catalog, leaves: Iterable[Leaf]) -> None:
    """Warn of keys that records may lack, and that every sampled record does lack."""
    wanted = StoredKeys(set(), set())
    for leaf in leaves:
        if leaf.may_be_absent:
            (wanted.lists if leaf.lists else wanted.features).add(leaf.key)
    if not (any(wanted) and catalog.num_records):
        return
    stored = _stored_keys(catalog, until=wanted)
    absent = [(key, False) for key in sorted(wanted.features - stored.features)]
    absent += [(key, True) for key in sorted(wanted.lists - stored.lists)]
    if absent:
        key, is_list = absent[0]
        others = f" Nor are {len(absent) - 1:,} more of the keys." if absent[1:] else ""
        warnings.warn(
            f"feature {key!r} is in none of the sampled records, so it may always be empty or its "
            f"default. {stored.hint(key, is_list)}{others}",
            stacklevel=4,
        )


def _stored_keys(catalog: Catalog, until: StoredKeys | None = None) -> StoredKeys:
    """The keys in the sampled records, or in as few as hold all those of `until`."""
    stored = StoredKeys(set(), set())
    for _, payload in _sample(catalog):
        features, lists = StoredKeys.of(payload)
        stored.features.update(features)
        stored.lists.update(lists)
        if until and until.features <= stored.features and until.lists <= stored.lists:
            break
    return stored


def dtype_learner(catalog: Callable[[], Catalog]) -> Callable[[str, bool], str]:
    """Return a function that gives a key's stored dtype. It samples records on first use."""
    sampled = functools.cache(lambda in_lists: sample_values(catalog(), in_lists))

    def stored_dtype(key: str, in_lists: bool) -> str:
        if key not in (found := sampled(in_lists)):
            raise ArgumentError(
                f"feature {key!r} is in none of the sampled records, which have {list(found)}. "
                "Check its spelling, or give its type. "
                f"{_stored_keys(catalog()).hint(key, in_lists)}"
            )
        return decode.dtype_of(found[key][0])

    return stored_dtype


def _sample(
    catalog: Catalog, shards: int = _MAX_SHARDS, records: int = _MAX_RECORDS, size: int = _MAX_BYTES
) -> Iterator[tuple[str, bytes]]:
    filled = np.flatnonzero(np.diff(catalog.first_records))
    chosen = filled[:: len(filled) // shards + 1]
    for number in chosen:
        path, budget = catalog.shards[number].path, size // len(chosen)
        with contextlib.suppress(CorruptRecordError):
            for payload in itertools.islice(read_file(path, _CHUNK_BYTES), records // len(chosen)):
                yield path, payload
                budget -= len(payload)
                if budget < 0:
                    break

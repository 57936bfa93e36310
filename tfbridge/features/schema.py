"""Learning a dataset's keys and dtypes from a sample of its records, so that all batches agree.

The sample is the first records of shards spread over the dataset: the same ones on every rank.
Damaged records are passed over here. The pass that reads them reports them, with their location.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Union

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import ArgumentError, CorruptRecordError, FeatureError
from tfbridge.example import decode, wire
from tfbridge.example.specs import Spec, VarLen
from tfbridge.features.fields import Leaf
from tfbridge.features.hints import StoredKeys
from tfbridge.records.format.reading import read_file
from tfbridge.records.sources.catalog import Catalog

Values = Union[Array, list[bytes]]  # Those of one feature in one record.


class _SampleSize(NamedTuple):
    max_shards: int
    max_records: int
    max_bytes: int


_FULL_SAMPLE = _SampleSize(max_shards=64, max_records=1024, max_bytes=32 << 20)
# For a check that every dataset pays for.
_SMALL_SAMPLE = _SampleSize(max_shards=8, max_records=128, max_bytes=1 << 19)
_CHUNK_BYTES = 1 << 17


class Schema(NamedTuple):
    """The keys and dtypes found in a sample, for `features=None`. Other keys are read too."""

    specs: dict[str, Spec]
    unset_keys: tuple[str, ...]  # Seen, but never with a kind.


def sample_schema(catalog: Catalog) -> Schema:
    """Return the schema of a sample of the records."""
    dtypes: dict[str, str | None] = {}
    has_lists = False
    path_with_other_messages = None
    for path, payload in _sample_payloads(catalog):
        record = (0, len(payload))
        with contextlib.suppress(CorruptRecordError):
            for stored_key, feature in decode.entries(payload, record):
                key = decode.key_text(stored_key)
                if dtypes.get(key) is None:
                    dtypes[key], _ = decode.feature_value_lists(payload, feature)
            if _has_unknown_fields(payload) and path_with_other_messages is None:
                path_with_other_messages = path
            if not has_lists:
                has_lists = any(decode.entries(payload, record, decode.FEATURE_LISTS))
    if path_with_other_messages and not dtypes:
        raise FeatureError(
            f"{path_with_other_messages}: expected Examples, found other messages, with no "
            'features. Read the payloads with features="raw".'
        )
    if has_lists:
        warnings.warn(
            "the records are SequenceExamples, and only their context is read. For the feature "
            'lists, name them with FeatureList, or use features="raw" with '
            "transform=decode_sequence_example.",
            stacklevel=4,
        )
    specs: dict[str, Spec] = {key: VarLen(dtype) for key, dtype in sorted(dtypes.items()) if dtype}
    return Schema(specs, unset_keys=tuple(sorted(dtypes.keys() - specs.keys())))


def _has_unknown_fields(payload: bytes) -> bool:
    """Return whether a message has a field that neither an Example nor a SequenceExample has."""
    return any(
        wire_type != wire.DELIMITED or number > decode.FEATURE_LISTS
        for number, wire_type, _ in wire.fields(payload, (0, len(payload)))
    )


def sample_values(catalog: Catalog, in_lists: bool = False) -> dict[str, list[Values]]:
    """Return each key's values in the sampled records or, with `in_lists`, in all their steps."""
    found: dict[str, list[Values]] = {}
    for _, payload in _sample_payloads(catalog):
        with contextlib.suppress(CorruptRecordError):
            context, steps_by_key = decode.decode_sequence_example(payload)
            if not in_lists:
                steps_by_key = {key: [values] for key, values in context.items()}
            for key, steps in steps_by_key.items():
                found.setdefault(key, []).extend(step for step in steps if step is not None)
    return {key: values for key, values in sorted(found.items()) if values}


def sample_records(catalog: Catalog, keys: Sequence[str]) -> list[dict[str, Values]]:
    """Return, for each record of a small sample, the values of those `keys` that it holds."""
    records = []
    for _, payload in _sample_payloads(catalog, _SMALL_SAMPLE):
        record = {}
        with contextlib.suppress(CorruptRecordError):
            for stored_key, feature in decode.entries(payload, (0, len(payload))):
                key = decode.key_text(stored_key)
                if key not in keys:
                    continue
                decode.check_value_limit(payload, [(stored_key, feature)], decode.FEATURES)
                values = decode.decode_feature(payload, feature)
                if values is not None:
                    record[key] = values
        records.append(record)
    return records


def sample_keys(catalog: Catalog) -> list[str]:
    """Return the keys of the features and the feature lists in the sampled records."""
    keys = _sample_stored_keys(catalog)
    return sorted(keys.features | keys.lists)


def warn_of_absent_keys(catalog: Catalog, leaves: Iterable[Leaf]) -> None:
    """Warn of keys that records may lack, and that every sampled record does lack."""
    wanted = StoredKeys(set(), set())
    for leaf in leaves:
        if not leaf.may_be_absent:
            continue
        if leaf.lists:
            wanted.lists.add(leaf.key)
        else:
            wanted.features.add(leaf.key)
    if not (wanted.features or wanted.lists) or not catalog.num_records:
        return
    stored = _sample_stored_keys(catalog, until=wanted)
    absent_features = sorted(wanted.features - stored.features)
    absent = absent_features + sorted(wanted.lists - stored.lists)
    if not absent:
        return
    key = absent[0]
    message = (
        f"feature {key!r} is in none of the sampled records, so it may always be empty or its "
        f"default. {stored.hint(key, is_list=not absent_features)}"
    )
    if len(absent) > 1:
        message += f" Nor are {len(absent) - 1:,} more of the keys."
    warnings.warn(message, stacklevel=4)


def dtype_learner(catalog: Callable[[], Catalog]) -> Callable[[str, bool], str]:
    """Return a function that gives a key's stored dtype. It samples records on first use."""

    @functools.cache
    def sampled_values(in_lists: bool) -> dict[str, list[Values]]:
        return sample_values(catalog(), in_lists)

    def stored_dtype(key: str, in_lists: bool) -> str:
        found = sampled_values(in_lists)
        if key not in found:
            hint = _sample_stored_keys(catalog()).hint(key, in_lists)
            raise ArgumentError(
                f"feature {key!r} is in none of the sampled records, which have {list(found)}. "
                f"Check its spelling, or give its type. {hint}"
            )
        return decode.dtype_of(found[key][0])

    return stored_dtype


def _sample_stored_keys(catalog: Catalog, until: StoredKeys | None = None) -> StoredKeys:
    """Return the keys in the sampled records. Stop early once all those of `until` are found."""
    stored = StoredKeys(set(), set())
    for _, payload in _sample_payloads(catalog):
        features, lists = StoredKeys.of(payload)
        stored.features.update(features)
        stored.lists.update(lists)
        if until and until.features <= stored.features and until.lists <= stored.lists:
            break
    return stored


def _sample_payloads(
    catalog: Catalog, size: _SampleSize = _FULL_SAMPLE
) -> Iterator[tuple[str, bytes]]:
    """Yield each sampled record's file and payload."""
    nonempty_shards = np.flatnonzero(np.diff(catalog.first_records))
    stride = len(nonempty_shards) // size.max_shards + 1
    chosen = nonempty_shards[::stride]
    for number in chosen:
        path = catalog.shards[number].path
        max_records = size.max_records // len(chosen)
        bytes_left = size.max_bytes // len(chosen)
        with contextlib.suppress(CorruptRecordError):
            for payload in itertools.islice(read_file(path, _CHUNK_BYTES), max_records):
                yield path, payload
                bytes_left -= len(payload)
                if bytes_left < 0:
                    break

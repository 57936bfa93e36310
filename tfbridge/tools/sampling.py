"""Choosing a sample of records from all over the files, reading it, and parsing it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Ints, run_bounds
from tfbridge.backends.python import reference
from tfbridge.errors import CorruptRecordError, RowError
from tfbridge.example import wire
from tfbridge.example.decode import FEATURE_LISTS, Value, decode_sequence_example
from tfbridge.plan.permutation import Permutation
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.fetch import Fetcher

_RECORDS_AT_ONCE = 32
_BYTES_AT_ONCE = 8 << 20


class ParsedRecord(NamedTuple):
    """The decoded content of a payload.

    `kind` is "SequenceExample" if it has feature lists, "other" if it does not parse, and otherwise
    "Example".
    """

    kind: str
    features: dict[str, Value]
    feature_lists: dict[str, list[Value]]


def choose_records(catalog: Catalog, count: int) -> Ints:
    """Return the numbers of up to `count` records from all over the files, in ascending order.

    They are random with a fixed seed, so no period in the data can fool them. They include each
    file's first and last record, unless those would be over half of `count`.
    """
    total = catalog.num_records
    if count >= total:
        return np.arange(total)
    # The last window of a corpus, or one odd shard, is often the only one of its kind.
    firsts = catalog.first_records[:-1]
    lasts = catalog.first_records[1:] - 1
    file_ends = np.unique(np.concatenate([firsts, lasts]))
    file_ends = file_ends[(file_ends >= 0) & (file_ends < total)]
    if len(file_ends) > count // 2:
        file_ends = file_ends[:0]

    drawn = Permutation(total, np.uint64(0))(np.arange(count))
    others = drawn[~np.isin(drawn, file_ends)]
    return np.union1d(file_ends, others[: count - len(file_ends)])


def read_payloads(catalog: Catalog, records: Ints) -> Iterator[bytes]:
    """Yield the checked payloads of these records, which are in ascending order."""
    with contextlib.closing(Fetcher(catalog, in_order=True)) as fetcher:
        for group in _split_into_fetches(catalog, records):
            try:
                frames = fetcher.fetch(group)
                reference.check(frames)
            except RowError as failure:
                raise failure.at(catalog.describe(int(group[failure.row]))) from None
            yield from frames.copies()


def _split_into_fetches(catalog: Catalog, records: Ints) -> Iterator[Ints]:
    """Yield the records in groups that are few and small enough to fetch at once."""
    for first in range(0, len(records), _RECORDS_AT_ONCE):
        group = records[first : first + _RECORDS_AT_ONCE]
        cumulative_bytes = run_bounds(catalog.sizes(group))[1:]
        fetch_numbers = cumulative_bytes // _BYTES_AT_ONCE
        yield from np.split(group, np.flatnonzero(np.diff(fetch_numbers)) + 1)


def parse_record(payload: bytes) -> ParsedRecord:
    """Decode a payload that may be an Example, a SequenceExample or something else."""
    try:
        # Other messages often parse as empty Examples, but have fields that those lack.
        list(wire.submessages(payload, (0, len(payload)), FEATURE_LISTS))
        features, feature_lists = decode_sequence_example(payload)
    except CorruptRecordError:
        return ParsedRecord("other", {}, {})
    kind = "SequenceExample" if feature_lists else "Example"
    return ParsedRecord(kind, features, feature_lists)

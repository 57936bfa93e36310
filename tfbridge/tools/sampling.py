"""Choosing some records from all over the files, reading them, and telling what they are."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from tfbridge.arrays import Ints, run_bounds
from tfbridge.backends.python import reference
from tfbridge.errors import CorruptRecordError, RowError
from tfbridge.example import wire
from tfbridge.example.decode import Value, decode_sequence_example
from tfbridge.plan.permutation import Permutation
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.fetch import Fetcher

_FETCHED_AT_ONCE, _BYTES_AT_ONCE = 32, 8 << 20
_IMAGE_MAGICS = {b"\xff\xd8\xff": "JPEG", b"\x89PNG": "PNG", b"GIF8": "GIF"}


def spread(catalog: Catalog, count: int) -> Ints:
    """Return the numbers of up to `count` records from all over the files, in ascending order.

    They are random with a fixed seed, so no period in the data can fool them. They include each
    file's first and last record, unless those would be over half of `count`.
    """
    total = catalog.num_records
    if count >= total:
        return np.arange(total)
    # The last window of a corpus, or one odd shard, is often the only one of its kind.
    ends = np.unique(np.concatenate([catalog.first_records[:-1], catalog.first_records[1:] - 1]))
    ends = ends[(ends >= 0) & (ends < total)]
    ends = ends if len(ends) <= count // 2 else ends[:0]
    drawn = Permutation(total, np.uint64(0))(np.arange(count))
    return np.union1d(ends, drawn[~np.isin(drawn, ends)][: count - len(ends)])


def payloads_of(catalog: Catalog, records: Ints) -> Iterator[bytes]:
    """Yield the checked payloads of these records, which are in ascending order."""
    with contextlib.closing(Fetcher(catalog, in_order=True)) as fetcher:
        for group in _groups(catalog, records):
            try:
                reference.check(frames := fetcher.fetch(group))
            except RowError as failure:
                raise failure.at(catalog.describe(int(group[failure.row]))) from None
            yield from frames.copies()


def _groups(catalog: Catalog, records: Ints) -> Iterator[Ints]:
    for first in range(0, len(records), _FETCHED_AT_ONCE):
        group = records[first : first + _FETCHED_AT_ONCE]
        stretches = run_bounds(catalog.sizes(group))[1:] // _BYTES_AT_ONCE
        yield from np.split(group, np.flatnonzero(np.diff(stretches)) + 1)


def parsed(payload: bytes) -> tuple[str, dict[str, Value], dict[str, list[Value]]]:
    """Return a payload's kind, its features, and its feature lists.

    The kind is "SequenceExample" if it has feature lists, "other" if it does not parse, and
    otherwise "Example".
    """
    try:
        # Other messages often parse as empty Examples, but have fields that those lack.
        list(wire.submessages(payload, (0, len(payload)), 2))
        context, lists = decode_sequence_example(payload)
    except CorruptRecordError:
        return "other", {}, {}
    return "SequenceExample" if lists else "Example", context, lists


def image_format(value: bytes) -> str | None:
    """Return "JPEG", "PNG", "GIF", "WebP" or "BMP" by the first bytes of a value, or else None."""
    if value[:4] == b"RIFF" and value[8:12] == b"WEBP":
        return "WebP"
    if value[:2] == b"BM" and value[6:10] == bytes(4):
        return "BMP"
    return next((name for magic, name in _IMAGE_MAGICS.items() if value.startswith(magic)), None)

"""Counts, sizes and the schema of files, and their records as JSON."""

from __future__ import annotations

import base64
import contextlib
import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.backends.python import reference
from tfbridge.errors import CorruptRecordError, RowError, require_int
from tfbridge.example import wire
from tfbridge.example.decode import Value, decode_sequence_example, dtype_of
from tfbridge.plan.permutation import Permutation
from tfbridge.records.format.framing import OVERHEAD
from tfbridge.records.sources.catalog import Catalog
from tfbridge.records.sources.fetch import Fetcher
from tfbridge.storage.discovery import Path, Paths
from tfbridge.tools.common import Report, progress

_MEASURED_AT_ONCE = 1 << 20
_FETCHED_AT_ONCE = 32
_IMAGE_MAGICS = {b"\xff\xd8\xff": "JPEG", b"\x89PNG": "PNG", b"GIF8": "GIF"}


def inspect_records(
    paths: Paths, *, sample: int = 1000, records: int = 0, index_dir: Path | None = None
) -> Report:
    """Return the counts and sizes of TFRecord files, and the schema of a sample of their records.

    Args:
        paths: a file, directory, glob, "name@N" or fsspec URL, or a list of those.
        sample: how many records, from all over the files, to learn the schema from; 0 for all.
        records: how many of the first records to return in `examples`.
        index_dir: where indexes are kept; by default the user's cache.

    Returns:
        A dict, ready for JSON.

        `files`: for each file, its `path`, its number of `records`, its stored size in `bytes`,
            and its `compression`, which is "gzip", "zlib" or None.
        `records`, `bytes`: the totals of those.
        `record_bytes`: the `min`, `mean` and `max` size of all the payloads, uncompressed.
        `sampled`: the number of records in the sample.
        `kinds`: how many of those are an `Example`, a `SequenceExample` with feature lists, or
            `other`. A kind is present only if it was found.
        `features`: a summary of each feature in the sample, by name. `dtypes` lists the types
            found, and `images` the image formats. `present` counts the records in which it is
            set. `min_length` and `max_length` count its values, or are None if it is never set.
        `feature_lists`: the same for each feature list, where the lengths are those of one step.
        `spec`: source code for `features=`. It is '"raw"' if the sample has feature lists or
            `other` records, or no feature of a single type.
        `examples`: the first records. An Example is a dict of each feature's values. A
            SequenceExample has such a dict as `context`, and its steps as `feature_lists`. Bytes
            are text if they are UTF-8. Other bytes, and `other` records, are a dict with the one
            key `base64`. NaN and infinities are strings.
    """
    sample, records = require_int("sample", sample, 0), require_int("records", records, 0)
    catalog = Catalog(paths, index_dir)
    chosen = spread(catalog, sample or catalog.num_records)
    kinds: Counter[str] = Counter()
    features: dict[str, Report] = {}
    feature_lists: dict[str, Report] = {}
    with progress("Sampling", len(chosen), " records") as bar:
        for payload in payloads_of(catalog, chosen):
            kind, context, lists = parsed(payload)
            kinds[kind] += 1
            for key, value in context.items():
                _note(features, key, [value])
            for key, steps in lists.items():
                _note(feature_lists, key, steps)
            bar.update()

    counts = np.diff(catalog.first_records).tolist()
    first = payloads_of(catalog, np.arange(min(records, catalog.num_records)))
    return {
        "files": [
            {
                "path": s.path.reported,
                "records": count,
                "bytes": s.size,
                "compression": s.compression,
            }
            for s, count in zip(catalog.shards, counts)
        ],
        "records": catalog.num_records,
        "bytes": sum(shard.size for shard in catalog.shards),
        "record_bytes": _payload_sizes(catalog),
        "sampled": len(chosen),
        "kinds": dict(kinds),
        "features": dict(sorted(features.items())),
        "feature_lists": dict(sorted(feature_lists.items())),
        "spec": _spec(features, len(chosen), is_raw=bool(kinds["other"] or feature_lists)),
        "examples": [_for_json(payload) for payload in first],
    }


def _payload_sizes(catalog: Catalog) -> dict[str, int]:
    extremes, total = [], catalog.num_records
    for first in range(0, total, _MEASURED_AT_ONCE):
        _, starts, ends = catalog.spans(np.arange(first, min(first + _MEASURED_AT_ONCE, total)))
        extremes += [int(summary(ends - starts)) - OVERHEAD for summary in (np.min, np.max)]
    mean = catalog.num_bytes // total - OVERHEAD if total else 0
    return {"min": min(extremes, default=0), "mean": mean, "max": max(extremes, default=0)}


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
        for first in range(0, len(records), _FETCHED_AT_ONCE):
            group = records[first : first + _FETCHED_AT_ONCE]
            try:
                reference.check(frames := fetcher.fetch(group))
            except RowError as failure:
                raise failure.at(catalog.describe(int(group[failure.row]))) from None
            yield from frames.copies()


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


def _note(summaries: dict[str, Report], key: str, values: list[Value]) -> None:
    """Add one record's feature, or the steps of its feature list, to the summary of `key`."""
    blank = {"dtypes": [], "present": 0, "min_length": None, "max_length": None, "images": []}
    summary, found = summaries.setdefault(key, blank), [own for own in values if own is not None]
    lengths = {*map(len, found), summary["min_length"], summary["max_length"]} - {None}
    formats = (image_format(item) for own in found if isinstance(own, list) for item in own)
    summary["present"] += bool(found)
    summary["dtypes"] = sorted({*summary["dtypes"], *map(dtype_of, found)})
    summary["images"] = sorted({*summary["images"], *filter(None, formats)})
    summary.update(min_length=min(lengths, default=None), max_length=max(lengths, default=None))


def _spec(features: dict[str, Report], sampled: int, is_raw: bool) -> str:
    """Return source code for a `features=` that fits these summaries."""
    lines, usable = [], 0
    for key, summary in sorted(features.items()):
        # Python reads JSON's escapes too, except for its surrogate pairs.
        name = json.dumps(key) if key.isascii() else ascii(key)
        dtypes, length = summary["dtypes"], summary["max_length"]
        if len(dtypes) != 1:
            lines.append(f"    # {name} is {' and '.join(dtypes) or 'always unset'}")
            continue
        usable += 1
        if summary["present"] == sampled and summary["min_length"] == length > 0:
            lines.append(
                f'    {name}: FixedLen({() if length == 1 else (length,)}, "{dtypes[0]}"),'
            )
        else:
            lines.append(f'    {name}: VarLen("{dtypes[0]}"),')
    return "\n".join(["{", *lines, "}"]) if usable and not is_raw else '"raw"'


def _for_json(payload: bytes) -> Any:
    kind, context, lists = parsed(payload)
    if kind == "other":
        return {"base64": base64.b64encode(payload).decode()}
    features = {key: _json_values(value) for key, value in sorted(context.items())}
    if kind == "Example":
        return features
    steps = {key: list(map(_json_values, values)) for key, values in sorted(lists.items())}
    return {"context": features, "feature_lists": steps}


def _json_values(values: Value) -> Any:
    if values is None or isinstance(values, list):
        return values and list(map(_json_bytes, values))
    if values.dtype.kind == "i":
        return values.tolist()
    # The shortest decimal that gives the same float32. JSON has no number for NaN or infinity.
    return [float(str(value)) if math.isfinite(value) else str(value) for value in values]


def _json_bytes(value: bytes) -> Any:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}

"""Counts, sizes and the schema of files, and their records as JSON."""

from __future__ import annotations

import base64
import math
from typing import Any

import numpy as np

from tfbridge.backends.selection import Backend, backend_for
from tfbridge.errors import require_bytes, require_int
from tfbridge.example.decode import Value
from tfbridge.records.format.framing import OVERHEAD
from tfbridge.records.format.sniffing import find_shards
from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.discovery import Path, Paths, listed
from tfbridge.storage.naming.listing import Listing
from tfbridge.tools.common import Report, progress
from tfbridge.tools.inspect.spec_source import spec_source
from tfbridge.tools.inspect.summaries import Survey
from tfbridge.tools.sampling import parsed, payloads_of, spread

_MEASURED_AT_ONCE = 1 << 20
_SAMPLE_OVER_JOB = 8  # Python gets through a sample faster than through a tool's whole job.
_MIN_SAMPLE = 4  # Of fewer, any length would seem to be fixed.


def inspect_records(
    paths: Paths,
    *,
    sample: int = 1000,
    records: int = 0,
    index_dir: Path | None = None,
    sample_bytes: int = 128 << 20,
) -> Report:
    """Return the counts and sizes of TFRecord files, and the schema of a sample of their records.

    Args:
        paths: a file, directory, glob, "name@N" or fsspec URL, or a list of those.
        sample: how many records, from all over the files, to learn the schema from; 0 for all.
        records: how many of the first records to return in `examples`.
        index_dir: where indexes are kept; by default the user's cache.
        sample_bytes: about the most bytes to sample, unless `sample` is 0. At least 4 records are.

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
            `min_bytes` and `max_bytes` are the total size of its values, if they are bytes.
        `feature_lists`: the same for each feature list, where the lengths are those of one step.
        `spec`: source code for `features=`. It is '"raw"' if the sample has `other` records, or
            no feature of a single type.
        `examples`: the first records. An Example is a dict of each feature's values. A
            SequenceExample has such a dict as `context`, and its steps as `feature_lists`. Bytes
            are text if they are UTF-8. Other bytes, and `other` records, are a dict with the one
            key `base64`. NaN and infinities are strings.
        `passed_over`: only if there are any, the markers, sidecars and subdirectories that a
            directory holds or a glob matches beside the files.
    """
    sample, records = require_int("sample", sample, 0), require_int("records", records, 0)
    budget, names = require_bytes("sample_bytes", sample_bytes), listed(paths)
    listing = Listing()
    catalog = Catalog(find_shards(names, listing=listing), index_dir)
    passed_over = listing.passed_over
    mean = catalog.num_bytes // max(catalog.num_records, 1) + 1
    chosen = spread(catalog, min(sample, max(budget // mean, _MIN_SAMPLE)) or catalog.num_records)
    survey = Survey(Backend(backend_for(mean * len(chosen) // _SAMPLE_OVER_JOB)))
    with progress("Sampling", len(chosen), " records") as bar:
        for payload in payloads_of(catalog, chosen):
            survey.add(payload)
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
        "kinds": dict(survey.kinds),
        "features": {key: own.report() for key, own in sorted(survey.features.items())},
        "feature_lists": {key: own.report() for key, own in sorted(survey.lists.items())},
        "spec": spec_source(survey),
        "examples": [_for_json(payload) for payload in first],
        **({"passed_over": passed_over} if passed_over else {}),
    }


def _payload_sizes(catalog: Catalog) -> dict[str, int]:
    extremes, total = [], catalog.num_records
    for first in range(0, total, _MEASURED_AT_ONCE):
        _, starts, ends = catalog.spans(np.arange(first, min(first + _MEASURED_AT_ONCE, total)))
        extremes += [int(summary(ends - starts)) - OVERHEAD for summary in (np.min, np.max)]
    mean = catalog.num_bytes // total - OVERHEAD if total else 0
    return {"min": min(extremes, default=0), "mean": mean, "max": max(extremes, default=0)}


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

"""Reporting the counts, sizes and schema of TFRecord files, and their records as JSON."""

from __future__ import annotations

import base64
import math

import numpy as np

from tfbridge.backends.selection import Backend, backend_for
from tfbridge.errors import require_bytes, require_int
from tfbridge.example.decode import Value
from tfbridge.records.format.framing import OVERHEAD
from tfbridge.records.format.sniffing import find_shards
from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.discovery import Path, Paths, locate_all
from tfbridge.storage.naming.listing import Listing
from tfbridge.tools.common import Report, progress
from tfbridge.tools.inspect.recognition import recognise
from tfbridge.tools.inspect.spec_source import format_specs
from tfbridge.tools.inspect.summaries import FeatureSummary, SampleSummary
from tfbridge.tools.sampling import choose_records, parse_record, read_payloads

_RECORDS_MEASURED_AT_ONCE = 1 << 20
# The backend is chosen by a job's size. Python gets through a sample about this much faster than
# through another tool's job of as many bytes.
_SAMPLING_SPEEDUP = 8
_MIN_SAMPLE = 4  # Of fewer records, any length would seem to be fixed.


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
        `job`, `recipe`: only for records that are recognised as being for "detection",
            "segmentation" or "video": that word, and source code for the recipe that reads them.
        `examples`: the first records. An Example is a dict of each feature's values. A
            SequenceExample has such a dict as `context`, and its steps as `feature_lists`. Bytes
            are text if they are UTF-8. Other bytes, and `other` records, are a dict with the one
            key `base64`. NaN and infinities are strings.
        `passed_over`: only if there are any, the markers, sidecars and subdirectories that a
            directory holds or a glob matches beside the files.
    """
    sample = require_int("sample", sample, 0)
    records = require_int("records", records, 0)
    sample_bytes = require_bytes("sample_bytes", sample_bytes)
    listing = Listing()
    catalog = Catalog(find_shards(locate_all(paths), listing=listing), index_dir)
    passed_over = listing.passed_over

    summary = _summarize_sample(catalog, sample, sample_bytes)
    first_payloads = read_payloads(catalog, np.arange(min(records, catalog.num_records)))
    report: Report = {
        "files": _report_files(catalog),
        "records": catalog.num_records,
        "bytes": sum(shard.size for shard in catalog.shards),
        "record_bytes": _report_payload_sizes(catalog),
        "sampled": summary.num_records,
        "kinds": dict(summary.kinds),
        "features": _report_features(summary.features),
        "feature_lists": _report_features(summary.feature_lists),
        "spec": format_specs(summary),
        "examples": [_record_to_json(payload) for payload in first_payloads],
    }
    if job := recognise(summary, catalog):
        report["job"] = job.kind
        report["recipe"] = job.recipe_source()
    if passed_over:
        report["passed_over"] = passed_over
    return report


def _summarize_sample(catalog: Catalog, max_records: int, max_bytes: int) -> SampleSummary:
    """Read a sample within these limits, or every record if `max_records` is 0."""
    mean_bytes = catalog.num_bytes // max(catalog.num_records, 1) + 1
    if max_records == 0:
        count = catalog.num_records
    else:
        count = min(max_records, max(max_bytes // mean_bytes, _MIN_SAMPLE))
    chosen = choose_records(catalog, count)
    summary = SampleSummary(Backend(backend_for(mean_bytes * len(chosen) // _SAMPLING_SPEEDUP)))
    with progress("Sampling", len(chosen), " records") as bar:
        for payload in read_payloads(catalog, chosen):
            summary.add(payload)
            bar.update()
    return summary


def _report_files(catalog: Catalog) -> list[Report]:
    counts = np.diff(catalog.first_records).tolist()
    return [
        {
            "path": shard.path.reported,
            "records": count,
            "bytes": shard.size,
            "compression": shard.compression,
        }
        for shard, count in zip(catalog.shards, counts)
    ]


def _report_features(summaries: dict[str, FeatureSummary]) -> dict[str, Report]:
    return {key: summaries[key].report() for key in sorted(summaries)}


def _report_payload_sizes(catalog: Catalog) -> dict[str, int]:
    total = catalog.num_records
    if total == 0:
        return {"min": 0, "mean": 0, "max": 0}
    minimums = []
    maximums = []
    for first in range(0, total, _RECORDS_MEASURED_AT_ONCE):
        stop = min(first + _RECORDS_MEASURED_AT_ONCE, total)
        _, starts, ends = catalog.spans(np.arange(first, stop))
        frame_sizes = ends - starts
        minimums.append(int(frame_sizes.min()))
        maximums.append(int(frame_sizes.max()))
    return {
        "min": min(minimums) - OVERHEAD,
        "mean": catalog.num_bytes // total - OVERHEAD,
        "max": max(maximums) - OVERHEAD,
    }


def _record_to_json(payload: bytes) -> object:
    record = parse_record(payload)
    if record.kind == "other":
        return _base64_json(payload)
    features = {key: _values_to_json(record.features[key]) for key in sorted(record.features)}
    if record.kind == "Example":
        return features
    feature_lists = {}
    for key in sorted(record.feature_lists):
        feature_lists[key] = [_values_to_json(step) for step in record.feature_lists[key]]
    return {"context": features, "feature_lists": feature_lists}


def _values_to_json(values: Value) -> object:
    if values is None:
        return None
    if isinstance(values, list):
        return [_bytes_to_json(value) for value in values]
    if values.dtype.kind == "i":
        return values.tolist()
    # The shortest decimal that gives the same float32. JSON has no number for NaN or infinity.
    return [float(str(value)) if math.isfinite(value) else str(value) for value in values]


def _bytes_to_json(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return _base64_json(value)


def _base64_json(data: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(data).decode()}

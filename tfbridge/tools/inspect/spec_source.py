"""Writing source code for a `features=` argument that fits a sample of records."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Union

from tfbridge.example.encoded import EncodedImage, RawArray, SerializedTensor
from tfbridge.example.specs import FeatureList, FixedLen, VarLen
from tfbridge.tools.inspect.summaries import FeatureSummary, SampleSummary
from tfbridge.tools.specs import PLAIN, encoded_spec, feature_spec, key_source, spec_line

_Spec = Union[FixedLen, VarLen, FeatureList, EncodedImage, RawArray, SerializedTensor]

_DEFAULT_FOR_NULLS = {"int64": -1, "float32": math.nan}


def format_specs(sample: SampleSummary) -> str:
    """Return source code for a dict of specs, or '"raw"' if no spec can read the records.

    It is a pair of dicts if a feature list has the same key as a feature.
    """
    feature_specs = {
        key: _choose_feature_spec(summary, sample.num_records)
        for key, summary in sample.features.items()
    }
    list_specs = {
        key: _choose_list_spec(summary, sample.num_records)
        for key, summary in sample.feature_lists.items()
    }
    has_spec = any(feature_specs.values()) or any(list_specs.values())
    if sample.kinds["other"] or not has_spec:
        return '"raw"'

    feature_lines = _format_entries(sample.features, feature_specs)
    list_lines = _format_entries(sample.feature_lists, list_specs)
    if sample.features.keys() & sample.feature_lists.keys():
        return "\n".join(["({", *feature_lines, "}, {", *list_lines, "})"])
    return "\n".join(["{", *feature_lines, *list_lines, "}"])


def _format_entries(
    summaries: Mapping[str, FeatureSummary], specs: Mapping[str, _Spec | None]
) -> list[str]:
    """Return a line for each key: its spec, or a comment on why it has none."""
    lines = []
    for key in sorted(summaries):
        summary = summaries[key]
        spec = specs[key]
        if spec is None:
            dtypes = " and ".join(sorted(summary.dtypes)) or "always unset"
            lines.append(f"    # {key_source(key)} is {dtypes}")
        else:
            lines.append(spec_line(key, spec, _comment_on(summary)))
    return lines


def _choose_feature_spec(summary: FeatureSummary, num_sampled: int) -> _Spec | None:
    if len(summary.dtypes) == 1:
        (dtype,) = summary.dtypes
        shape = None
        if summary.num_present == num_sampled:
            shape = _fixed_shape(summary.lengths)
        return feature_spec(dtype, shape, summary.encodings)
    shape = _fixed_shape(summary.number_lengths)
    if not summary.has_nulls_as_bytes or shape is None:
        return None
    (dtype,) = summary.dtypes - {"bytes"}
    return FixedLen(shape, dtype, [_DEFAULT_FOR_NULLS[dtype]] * math.prod(shape))


def _choose_list_spec(summary: FeatureSummary, num_sampled: int) -> FeatureList | None:
    if len(summary.dtypes) != 1:
        return None
    (dtype,) = summary.dtypes
    shape = _fixed_shape(summary.lengths)
    if summary.has_unset or shape is None:
        return FeatureList(dtype)
    allow_missing = summary.num_with_key < num_sampled
    if shape == ():
        encoded = encoded_spec(summary.encodings)
        if encoded is not None:
            return FeatureList(encoded, allow_missing=allow_missing)
    return FeatureList(dtype, shape, allow_missing=allow_missing)


def _fixed_shape(lengths: set[int]) -> tuple[int, ...] | None:
    """Return the shape of a feature that had these lengths, or None if they vary or are 0."""
    if len(lengths) != 1 or lengths == {0}:
        return None
    if lengths == {1}:
        return ()
    return tuple(lengths)


def _comment_on(summary: FeatureSummary) -> str:
    """Return a comment for a feature's line of code, or "" if there is nothing to point out."""
    if summary.has_nulls_as_bytes:
        return "Some records have empty bytes for a null. Choose the default that they get."
    # One short text is a name. Many are not, as a value for each pixel can look like text too.
    is_name = summary.is_short_text and summary.lengths == {1}
    if len(summary.byte_sizes) != 1 or PLAIN not in summary.encodings or is_name:
        return ""
    (size,) = summary.byte_sizes
    if size == 0:
        return ""
    return f'Always {size} bytes: it may be a RawArray, such as RawArray(({size},), "uint8").'

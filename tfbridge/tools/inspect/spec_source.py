"""Source code for a `features=` that fits a survey's records."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from tfbridge.example.specs import FeatureList, FixedLen
from tfbridge.tools.inspect.summaries import Summary, Survey
from tfbridge.tools.specs import PLAIN, encoded_spec, feature_spec, key_source, spec_line

_DEFAULT_FOR_NULLS = {"int64": -1, "float32": math.nan}


def spec_source(survey: Survey) -> str:
    """A dict, or a pair of them if a feature list has the key of a feature; or else '"raw"'."""
    sampled = sum(survey.kinds.values())
    context = _specs(survey.features, lambda summary: _feature(summary, sampled))
    lists = _specs(survey.lists, lambda summary: _feature_list(summary, sampled))
    if survey.kinds["other"] or not (context or lists):
        return '"raw"'
    between = ["}, {"] if survey.features.keys() & survey.lists.keys() else []
    opening, closing = ("({", "})") if between else "{}"
    lines = [*_lines(survey.features, context), *between, *_lines(survey.lists, lists)]
    return "\n".join([opening, *lines, closing])


def _specs(summaries: Mapping[str, Summary], choose: Callable[[Summary], Any]) -> dict[str, Any]:
    """Return the spec of each key that one can read."""
    return {key: spec for key, summary in summaries.items() if (spec := choose(summary))}


def _lines(summaries: Mapping[str, Summary], specs: Mapping[str, Any]) -> list[str]:
    lines = []
    for key, summary in sorted(summaries.items()):
        if key in specs:
            lines.append(spec_line(key, specs[key], _remark(summary)))
        else:
            dtypes = " and ".join(sorted(summary.dtypes)) or "always unset"
            lines.append(f"    # {key_source(key)} is {dtypes}")
    return lines


def _feature(summary: Summary, sampled: int) -> Any:
    if len(summary.dtypes) == 1:
        (dtype,) = summary.dtypes
        shape = _shape(summary.lengths) if summary.present == sampled else None
        return feature_spec(dtype, shape, summary.encodings)
    shape = _shape(summary.number_lengths)
    if not summary.has_nulls_as_bytes or shape is None:
        return None
    (dtype,) = summary.dtypes - {"bytes"}
    return FixedLen(shape, dtype, [_DEFAULT_FOR_NULLS[dtype]] * math.prod(shape))


def _feature_list(summary: Summary, sampled: int) -> FeatureList | None:
    if len(summary.dtypes) != 1:
        return None
    (dtype,) = summary.dtypes
    shape = _shape(summary.lengths)
    if summary.has_unset or shape is None:
        return FeatureList(dtype)
    allow_missing = summary.listed < sampled
    if shape == () and (encoded := encoded_spec(summary.encodings)):
        return FeatureList(encoded, allow_missing=allow_missing)
    return FeatureList(dtype, shape, allow_missing=allow_missing)


def _shape(lengths: set[int]) -> tuple[int, ...] | None:
    """Return the shape of a feature that was seen with these lengths, or None if it varies."""
    if len(lengths) != 1 or not (length := min(lengths)):
        return None
    return () if length == 1 else (length,)


def _remark(summary: Summary) -> str:
    if summary.has_nulls_as_bytes:
        return "Some records have empty bytes for a null. Choose the default that they get."
    # Short text of one length is a name. A value for each pixel can look like it too.
    is_name = summary.is_short_text and summary.lengths == {1}
    if len(summary.sizes) != 1 or PLAIN not in summary.encodings or is_name:
        return ""
    if not (size := min(summary.sizes)):
        return ""
    return f'Always {size} bytes: it may be a RawArray, such as RawArray(({size},), "uint8").'

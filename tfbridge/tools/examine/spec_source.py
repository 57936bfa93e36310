"""Source code for a `features=` that fits a survey's records."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping

from tfbridge.tools.examine.summaries import Summary, Survey

_IMAGES = {"colour", "grey", "palette", "deep"}


def spec_source(survey: Survey) -> str:
    """A dict, or a pair of them if a feature list has the key of a feature; or else '"raw"'."""
    summaries = [*survey.features.values(), *survey.lists.values()]
    sampled = sum(survey.kinds.values())
    if survey.kinds["other"] or not any(len(own.dtypes) == 1 for own in summaries):
        return '"raw"'
    context = _lines(survey.features, lambda own: _feature(own, sampled))
    lists = _lines(survey.lists, lambda own: _feature_list(own, sampled))
    between = ["}, {"] if survey.features.keys() & survey.lists.keys() else []
    opening, closing = ("({", "})") if between else "{}"
    return "\n".join([opening, *context, *between, *lists, closing])


def key_source(key: str) -> str:
    """A key as a string literal."""
    # Python reads JSON's escapes too, except for its surrogate pairs.
    return json.dumps(key) if key.isascii() else ascii(key)


def _lines(summaries: Mapping[str, Summary], spec: Callable[[Summary], str]) -> list[str]:
    lines = []
    for key, own in sorted(summaries.items()):
        name = key_source(key)
        if len(own.dtypes) == 1:
            lines.append(f"    {name}: {spec(own)},{_remark(own)}")
        else:
            lines.append(f"    # {name} is {' and '.join(sorted(own.dtypes)) or 'always unset'}")
    return lines


def _feature(own: Summary, sampled: int) -> str:
    (dtype,), shape = own.dtypes, _shape(own)
    if own.present < sampled or shape is None:
        return f'VarLen("{dtype}")'
    return _encoded(own) or f'FixedLen({shape}, "{dtype}")'


def _feature_list(own: Summary, sampled: int) -> str:
    (dtype,), shape = own.dtypes, _shape(own)
    if own.has_unset or shape is None:
        return f'FeatureList("{dtype}")'
    steps = _encoded(own) or f'"{dtype}", {shape}'
    return f"FeatureList({steps}{', allow_missing=True' * (own.listed < sampled)})"


def _shape(own: Summary) -> tuple[int, ...] | None:
    if len(own.lengths) > 1 or not (length := min(own.lengths)):
        return None
    return () if length == 1 else (length,)


def _encoded(own: Summary) -> str | None:
    """The spec that decodes all the values that were seen, if each was alone in its feature."""
    kinds = own.encodings
    if own.lengths != {1} or not kinds:
        return None
    if kinds <= _IMAGES:
        if "deep" in kinds:
            return 'EncodedImage(0, "uint16", like="pillow")'
        if kinds == {"grey"}:
            return "EncodedImage(1)"
        return "EncodedImage()" if "colour" in kinds else 'EncodedImage(0, like="pillow")'
    if not all(isinstance(kind, tuple) for kind in kinds):
        return None
    if len({(dtype, len(shape)) for dtype, shape in kinds}) > 1:
        return None
    dtypes, shapes = zip(*kinds)
    shape = tuple(sizes[0] or -1 if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes))
    return f'SerializedTensor({shape}, "{dtypes[0]}")'


def _remark(own: Summary) -> str:
    is_mask = "palette" in own.encodings and own.encodings <= {"palette", "grey"}
    if is_mask and own.lengths == {1}:
        return "  # A palette's indexes. For its colours, use EncodedImage()."
    # Short text of one length is a name. A value for each pixel can look like it too.
    is_name = own.encodings == {"text"} and own.lengths == {1}
    is_plain = "bytes" in own.encodings or own.encodings == {"text"}
    if len(own.sizes) != 1 or not is_plain or is_name or not (size := min(own.sizes)):
        return ""
    return f'  # Always {size} bytes: it may be a RawArray, such as RawArray(({size},), "uint8").'

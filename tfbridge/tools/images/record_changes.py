"""The two ways in which `optimize` changes a record: without loss, and with smaller images.

In each, `prepared` may run on any thread, and `finished` takes its results in the records' order.
"""

from __future__ import annotations

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from tfbridge.example.wire import Span
from tfbridge.tools.examine.sampling import image_format
from tfbridge.tools.images import shrinking
from tfbridge.tools.images.record_editing import Stored, features_in, integers, jpegs_in, replaced
from tfbridge.tools.images.restart_markers import DAMAGED, Rewriter, Versions
from tfbridge.tools.images.shrinking import Shrinker, Size

_COORDINATES = re.compile(r"(^|[/_])(b?box(es)?|[xy]_?m(in|ax)s?|keypoints?(/[xy])?)$")


class Marking:
    """Gives a record's JPEGs restart markers, and counts their `outcomes`."""

    def __init__(self, keys: Collection[str]) -> None:
        self._keys, self._rewriter = keys, Rewriter()
        self.outcomes, self.begin_file = self._rewriter.outcomes, self._rewriter.begin_file

    def prepared(self, payload: bytes) -> tuple[bytes, dict[Span, Versions]]:
        spans = jpegs_in(payload, features_in(payload, ["bytes"]), self._keys)
        return payload, {span: self._rewriter.versions(payload[slice(*span)]) for span in spans}

    def finished(self, prepared: tuple[bytes, dict[Span, Versions]]) -> tuple[bytes, bool]:
        """Return the new payload, and whether it holds a damaged JPEG."""
        payload, images = prepared
        chosen = {span: self._rewriter.chosen(versions) for span, versions in images.items()}
        return replaced(payload, chosen), any(own.otherwise == DAMAGED for own in images.values())


class _Shrunk(NamedTuple):
    payload: bytes
    outcomes: list[str]
    sizes: dict[str, set[Size | None]]
    stale: dict[str, str]  # What each feature holds that no longer fits the image.


class Shrinking:
    """Resizes a record's JPEGs, updates its height and width, and counts the JPEGs' `outcomes`.

    `sizes` has the new sizes in each feature of bytes, and None if any value in it was kept.
    """

    def __init__(self, keys: Collection[str], shrinker: Shrinker) -> None:
        self._keys, self._shrinker, self._warned = keys, shrinker, set[str]()
        self.outcomes = Counter(dict.fromkeys(shrinking.OUTCOMES, 0))
        self.sizes: dict[str, set[Size | None]] = defaultdict(set)

    def begin_file(self) -> None:
        """No file depends on another."""

    def prepared(self, payload: bytes) -> _Shrunk:
        features = features_in(payload, ["bytes", "int64", "float32"])
        jpegs = jpegs_in(payload, features, self._keys)
        made = {span: self._shrinker.from_jpeg(payload[slice(*span)]) for span in jpegs}
        changes, sizes = {span: own.data for span, own in made.items()}, {}
        for key, stored in features.items():
            if stored.dtype != "bytes":
                continue
            own = [made.get(tuple(span)) for span in stored.values]
            sizes[key] = {image.after if image else None for image in own}
            if len(sizes[key]) == 1 and own[0] and own[0].before and own[0].after:
                changes.update(_new_sizes(features, key, own[0].before, own[0].after))
        outcomes = [own.outcome for own in made.values()]
        stale = _stale(payload, features, jpegs) if shrinking.RESIZED in outcomes else {}
        return _Shrunk(replaced(payload, changes), outcomes, sizes, stale)

    def finished(self, prepared: _Shrunk) -> tuple[bytes, bool]:
        """Return the new payload, and whether it holds a damaged JPEG."""
        self.outcomes.update(prepared.outcomes)
        for key, sizes in prepared.sizes.items():
            if len(self.sizes[key]) < 2:  # Enough to tell that they vary.
                self.sizes[key] |= sizes
        for key in sorted(prepared.stale.keys() - self._warned):
            self._warned.add(key)
            message = (
                f"feature {key!r} {prepared.stale[key]}, and is copied as it is, so it may not fit "
                "the resized image. Scale it as you load it, or optimize without --short-side."
            )
            warnings.warn(message, stacklevel=3)
        return prepared.payload, DAMAGED in prepared.outcomes


def _new_sizes(
    features: Mapping[str, Stored], key: str, before: Size, after: Size
) -> Iterator[tuple[Span, bytes]]:
    """Yield the changes to the features that state the size of the image in `key`."""
    stem = re.sub(r"[/_](encoded|raw|bytes|data|jpe?g)$", "", key)
    for prefix in f"{stem}/", f"{stem}_", "", "image/", "image_":
        height, width, shape = (features.get(prefix + own) for own in ("height", "width", "shape"))
        if height and width and height.dtype == width.dtype == "int64":
            # Away from the image's own key, only the values can tell that they are its size.
            is_own = prefix == f"{stem}/" and len(height.values) == len(width.values) == 1
            if is_own or (*height.values, *width.values) == before:
                yield height.span, integers([after[0]])
                yield width.span, integers([after[1]])
        if shape and shape.dtype == "int64" and shape.values in ([*before, n] for n in (1, 3, 4)):
            yield shape.span, integers([*after, shape.values[2]])


def _stale(
    payload: bytes, features: Mapping[str, Stored], jpegs: Mapping[Span, str]
) -> dict[str, str]:
    """Return the features that seem tied to the pixels of the original, such as a mask."""
    found = {}
    for key, (_, dtype, values) in features.items():
        if dtype == "bytes" and key not in jpegs.values():
            if any(image_format(payload[start : min(start + 12, end)]) for start, end in values):
                found[key] = "holds another image"
        elif dtype != "bytes" and _COORDINATES.search(key) and max(values, default=0) > 2:
            found[key] = "seems to be in pixels"
    return found

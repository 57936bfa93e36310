"""The two ways in which `optimize` changes a record: without loss, and with smaller images.

In each, `prepared` may run on any thread, and `finished` takes its results in the records' order.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from tfbridge.errors import InputError
from tfbridge.example.encode import encode_feature
from tfbridge.example.wire import Span
from tfbridge.images.reencoding import shrinking
from tfbridge.images.reencoding.restart_markers import DAMAGED, Rewriter, Versions
from tfbridge.images.reencoding.shrinking import Shrinker, Size
from tfbridge.tools.optimize.dependents import scale_dependents
from tfbridge.tools.optimize.record_editing import Stored, features_in, jpegs_in, replaced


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
    scaled: set[str]


class Shrinking:
    """Resizes a record's JPEGs with what depends on them, and counts the JPEGs' `outcomes`.

    The features in `kept` are copied as they are. `scaled` has the keys of the masks and
    coordinates that changed. `sizes` has the new sizes in each feature of bytes, and None if any
    value in it was kept.
    """

    def __init__(self, keys: Collection[str], kept: Collection[str], shrinker: Shrinker) -> None:
        self._keys = keys
        self._kept = kept
        self._shrinker = shrinker
        self.outcomes = Counter(dict.fromkeys(shrinking.OUTCOMES, 0))
        self.sizes: dict[str, set[Size | None]] = defaultdict(set)
        self.scaled: set[str] = set()

    def begin_file(self) -> None:
        """No file depends on another."""

    def prepared(self, payload: bytes) -> _Shrunk | InputError:
        """Return the changed record, or the error that `finished` is to raise in its turn."""
        try:
            return self._shrink(payload)
        except InputError as error:
            return error

    def finished(self, prepared: _Shrunk | InputError) -> tuple[bytes, bool]:
        """Return the new payload, and whether it holds a damaged JPEG."""
        if isinstance(prepared, InputError):
            raise prepared
        self.outcomes.update(prepared.outcomes)
        self.scaled |= prepared.scaled
        for key, sizes in prepared.sizes.items():
            if len(self.sizes[key]) < 2:  # Enough to tell that they vary.
                self.sizes[key] |= sizes
        return prepared.payload, DAMAGED in prepared.outcomes

    def _shrink(self, payload: bytes) -> _Shrunk:
        features = features_in(payload, ["bytes", "int64", "float32"])
        features = {key: stored for key, stored in features.items() if key not in self._kept}
        jpegs = jpegs_in(payload, features, self._keys)
        images = {span: self._shrinker.from_jpeg(payload[slice(*span)]) for span in jpegs}
        outcomes = [image.outcome for image in images.values()]
        masks, changes = scale_dependents(payload, features, images)
        scaled = {key for key, stored in features.items() if stored.span in changes}
        images.update(masks)
        changes.update({span: image.data for span, image in images.items()})
        sizes = {}
        for key, stored in features.items():
            if stored.dtype != "bytes":
                continue
            spans = [(start, end) for start, end in stored.values]
            if not masks.keys().isdisjoint(spans):
                scaled.add(key)
            sizes[key] = {images[span].after if span in images else None for span in spans}
            first = images.get(spans[0]) if len(sizes[key]) == 1 else None
            if first and first.before and first.after:
                changes.update(_new_sizes(features, key, first.before, first.after))
        return _Shrunk(replaced(payload, changes), outcomes, sizes, scaled)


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
                yield height.span, encode_feature([after[0]])
                yield width.span, encode_feature([after[1]])
        if shape and shape.dtype == "int64" and shape.values in ([*before, n] for n in (1, 3, 4)):
            yield shape.span, encode_feature([*after, shape.values[2]])

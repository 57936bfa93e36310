"""The two ways in which `optimize` changes a record: without loss, and with smaller images.

A span is the start and the end of some bytes in the record's payload.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, Protocol, TypeVar

from tfbridge.errors import InputError
from tfbridge.example.encode import encode_feature
from tfbridge.example.wire import Span
from tfbridge.images.reencoding import shrinking
from tfbridge.images.reencoding.restart_markers import DAMAGED, Candidates, Rewriter
from tfbridge.images.reencoding.shrinking import Shrinker, Size
from tfbridge.tools.optimize.dependents import scale_dependents
from tfbridge.tools.optimize.record_editing import (
    StoredFeature,
    find_features,
    find_jpegs,
    replace_spans,
)

Prepared = TypeVar("Prepared")


class RecordEditor(Protocol[Prepared]):
    """Changes records in two steps, and counts what became of their JPEGs in `outcomes`."""

    outcomes: Counter[str]

    def begin_file(self) -> None:
        """Take note that the records which follow are another file's."""

    def prepare(self, payload: bytes) -> Prepared:
        """Do the slow work on a record. It may run on any thread."""

    def finish(self, prepared: Prepared) -> tuple[bytes, bool]:
        """Return the new payload, and whether it holds a damaged JPEG. Call it in record order."""


class _RecordCandidates(NamedTuple):
    payload: bytes
    candidates_by_span: dict[Span, Candidates]


class RestartMarkerEditor:
    """A `RecordEditor` that adds restart markers to the JPEGs under `keys`, or else to all."""

    def __init__(self, keys: Collection[str]) -> None:
        self._keys = keys
        self._rewriter = Rewriter()
        self.outcomes = self._rewriter.outcomes

    def begin_file(self) -> None:
        self._rewriter.begin_file()

    def prepare(self, payload: bytes) -> _RecordCandidates:
        jpegs = find_jpegs(payload, find_features(payload, ["bytes"]), self._keys)
        by_span = {span: self._rewriter.make_candidates(jpeg) for span, jpeg in jpegs.items()}
        return _RecordCandidates(payload, by_span)

    def finish(self, prepared: _RecordCandidates) -> tuple[bytes, bool]:
        replacements = {}
        has_damage = False
        for span, candidates in prepared.candidates_by_span.items():
            replacements[span] = self._rewriter.choose(candidates)
            if candidates.outcome_if_kept == DAMAGED:
                has_damage = True
        return replace_spans(prepared.payload, replacements), has_damage


class _ResizedRecord(NamedTuple):
    payload: bytes
    outcomes: list[str]
    new_sizes: dict[str, set[Size | None]]
    scaled_keys: set[str]


class ResizeEditor:
    """A `RecordEditor` that resizes the JPEGs under `keys`, or else all, with what depends on them.

    The features in `kept_keys` are copied as they are.

    Attributes:
        new_sizes: the new sizes in each feature of bytes, with None if any value in it was kept.
        scaled_keys: the keys of the masks and coordinates that changed.
    """

    def __init__(
        self, keys: Collection[str], kept_keys: Collection[str], shrinker: Shrinker
    ) -> None:
        self._keys = keys
        self._kept_keys = kept_keys
        self.shrinker = shrinker
        self.outcomes = Counter(dict.fromkeys(shrinking.OUTCOMES, 0))
        self.new_sizes: dict[str, set[Size | None]] = defaultdict(set)
        self.scaled_keys: set[str] = set()

    def begin_file(self) -> None:
        """Do nothing, as no file depends on another."""

    def prepare(self, payload: bytes) -> _ResizedRecord | InputError:
        """Return the changed record, or the error that `finish` is to raise in its turn."""
        try:
            return self._resize_record(payload)
        except InputError as error:
            return error

    def finish(self, prepared: _ResizedRecord | InputError) -> tuple[bytes, bool]:
        if isinstance(prepared, InputError):
            raise prepared
        self.outcomes.update(prepared.outcomes)
        self.scaled_keys |= prepared.scaled_keys
        for key, sizes in prepared.new_sizes.items():
            if len(self.new_sizes[key]) < 2:  # Two are enough to tell that they vary.
                self.new_sizes[key] |= sizes
        return prepared.payload, DAMAGED in prepared.outcomes

    def _resize_record(self, payload: bytes) -> _ResizedRecord:
        features = find_features(payload, ["bytes", "int64", "float32"])
        features = {key: feature for key, feature in features.items() if key not in self._kept_keys}
        jpegs = {
            span: self.shrinker.shrink_jpeg(jpeg)
            for span, jpeg in find_jpegs(payload, features, self._keys).items()
        }
        masks, coordinates = scale_dependents(payload, features, jpegs)
        images = {**jpegs, **masks}
        replacements = {span: image.data for span, image in images.items()}
        replacements.update(coordinates)

        scaled_keys = {key for key, feature in features.items() if feature.span in coordinates}
        new_sizes = {}
        for key, feature in features.items():
            if feature.dtype != "bytes":
                continue
            spans = [(start, end) for start, end in feature.values]
            if any(span in masks for span in spans):
                scaled_keys.add(key)
            new_sizes[key] = {images[span].after if span in images else None for span in spans}
            if len(new_sizes[key]) == 1:
                image = images.get(spans[0])
                if image and image.before and image.after:
                    replacements.update(
                        _update_stored_size(features, key, image.before, image.after)
                    )

        outcomes = [jpeg.outcome for jpeg in jpegs.values()]
        return _ResizedRecord(
            replace_spans(payload, replacements), outcomes, new_sizes, scaled_keys
        )


def _update_stored_size(
    features: Mapping[str, StoredFeature], image_key: str, before: Size, after: Size
) -> Iterator[tuple[Span, bytes]]:
    """Yield replacements for the features that state the size of the image under `image_key`."""
    new_height, new_width = after
    old_shapes = [[*before, channels] for channels in (1, 3, 4)]
    stem = re.sub(r"[/_](encoded|raw|bytes|data|jpe?g)$", "", image_key)
    image_prefix = f"{stem}/"
    for prefix in (image_prefix, f"{stem}_", "", "image/", "image_"):
        height = features.get(f"{prefix}height")
        width = features.get(f"{prefix}width")
        if height and width and height.dtype == width.dtype == "int64":
            # Away from the image's own prefix, only the values can tell that they are its size.
            are_scalars = len(height.values) == len(width.values) == 1
            equal_old_size = (*height.values, *width.values) == before
            if (prefix == image_prefix and are_scalars) or equal_old_size:
                yield height.span, encode_feature([new_height])
                yield width.span, encode_feature([new_width])

        shape = features.get(f"{prefix}shape")
        if shape and shape.dtype == "int64" and shape.values in old_shapes:
            channels = shape.values[-1]
            yield shape.span, encode_feature([new_height, new_width, channels])

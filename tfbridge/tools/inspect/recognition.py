"""Recognising records for detection, segmentation and video, and writing the recipe for them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tfbridge.errors import TFBridgeError
from tfbridge.images.targets.names import BOX_LIST, MASK_NAME, MAX_FRACTION, SIDES
from tfbridge.records.sources.catalog import Catalog
from tfbridge.tfds.features import Item, items_of, read_features
from tfbridge.tfds.info import read_info
from tfbridge.tools.inspect.summaries import FeatureSummary, SampleSummary
from tfbridge.tools.specs import key_source

USUAL_IMAGE_KEYS = ("image/encoded", "image")
_CLIP_LABEL_KEYS = ("clip/label/index", "label", "image/class/label")
_CLASS_NAME = re.compile(r"label|class|category", re.IGNORECASE)
_ANNOTATION_NAME = re.compile(r"label|annotation", re.IGNORECASE)
_OF_OBJECTS = re.compile(r"object|instance", re.IGNORECASE)
_NEEDS_FORMAT = '  # Add format="xyxy", "yxyx", "xywh" or "cxcywh".'

_Summaries = Mapping[str, FeatureSummary]


class Target(NamedTuple):
    """An entry of `targets=`. `spec` is "Boxes", "Masks", or None for a list of numbers."""

    spec: str | None
    key: str
    options: dict[str, Any]
    lacks_format: bool = False

    def source(self) -> str:
        options = [f"{name}={_literal(value)}" for name, value in self.options.items()]
        arguments = ", ".join([key_source(self.key), *options])
        return f"{self.spec}({arguments})" if self.spec else arguments


class Job(NamedTuple):
    """What some records are for: "detection", "segmentation" or "video".

    `key` holds the images or the frames. `label_key` is that of a video.
    """

    kind: str
    key: str
    targets: dict[str, Target]
    label_key: str | None = None

    def recipe_source(self) -> str:
        """Return source code for the recipe, in which the user's transform is `transform`."""
        if self.kind == "video":
            keys = f"key={key_source(self.key)}, label_key={_literal(self.label_key)}"
            return f"Clips(transform, train=True, {keys})"
        lines = [f"Images(transform, image_key={key_source(self.key)}, targets={{"]
        for name, target in self.targets.items():
            comment = _NEEDS_FORMAT if target.lacks_format else ""
            lines.append(f"    {key_source(name)}: {target.source()},{comment}")
        return "\n".join([*lines, "})"])


def _literal(value: object) -> str:
    return key_source(value) if isinstance(value, str) else repr(value)


def recognise(sample: SampleSummary, catalog: Catalog) -> Job | None:
    """Return what a sample of the catalog's records is for, if it is one of the three jobs."""
    return _recognise_scenes(sample.features, catalog) or _recognise_video(sample)


def _recognise_scenes(features: _Summaries, catalog: Catalog) -> Job | None:
    keys = sorted(features, key=lambda key: (key not in USUAL_IMAGE_KEYS, key))
    mask_keys = [key for key in keys if _holds_masks(key, features[key])]
    single_images = [
        key
        for key in keys
        if features[key].image_formats and features[key].lengths == {1} and key not in mask_keys
    ]
    if not single_images:
        return None
    targets = {}
    boxes = next(_find_boxes(features, catalog), None)
    if boxes:
        targets["boxes"] = boxes
    for key in mask_keys:
        is_of_objects = bool(boxes and _OF_OBJECTS.search(key)) or features[key].lengths != {1}
        name = "masks" if is_of_objects else "mask"
        options = {"instances": True} if is_of_objects else {}
        targets[key if name in targets else name] = Target("Masks", key, options)
    objects = boxes or targets.get("masks")
    if objects and (label_key := _find_labels(features, objects.key)):
        targets["labels"] = Target(None, label_key, {})
    # ImageNet's shards have boxes too, but only to guide a classifier's crops.
    is_classification = not mask_keys and _is_one_integer(features.get("image/class/label"))
    if not targets or is_classification:
        return None
    return Job("detection" if boxes else "segmentation", single_images[0], targets)


def _holds_masks(key: str, summary: FeatureSummary) -> bool:
    if not summary.image_formats or key in USUAL_IMAGE_KEYS:
        return False
    return bool(MASK_NAME.search(key) or _ANNOTATION_NAME.search(key))


def _holds_numbers(summary: FeatureSummary | None) -> bool:
    return summary is not None and bool(summary.dtypes) and "bytes" not in summary.dtypes


def _is_one_integer(summary: FeatureSummary | None) -> bool:
    return summary is not None and summary.dtypes == {"int64"} and summary.lengths == {1}


def _find_boxes(features: _Summaries, catalog: Catalog) -> Iterator[Target]:
    for key in sorted(features):
        prefix, _, last = key.rpartition("/")
        sides = [features.get(f"{prefix}/{side}") for side in SIDES]
        if last == SIDES[0] and all(map(_holds_numbers, sides)):
            largest = max(side.largest for side in sides if side)
            yield Target("Boxes", prefix, _unit_options(largest <= MAX_FRACTION))
        summary = features[key]
        is_in_fours = any(summary.lengths) and not any(length % 4 for length in summary.lengths)
        if BOX_LIST.search(key) and _holds_numbers(summary) and is_in_fours:
            yield _box_list(key, summary, catalog)


def _box_list(key: str, summary: FeatureSummary, catalog: Catalog) -> Target:
    """Return the boxes that one key holds. Only TFDS's metadata can tell their order."""
    with contextlib.suppress(TFBridgeError, OSError):  # The records can be inspected without it.
        directory = catalog.shards[0].path.parent
        features = read_features(read_info(directory))
        for path, item in items_of(features or {}):
            if "/".join(path) == key and isinstance(item, Item) and item.box_format:
                box_format, are_fractions = item.box_format
                return Target("Boxes", key, {"format": box_format, **_unit_options(are_fractions)})
    return Target("Boxes", key, _unit_options(summary.largest <= MAX_FRACTION), lacks_format=True)


def _unit_options(are_fractions: bool) -> dict[str, Any]:
    return {} if are_fractions else {"normalized": False}


def _find_labels(features: _Summaries, objects_key: str) -> str | None:
    """Return the key of the objects' classes, which lies beside that of their boxes or masks."""
    parent = objects_key[: objects_key.rfind("/") + 1]
    candidates = [
        key
        for key, summary in features.items()
        if key.startswith(parent) and summary.dtypes == {"int64"} and _CLASS_NAME.search(key)
    ]
    return min(candidates, key=lambda key: ("label" not in key, len(key), key), default=None)


def _recognise_video(sample: SampleSummary) -> Job | None:
    in_steps = [key for key, summary in sample.feature_lists.items() if summary.lengths == {1}]
    in_steps = [key for key in in_steps if sample.feature_lists[key].image_formats]
    in_lists = [
        key
        for key, summary in sample.features.items()
        if summary.image_formats and max(summary.lengths) > 1
    ]
    # The images of an RLDS episode are for `Frames`.
    keys = [key for key in in_steps + in_lists if not key.startswith("steps/")]
    keys = [key for key in keys if not MASK_NAME.search(key)]
    if not keys:
        return None
    key = min(keys, key=lambda key: (key not in (*USUAL_IMAGE_KEYS, "video"), key))
    labels = [name for name in _CLIP_LABEL_KEYS if _is_one_integer(sample.features.get(name))]
    return Job("video", key, {}, next(iter(labels), None))

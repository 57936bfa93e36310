"""`Boxes` and `Masks`, and checking the `targets=` argument that holds them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tfbridge.errors import ArgumentError, require_choice
from tfbridge.features.feature_trees import build_tree
from tfbridge.images.augment.reading.target_state import TargetKind
from tfbridge.pickling import pickled_publicly

# By name: `Boxes`, `Masks`, a key, or a spec, whose key is its name.
Targets = Mapping[str, Any]

BOX_FORMATS = "xyxy", "yxyx", "xywh", "cxcywh"


@pickled_publicly
@dataclass(frozen=True, init=False)
class Boxes:
    """The bounding boxes of an image's objects, for `Images(targets=...)`.

    The transform gets them as XYXY in pixels. They come out as float32 of [N, 4], and N may be 0.

    Args:
        key: what comes before "/xmin", "/ymin", "/xmax" and "/ymax", as in the Object Detection
            API's "image/object/bbox"; or a feature that holds four numbers for each box.
        format: the order of those four: "xyxy", "yxyx", "xywh" or "cxcywh". A `TFDSDataset`
            declares it, along with `normalized`.
        normalized: whether the stored numbers are fractions of the image's sides, and not pixels.
    """

    key: str
    format: str | None
    normalized: bool

    def __init__(self, key: str, *, format: str | None = None, normalized: bool = True) -> None:
        if isinstance(format, str):
            format = format.lower()
        require_choice("format", format, (None, *BOX_FORMATS))
        object.__setattr__(self, "key", checked_key(key))
        object.__setattr__(self, "format", format)
        object.__setattr__(self, "normalized", bool(normalized))


@pickled_publicly
@dataclass(frozen=True, init=False)
class Masks:
    """Masks that are stored as image files of the image's size, for `Images(targets=...)`.

    They hold a palette's indexes or grey levels. They come out as uint8, or as int32 for 16 bits.

    Args:
        key: the feature that holds the files.
        instances: whether there is a file for each object, which gives [N, H, W] where N may be 0.
            Otherwise there is one, which gives [H, W].
    """

    key: str
    instances: bool

    def __init__(self, key: str, *, instances: bool = False) -> None:
        object.__setattr__(self, "key", checked_key(key))
        object.__setattr__(self, "instances", bool(instances))


def checked_key(key: object) -> str:
    """Check a `key` argument, and return it."""
    if not isinstance(key, str):
        raise ArgumentError(f"key must be the name of a feature, not {key!r}")
    return key


def checked_targets(targets: object) -> Targets:
    """Check a `targets=` argument, and return it as a dict, which is empty for None."""
    if targets is None:
        return {}
    if not (isinstance(targets, Mapping) and set(map(type, targets)) == {str}):
        raise ArgumentError(
            'targets must be a dict by name, such as {"boxes": Boxes("image/object/bbox"), '
            f'"labels": "image/object/class/label"}}, not {targets!r}'
        )
    boxes = [name for name, target in targets.items() if isinstance(target, Boxes)]
    if len(boxes) > 1:
        raise ArgumentError(
            f"targets has Boxes as {boxes}, but torchvision's steps take one set. Leave out the "
            "others."
        )
    specs = {key: spec for key, spec in plain_specs(targets).items() if spec is not None}
    if specs:
        build_tree(specs, lambda *_: "int64", argument="targets")  # Only to check them.
    return dict(targets)


def kinds_of(targets: Targets) -> dict[str, TargetKind]:
    """Return the kind of each target, by name."""
    return {name: _kind_of(target) for name, target in targets.items()}


def _kind_of(target: object) -> TargetKind:
    if isinstance(target, Boxes):
        return TargetKind.BOXES
    if isinstance(target, Masks):
        return TargetKind.INSTANCE_MASKS if target.instances else TargetKind.MASK
    return TargetKind.PLAIN


def key_of(name: str, target: object) -> str:
    """Return the feature that a target is read from."""
    if isinstance(target, (Boxes, Masks)):
        return target.key
    return target if isinstance(target, str) else name


def plain_specs(targets: Targets) -> dict[str, Any]:
    """Return the spec of each target that is neither boxes nor masks, or None, by its key."""
    return {
        key_of(name, target): None if isinstance(target, str) else target
        for name, target in targets.items()
        if _kind_of(target) is TargetKind.PLAIN
    }

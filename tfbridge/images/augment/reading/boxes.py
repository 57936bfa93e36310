"""The readers of torchvision's steps that need boxes. `image_state` says what a reader is."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from tfbridge.errors import ArgumentError
from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading.image_state import (
    V2,
    ImageState,
    checked_int,
    checked_number,
    checked_range,
    reads,
    require,
)

_SAMPLE_SIDE = 8


def _require_boxes(state: ImageState) -> None:
    require(state.targets.has_boxes, "it needs Boxes in targets=")
    state.require_movable_targets()


@reads("RandomIoUCrop", V2)
def _read_iou_crop(
    state: ImageState,
    min_scale: float,
    max_scale: float,
    min_aspect_ratio: float,
    max_aspect_ratio: float,
    options: Sequence[float],
    trials: int,
) -> Code:
    _require_boxes(state)
    state.require_movable()
    shares = checked_range((min_scale, max_scale), 0)
    require(max(shares) <= 1, "its crop may be larger than the image")
    require(len(options), "it has no options")
    ratios = checked_range((min_aspect_ratio, max_aspect_ratio))
    state.size = None
    return [
        (code.IOU_CROP, *shares, *ratios, checked_int(trials), len(options)),
        *((code.OPTION, checked_number(min_overlap)) for min_overlap in options),
    ]


@reads("ClampBoundingBoxes", V2)
def _read_clamp(state: ImageState, clamping_mode: str | None = "auto") -> Code:
    if clamping_mode is None or not state.targets.has_boxes:
        return []
    state.require_movable_targets()
    return [(code.CLAMP_BOXES,)]


@reads("ConvertBoundingBoxFormat", V2)
def _read_conversion(state: ImageState, format: object) -> Code:
    if not state.targets.has_boxes:
        return []
    state.require_movable_targets()
    name = str(getattr(format, "value", format)).upper()
    require(name in code.BOX_FORMATS, f"its format is {name}")
    state.targets = replace(state.targets, box_format=code.BOX_FORMATS.index(name))
    return [(code.CONVERT_BOXES, state.targets.box_format)]


@reads("SanitizeBoundingBoxes", V2)
def _read_sanitize(
    state: ImageState, min_size: float, labels_getter: object, min_area: float = 0
) -> Code:
    _require_boxes(state)
    filtered = _filtered_targets(state, labels_getter)
    is_consistent = state.targets.filtered in (filtered, frozenset())
    require(is_consistent, "an earlier one drops entries from other targets")
    state.targets = replace(state.targets, filtered=filtered)
    return [(code.SANITIZE_BOXES, checked_number(min_size), checked_number(min_area))]


def _filtered_targets(state: ImageState, labels_getter: object) -> frozenset[str]:
    """Return the targets from which the step drops entries, by trying it on made-up ones."""
    kinds = state.targets.kinds
    if labels_getter == "default" and not any("label" in name.lower() for name in kinds):
        raise ArgumentError(
            f'SanitizeBoundingBoxes looks for "labels" in targets, which has {list(kinds)}. Give '
            "the labels that name, or pass labels_getter=None to it if there are none."
        )
    size = (_SAMPLE_SIDE, _SAMPLE_SIDE)
    step = sys.modules[V2].SanitizeBoundingBoxes(labels_getter=labels_getter)
    _, sanitized = step(Image.new("RGB", size), state.targets.sample(size))
    return frozenset(name for name, value in sanitized.items() if len(value) == 1)

"""The readers of open_clip's own steps. `image_state` says what a reader is."""

from __future__ import annotations

from collections.abc import Sequence

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading.geometry import resize_code
from tfbridge.images.augment.reading.image_state import (
    OPEN_CLIP,
    ImageState,
    Sides,
    checked_number,
    checked_size,
    reads,
    require,
)
from tfbridge.images.augment.reading.steps import read_random_apply, read_rgb_conversion

_NEVER_SCALED = (0, 1, 1, False)  # These are arguments of `code.FIT`.
_NEVER_STRETCHED = (0, 1, 1)
_MIN_SIDE = 1


@reads("MaybeConvertMode", OPEN_CLIP)
def _read_conversion(state: ImageState, mode: str) -> Code:
    require(mode == "RGB", f"its mode is {mode!r}")
    return [] if state.is_tensor else read_rgb_conversion(state)


@reads("color_jitter", OPEN_CLIP)
@reads("gray_scale", OPEN_CLIP)
def _read_occasional_step(state: ImageState, p: float, transf: object) -> Code:
    return read_random_apply(state, [transf], p)


@reads("ResizeKeepRatio", OPEN_CLIP)
def _read_resize_keep_ratio(
    state: ImageState,
    size: Sides,
    interpolation: object,
    longest: float,
    random_scale_prob: float,
    random_scale_range: Sequence[float],
    random_aspect_prob: float,
    random_aspect_range: Sequence[float],
) -> Code:
    require(not (random_scale_prob or random_aspect_prob), "it resizes at random")
    require(checked_number(longest, 0) <= 1, f"its longest is {longest}")
    state.size = None
    return [
        (code.FIT, *checked_size(size), longest, *_NEVER_SCALED, *_NEVER_STRETCHED, _MIN_SIDE),
        *resize_code(state, interpolation, antialias=True, is_v2=False),
    ]

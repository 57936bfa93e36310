"""The readers of `RandomRotation` and `RandomAffine`. `image_state` says what a reader is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Optional

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading.image_state import (
    POSITIVE,
    ImageState,
    checked_range,
    reads,
    require,
    warp_options,
)

_Pair = Optional[Sequence[float]]


def _affine_code(
    state: ImageState, interpolation: object, fill: object, center: _Pair, options: dict[int, float]
) -> Code:
    """Return an `AFFINE` that changes nothing but what `options` say, by their positions."""
    state.require_movable()
    arguments = {
        **dict(enumerate(warp_options(state, interpolation, fill))),
        code.WARP_FOR_MASKS: state.mask_fill(fill),
        code.HAS_CENTRE: center is not None,
        **_pair_at(code.CENTRE, center or (0, 0)),
        **_pair_at(code.SCALE, (1, 1)),
        **options,
    }
    values = [arguments.get(position, 0) for position in range(max(arguments) + 1)]
    return [(code.AFFINE, *values)]


def _pair_at(position: int, pair: Sequence[float]) -> dict[int, float]:
    return dict(enumerate(checked_range(pair), position))


@reads("RandomRotation")
def _read_rotation(
    state: ImageState,
    degrees: Sequence[float],
    interpolation: object,
    expand: bool,
    center: _Pair,
    fill: object,
) -> Code:
    if expand:
        # torchvision works out the new size in three ways, which can differ by a pixel.
        require(not state.is_tensor, "it expands a tensor")
        require(not (state.targets.has_boxes or state.targets.has_masks), "it expands targets")
        state.size = None
    options = {code.IS_ROTATION: 1, code.EXPANDS: bool(expand), **_pair_at(code.ANGLE, degrees)}
    return _affine_code(state, interpolation, fill, center, options)


@reads("RandomAffine")
def _read_affine(
    state: ImageState,
    degrees: Sequence[float],
    translate: _Pair,
    scale: _Pair,
    shear: _Pair,
    interpolation: object,
    fill: object,
    center: _Pair,
) -> Code:
    shear = shear or (0, 0)
    options = {
        **_pair_at(code.ANGLE, degrees),
        **_pair_at(code.MAX_SHIFT, translate or (0, 0)),
        **_pair_at(code.SCALE, checked_range(scale or (1, 1), POSITIVE)),
        **_pair_at(code.SHEAR_ACROSS, shear[:2]),
        **_pair_at(code.SHEAR_DOWN, shear[2:] or (0, 0)),
    }
    return _affine_code(state, interpolation, fill, center, options)

"""The readers of timm's `RandAugment` and `AutoAugment`, and of their operations.

A level here is timm's word for the strength of an operation, usually from 0 to 10. Each operation
maps it to an amount in its own way. `image_state` says what a reader is.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading.colour import apply_code
from tfbridge.images.augment.reading.image_state import (
    ImageState,
    as_list,
    checked_int,
    checked_number,
    reads,
    require,
    warp_options,
)
from tfbridge.images.augment.reading.steps import read_step

_MODULE = "timm.data.auto_augment"
_FULL_LEVEL = 10
_MAX_DEGREES = 30
_MAX_SLOPE = 0.3
_DEFAULT_MAX_SHIFT = 0.45  # As a share of the image's side.
_SHEARS = {"ShearX": code.SHEAR_X, "ShearY": code.SHEAR_Y}
_SHIFTS = {"TranslateX": code.SHIFT_X, "TranslateY": code.SHIFT_Y}
_ENHANCEMENTS = {
    "Brightness": op.BRIGHTNESS,
    "Color": op.SATURATION,
    "Contrast": op.CONTRAST,
    "Sharpness": op.SHARPNESS,
}
_RANDOM_SIGN: Code = [(code.EITHER_SIGN,)]

# These return code that scales the level, so that the full level gives the first argument.
_scale = functools.partial(code.map_amount, divisor=_FULL_LEVEL)
_scale_to_int = functools.partial(_scale, truncate=True)

# Each operation's kind, and the code that turns a level into its amount.
_PIXEL_OPERATIONS: dict[str, tuple[int, Code]] = {
    "AutoContrast": (op.AUTOCONTRAST, []),
    "Equalize": (op.EQUALIZE, []),
    "Invert": (op.SOLARIZE, code.set_amount(0)),
    "Posterize": (op.POSTERIZE, _scale_to_int(4)),
    "PosterizeIncreasing": (op.POSTERIZE, _scale_to_int(-4, offset=4)),
    "PosterizeOriginal": (op.POSTERIZE, _scale_to_int(4, offset=4)),
    "Solarize": (op.SOLARIZE, _scale_to_int(256, maximum=256)),
    "SolarizeIncreasing": (op.SOLARIZE, _scale_to_int(-256, offset=256, minimum=0)),
    "SolarizeAdd": (op.SOLARIZE_ADD, _scale_to_int(110, maximum=128)),
    "Desaturate": (
        op.SATURATION,
        _scale(0.5, offset=0.5, maximum=1) + code.map_amount(factor=-1, offset=1),
    ),
    "GaussianBlur": (op.BOX_BLUR, _scale(1.9, offset=0.1, maximum=2)),
    "GaussianBlurRand": (op.BOX_BLUR, [*_scale(2, maximum=2), (code.UP_TO, 0.1)]),
}
_EITHER_SIDE_OF_ONE = _scale(0.9) + _RANDOM_SIGN + code.map_amount(offset=1, minimum=0.1)
for _name, _kind in _ENHANCEMENTS.items():
    _PIXEL_OPERATIONS[_name] = (_kind, _scale(1.8, offset=0.1))
    _PIXEL_OPERATIONS[f"{_name}Increasing"] = (_kind, _EITHER_SIDE_OF_ONE)


def _find_motion(name: str, hparams: Mapping[str, object]) -> tuple[int, int, float]:
    """Return a warp's motion, its unit, and how far it goes at the full level."""
    if name == "Rotate":
        return code.ROTATE, code.PIXELS, _MAX_DEGREES
    if name in _SHEARS:
        return _SHEARS[name], code.PIXELS, _MAX_SLOPE
    motion = _SHIFTS[name.removesuffix("Rel")]
    if name.endswith("Rel"):
        return motion, code.SIDES, checked_number(hparams.get("translate_pct", _DEFAULT_MAX_SHIFT))
    return motion, code.PIXELS, checked_number(hparams["translate_const"])


def _level_code(magnitude: float, deviation: float, max_level: float) -> Code:
    """Return the code that draws a level, and leaves it as the amount."""
    draw: Code
    if deviation == math.inf:
        draw = [(code.UNIFORM, 0, magnitude)]
    elif deviation > 0:
        draw = [(code.NORMAL, magnitude, deviation)]
    else:
        draw = code.set_amount(magnitude)
    return draw + code.map_amount(minimum=0, maximum=max_level)


def _warp_code(
    state: ImageState, name: str, hparams: Mapping[str, object], kwargs: Mapping[str, object]
) -> Code:
    """Return the code that turns a level into a warp."""
    motion, unit, max_amount = _find_motion(name, hparams)
    fill = kwargs["fillcolor"]
    require(isinstance(fill, tuple) and len(fill) == state.channels, f"its fill is {fill!r}")
    warps: list[Code] = [
        [(code.WARP, motion, unit, *warp_options(state, option, fill))]
        for option in as_list(kwargs["resample"])
    ]
    return _scale(max_amount) + _RANDOM_SIGN + code.choose_one(warps)


@reads("AugmentOp", _MODULE)
def _read_operation(
    state: ImageState,
    name: str,
    aug_fn: Callable[..., object],
    level_fn: Callable[..., object] | None,
    prob: float,
    magnitude: float,
    hparams: Mapping[str, object],
    kwargs: Mapping[str, object],
    magnitude_std: float,
    magnitude_max: float | None,
) -> Code:
    timm = sys.modules[_MODULE]
    stock_functions = (timm.NAME_TO_OP[name], timm.LEVEL_TO_ARG[name])
    # A copy of a `partial` is not equal to it, but has the same text.
    has_stock_functions = repr((aug_fn, level_fn)) == repr(stock_functions)
    is_stock = aug_fn.__module__ == _MODULE and has_stock_functions
    require(is_stock and kwargs.keys() == {"fillcolor", "resample"}, f"its {name} is not timm's")
    require(not state.is_tensor, "it gets a tensor")
    draw_level = _level_code(
        checked_number(magnitude), magnitude_std, checked_number(magnitude_max or _FULL_LEVEL)
    )
    if name in _PIXEL_OPERATIONS:
        kind, to_amount = _PIXEL_OPERATIONS[name]
        operation = to_amount + apply_code(state, kind)
    else:
        operation = _warp_code(state, name, hparams, kwargs)
    return code.with_probability(checked_number(prob), draw_level + operation)


def _read_operations(state: ImageState, steps: Sequence[object]) -> list[Code]:
    are_stock = all(type(step) is sys.modules[_MODULE].AugmentOp for step in steps)
    require(are_stock, "it has an operation that is not timm's")
    return [read_step(step, state) for step in steps]


@reads("RandAugment", _MODULE)
def _read_rand_augment(
    state: ImageState,
    ops: Sequence[object],
    num_layers: int,
    choice_weights: Sequence[float] | None,
) -> Code:
    bodies = _read_operations(state, ops)
    num_layers = checked_int(num_layers)
    if choice_weights is None:
        return code.choose_one(bodies) * num_layers
    # With weights, timm chooses without replacement.
    weights = [checked_number(weight, 0) for weight in choice_weights]
    num_possible = sum(weight > 0 for weight in weights)
    is_valid = num_layers <= num_possible and len(weights) == len(bodies)
    require(is_valid and len(bodies) <= code.MAX_OPTIONS_IN_SERIES, "of its weights")
    return code.choose_distinct(num_layers, bodies, weights)


@reads("AutoAugment", _MODULE)
def _read_auto_augment(state: ImageState, policy: Sequence[Sequence[object]]) -> Code:
    bodies = []
    for sub_policy in policy:
        body: Code = []
        for operation in _read_operations(state, sub_policy):
            body += operation
        bodies.append(body)
    return code.choose_one(bodies)

"""The readers of timm's `RandAugment` and `AutoAugment`, and of their operations."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading.colour import applying
from tfbridge.images.augment.reading.image_state import (
    ImageState,
    count,
    number,
    pillow_filter,
    reads,
    require,
)
from tfbridge.images.augment.reading.steps import read_step

_MODULE = "timm.data.auto_augment"
_FULL_LEVEL = 10
_SIGN: Code = [(code.EITHER_SIGN,)]

_share = functools.partial(code.mapped, divisor=_FULL_LEVEL)
_steps = functools.partial(_share, is_whole=True)

# Each operation's kind, and the code that turns a level into its amount.
_PIXEL_OPERATIONS: dict[str, tuple[int, Code]] = {
    "AutoContrast": (op.AUTOCONTRAST, []),
    "Equalize": (op.EQUALIZE, []),
    "Invert": (op.SOLARIZE, code.amount(0)),
    "Posterize": (op.POSTERIZE, _steps(4)),
    "PosterizeIncreasing": (op.POSTERIZE, _steps(-4, 4)),
    "PosterizeOriginal": (op.POSTERIZE, _steps(4, 4)),
    "Solarize": (op.SOLARIZE, _steps(256, most=256)),
    "SolarizeIncreasing": (op.SOLARIZE, _steps(-256, 256, least=0)),
    "SolarizeAdd": (op.SOLARIZE_ADD, _steps(110, most=128)),
    "Desaturate": (op.SATURATION, _share(0.5, 0.5, most=1) + code.mapped(-1, 1)),
    "GaussianBlur": (op.BOX_BLUR, _share(1.9, 0.1, most=2)),
    "GaussianBlurRand": (op.BOX_BLUR, [*_share(2, most=2), (code.UP_TO, 0.1)]),
}
for _name, _kind in (
    ("Brightness", op.BRIGHTNESS),
    ("Color", op.SATURATION),
    ("Contrast", op.CONTRAST),
    ("Sharpness", op.SHARPNESS),
):
    _PIXEL_OPERATIONS[_name] = _kind, _share(1.8, 0.1)
    _PIXEL_OPERATIONS[f"{_name}Increasing"] = _kind, _share(0.9) + _SIGN + code.mapped(1, 1, 0.1)


def _motion(name: str, settings: Any) -> tuple[int, int, float]:
    """Return a warp's motion, its unit, and how far it goes at the full level."""
    if name == "Rotate":
        return code.ROTATE, code.PIXELS, 30
    if name in ("ShearX", "ShearY"):
        return code.SHEAR_X if name == "ShearX" else code.SHEAR_Y, code.PIXELS, 0.3
    motion = {"TranslateX": code.SHIFT_X, "TranslateY": code.SHIFT_Y}[name.removesuffix("Rel")]
    if name.endswith("Rel"):
        return motion, code.SIDES, number(settings.get("translate_pct", 0.45))
    return motion, code.PIXELS, number(settings["translate_const"])


def _level(magnitude: float, deviation: float, most: float) -> Code:
    drawn: Code = [(code.NORMAL, magnitude, deviation)] if deviation > 0 else code.amount(magnitude)
    drawn = [(code.UNIFORM, 0, magnitude)] if deviation == math.inf else drawn
    return drawn + code.mapped(least=0, most=most)


@reads("AugmentOp", _MODULE)
def _operation(
    picture: ImageState,
    name: Any,
    aug_fn: Any,
    level_fn: Any,
    prob: Any,
    magnitude: Any,
    hparams: Any,
    kwargs: Any,
    magnitude_std: Any,
    magnitude_max: Any,
) -> Code:
    library = sys.modules[_MODULE]
    # A copy of a `partial` is another object, with the same text.
    is_timms = repr((aug_fn, level_fn)) == repr(
        (library.NAME_TO_OP[name], library.LEVEL_TO_ARG[name])
    )
    is_timms &= aug_fn.__module__ == _MODULE
    require(is_timms and kwargs.keys() == {"fillcolor", "resample"}, f"its {name} is not timm's")
    require(not picture.is_tensor, "it gets a tensor")
    body = _level(number(magnitude), magnitude_std, number(magnitude_max or _FULL_LEVEL))
    if name in _PIXEL_OPERATIONS:
        kind, amount = _PIXEL_OPERATIONS[name]
        return code.chance(number(prob), body + amount + applying(picture, kind))
    (motion, unit, reach), fill, filters = (
        _motion(name, hparams),
        kwargs["fillcolor"],
        kwargs["resample"],
    )
    require(isinstance(fill, tuple) and len(fill) == picture.channels, f"its fill is {fill!r}")
    warps: list[Code] = [
        [(code.WARP, op.WARP, motion, unit, pillow_filter(own), picture.colour(fill))]
        for own in (filters if isinstance(filters, (list, tuple)) else [filters])
    ]
    return code.chance(number(prob), body + _share(reach) + _SIGN + code.choice(warps))


def _operations(picture: ImageState, steps: Any) -> list[Code]:
    is_plain = all(type(step) is sys.modules[_MODULE].AugmentOp for step in steps)
    require(is_plain, "it has an operation that is not timm's")
    return [read_step(step, picture) for step in steps]


@reads("RandAugment", _MODULE)
def _rand_augment(picture: ImageState, ops: Any, num_layers: Any, choice_weights: Any) -> Code:
    bodies, layers = _operations(picture, ops), count(num_layers)
    if choice_weights is None:
        return code.choice(bodies) * layers
    weights = [number(weight, 0) for weight in choice_weights]
    is_possible = layers <= sum(map(bool, weights)) and len(weights) == len(bodies)
    require(is_possible and len(bodies) <= code.MAX_OPTIONS_WITHOUT_REPEATS, "of its weights")
    return code.several(layers, bodies, weights)


@reads("AutoAugment", _MODULE)
def _auto_augment(picture: ImageState, policy: Any) -> Code:
    return code.choice([[row for own in _operations(picture, p) for row in own] for p in policy])

"""The readers of torchvision's `AutoAugment`, `RandAugment` and `TrivialAugmentWide`."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any, NamedTuple

import torch

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading.colour import fixed
from tfbridge.images.augment.reading.image_state import (
    V1,
    V2,
    ImageState,
    count,
    pillow_filter,
    reads,
    require,
)

_FACTORS = {
    "Brightness": op.BRIGHTNESS,
    "Color": op.SATURATION,
    "Contrast": op.CONTRAST,
    "Sharpness": op.SHARPNESS,
}
_WITHOUT_MAGNITUDE = {"AutoContrast": op.AUTOCONTRAST, "Equalize": op.EQUALIZE}
_MOTIONS = {
    "ShearX": code.SHEAR_X,
    "ShearY": code.SHEAR_Y,
    "TranslateX": code.SHIFT_X,
    "TranslateY": code.SHIFT_Y,
    "Rotate": code.ROTATE,
}
_NAMES = "Identity", *_MOTIONS, *_FACTORS, "Posterize", "Solarize", *_WITHOUT_MAGNITUDE
_AUTO_AUGMENT_BINS = 10


class _Reach(NamedTuple):
    """How far each operation goes in a policy's last bin of magnitude."""

    slope: float
    shift: float
    shift_unit: int
    degrees: float
    factor: float
    bits: int


_USUAL = _Reach(0.3, 150 / 331, code.SIDES_IN_WHOLE_PIXELS, 30, 0.9, 4)
_WIDE = _Reach(0.99, 32, code.PIXELS, 135, 0.99, 6)


class _Operations(NamedTuple):
    """A policy's operations, for one picture and one set of options."""

    is_v2: bool
    picture: ImageState
    reach: _Reach
    bins: int
    interpolation: Any
    fill: Any

    def at(self, name: str, number: int) -> Code:
        """Return the code of an operation at one bin of magnitude."""
        picture, reach = self.picture, self.reach
        if name == "Identity":
            return []
        if name == "Invert" or name in _WITHOUT_MAGNITUDE:
            return fixed(picture, _WITHOUT_MAGNITUDE.get(name, op.SOLARIZE))
        if name == "Posterize":
            dropped = (torch.arange(self.bins) / ((self.bins - 1) / reach.bits)).round()
            return fixed(picture, op.POSTERIZE, 8 - int(dropped[number]))
        if name == "Solarize":
            top = 1 if self.is_v2 else 255
            return fixed(picture, op.SOLARIZE, 255 / top * self._magnitude(top, 0, number))
        if name in _FACTORS:
            change = self._magnitude(0, reach.factor, number)
            return code.choice([fixed(picture, _FACTORS[name], 1 + s * change) for s in (-1, 1)])
        return self._warping(_MOTIONS[name], number)

    def _magnitude(self, first: float, last: float, number: int) -> float:
        return float(torch.linspace(first, last, self.bins, dtype=torch.float32)[number])

    def _warping(self, motion: int, number: int) -> Code:
        picture, reach, unit = self.picture, self.reach, code.PIXELS
        picture.require_levels()
        if motion == code.ROTATE:
            amount = self._magnitude(0, reach.degrees, number)
        elif motion in (code.SHEAR_X, code.SHEAR_Y):  # The slope goes through degrees and back.
            angle = math.degrees(math.atan(self._magnitude(0, reach.slope, number)))
            amount = math.tan(math.radians(angle))
        elif reach.shift_unit == code.PIXELS:
            amount = int(self._magnitude(0, reach.shift, number))
        else:
            amount, unit = reach.shift * number / (self.bins - 1), reach.shift_unit
        kind, sampling, colour = (
            op.WARP,
            pillow_filter(self.interpolation),
            picture.colour(self.fill),
        )
        if picture.is_tensor:
            require(sampling != op.BICUBIC, "it warps a tensor bicubically")
            kind, colour = op.TENSOR_WARP, op.NO_COLOUR if self.fill is None else colour
        warp = code.WARP, kind, motion, unit, sampling, colour
        return [*code.amount(amount), (code.EITHER_SIGN,), warp]


def _rand_augment(
    is_v2: bool,
    picture: ImageState,
    num_ops: Any,
    magnitude: Any,
    num_magnitude_bins: Any,
    interpolation: Any,
    fill: Any,
) -> Code:
    bins = count(num_magnitude_bins, max(count(magnitude) + 1, 2))
    operations = _Operations(is_v2, picture, _USUAL, bins, interpolation, fill)
    return code.choice([operations.at(name, magnitude) for name in _NAMES]) * count(num_ops)


def _trivial_augment(
    is_v2: bool, picture: ImageState, num_magnitude_bins: Any, interpolation: Any, fill: Any
) -> Code:
    bins = count(num_magnitude_bins, 2)
    operations = _Operations(is_v2, picture, _WIDE, bins, interpolation, fill)
    return code.choice(
        [code.choice([operations.at(name, number) for number in range(bins)]) for name in _NAMES]
    )


def _auto_augment(
    is_v2: bool,
    picture: ImageState,
    policy: Any,
    interpolation: Any,
    fill: Any,
    policies: Any = None,
) -> Code:
    # Only v1 shows its table. Both have the same one.
    policies = sys.modules[V1].AutoAugment(policy).policies if is_v2 else policies
    operations = _Operations(is_v2, picture, _USUAL, _AUTO_AUGMENT_BINS, interpolation, fill)
    pairs = [
        [row for name, p, number in pair for row in code.chance(p, operations.at(name, number))]
        for pair in policies
    ]
    return code.choice(pairs)


for _module in V1, V2:
    reads("RandAugment", _module)(functools.partial(_rand_augment, _module == V2))
    reads("TrivialAugmentWide", _module)(functools.partial(_trivial_augment, _module == V2))
    reads("AutoAugment", _module)(functools.partial(_auto_augment, _module == V2))

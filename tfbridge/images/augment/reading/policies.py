"""The readers of torchvision's `AutoAugment`, `RandAugment` and `TrivialAugmentWide`.

These policies choose among named operations. The magnitudes of each are divided into evenly spaced
bins, from no change at all to a maximum. `image_state` says what a reader is.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading.colour import fixed_amount_code
from tfbridge.images.augment.reading.image_state import (
    V1,
    V2,
    ImageState,
    checked_int,
    reads,
    warp_options,
)

_SubPolicy = Sequence[tuple[str, float, int]]  # Each operation's name, probability and bin.

_ENHANCEMENTS = {
    "Brightness": op.BRIGHTNESS,
    "Color": op.SATURATION,
    "Contrast": op.CONTRAST,
    "Sharpness": op.SHARPNESS,
}
_WITHOUT_MAGNITUDE = {
    "AutoContrast": op.AUTOCONTRAST,
    "Equalize": op.EQUALIZE,
    "Invert": op.SOLARIZE,
}
_MOTIONS = {
    "ShearX": code.SHEAR_X,
    "ShearY": code.SHEAR_Y,
    "TranslateX": code.SHIFT_X,
    "TranslateY": code.SHIFT_Y,
    "Rotate": code.ROTATE,
}
# What `RandAugment` and `TrivialAugmentWide` choose from. The draws depend on this order.
_NAMES = (
    "Identity",
    *_MOTIONS,
    *_ENHANCEMENTS,
    "Posterize",
    "Solarize",
    "AutoContrast",
    "Equalize",
)
_AUTO_AUGMENT_BINS = 10


class _MaxMagnitudes(NamedTuple):
    """How far each operation goes in a policy's last bin."""

    slope: float
    shift: float
    shift_unit: int
    degrees: float
    factor_change: float
    bits_dropped: int


_STANDARD = _MaxMagnitudes(
    slope=0.3,
    shift=150 / 331,
    shift_unit=code.SIDES_IN_WHOLE_PIXELS,
    degrees=30,
    factor_change=0.9,
    bits_dropped=4,
)
_WIDE = _MaxMagnitudes(
    slope=0.99, shift=32, shift_unit=code.PIXELS, degrees=135, factor_change=0.99, bits_dropped=6
)


class _PolicyOperations(NamedTuple):
    """Makes the code of a policy's operations, for one state and one set of options."""

    is_v2: bool
    state: ImageState
    maximum: _MaxMagnitudes
    num_bins: int
    interpolation: object
    fill: object

    def code_for(self, name: str, bin_index: int) -> Code:
        """Return the code of an operation at one bin of magnitude."""
        if name == "Identity":
            return []
        if name in _WITHOUT_MAGNITUDE:
            return fixed_amount_code(self.state, _WITHOUT_MAGNITUDE[name])
        if name == "Posterize":
            bins_per_bit = (self.num_bins - 1) / self.maximum.bits_dropped
            bits_dropped = (torch.arange(self.num_bins) / bins_per_bit).round()
            return fixed_amount_code(self.state, op.POSTERIZE, 8 - int(bits_dropped[bin_index]))
        if name == "Solarize":
            white = 1 if self.is_v2 else 255
            threshold = 255 / white * self._magnitude(white, 0, bin_index)
            return fixed_amount_code(self.state, op.SOLARIZE, threshold)
        if name in _ENHANCEMENTS:
            change = self._magnitude(0, self.maximum.factor_change, bin_index)
            weaker = fixed_amount_code(self.state, _ENHANCEMENTS[name], 1 - change)
            stronger = fixed_amount_code(self.state, _ENHANCEMENTS[name], 1 + change)
            return code.choose_one([weaker, stronger])
        return self._warp_code(_MOTIONS[name], bin_index)

    def _magnitude(self, first: float, last: float, bin_index: int) -> float:
        """Return the magnitude of a bin, rounded as torchvision's is."""
        return float(torch.linspace(first, last, self.num_bins, dtype=torch.float32)[bin_index])

    def _warp_code(self, motion: int, bin_index: int) -> Code:
        options = warp_options(self.state, self.interpolation, self.fill)
        amount, unit = self._warp_amount(motion, bin_index)
        return [
            *code.set_amount(amount),
            (code.EITHER_SIGN,),
            (code.WARP, motion, unit, *options),
        ]

    def _warp_amount(self, motion: int, bin_index: int) -> tuple[float, int]:
        """Return how far a warp goes, and the unit of that."""
        maximum = self.maximum
        if motion == code.ROTATE:
            return self._magnitude(0, maximum.degrees, bin_index), code.PIXELS
        if motion in (code.SHEAR_X, code.SHEAR_Y):  # torchvision converts it to degrees and back.
            angle = math.degrees(math.atan(self._magnitude(0, maximum.slope, bin_index)))
            return math.tan(math.radians(angle)), code.PIXELS
        if maximum.shift_unit == code.PIXELS:
            return int(self._magnitude(0, maximum.shift, bin_index)), code.PIXELS
        return maximum.shift * bin_index / (self.num_bins - 1), maximum.shift_unit


def _read_rand_augment(
    is_v2: bool,
    state: ImageState,
    num_ops: int,
    magnitude: int,
    num_magnitude_bins: int,
    interpolation: object,
    fill: object,
) -> Code:
    min_bins = max(checked_int(magnitude) + 1, 2)
    num_bins = checked_int(num_magnitude_bins, min_bins)
    operations = _PolicyOperations(is_v2, state, _STANDARD, num_bins, interpolation, fill)
    one_operation = code.choose_one([operations.code_for(name, magnitude) for name in _NAMES])
    return one_operation * checked_int(num_ops)


def _read_trivial_augment(
    is_v2: bool, state: ImageState, num_magnitude_bins: int, interpolation: object, fill: object
) -> Code:
    num_bins = checked_int(num_magnitude_bins, 2)
    operations = _PolicyOperations(is_v2, state, _WIDE, num_bins, interpolation, fill)
    bodies = []
    for name in _NAMES:
        by_bin = [operations.code_for(name, bin_index) for bin_index in range(num_bins)]
        bodies.append(code.choose_one(by_bin))
    return code.choose_one(bodies)


def _read_auto_augment(
    is_v2: bool,
    state: ImageState,
    policy: object,
    interpolation: object,
    fill: object,
    policies: Sequence[_SubPolicy] = (),
) -> Code:
    if is_v2:  # Only v1 makes its table public. Both have the same one.
        policies = sys.modules[V1].AutoAugment(policy).policies
    operations = _PolicyOperations(is_v2, state, _STANDARD, _AUTO_AUGMENT_BINS, interpolation, fill)
    bodies = []
    for sub_policy in policies:
        body: Code = []
        for name, probability, bin_index in sub_policy:
            body += code.with_probability(probability, operations.code_for(name, bin_index))
        bodies.append(body)
    return code.choose_one(bodies)


for _module in V1, V2:
    _is_v2 = _module == V2
    reads("RandAugment", _module)(functools.partial(_read_rand_augment, _is_v2))
    reads("TrivialAugmentWide", _module)(functools.partial(_read_trivial_augment, _is_v2))
    reads("AutoAugment", _module)(functools.partial(_read_auto_augment, _is_v2))

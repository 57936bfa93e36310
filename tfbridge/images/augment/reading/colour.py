"""The readers of torchvision's steps that change colours or sharpness.

`image_state` says what a reader is.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading.image_state import (
    POSITIVE,
    V2,
    ImageState,
    Sides,
    Size,
    checked_number,
    checked_range,
    checked_size,
    reads,
    require,
)


def apply_code(state: ImageState, kind: int, kernel_size: Size = (0, 0)) -> Code:
    """Return the code that applies an operation with the amount set before it."""
    state.require_levels()
    if kind == op.HUE and state.is_tensor:
        kind = op.TENSOR_HUE
    return [(code.APPLY, kind, state.is_tensor, *kernel_size)]


def fixed_amount_code(state: ImageState, kind: int, amount: float = 0) -> Code:
    """Return the code that applies an operation with this amount.

    With an amount of 0, `SATURATION` makes the image grey and `SOLARIZE` inverts it.
    """
    amount = checked_number(amount)
    if kind == op.SOLARIZE:
        if state.is_tensor:  # It is compared with the threshold in float32.
            amount = float(np.float32(amount))
        amount = min(max(amount, 0), 256)
    return code.set_amount(amount) + apply_code(state, kind)


@reads("ColorJitter")
def _read_colour_jitter(
    state: ImageState,
    brightness: Sequence[float] | None,
    contrast: Sequence[float] | None,
    saturation: Sequence[float] | None,
    hue: Sequence[float] | None,
) -> Code:
    ranges = {
        op.BRIGHTNESS: brightness,
        op.CONTRAST: contrast,
        op.SATURATION: saturation,
        op.HUE: hue,
    }
    bodies = [
        [(code.UNIFORM, *checked_range(amounts)), *apply_code(state, kind)]
        for kind, amounts in ranges.items()
        if amounts is not None
    ]
    return code.choose_distinct(len(bodies), bodies)  # All of them, in a random order.


def _permutation_code(state: ImageState) -> Code:
    """Return the code that puts the channels in a random order."""
    orders = [int.from_bytes(bytes(order), "little") for order in itertools.permutations(range(3))]
    return code.choose_one([fixed_amount_code(state, op.PERMUTE, order) for order in orders])


reads("RandomChannelPermutation", V2)(_permutation_code)


@reads("RandomPhotometricDistort", V2)
def _read_photometric_distort(
    state: ImageState,
    brightness: Sequence[float],
    contrast: Sequence[float],
    saturation: Sequence[float],
    hue: Sequence[float],
    p: float,
) -> Code:
    probability = checked_number(p)

    def sometimes(kind: int, amounts: Sequence[float], minimum: float = 0) -> Code:
        body = [(code.UNIFORM, *checked_range(amounts, minimum)), *apply_code(state, kind)]
        return code.with_probability(probability, body)

    change_contrast = sometimes(op.CONTRAST, contrast)
    change_colour = sometimes(op.SATURATION, saturation) + sometimes(op.HUE, hue, -0.5)
    return [
        *sometimes(op.BRIGHTNESS, brightness),
        *code.choose_one([change_contrast + change_colour, change_colour + change_contrast]),
        *code.with_probability(probability, _permutation_code(state)),
    ]


@reads("Grayscale")
def _read_grayscale(state: ImageState, num_output_channels: int) -> Code:
    require(num_output_channels in (1, 3), f"it gives {num_output_channels} channels")
    to_grey = fixed_amount_code(state, op.SATURATION)
    if state.is_tensor:
        if num_output_channels == 1:
            state.ramp = state.ramp[:1]
    elif state.channels != num_output_channels:
        state.ramp = state.ramp.convert("L" if num_output_channels == 1 else "RGB")
    return to_grey


@reads("GaussianBlur")
def _read_gaussian_blur(state: ImageState, kernel_size: Sides, sigma: Sequence[float]) -> Code:
    width, height = checked_size(kernel_size)  # Unlike other sizes, it has the width first.
    require(width % 2 == 1 and height % 2 == 1, "its kernel has an even side")
    blur = apply_code(state, op.GAUSSIAN_BLUR, (height, width))
    return [(code.UNIFORM, *checked_range(sigma, POSITIVE)), *blur]


def _read_without_amount(kind: int, state: ImageState, p: float) -> Code:
    return code.with_probability(checked_number(p), fixed_amount_code(state, kind))


reads("RandomGrayscale")(functools.partial(_read_without_amount, op.SATURATION))
reads("RandomInvert")(functools.partial(_read_without_amount, op.SOLARIZE))
reads("RandomAutocontrast")(functools.partial(_read_without_amount, op.AUTOCONTRAST))
reads("RandomEqualize")(functools.partial(_read_without_amount, op.EQUALIZE))


@reads("RandomSolarize")
def _read_solarize(state: ImageState, threshold: float, p: float) -> Code:
    probability = checked_number(p)
    return code.with_probability(probability, fixed_amount_code(state, op.SOLARIZE, threshold))


@reads("RandomPosterize")
def _read_posterize(state: ImageState, bits: int, p: float) -> Code:
    require(bits in range(1, 9), f"it keeps {bits} bits")
    return code.with_probability(checked_number(p), fixed_amount_code(state, op.POSTERIZE, bits))


@reads("RandomAdjustSharpness")
def _read_sharpness(state: ImageState, sharpness_factor: float, p: float) -> Code:
    probability = checked_number(p)
    factor = checked_number(sharpness_factor, 0)
    return code.with_probability(probability, fixed_amount_code(state, op.SHARPNESS, factor))

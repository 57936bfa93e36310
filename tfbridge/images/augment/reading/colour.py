"""The readers of torchvision's steps that change colours or sharpness."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading.image_state import (
    POSITIVE,
    ImageState,
    Size,
    bounds,
    number,
    reads,
    require,
    size_of,
)


def applying(picture: ImageState, kind: int, kernel: Size = (0, 0)) -> Code:
    """Return the code that applies an operation with the amount set before it."""
    picture.require_levels()
    kind = op.TENSOR_HUE if kind == op.HUE and picture.is_tensor else kind
    return [(code.APPLY, kind, picture.is_tensor, *kernel)]


def fixed(picture: ImageState, kind: int, amount: Any = 0) -> Code:
    """Return the code that applies an operation with this amount."""
    amount = number(amount)
    if kind == op.SOLARIZE:  # A tensor is compared in float32.
        amount = min(max(float(np.float32(amount)) if picture.is_tensor else amount, 0), 256)
    return code.amount(amount) + applying(picture, kind)


@reads("ColorJitter")
def _jitter(picture: ImageState, brightness: Any, contrast: Any, saturation: Any, hue: Any) -> Code:
    ranges = {op.BRIGHTNESS: brightness, op.CONTRAST: contrast, op.SATURATION: saturation}
    bodies = [
        [(code.UNIFORM, *bounds(own)), *applying(picture, kind)]
        for kind, own in {**ranges, op.HUE: hue}.items()
        if own is not None
    ]
    return code.several(len(bodies), bodies)


@reads("Grayscale")
def _grey(picture: ImageState, num_output_channels: Any) -> Code:
    require(num_output_channels in (1, 3), f"it gives {num_output_channels} channels")
    greying = fixed(picture, op.SATURATION)
    if picture.is_tensor:
        picture.ramp = picture.ramp[:1] if num_output_channels == 1 else picture.ramp
    elif picture.channels != num_output_channels:
        picture.ramp = picture.ramp.convert("L" if num_output_channels == 1 else "RGB")
    return greying


@reads("GaussianBlur")
def _blur(picture: ImageState, kernel_size: Any, sigma: Any) -> Code:
    width, height = size_of(kernel_size)
    require(width % 2 and height % 2, "its kernel has an even side")
    blurring = applying(picture, op.GAUSSIAN_BLUR, (height, width))
    return [(code.UNIFORM, *bounds(sigma, POSITIVE)), *blurring]


def _by_chance(kind: int, picture: ImageState, p: Any) -> Code:
    return code.chance(number(p), fixed(picture, kind))


reads("RandomGrayscale")(functools.partial(_by_chance, op.SATURATION))
reads("RandomInvert")(functools.partial(_by_chance, op.SOLARIZE))
reads("RandomAutocontrast")(functools.partial(_by_chance, op.AUTOCONTRAST))
reads("RandomEqualize")(functools.partial(_by_chance, op.EQUALIZE))


@reads("RandomSolarize")
def _solarize(picture: ImageState, threshold: Any, p: Any) -> Code:
    return code.chance(number(p), fixed(picture, op.SOLARIZE, threshold))


@reads("RandomPosterize")
def _posterize(picture: ImageState, bits: Any, p: Any) -> Code:
    require(bits in range(1, 9), f"it keeps {bits} bits")
    return code.chance(number(p), fixed(picture, op.POSTERIZE, bits))


@reads("RandomAdjustSharpness")
def _sharpness(picture: ImageState, sharpness_factor: Any, p: Any) -> Code:
    return code.chance(number(p), fixed(picture, op.SHARPNESS, number(sharpness_factor, 0)))

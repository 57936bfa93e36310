"""The readers of both libraries' `RandomErasing`."""

from __future__ import annotations

import math
from typing import Any

import torch

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading.image_state import (
    POSITIVE,
    ImageState,
    bounds,
    count,
    number,
    reads,
    require,
)


def _erasing(
    picture: ImageState, p: Any, shape: tuple[float, ...], value: Any, is_per_pixel: bool = True
) -> Code:
    """Return the code that erases with one value for each channel, or with noise for None."""
    require(picture.is_tensor, "it gets no tensor")
    if not picture.is_float:
        require(value is not None, "it writes noise into uint8")
        return code.chance(number(p), [(code.ERASE, *shape, op.COVER, picture.colour(value))])
    if value is None:  # Evenly spaced quantiles of the normal distribution.
        values = torch.special.ndtri((torch.arange(op.TABLE_SIZE) + 0.5) / op.TABLE_SIZE)
    else:
        values = torch.tensor([number(own) for own in value]).view(-1, 1, 1)
    eraser = values.to(picture.ramp.dtype).expand(picture.channels, 1, op.TABLE_SIZE)
    picture.erasers += (eraser,)
    erase = code.ERASE, *shape, op.ERASE, len(picture.erasers), is_per_pixel and value is None
    return code.chance(number(p), [erase])


@reads("RandomErasing")
def _torchvisions(
    picture: ImageState, p: Any, scale: Any, ratio: Any, value: Any, inplace: Any
) -> Code:
    if value is None or isinstance(value, str):
        value = None
    elif not isinstance(value, (list, tuple)):
        value = [value]
    return _erasing(picture, p, (*bounds(scale, 0), *bounds(ratio, POSITIVE), 1, 1), value)


@reads("RandomErasing", "timm.data.random_erasing")
def _timms(
    picture: ImageState,
    probability: Any,
    min_area: Any,
    max_area: Any,
    log_aspect_ratio: Any,
    min_count: Any,
    max_count: Any,
    rand_color: Any,
    per_pixel: Any,
    mode: Any,
    num_splits: Any,  # It matters only to a whole batch.
    device: Any,
) -> Code:
    ratios = bounds(map(math.exp, log_aspect_ratio), POSITIVE)
    shape = *bounds((min_area, max_area), 0), *ratios, count(min_count), count(max_count, min_count)
    value = None if rand_color or per_pixel else [0]
    return _erasing(picture, probability, shape, value, bool(per_pixel))

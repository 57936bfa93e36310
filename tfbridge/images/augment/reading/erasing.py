"""The readers of torchvision's and timm's `RandomErasing`. `image_state` says what a reader is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading.image_state import (
    POSITIVE,
    ImageState,
    as_list,
    checked_int,
    checked_number,
    checked_range,
    reads,
    require,
)


class _Boxes(NamedTuple):
    """The boxes to erase, as the first arguments of an `ERASE` instruction."""

    min_share: float  # Of the image's area.
    max_share: float
    min_ratio: float  # Of height to width.
    max_ratio: float
    min_count: int = 1
    max_count: int = 1


def _erase_code(
    state: ImageState,
    probability: float,
    boxes: _Boxes,
    channel_values: Sequence[float] | None,
    is_per_pixel: bool = True,
) -> Code:
    """Return the code that erases with these values, or with normal noise if they are None."""
    require(state.is_tensor, "it gets no tensor")
    if not state.is_float:
        require(channel_values is not None, "it writes noise into uint8")
        probability = checked_number(probability)
        cover = (code.ERASE, *boxes, op.COVER, state.pack_colour(channel_values))
        return code.with_probability(probability, [cover])
    if channel_values is None:  # Evenly spaced quantiles of the normal distribution.
        values = torch.special.ndtri((torch.arange(op.TABLE_SIZE) + 0.5) / op.TABLE_SIZE)
    else:
        values = torch.tensor([checked_number(value) for value in channel_values]).view(-1, 1, 1)
        is_per_pixel = False
    table = values.to(state.ramp.dtype).expand(state.channels, 1, op.TABLE_SIZE)
    state.erasers += (table,)
    table_number = len(state.erasers)  # Table 0 is that of the levels.
    erase = (code.ERASE, *boxes, op.ERASE, table_number, is_per_pixel)
    return code.with_probability(checked_number(probability), [erase])


@reads("RandomErasing")
def _read_torchvision_erasing(
    state: ImageState,
    p: float,
    scale: Sequence[float],
    ratio: Sequence[float],
    value: object,
    inplace: bool,
) -> Code:
    is_noise = value is None or isinstance(value, str)
    channel_values = None if is_noise else as_list(value)
    boxes = _Boxes(*checked_range(scale, 0), *checked_range(ratio, POSITIVE))
    return _erase_code(state, p, boxes, channel_values)


@reads("RandomErasing", "timm.data.random_erasing")
def _read_timm_erasing(
    state: ImageState,
    probability: float,
    min_area: float,
    max_area: float,
    log_aspect_ratio: Sequence[float],
    min_count: int,
    max_count: int,
    rand_color: bool,
    per_pixel: bool,
    mode: str,
    num_splits: int,  # It matters only to a whole batch.
    device: object,
) -> Code:
    min_ratio, max_ratio = checked_range(map(math.exp, log_aspect_ratio), POSITIVE)
    boxes = _Boxes(
        min_share=checked_number(min_area, 0),
        max_share=checked_number(max_area, 0),
        min_ratio=min_ratio,
        max_ratio=max_ratio,
        min_count=checked_int(min_count),
        max_count=checked_int(max_count, min_count),
    )
    channel_values = None if rand_color or per_pixel else [0]
    return _erase_code(state, probability, boxes, channel_values, bool(per_pixel))

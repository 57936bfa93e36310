"""The readers of steps that crop, resize, pad and flip."""

from __future__ import annotations

import functools
import re
import sys
from typing import Any

import PIL
import torch

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.drawing.sampling import by_short_side
from tfbridge.images.augment.reading.image_state import (
    POSITIVE,
    TIMM,
    V1,
    V2,
    ImageState,
    Size,
    bounds,
    count,
    filter_name,
    number,
    pillow_filter,
    reads,
    require,
    size_of,
)


def pass_order(version: str) -> int:
    """Return which axis that version of Pillow resizes first. It moves values by several levels."""
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release >= (13, 0):
        return code.DOWN_FIRST_IF_CHEAPER
    return code.DOWN_FIRST_IF_THIN if release >= (12, 2) else code.ACROSS_FIRST


@functools.cache
def _resizes_in_integers(name: str) -> bool:
    """Whether v2 gives uint8 tensors to torch as they are, which depends on the processor."""
    library = sys.modules[V2]
    noise = torch.randint(256, (1, 3, 37, 41), generator=torch.Generator()).byte()
    theirs = library.Resize((29, 23), library.InterpolationMode(name), antialias=True)(noise)
    return torch.equal(
        theirs, torch.nn.functional.interpolate(noise, (29, 23), mode=name, antialias=True)
    )


def _resizing(picture: ImageState, interpolation: Any, antialias: Any, is_v2: bool) -> Code:
    """Return the code that resizes to the size set before it."""
    picture.require_unerased()
    if isinstance(interpolation, (list, tuple)):  # timm's "random".
        return code.choice([_resizing(picture, own, antialias, is_v2) for own in interpolation])
    if not picture.is_tensor:
        return [(code.RESIZE, pillow_filter(interpolation), pass_order(PIL.__version__))]
    name = filter_name(interpolation)
    if not name.startswith("nearest"):
        is_exact = is_v2 and antialias is True and not picture.is_float
        require(is_exact and _resizes_in_integers(name), "it resizes a tensor in another way")
    return [(code.RESIZE, op.TENSOR_NEAREST + op.TENSOR_FILTERS.index(name), code.ACROSS_FIRST)]


def _resize(
    is_v2: bool, picture: ImageState, size: Any, interpolation: Any, max_size: Any, antialias: Any
) -> Code:
    resizing = _resizing(picture, interpolation, antialias, is_v2)
    if isinstance(size, (list, tuple)) and len(size) == 2:
        require(max_size is None, "it has max_size beside two sides")
        picture.size = size_of(size)
        return [(code.SIZE, *picture.size), *resizing]
    side = 0 if size is None else size_of(size)[0]
    most = 0 if max_size is None and side else count(max_size, side + 1)
    picture.size = picture.size and by_short_side(*picture.size, side, most)
    require(picture.size is None or min(picture.size), "it leaves no pixels")
    return [(code.SHORT_SIDE, side, most), *resizing]


def _resized_crop(
    is_v2: bool,
    picture: ImageState,
    size: Any,
    scale: Any,
    ratio: Any,
    interpolation: Any,
    antialias: Any = True,
) -> Code:
    picture.size = size_of(size)
    box = code.RANDOM_BOX, *bounds(scale, 0), *bounds(ratio, POSITIVE)
    return [box, (code.SIZE, *picture.size), *_resizing(picture, interpolation, antialias, is_v2)]


for _module in V1, V2:
    reads("Resize", _module)(functools.partial(_resize, _module == V2))
    reads("RandomResizedCrop", _module)(functools.partial(_resized_crop, _module == V2))
reads("RandomResizedCropAndInterpolation", TIMM)(functools.partial(_resized_crop, False))


@reads("ResizeKeepRatio", TIMM)
def _resize_keeping_ratio(
    picture: ImageState,
    size: Any,
    interpolation: Any,
    longest: Any,
    random_scale_prob: Any,
    random_scale_range: Any,
    random_aspect_prob: Any,
    random_aspect_range: Any,
    random_scale_area: Any = False,
) -> Code:
    require(number(longest, 0) <= 1, f"its longest is {longest}")
    picture.size = None
    scale = (
        number(random_scale_prob),
        *bounds(random_scale_range, POSITIVE),
        bool(random_scale_area),
    )
    aspect = number(random_aspect_prob), *bounds(random_aspect_range, POSITIVE)
    fit = code.FIT, *size_of(size), longest, *scale, *aspect
    return [fit, *_resizing(picture, interpolation, True, False)]


def _padding(
    picture: ImageState,
    fill: Any,
    mode: Any,
    padding: Any = 0,
    least: Size = (0, 0),
    how: int = code.CENTRED,
) -> Code:
    """Return the code that adds torchvision's `padding`, and then more to reach a least size."""
    picture.require_unerased()
    sides = list(padding) if isinstance(padding, (list, tuple)) else [padding or 0]
    left, top, right, bottom = (count(side) for side in sides * (4 // max(len(sides), 1)))
    is_enough = all(has >= wants for has, wants in zip(picture.size or (0, 0), least))
    if is_enough and not left + top + right + bottom:
        return []
    colour = picture.colour(fill)
    if picture.is_float and mode == "constant":
        require(not (colour or picture.levels()[:, 0].any()), "it pads floats")
    if picture.size:
        picture.size = picture.size[0] + top + bottom, picture.size[1] + left + right
    return [(code.PAD, top, left, bottom, right, *least, how, op.PAD_MODES.index(mode), colour)]


def _cropping(picture: ImageState, padding: Code, name: int, size: Size) -> Code:
    picture.size = size
    return [*padding, (name, *size)]


@reads("Pad")
def _pad(picture: ImageState, padding: Any, fill: Any, padding_mode: Any) -> Code:
    return _padding(picture, fill, padding_mode, padding)


@reads("CenterCrop")
@reads("CenterCropOrPad", TIMM)
def _centre_crop(
    picture: ImageState, size: Any, fill: Any = 0, padding_mode: Any = "constant"
) -> Code:
    padding = _padding(picture, fill, padding_mode, least=size_of(size))
    return _cropping(picture, padding, code.CENTRE_CROP, size_of(size))


@reads("RandomCropOrPad", TIMM)
def _crop_or_pad(picture: ImageState, size: Any, fill: Any, padding_mode: Any) -> Code:
    padding = _padding(picture, fill, padding_mode, 0, size_of(size), code.AT_RANDOM)
    return _cropping(picture, padding, code.RANDOM_CROP, size_of(size))


def _random_crop(
    is_v2: bool,
    picture: ImageState,
    size: Any,
    padding: Any,
    pad_if_needed: Any,
    fill: Any,
    padding_mode: Any,
) -> Code:
    pad = functools.partial(_padding, picture, fill, padding_mode, how=code.ON_BOTH_SIDES)
    least = size_of(size) if pad_if_needed else (0, 0)
    if is_v2:  # It pads once, and keeps the sides as left, right, top and bottom.
        added = pad(padding and [padding[side] for side in (0, 2, 1, 3)], least)
    else:
        added = pad(padding) + pad(0, least)
    return _cropping(picture, added, code.RANDOM_CROP, size_of(size))


def _flip(axis: int, picture: ImageState, p: Any) -> Code:
    picture.require_unerased()
    return code.chance(number(p), [(code.FLIP, axis)])


for _module in V1, V2:
    reads("RandomCrop", _module)(functools.partial(_random_crop, _module == V2))
reads("RandomVerticalFlip")(functools.partial(_flip, 0))
reads("RandomHorizontalFlip")(functools.partial(_flip, 1))

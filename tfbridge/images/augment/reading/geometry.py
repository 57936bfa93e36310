"""The readers of steps that crop, resize, pad and flip. `image_state` says what a reader is."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Sequence

import PIL
import torch

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.drawing.sampling import size_for_short_side
from tfbridge.images.augment.reading.image_state import (
    OPEN_CLIP,
    POSITIVE,
    TIMM,
    V1,
    V2,
    ImageState,
    Sides,
    Size,
    as_list_or_zero,
    checked_int,
    checked_number,
    checked_range,
    checked_size,
    filter_name,
    pillow_filter,
    reads,
    require,
)
from tfbridge.images.augment.reading.target_state import tv_type

_VERTICAL, _HORIZONTAL = range(2)


def pass_order(version: str) -> int:
    """Return which axis this version of Pillow resizes first. That changes pixels noticeably."""
    major_and_minor = re.findall(r"\d+", version)[:2]
    release = tuple(map(int, major_and_minor))
    if release >= (13, 0):
        return code.DOWN_FIRST_IF_CHEAPER
    if release >= (12, 2):
        return code.DOWN_FIRST_IF_THIN
    return code.ACROSS_FIRST


@functools.cache
def _v2_resizes_in_integers(name: str) -> bool:
    """Return whether v2 hands uint8 tensors to torch unconverted. That depends on the processor."""
    v2 = sys.modules[V2]
    noise = torch.randint(256, (1, 3, 37, 41), generator=torch.Generator()).byte()
    size = (29, 23)
    by_torchvision = v2.Resize(size, v2.InterpolationMode(name), antialias=True)(noise)
    by_torch = torch.nn.functional.interpolate(noise, size, mode=name, antialias=True)
    return torch.equal(by_torchvision, by_torch)


def _mask_filter(state: ImageState, interpolation: object) -> int:
    """Return the filter with which v2's `resize` treats masks. That depends on its version."""
    if state.targets.has_masks and filter_name(interpolation) == "nearest-exact":
        mask = tv_type("Mask")(torch.arange(2, dtype=torch.uint8).view(1, 2))
        if sys.modules[V2].functional.resize(mask, [1, 1], interpolation).item():
            return op.TENSOR_NEAREST_EXACT
    return op.TENSOR_NEAREST


def resize_code(
    state: ImageState, interpolation: object, antialias: object, is_v2: bool, crops: bool = False
) -> Code:
    """Return the code that resizes to the size set before it. `crops` if the step also crops."""
    state.require_movable()
    if isinstance(interpolation, (list, tuple)):  # timm's "random".
        bodies = [resize_code(state, option, antialias, is_v2) for option in interpolation]
        return code.choose_one(bodies)
    for_masks = op.TENSOR_NEAREST if crops else _mask_filter(state, interpolation)
    if not state.is_tensor:
        return [(code.RESIZE, pillow_filter(interpolation), pass_order(PIL.__version__), for_masks)]
    name = filter_name(interpolation)
    require(name in op.TENSOR_FILTERS, f"it resizes a tensor with {name}")
    if not name.startswith("nearest"):
        may_use_integers = is_v2 and antialias is True and not state.is_float
        uses_integers = may_use_integers and _v2_resizes_in_integers(name)
        require(uses_integers, "it resizes a tensor in another way")
    tensor_filter = op.TENSOR_NEAREST + op.TENSOR_FILTERS.index(name)
    return [(code.RESIZE, tensor_filter, code.ACROSS_FIRST, for_masks)]


def _read_resize(
    is_v2: bool,
    state: ImageState,
    size: Sides | None,
    interpolation: object,
    max_size: int | None,
    antialias: object,
) -> Code:
    resize = resize_code(state, interpolation, antialias, is_v2)
    if isinstance(size, (list, tuple)) and len(size) == 2:
        require(max_size is None, "it has max_size beside two sides")
        state.size = checked_size(size)
        return [(code.SIZE, *state.size), *resize]
    # The instruction has 0 for an option that is None. One of the two must be given.
    short_side = 0
    if size is not None:
        short_side, _ = checked_size(size)
    max_long_side = 0
    if max_size is not None or size is None:
        max_long_side = checked_int(max_size, short_side + 1)
    if state.size:
        state.size = size_for_short_side(*state.size, short_side, max_long_side)
        require(min(state.size) != 0, "it leaves no pixels")
    return [(code.SHORT_SIDE, short_side, max_long_side), *resize]


def _read_resized_crop(
    is_v2: bool,
    state: ImageState,
    size: Sides,
    scale: Sequence[float],
    ratio: Sequence[float],
    interpolation: object,
    antialias: object = True,
) -> Code:
    state.size = checked_size(size)
    return [
        (code.RANDOM_BOX, *checked_range(scale, 0), *checked_range(ratio, POSITIVE)),
        (code.SIZE, *state.size),
        *resize_code(state, interpolation, antialias, is_v2, crops=True),
    ]


@reads("RandomResize", V2)
def _read_random_resize(
    state: ImageState, min_size: int, max_size: int, interpolation: object, antialias: object
) -> Code:
    state.size = None
    sides = (code.RANDOM_SHORT_SIDE, checked_int(min_size, 1), checked_int(max_size, min_size + 1))
    return [sides, *resize_code(state, interpolation, antialias, is_v2=True)]


@reads("RandomShortestSize", V2)
def _read_shortest_size(
    state: ImageState,
    min_size: Sequence[int],
    max_size: int | None,
    interpolation: object,
    antialias: object,
) -> Code:
    state.size = None
    max_long_side = 0 if max_size is None else checked_int(max_size, 1)
    sizes: list[Code] = [
        [(code.SCALE_SHORT_SIDE, checked_int(side, 1), max_long_side)] for side in min_size
    ]
    return code.choose_one(sizes) + resize_code(state, interpolation, antialias, is_v2=True)


@reads("ScaleJitter", V2)
def _read_scale_jitter(
    state: ImageState,
    target_size: Sequence[int],
    scale_range: Sequence[float],
    interpolation: object,
    antialias: object,
) -> Code:
    state.size = None
    width, height = target_size  # Unlike other sizes, it has the width first.
    jitter = (code.JITTER, *checked_size((height, width)), *checked_range(scale_range, 0))
    return [jitter, *resize_code(state, interpolation, antialias, is_v2=True)]


@reads("ResizeKeepRatio", TIMM)
def _read_resize_keep_ratio(
    state: ImageState,
    size: Sides,
    interpolation: object,
    longest: float,
    random_scale_prob: float,
    random_scale_range: Sequence[float],
    random_aspect_prob: float,
    random_aspect_range: Sequence[float],
    random_scale_area: bool = False,
) -> Code:
    require(checked_number(longest, 0) <= 1, f"its longest is {longest}")
    state.size = None
    scale = (
        checked_number(random_scale_prob),
        *checked_range(random_scale_range, POSITIVE),
        bool(random_scale_area),
    )
    aspect = (checked_number(random_aspect_prob), *checked_range(random_aspect_range, POSITIVE))
    return [
        (code.FIT, *checked_size(size), longest, *scale, *aspect),
        *resize_code(state, interpolation, antialias=True, is_v2=False),
    ]


def _padding_fills(state: ImageState, fill: object) -> tuple[int, int]:
    """Return the colour that constant padding gives the image, and its value for masks."""
    colour = state.pack_colour(fill)
    if state.is_float:
        # The kernels pad before they convert, which is the same only if 0 is converted to 0.
        require(colour == 0 and not state.levels()[:, 0].any(), "it pads floats")
    return colour, state.mask_fill(fill)


def _pad_code(
    state: ImageState,
    fill: object,
    mode: str,
    padding: Sides | None = 0,
    min_size: Size = (0, 0),
    placement: int = code.CENTRED,
) -> Code:
    """Return the code that adds torchvision's `padding`, and then more to reach `min_size`."""
    state.require_movable()
    sides = as_list_or_zero(padding)
    repeats = 4 // max(len(sides), 1)  # One number is for all edges, and two are for the axes.
    left, top, right, bottom = map(checked_int, sides * repeats)
    height, width = state.size or (0, 0)
    min_height, min_width = min_size
    if height >= min_height and width >= min_width and left + top + right + bottom == 0:
        return []
    if mode == "constant":
        fills = _padding_fills(state, fill)
    else:
        require(not state.targets.has_boxes, f"it pads boxes in the mode {mode!r}")
        fills = state.pack_colour(fill), 0
    if state.size:
        state.size = (height + top + bottom, width + left + right)
    mode_number = op.PAD_MODES.index(mode)
    return [(code.PAD, top, left, bottom, right, *min_size, placement, mode_number, *fills)]


def _crop_code(state: ImageState, opcode: int, size: Sides) -> Code:
    state.size = checked_size(size)
    return [(opcode, *state.size)]


@reads("Pad")
def _read_pad(state: ImageState, padding: Sides, fill: object, padding_mode: str) -> Code:
    # Even with no padding, it clamps boxes.
    return _pad_code(state, fill, padding_mode, padding) or [(code.CLAMP_BOXES,)]


@reads("CenterCrop")
@reads("CenterCropOrPad", TIMM)
@reads("CenterCropOrPad", OPEN_CLIP)
def _read_centre_crop(
    state: ImageState, size: Sides, fill: object = 0, padding_mode: str = "constant"
) -> Code:
    pad = _pad_code(state, fill, padding_mode, min_size=checked_size(size))
    return pad + _crop_code(state, code.CENTRE_CROP, size)


@reads("RandomCropOrPad", TIMM)
def _read_crop_or_pad(state: ImageState, size: Sides, fill: object, padding_mode: str) -> Code:
    min_size = checked_size(size)
    pad = _pad_code(state, fill, padding_mode, min_size=min_size, placement=code.AT_RANDOM)
    return pad + _crop_code(state, code.RANDOM_CROP, size)


def _read_random_crop(
    is_v2: bool,
    state: ImageState,
    size: Sides,
    padding: Sequence[int] | None,
    pad_if_needed: bool,
    fill: object,
    padding_mode: str,
) -> Code:
    min_size = checked_size(size) if pad_if_needed else (0, 0)
    if is_v2:  # It pads once, and stores its padding as left, right, top and bottom.
        if padding:
            padding = [padding[0], padding[2], padding[1], padding[3]]
        pad = _pad_code(state, fill, padding_mode, padding, min_size, code.ON_BOTH_SIDES)
    else:
        pad = _pad_code(state, fill, padding_mode, padding, placement=code.ON_BOTH_SIDES)
        pad += _pad_code(state, fill, padding_mode, 0, min_size, code.ON_BOTH_SIDES)
    return pad + _crop_code(state, code.RANDOM_CROP, size)


@reads("RandomZoomOut", V2)
def _read_zoom_out(state: ImageState, fill: object, side_range: Sequence[float], p: float) -> Code:
    state.require_movable()
    state.size = None
    low, high = checked_range(side_range, 1)
    zoom = (code.ZOOM_OUT, low, checked_number(high, low), *_padding_fills(state, fill))
    return code.with_probability(checked_number(p), [zoom])


def _read_flip(axis: int, state: ImageState, p: float) -> Code:
    state.require_movable()
    return code.with_probability(checked_number(p), [(code.FLIP, axis)])


for _module in V1, V2:
    _is_v2 = _module == V2
    reads("Resize", _module)(functools.partial(_read_resize, _is_v2))
    reads("RandomResizedCrop", _module)(functools.partial(_read_resized_crop, _is_v2))
    reads("RandomCrop", _module)(functools.partial(_read_random_crop, _is_v2))
reads("RandomResizedCropAndInterpolation", TIMM)(functools.partial(_read_resized_crop, False))
reads("RandomVerticalFlip")(functools.partial(_read_flip, _VERTICAL))
reads("RandomHorizontalFlip")(functools.partial(_read_flip, _HORIZONTAL))

"""What readers share: the state of the image between two steps, a registry, and checks of options.

A step is one transform object, such as a `Resize`. Its reader takes an `ImageState`, and then the
step's attributes as keywords, so the reader's parameters must have those names. It changes the
state as the step would change an image, and returns the step's code, or raises `UnsupportedStep`.
Users can put anything in an attribute, so a reader checks each value whatever its annotation.
"""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Union

import numpy as np
import torch
from PIL import Image

from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading.target_state import TargetState, tv_type
from tfbridge.images.augment.tensor_warps import fuses_sums

Reader = Callable[..., Code]
Size = tuple[int, int]
Sides = Union[int, Sequence[int]]  # An option that is one length, or one for each axis or edge.
ClassName = tuple[str, str]  # The module that offers a class, and its name there.

V1 = "torchvision.transforms"
V2 = "torchvision.transforms.v2"
TIMM = "timm.data.transforms"
OPEN_CLIP = "open_clip.transform"
POSITIVE = sys.float_info.min  # As a `minimum`, it refuses 0.
READERS: dict[ClassName, Reader] = {}

_ALL_LEVELS = np.arange(256, dtype=np.uint8).reshape(1, 256, 1).repeat(3, axis=2)
_PILLOW_FILTERS = {
    "nearest": op.NEAREST,
    "bilinear": op.BILINEAR,
    "bicubic": op.BICUBIC,
    "lanczos": op.LANCZOS,
}
_FILTER_NAMES_BY_NUMBER: dict[object, str] = {
    0: "nearest",
    1: "lanczos",
    2: "bilinear",
    3: "bicubic",
}
_MAX_MASK_FILL = 1 << 24  # torchvision passes a fill through a float32.


class UnsupportedStep(Exception):
    """No kernel is known to equal a step. The message is a reason that can follow "because"."""


def require(condition: object, reason: str) -> None:
    """Leave the step to Python, for this reason, unless the condition holds."""
    if not condition:
        raise UnsupportedStep(reason)


def reads(name: str, *modules: str) -> Callable[[Reader], Reader]:
    """Return a decorator that registers the reader of a class, by default for both v1 and v2."""

    def register(reader: Reader) -> Reader:
        for module in modules or (V1, V2):
            READERS[module, name] = reader
        return reader

    return register


@dataclass
class ImageState:
    """What is known about every image at one point of a transform.

    Attributes:
        size: the height and width, or None if they depend on the stored image or on chance.
        ramp: a test image of one row, with all 256 levels, which has gone through the user's own
            conversions so far. It tells what each level has become, and whether the image is
            Pillow's or a tensor.
        erasers: for each erasing step so far, a row of the values that it draws from. They go
            through the conversions too.
        is_as_stored: whether no step has changed the image yet.
        targets: the state of its targets. It has no kinds if there are none.
    """

    size: Size | None = None
    ramp: Any = field(default_factory=lambda: Image.fromarray(_ALL_LEVELS))
    erasers: tuple[torch.Tensor, ...] = ()
    is_as_stored: bool = True
    targets: TargetState = field(default_factory=lambda: TargetState({}))

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.ramp, torch.Tensor)

    @property
    def is_float(self) -> bool:
        return self.is_tensor and bool(self.ramp.is_floating_point())

    @property
    def channels(self) -> int:
        if self.is_tensor:
            return len(self.ramp)
        return len(self.ramp.getbands())

    def levels(self) -> torch.Tensor:
        """Return the value that each level has become, as a plain tensor of [channels, 256]."""
        if self.is_tensor:
            return torch.as_tensor(self.ramp).as_subclass(torch.Tensor)[:, 0]
        return torch.from_numpy(np.array(self.ramp).reshape(256, -1).T)

    def require_movable(self) -> None:
        """Refuse a step that moves pixels after one that the kernels do last."""
        require(not self.erasers, "it comes after erasing")
        self.require_movable_targets()

    def require_movable_targets(self) -> None:
        """Refuse a step that would not find the targets, or boxes in another type than float32."""
        targets = self.targets
        if targets.has_boxes or targets.has_masks:
            require(targets.are_tv_tensors, "it comes after ToPureTensor")
        require(targets.box_dtype == "float32", f"it gets boxes of {targets.box_dtype}")

    def require_levels(self) -> None:
        """Refuse an image on which the kernels' pixel operations would not equal the library's."""
        require(not self.is_float, "it comes after the conversion to floats")
        require(not self.is_tensor or self.channels == 3, "it gets a grey tensor")

    def pack_colour(self, fill: Any) -> int:
        """Return a `fill` option as an operation's colour, 0xBBGGRR."""
        values = as_list_or_zero(self.image_fill(fill))
        if not self.is_tensor:  # For Pillow, torchvision cuts off the fractions.
            values = [int(value) if isinstance(value, float) else value for value in values]
        are_levels = all(
            isinstance(value, numbers.Real) and value in range(256) for value in values
        )
        require(are_levels and len(values) in (1, self.channels), f"its fill is {fill!r}")
        if len(values) == 1:
            values *= 3
        return int.from_bytes(bytes(map(int, values)), "little")

    def image_fill(self, fill: Any) -> Any:
        """Return what a `fill` option, which may be a dict by type, has for the image."""
        return _fill_for(type(self.ramp), fill)

    def mask_fill(self, fill: Any) -> int:
        """Return what a `fill` option has for masks. Widen their dtype if that needs it."""
        if not self.targets.has_masks:
            return 0
        value = _fill_for(tv_type("Mask"), fill) or 0
        is_whole = isinstance(value, (int, float)) and value % 1 == 0
        require(is_whole and abs(value) <= _MAX_MASK_FILL, f"its fill for masks is {value!r}")
        if self.targets.mask_dtype is None and value not in range(256):
            self.targets = replace(self.targets, mask_dtype="int32")
        return int(value)


def _fill_for(input_type: type, fill: Any) -> Any:
    if not isinstance(fill, dict):
        return fill
    return fill.get(input_type, fill.get("others"))


def as_list(value: Any) -> list[Any]:
    """Return an option that is either one value, or a list or tuple of them, as a new list."""
    if isinstance(value, (list, tuple)):
        return list(value)
    return [value]


def as_list_or_zero(value: Any) -> list[Any]:
    """Return `as_list` of an option for which None, or any other false value, means 0."""
    if isinstance(value, (list, tuple)) or value:
        return as_list(value)
    return [0]


def checked_number(value: Any, minimum: float = -math.inf) -> float:
    """Return an option that must be a real number, from `minimum` up but not infinite."""
    is_valid = isinstance(value, numbers.Real) and minimum <= float(value) < math.inf
    require(is_valid, f"it has {value!r} for a number")
    return float(value)


def checked_range(pair: Iterable[float], minimum: float = -math.inf) -> tuple[float, float]:
    """Return an option that must be two numbers."""
    low, high = pair
    return checked_number(low, minimum), checked_number(high, minimum)


def checked_int(value: object, minimum: int = 0) -> int:
    """Return an option that must be an integer, from `minimum` up."""
    require(isinstance(value, numbers.Integral), f"it has {value!r} for a whole number")
    return int(checked_number(value, minimum))


def checked_size(size: Sides) -> Size:
    """Return a `size` option, which is one side or two, as a height and a width."""
    sides = as_list(size)
    if len(sides) == 1:
        sides *= 2
    height, width = sides
    return checked_int(height, 1), checked_int(width, 1)


def filter_name(interpolation: object) -> str:
    """Return the name of a filter that is given as either library's enum, or by name or number."""
    value = getattr(interpolation, "value", interpolation)
    name = str(_FILTER_NAMES_BY_NUMBER.get(value, value))
    is_known = name.removesuffix("-exact") in _PILLOW_FILTERS
    require(is_known, f"its interpolation is {interpolation!r}")
    return name


def pillow_filter(interpolation: object) -> int:
    """Return the operation's filter for an `interpolation` option, on a Pillow image."""
    return _PILLOW_FILTERS[filter_name(interpolation).removesuffix("-exact")]


def warp_options(state: ImageState, interpolation: object, fill: object) -> tuple[int, ...]:
    """Return the first four arguments of an `AFFINE`, for a warp with these options."""
    state.require_levels()
    filter_kind = pillow_filter(interpolation)
    require(filter_kind != op.LANCZOS, "it warps with Lanczos")
    colour = state.pack_colour(fill)
    if not state.is_tensor:
        return op.WARP, filter_kind, colour, False
    require(filter_kind != op.BICUBIC, "it warps a tensor bicubically")
    if state.image_fill(fill) is None:
        colour = op.NO_COLOUR
    return op.TENSOR_WARP, filter_kind, colour, fuses_sums()

"""What is known of the image between two steps, and the checks that readers share."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image

from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.code import Code

Reader = Callable[..., Code]
Size = tuple[int, int]

V1, V2, TIMM = "torchvision.transforms", "torchvision.transforms.v2", "timm.data.transforms"
POSITIVE = sys.float_info.min  # As the least that a number may be.
READERS: dict[tuple[str, str], Reader] = {}  # By the module and the name of a class.

_LEVELS = np.arange(256, dtype=np.uint8).reshape(1, 256, 1).repeat(3, 2)
_FILTERS = {"nearest": op.NEAREST, "bilinear": op.BILINEAR, "bicubic": op.BICUBIC}
_PILLOW_NAMES = {0: "nearest", 2: "bilinear", 3: "bicubic"}


class Unknown(Exception):
    """A step, or one of its options, that no kernel is known to equal."""


def require(is_known: Any, reason: str) -> None:
    if not is_known:
        raise Unknown(reason)


def reads(name: str, *modules: str) -> Callable[[Reader], Reader]:
    """A decorator that makes a function the reader of a class, by default of v1 and of v2."""

    def registered(reader: Reader) -> Reader:
        READERS.update({(module, name): reader for module in modules or (V1, V2)})
        return reader

    return registered


@dataclass
class ImageState:
    """A stand-in for every image at one point of a transform.

    `ramp` is a row of all 256 levels, which has gone through the user's own conversions so far. It
    tells what each level has become, and whether the image is Pillow's or a tensor. Each of
    `erasers` is a row of the values that one erasing step draws from, and is converted likewise.
    """

    size: Size | None = None  # Unless it depends on the stored image, or on chance.
    ramp: Any = field(default_factory=lambda: Image.fromarray(_LEVELS))
    erasers: tuple[torch.Tensor, ...] = ()

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.ramp, torch.Tensor)

    @property
    def is_float(self) -> bool:
        return self.is_tensor and bool(self.ramp.is_floating_point())

    @property
    def channels(self) -> int:
        return len(self.ramp if self.is_tensor else self.ramp.getbands())

    def levels(self) -> torch.Tensor:
        """Return the ramp as a plain tensor of [channels, 256]."""
        if self.is_tensor:
            return torch.as_tensor(self.ramp).as_subclass(torch.Tensor)[:, 0]
        return torch.from_numpy(np.array(self.ramp).reshape(256, -1).T)

    def require_unerased(self) -> None:
        require(not self.erasers, "it comes after erasing")

    def require_levels(self) -> None:
        """Refuse an image on which the operations for pixels would not give the library's."""
        require(not self.is_float, "it comes after the conversion to floats")
        require(not self.is_tensor or self.channels == 3, "it gets a grey tensor")

    def colour(self, fill: Any) -> int:
        """Return a `fill` option as an operation's colour."""
        values = list(fill) if isinstance(fill, (list, tuple)) else [fill or 0]
        is_whole = all(isinstance(v, numbers.Real) and v in range(256) for v in values)
        require(is_whole and len(values) in (1, self.channels), f"its fill is {fill!r}")
        return int.from_bytes(bytes(map(int, (values * 3)[:3])), "little")


def number(value: Any, least: float = -math.inf) -> float:
    is_sound = isinstance(value, numbers.Real) and least <= float(value) < math.inf
    require(is_sound, f"it has {value!r} for a number")
    return float(value)


def bounds(pair: Any, least: float = -math.inf) -> tuple[float, float]:
    low, high = pair
    return number(low, least), number(high, least)


def count(value: Any, least: int = 0) -> int:
    require(isinstance(value, numbers.Integral), f"it has {value!r} for a whole number")
    return int(number(value, least))


def size_of(size: Any) -> Size:
    """Return a `size` option, which is one side or two, as a height and a width."""
    sides = list(size) if isinstance(size, (list, tuple)) else [size]
    height, width = sides * 2 if len(sides) == 1 else sides
    return count(height, 1), count(width, 1)


def filter_name(interpolation: Any) -> str:
    """Return the name of a filter that is given as either library's enum, or by name or number."""
    value = getattr(interpolation, "value", interpolation)
    name = str(_PILLOW_NAMES.get(value, value))
    require(name.removesuffix("-exact") in _FILTERS, f"its interpolation is {interpolation!r}")
    return name


def pillow_filter(interpolation: Any) -> int:
    return _FILTERS[filter_name(interpolation).removesuffix("-exact")]

"""`TargetState`: what is known about an image's boxes, masks and labels between two steps."""

from __future__ import annotations

import enum
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from tfbridge.images.augment.drawing import code

TV_TENSORS = "torchvision.tv_tensors"  # Importing v2 imports it.


class TargetKind(enum.Enum):
    """What a target is to a transform. One that is plain does not move."""

    BOXES = enum.auto()
    MASK = enum.auto()
    INSTANCE_MASKS = enum.auto()
    PLAIN = enum.auto()


MASK_KINDS = TargetKind.MASK, TargetKind.INSTANCE_MASKS


@dataclass(frozen=True)
class TargetState:
    """What is known about every image's targets at one point of a transform.

    Attributes:
        kinds: the kind of each target, by name.
        box_format: one of `code.BOX_FORMATS`, by its index.
        box_dtype, mask_dtype: the names of their dtypes. None is that of each mask's file.
        are_tv_tensors: whether boxes and masks still have torchvision's types for them.
        filtered: the targets that lose an entry when a box is dropped.
    """

    kinds: Mapping[str, TargetKind]
    box_format: int = code.XYXY
    box_dtype: str = "float32"
    mask_dtype: str | None = None
    are_tv_tensors: bool = True
    filtered: frozenset[str] = frozenset()

    @property
    def has_boxes(self) -> bool:
        return TargetKind.BOXES in self.kinds.values()

    @property
    def has_masks(self) -> bool:
        return any(kind in MASK_KINDS for kind in self.kinds.values())

    def wrap(self, target: Mapping[str, Any], size: tuple[int, int]) -> dict[str, Any]:
        """Return plain targets in the types that the next step gets, for an image of this size."""
        from torchvision import tv_tensors

        wrapped = dict(target)
        if not self.are_tv_tensors:
            return wrapped
        box_format = code.BOX_FORMATS[self.box_format]
        for name, kind in self.kinds.items():
            if kind is TargetKind.BOXES:
                wrapped[name] = tv_tensors.BoundingBoxes(
                    target[name], format=box_format, canvas_size=size
                )
            elif kind in MASK_KINDS:
                wrapped[name] = tv_tensors.Mask(target[name])
        return wrapped

    def sample(self, size: tuple[int, int]) -> dict[str, Any]:
        """Return made-up targets for two objects, of which the second has an empty box.

        A semantic mask is left out, because it has no entry for each object.
        """
        samples = {
            TargetKind.BOXES: lambda: torch.tensor([[0.0, 0, *reversed(size)], [0, 0, 0, 0]]),
            TargetKind.INSTANCE_MASKS: lambda: torch.zeros(2, *size, dtype=torch.uint8),
            TargetKind.PLAIN: lambda: torch.zeros(2, dtype=torch.int64),
        }
        kinds = {name: kind for name, kind in self.kinds.items() if kind in samples}
        state = replace(self, kinds=kinds, box_format=code.XYXY)
        return state.wrap({name: samples[kind]() for name, kind in kinds.items()}, size)


def tv_type(name: str) -> Any:
    """Return a class of `torchvision.tv_tensors`, for the reader of a v2 step."""
    return getattr(sys.modules[TV_TENSORS], name)

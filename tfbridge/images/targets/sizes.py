"""Telling whether a transform fixes the size of its images, so that they can be stacked."""

from __future__ import annotations

import enum
from typing import Union

from tfbridge.images.augment.drawing.code import typical_pixels
from tfbridge.images.augment.outputs import ImageOutput
from tfbridge.images.augment.reading.image_state import V2, ImageState, Size, UnsupportedStep
from tfbridge.images.augment.reading.steps import read_step


class OpenSize(enum.Enum):
    """What is known where no size is."""

    VARIES = enum.auto()
    UNKNOWN = enum.auto()  # The user's own step has the last word.


FinalSize = Union[Size, OpenSize]


def final_size(view: ImageOutput) -> FinalSize:
    """Return the size of a view's images after all steps, including those that run in Python."""
    size: FinalSize = view.transform.state.size or OpenSize.VARIES
    for step in view.transform.python_steps:
        size = _size_after(step, size)
    return size


def _size_after(step: object, size: FinalSize) -> FinalSize:
    """Return the size after one step. It is read as for a Pillow image, which most steps suit."""
    state = ImageState(None if isinstance(size, OpenSize) else size)
    try:
        step_code = read_step(step, state)
    except UnsupportedStep:
        is_stock = type(step).__module__.startswith(V2)
        may_resize = any(hasattr(step, name) for name in ("lambd", "transforms", "size"))
        return size if is_stock and not may_resize else OpenSize.UNKNOWN
    resizes = typical_pixels(step_code) > 0
    if state.size is None and size is OpenSize.UNKNOWN and not resizes:
        return size
    return state.size or OpenSize.VARIES


def mixed_size(first: FinalSize, second: FinalSize) -> FinalSize:
    """Return what is known of the size in a mixture of two datasets."""
    if first == second:
        return first
    pair = first, second
    if OpenSize.UNKNOWN in pair and OpenSize.VARIES not in pair:
        return OpenSize.UNKNOWN
    return OpenSize.VARIES

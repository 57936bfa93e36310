"""Moving one image's bounding boxes along with it, and the crop that depends on them.

The arithmetic is torchvision's, in float32, because a last bit can decide whether a box is dropped.
A size is a height and a width. The same source runs as plain Python and under Numba.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from tfbridge.arrays import Ints, Mask
from tfbridge.images.augment.drawing import code, matrices, sampling
from tfbridge.images.augment.drawing.matrices import Matrix
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.drawing.sampling import RandomState

BoxArray = NDArray[np.float32]  # [N, 4]
Corners = tuple[f32, f32, f32, f32]  # Left, top, right and bottom.
Crop = tuple[int, int, int, int]  # Top, left, height and width.

NO_CROP = (0, 0, 0, 0)
# torchvision goes on for ever if no crop fits and no option allows leaving the image whole.
_MAX_IOU_ROUNDS = 1000


class Objects(NamedTuple):
    """The objects in one image. Those that are dropped keep their places."""

    boxes: BoxArray
    is_kept: Mask
    box_format: Ints  # One number, in an array so that it can change.


def _corners(objects: Objects, index: int) -> Corners:
    box = objects.boxes[index]
    if objects.box_format[0] == code.XYXY:
        return box[0], box[1], box[2], box[3]
    left = box[0]
    top = box[1]
    if objects.box_format[0] == code.CXCYWH:
        left -= box[2] / f32(2)
        top -= box[3] / f32(2)
    return left, top, left + box[2], top + box[3]


def _store(box: BoxArray, box_format: int, corners: Corners) -> None:
    for axis in range(2):
        start = corners[axis]
        end = corners[2 + axis]
        box[axis] = start
        box[2 + axis] = end if box_format == code.XYXY else end - start
        if box_format == code.CXCYWH:
            box[axis] = (start * f32(2) + (end - start)) / f32(2)


def _clamped(corners: Corners, size: tuple[int, int]) -> Corners:
    left, top, right, bottom = corners
    height = f32(size[0])
    width = f32(size[1])
    return (
        min(max(left, f32(0)), width),
        min(max(top, f32(0)), height),
        min(max(right, f32(0)), width),
        min(max(bottom, f32(0)), height),
    )


def clamp(objects: Objects, size: tuple[int, int]) -> None:
    """Cut the boxes off at the edges of an image of this size."""
    for index in range(len(objects.boxes)):
        corners = _clamped(_corners(objects, index), size)
        _store(objects.boxes[index], objects.box_format[0], corners)


def convert(objects: Objects, box_format: int) -> None:
    """Change the format of the boxes."""
    if box_format != objects.box_format[0]:
        for index in range(len(objects.boxes)):
            _store(objects.boxes[index], box_format, _corners(objects, index))
        objects.box_format[0] = box_format


def shift(objects: Objects, down: int, across: int, new_size: tuple[int, int]) -> None:
    """Move the boxes, and clamp them to the image's new size, as a crop or padding does."""
    num_positions = 4 if objects.box_format[0] == code.XYXY else 2
    for box in objects.boxes:
        for column in range(num_positions):
            box[column] += f32(down if column % 2 else across)
    clamp(objects, new_size)


def scale(objects: Objects, down: float, across: float) -> None:
    """Multiply the boxes by a factor for each axis."""
    for box in objects.boxes:
        for column in range(4):
            box[column] *= f32(down if column % 2 else across)


def flip(objects: Objects, axis: int, size: tuple[int, int]) -> None:
    """Mirror the boxes along the vertical axis, which is 0, or the horizontal one."""
    side = f32(size[axis])
    column = 1 - axis
    for box in objects.boxes:
        start = box[column]
        if objects.box_format[0] == code.XYXY:
            box[column] = side - box[2 + column]
            box[2 + column] = side - start
        elif objects.box_format[0] == code.XYWH:
            box[column] = side - (start + box[2 + column])
        else:
            box[column] = side - start


def warp(objects: Objects, matrix: Matrix, size: tuple[int, int]) -> None:
    """Replace each box by the one around its corners, after a warp with this matrix."""
    forward = matrices.invert(matrix)
    for index in range(len(objects.boxes)):
        left, top, right, bottom = _corners(objects, index)
        start = (np.float64(left), np.float64(top))
        end = (np.float64(right), np.float64(bottom))
        new_start, new_end = matrices.bounds_after(forward, start, end)
        corners = (f32(new_start[0]), f32(new_start[1]), f32(new_end[0]), f32(new_end[1]))
        _store(objects.boxes[index], objects.box_format[0], _clamped(corners, size))


def sanitize(objects: Objects, size: tuple[int, int], min_side: float, min_area: float) -> None:
    """Drop the objects whose boxes are too small, or not wholly inside the image."""
    for index in range(len(objects.boxes)):
        left, top, right, bottom = _corners(objects, index)
        width = right - left
        height = bottom - top
        is_large = min(width, height) >= f32(min_side) and width * height >= f32(min_area)
        is_inside = min(left, top) >= 0 and right <= size[1] and bottom <= size[0]
        if not (is_large and is_inside):
            objects.is_kept[index] = False


def _has_centre_in(corners: Corners, crop: Crop) -> bool:
    top, left, height, width = crop
    centre_x = (corners[0] + corners[2]) / f32(2)
    centre_y = (corners[1] + corners[3]) / f32(2)
    return bool(left < centre_x < left + width and top < centre_y < top + height)


def _best_overlap(objects: Objects, crop: Crop) -> float:
    """Return the highest IoU of a crop with a box whose centre it holds, or -1 if there is none."""
    top, left, height, width = crop
    best = -1.0
    for index in range(len(objects.boxes)):
        corners = _corners(objects, index)
        if objects.is_kept[index] and _has_centre_in(corners, crop):
            box_left, box_top, box_right, box_bottom = corners
            shared_width = min(box_right, f32(left + width)) - max(box_left, f32(left))
            shared_height = min(box_bottom, f32(top + height)) - max(box_top, f32(top))
            shared = max(shared_width, f32(0)) * max(shared_height, f32(0))
            union = (box_right - box_left) * (box_bottom - box_top) + f32(height * width) - shared
            best = max(best, float(shared / union))
    return best


def iou_crop(
    state: RandomState, objects: Objects, size: tuple[int, int], arguments: Rows, options: Rows
) -> Crop:
    """Draw the crop of `RandomIoUCrop`, or `NO_CROP`. Each of the `options` is a minimum IoU."""
    height, width = size
    min_share = arguments[0]
    max_share = arguments[1]
    min_ratio = arguments[2]
    max_ratio = arguments[3]
    num_trials = int(arguments[4])
    if not objects.is_kept.any():
        return NO_CROP
    for _ in range(_MAX_IOU_ROUNDS):
        min_overlap = options[sampling.integer_up_to(state, len(options) - 1), code.OPTION_WEIGHT]
        if min_overlap >= 1:
            break
        for _ in range(num_trials):
            crop_width = int(f32(width) * sampling.uniform32(state, min_share, max_share))
            crop_height = int(f32(height) * sampling.uniform32(state, min_share, max_share))
            if crop_height == 0 or not min_ratio <= crop_width / crop_height <= max_ratio:
                continue
            left = sampling.offset_below(state, width - crop_width)
            top = sampling.offset_below(state, height - crop_height)
            crop = (top, left, crop_height, crop_width)
            if _best_overlap(objects, crop) >= max(min_overlap, 0.0):
                return crop
    return NO_CROP


def crop_by_centres(objects: Objects, crop: Crop) -> None:
    """Crop the boxes, and set those whose centres are outside the crop to 0."""
    top, left, height, width = crop
    for index in range(len(objects.boxes)):
        if not _has_centre_in(_corners(objects, index), crop):
            for column in range(4):  # Moved and clamped, these stay 0.
                objects.boxes[index, column] = 0
    shift(objects, -top, -left, (height, width))

"""Moving crops and flips to the front of an image's operations, and finding the area to decode.

Pixels that a later crop cuts off need no colours or padding, and often no decoding. The result is
the same, so a crop moves only past operations that it commutes with. The same source runs as plain
Python and under Numba.
"""

from __future__ import annotations

from tfbridge.arrays import Ints
from tfbridge.images.augment.drawing import geometry
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows

Pair = tuple[int, int]  # For the vertical axis and the horizontal one.

_PIXEL_BY_PIXEL = (
    op.BRIGHTNESS,
    op.SATURATION,
    op.HUE,
    op.TENSOR_HUE,
    op.SOLARIZE,
    op.SOLARIZE_ADD,
    op.POSTERIZE,
    op.PERMUTE,
)


def _commutes_with_crops(row: Rows) -> bool:
    kind = int(row[op.KIND])
    if kind == op.PAD:
        return bool(row[op.PAD_MODE] == op.CONSTANT)
    return kind == op.TRANSPOSE or kind in _PIXEL_BY_PIXEL


def _pair(row: Rows, column: int) -> Pair:
    return int(row[column]), int(row[column + 1])


def _copy_row(source: Rows, target: Rows) -> None:
    for column in range(op.COLUMNS):
        target[column] = source[column]


def _insert_resample(rows: Rows, before: int) -> None:
    """Insert a `RESAMPLE` that changes nothing after the row `before`. The last row is spare."""
    for index in range(len(rows) - 1, before + 1, -1):
        _copy_row(rows[index - 1], rows[index])
    geometry.clear(rows[before + 1])
    geometry.init_resample(rows[geometry.append(rows, before, op.RESAMPLE)])


def _delete(rows: Rows, deleted: int) -> None:
    for index in range(deleted, len(rows) - 1):
        _copy_row(rows[index + 1], rows[index])
    geometry.clear(rows[len(rows) - 1])


def _crop_padding(row: Rows, corner: Pair, size: Pair, flips: Pair) -> tuple[Pair, Pair]:
    """Crop and flip the result of a `PAD`. Return the corner and size of its visible source."""
    source_top = max(corner[0] - int(row[op.RECT_START]), 0)
    source_left = max(corner[1] - int(row[op.RECT_START + 1]), 0)
    for axis in range(2):
        start = row[op.RECT_START + axis] - corner[axis]
        stop = min(start + row[op.RECT_SIZE + axis], size[axis])
        start = max(start, 0)
        row[op.RECT_START + axis] = size[axis] - stop if flips[axis] else start
        row[op.RECT_SIZE + axis] = stop - start
    visible = _pair(row, op.RECT_SIZE)
    if min(visible[0], visible[1]) > 0:
        return (source_top, source_left), visible
    for axis in range(2):
        row[op.RECT_START + axis] = 0
        row[op.RECT_SIZE + axis] = 0
    return (0, 0), (1, 1)  # Nothing shows, but an image must have a pixel.


def _hoist_crop(rows: Rows, first: int, last: int, corner: Pair, size: Pair, flips: Pair) -> None:
    """Crop and flip the result of the row `last`, by changing all from the `RESAMPLE` `first`."""
    for index in range(last, first, -1):
        row = rows[index]
        row[op.HEIGHT] = size[0]
        row[op.WIDTH] = size[1]
        if row[op.KIND] == op.PAD:
            corner, size = _crop_padding(row, corner, size, flips)
        elif row[op.KIND] == op.TRANSPOSE:
            corner = (corner[1], corner[0])
            size = (size[1], size[0])
            flips = (flips[1], flips[0])
    geometry.crop(rows, first, corner, size)
    for axis in range(2):
        if flips[axis]:
            geometry.flip(rows, first, axis)


def _hoist_resample(rows: Rows, index: int) -> int:
    """Move what a `RESAMPLE` does before it resizes. Return the index of the row after it."""
    resizes = geometry.is_resized(rows[index], 0) or geometry.is_resized(rows[index], 1)
    if resizes and _pair(rows[index], op.BOX) == geometry.size_of(rows[index - 1]):
        return index + 1
    first = index - 1
    while _commutes_with_crops(rows[first]):
        first -= 1
    if rows[first, op.KIND] != op.RESAMPLE:
        _insert_resample(rows, first)
        first += 1
        index += 1
    row = rows[index]
    if resizes:
        _hoist_crop(rows, first, index - 1, _pair(row, op.BOX_START), _pair(row, op.BOX), (0, 0))
        row[op.BOX_START] = 0
        row[op.BOX_START + 1] = 0
        return index + 1
    corner = _pair(row, op.WINDOW_START)
    _hoist_crop(rows, first, index - 1, corner, geometry.size_of(row), _pair(row, op.FLIP))
    _delete(rows, index)
    return index


def _hoist_all(rows: Rows) -> None:
    index = 1
    while rows[index, op.KIND] != op.END:
        if rows[index, op.KIND] == op.RESAMPLE and _commutes_with_crops(rows[index - 1]):
            index = _hoist_resample(rows, index)
        else:
            index += 1


def hoist_crops(drawn: Rows, sizes: Ints, areas: Ints) -> None:
    """Rewrite the operations of one view of each image, and note which stored pixels they read.

    Args:
        drawn: the operations, from `interpreter.draw`.
        sizes: the height and width of each image. One whose height is 0 is skipped.
        areas: the top, left, bottom and right of each image's pixels that are needed, or all 0.
            Each is widened to hold what this view needs.
    """
    for image in range(len(sizes)):
        if not sizes[image, 0]:
            continue
        _hoist_all(drawn[image])
        for axis in range(2):
            start, stop = geometry.span_needed(drawn[image, 0], axis)
            stop_so_far = areas[image, 2 + axis]
            if stop_so_far != 0:  # An earlier view needs pixels too.
                start = min(areas[image, axis], start)
            areas[image, axis] = start
            areas[image, 2 + axis] = max(stop_so_far, stop)

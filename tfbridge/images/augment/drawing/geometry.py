"""Adding crops, resizes and flips to an image's operations.

A crop, a resize, another crop and flips fold into one `RESAMPLE`, so that only the pixels that are
kept get computed. A function that adds to `rows` takes the index of the last row so far, and
returns the new one. The same source runs as plain Python and under Numba.
"""

from __future__ import annotations

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows

_THIN_RATIO = 100  # Pillow takes an image for thin if it is this many times as high as wide.


def append(rows: Rows, last: int, kind: int) -> int:
    """Add an operation whose result has the size of the one before."""
    rows[last + 1, op.KIND] = kind
    for axis in range(2):
        rows[last + 1, op.HEIGHT + axis] = rows[last, op.HEIGHT + axis]
    return last + 1


def size_of(row: Rows) -> tuple[int, int]:
    """Return the height and width of an operation's result."""
    return int(row[op.HEIGHT]), int(row[op.WIDTH])


def clear(row: Rows) -> None:
    for column in range(op.COLUMNS):
        row[column] = 0


def append_failure(rows: Rows, last: int, kind: int, height: int, width: int) -> int:
    """End the list with `TOO_SMALL` or `TOO_LARGE`, and the size that was asked for."""
    last = append(rows, last, kind)
    rows[last, op.RECT_SIZE] = height
    rows[last, op.RECT_SIZE + 1] = width
    return last


def init_resample(row: Rows) -> None:
    """Make a row, which has its size already, a `RESAMPLE` that changes nothing."""
    row[op.KIND] = op.RESAMPLE
    for axis in range(2):
        size = row[op.HEIGHT + axis]
        row[op.BOX + axis] = size
        row[op.RESIZED + axis] = size


def _ensure_resample(rows: Rows, last: int, may_fold: bool) -> int:
    """Add a `RESAMPLE` that changes nothing, unless the last row is one and may be folded into."""
    if not (rows[last, op.KIND] == op.RESAMPLE and may_fold):
        last = append(rows, last, op.RESAMPLE)
        init_resample(rows[last])
    return last


def is_resized(row: Rows, axis: int) -> bool:
    """Return whether a `RESAMPLE` changes the size of its box on this axis."""
    return bool(row[op.BOX + axis] != row[op.RESIZED + axis])


def crop(rows: Rows, last: int, corner: tuple[int, int], size: tuple[int, int]) -> int:
    """Add a crop of this size, whose top and left are `corner`."""
    last = _ensure_resample(rows, last, True)
    row = rows[last]
    for axis in range(2):
        if row[op.FLIP + axis]:  # The window is cut before the flip.
            row[op.WINDOW_START + axis] += row[op.HEIGHT + axis] - corner[axis] - size[axis]
        else:
            row[op.WINDOW_START + axis] += corner[axis]
        row[op.HEIGHT + axis] = size[axis]
    return last


def flip(rows: Rows, last: int, axis: int) -> int:
    """Add a flip of one axis."""
    last = _ensure_resample(rows, last, True)
    rows[last, op.FLIP + axis] = 1 - rows[last, op.FLIP + axis]
    return last


def resize(rows: Rows, last: int, size: tuple[int, int], filter_kind: int, pass_order: int) -> int:
    """Add a resize to another size."""
    height, width = size_of(rows[last])
    # Weights are not quite symmetric, so a flip cannot be moved past a resize.
    is_flipped = rows[last, op.FLIP] + rows[last, op.FLIP + 1] > 0
    only_crops = not (is_flipped or is_resized(rows[last], 0) or is_resized(rows[last], 1))
    last = _ensure_resample(rows, last, only_crops)
    row = rows[last]
    for axis in range(2):  # What was the window becomes the box.
        row[op.BOX_START + axis] += row[op.WINDOW_START + axis]
        row[op.BOX + axis] = row[op.HEIGHT + axis]
        row[op.WINDOW_START + axis] = 0
        row[op.RESIZED + axis] = size[axis]
        row[op.HEIGHT + axis] = size[axis]
    rows_lost = height - size[0]
    columns_lost = width - size[1]
    is_thin = pass_order == code.DOWN_FIRST_IF_THIN and height > _THIN_RATIO * width
    is_cheaper = pass_order == code.DOWN_FIRST_IF_CHEAPER and rows_lost > 2 * columns_lost
    row[op.FILTER] = filter_kind
    row[op.IS_VERTICAL_FIRST] = rows_lost > 0 and (is_thin or is_cheaper)
    return last


def filter_support(filter_kind: int) -> int:
    """Return how many pixels a filter reaches to each side. It also tells the filter's shape."""
    if filter_kind == op.LANCZOS:
        return 3
    if filter_kind == op.BICUBIC or filter_kind == op.TENSOR_BICUBIC:
        return 2
    return 1


def span_needed(row: Rows, axis: int) -> tuple[int, int]:
    """Return the start and stop, in its source, of the pixels that a `RESAMPLE` may read."""
    box_start = int(row[op.BOX_START + axis])
    box_size = int(row[op.BOX + axis])
    window_start = int(row[op.WINDOW_START + axis])
    window_size = int(row[op.HEIGHT + axis])
    if not is_resized(row, axis):
        return box_start + window_start, box_start + window_start + window_size
    scale = box_size / row[op.RESIZED + axis]
    radius = filter_support(int(row[op.FILTER])) * max(scale, 1.0) + 1
    start = int((window_start + 0.5) * scale - radius)
    stop = int((window_start + window_size - 0.5) * scale + radius)
    return box_start + max(start, 0), box_start + min(stop, box_size)


def pixels_between_passes(row: Rows) -> int:
    """Return the number of pixels that a `RESAMPLE` holds once it has resized its first axis."""
    second_axis = 1 if row[op.IS_VERTICAL_FIRST] else 0
    first_axis = 1 - second_axis
    start, stop = span_needed(row, second_axis)
    return (stop - start) * int(row[op.HEIGHT + first_axis])

"""Adding geometry to an image's operations, so that only pixels that are kept get computed.

A crop, a resize, another crop and flips fold into one `RESAMPLE`. Each function takes the number
of the last row so far, and returns the new one. The same source runs as plain Python and under
Numba.
"""

from __future__ import annotations

import math

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows


def append(rows: Rows, last: int, kind: int) -> int:
    """Add an operation that keeps the size."""
    rows[last + 1, op.KIND] = kind
    for axis in range(2):
        rows[last + 1, op.HEIGHT + axis] = rows[last, op.HEIGHT + axis]
    return last + 1


def refuse(rows: Rows, last: int, kind: int, height: int, width: int) -> int:
    """End the list with a failure, and the size that was asked for."""
    last = append(rows, last, kind)
    rows[last, op.INSET], rows[last, op.INSET + 1] = height, width
    return last


def begin_resampling(row: Rows) -> None:
    """Make a row that has its size a `RESAMPLE` that changes nothing."""
    row[op.KIND] = op.RESAMPLE
    for axis in range(2):
        row[op.BOX + axis] = row[op.RESIZED + axis] = row[op.HEIGHT + axis]


def _resampling(rows: Rows, last: int, is_foldable: bool) -> int:
    if not (rows[last, op.KIND] == op.RESAMPLE and is_foldable):
        last = append(rows, last, op.RESAMPLE)
        begin_resampling(rows[last])
    return last


def is_resized(row: Rows, axis: int) -> bool:
    return bool(row[op.BOX + axis] != row[op.RESIZED + axis])


def crop(rows: Rows, last: int, at: tuple[int, int], size: tuple[int, int]) -> int:
    last = _resampling(rows, last, True)
    row = rows[last]
    for axis in range(2):
        mirrored = row[op.HEIGHT + axis] - at[axis] - size[axis]
        row[op.WINDOW_AT + axis] += mirrored if row[op.FLIP + axis] else at[axis]
        row[op.HEIGHT + axis] = size[axis]
    return last


def flip(rows: Rows, last: int, axis: int) -> int:
    last = _resampling(rows, last, True)
    rows[last, op.FLIP + axis] = 1 - rows[last, op.FLIP + axis]
    return last


def resize(rows: Rows, last: int, size: tuple[int, int], kind: int, order: int) -> int:
    height, width = int(rows[last, op.HEIGHT]), int(rows[last, op.WIDTH])
    if (height, width) == size:
        return last
    # Weights are not quite symmetric, so a flip cannot be moved past a resize.
    is_flipped = rows[last, op.FLIP] + rows[last, op.FLIP + 1] > 0
    is_plain = not (is_flipped or is_resized(rows[last], 0) or is_resized(rows[last], 1))
    last = _resampling(rows, last, is_plain)
    row = rows[last]
    for axis in range(2):
        row[op.BOX_AT + axis] += row[op.WINDOW_AT + axis]
        row[op.BOX + axis], row[op.WINDOW_AT + axis] = row[op.HEIGHT + axis], 0
        row[op.RESIZED + axis] = row[op.HEIGHT + axis] = size[axis]
    is_thin = order == code.DOWN_FIRST_IF_THIN and height > 100 * width
    is_cheaper = order == code.DOWN_FIRST_IF_CHEAPER and height - size[0] > 2 * (width - size[1])
    row[op.FILTER], row[op.IS_VERTICAL_FIRST] = kind, height > size[0] and (is_thin or is_cheaper)
    return last


def span_needed(row: Rows, axis: int) -> tuple[int, int]:
    """Return the start and stop, in its source, of the pixels that a `RESAMPLE` may read."""
    at, size = int(row[op.BOX_AT + axis]), int(row[op.BOX + axis])
    first, count = int(row[op.WINDOW_AT + axis]), int(row[op.HEIGHT + axis])
    if not is_resized(row, axis):
        return at + first, at + first + count
    scale = size / row[op.RESIZED + axis]
    is_cubic = row[op.FILTER] == op.BICUBIC or row[op.FILTER] == op.TENSOR_BICUBIC
    reach = (2 if is_cubic else 1) * max(scale, 1.0) + 1
    start, stop = int((first + 0.5) * scale - reach), int((first + count - 0.5) * scale + reach)
    return at + max(start, 0), at + min(stop, size)


def pixels_between_passes(row: Rows) -> int:
    """Return the size of the image that a `RESAMPLE` has made after its first pass."""
    axis = 1 if row[op.IS_VERTICAL_FIRST] else 0
    start, stop = span_needed(row, axis)
    return (stop - start) * int(row[op.WIDTH - axis])


def set_matrix(row: Rows, motion: int, unit: int, amount: float) -> None:
    """Write the matrix of a warp that shears by a slope, shifts back, or rotates by degrees."""
    a, b, c, d, e, f = 1.0, 0.0, 0.0, 0.0, 1.0, 0.0
    if unit != code.PIXELS:
        amount *= row[op.WIDTH if motion == code.SHIFT_X else op.HEIGHT]
    if unit == code.SIDES_IN_WHOLE_PIXELS:  # A whole number must not fall short by rounding.
        amount = float(int(amount * (1 + 1e-9)))
    if motion == code.SHEAR_X:
        b = amount
    elif motion == code.SHEAR_Y:
        d = amount
    elif motion == code.SHIFT_X:
        c = amount
    elif motion == code.SHIFT_Y:
        f = amount
    else:
        # As Pillow rounds them, so that right angles are exact.
        angle = -math.radians(amount % 360.0)
        a, b = round(math.cos(angle) * 1e15) / 1e15, round(math.sin(angle) * 1e15) / 1e15
        d, e, x, y = -b, a, row[op.WIDTH] / 2, row[op.HEIGHT] / 2
        c, f = a * -x + b * -y + x, d * -x + e * -y + y
    for column, value in enumerate((a, b, c, d, e, f)):
        row[op.MATRIX + column] = value

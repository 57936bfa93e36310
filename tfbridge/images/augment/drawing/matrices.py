"""The matrices of warps, in the arithmetic of Pillow and torchvision.

A warp's matrix takes a point of its result to its source: x to xx * x + xy * y + x0, and y to
yx * x + yy * y + y0. The same source runs as plain Python and under Numba.
"""

from __future__ import annotations

import math

from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows

Matrix = tuple[float, float, float, float, float, float]  # xx, xy, x0, yx, yy and y0.
Point = tuple[float, float]  # Across and down.

_NEGLIGIBLE_SHIFT = 1e-9  # What is left of 0 after moving the origin.


def store(row: Rows, matrix: Matrix) -> None:
    """Write a warp's matrix into its row."""
    for column in range(6):
        row[op.MATRIX + column] = matrix[column]


def load_centred(row: Rows) -> Matrix:
    """Return a warp's matrix with its origin at the image's centre, as torchvision has it."""
    xx, xy, x0, yx, yy, y0 = row[op.MATRIX : op.MATRIX + 6]
    height = row[op.HEIGHT]
    width = row[op.WIDTH]
    x0 = (xx - 1) * width / 2 + xy * height / 2 + x0
    y0 = yx * width / 2 + (yy - 1) * height / 2 + y0
    if abs(x0) < _NEGLIGIBLE_SHIFT:
        x0 = 0.0
    if abs(y0) < _NEGLIGIBLE_SHIFT:
        y0 = 0.0
    return xx, xy, x0, yx, yy, y0


def move_point(matrix: Matrix, x: float, y: float) -> Point:
    xx, xy, x0, yx, yy, y0 = matrix
    return xx * x + xy * y + x0, yx * x + yy * y + y0


def invert(matrix: Matrix) -> Matrix:
    xx, xy, x0, yx, yy, y0 = matrix
    determinant = xx * yy - xy * yx
    return (
        yy / determinant,
        -xy / determinant,
        (xy * y0 - yy * x0) / determinant,
        -yx / determinant,
        xx / determinant,
        (yx * x0 - xx * y0) / determinant,
    )


def bounds_after(matrix: Matrix, start: Point, end: Point) -> tuple[Point, Point]:
    """Return the corners of the smallest upright rectangle that holds a rectangle once it moves."""
    left, top = move_point(matrix, start[0], start[1])
    right = left
    bottom = top
    for x in start[0], end[0]:
        for y in start[1], end[1]:
            moved_x, moved_y = move_point(matrix, x, y)
            left = min(left, moved_x)
            right = max(right, moved_x)
            top = min(top, moved_y)
            bottom = max(bottom, moved_y)
    return (left, top), (right, bottom)


def rotation(degrees: float, centre: Point) -> Matrix:
    """Return Pillow's matrix for a counter-clockwise rotation."""
    angle = -math.radians(degrees % 360.0)
    # Rounded as Pillow rounds them, so that right angles are exact.
    cosine = round(math.cos(angle) * 1e15) / 1e15
    sine = round(math.sin(angle) * 1e15) / 1e15
    centre_x, centre_y = centre
    x0 = cosine * -centre_x + sine * -centre_y + centre_x
    y0 = -sine * -centre_x + cosine * -centre_y + centre_y
    return cosine, sine, x0, -sine, cosine, y0


def expanded(
    matrix: Matrix, size: tuple[int, int], is_transposed: bool
) -> tuple[Matrix, tuple[int, int]]:
    """Return the matrix and the size with which a rotation loses no pixel, as in Pillow."""
    height, width = size
    (left, top), (right, bottom) = bounds_after(matrix, (0.0, 0.0), (float(width), float(height)))
    new_height = math.ceil(bottom) - math.floor(top)
    new_width = math.ceil(right) - math.floor(left)
    if is_transposed:
        new_height = width
        new_width = height
    x0, y0 = move_point(matrix, -(new_width - width) / 2, -(new_height - height) / 2)
    xx, xy, _, yx, yy, _ = matrix
    return (xx, xy, x0, yx, yy, y0), (new_height, new_width)


def affine(degrees: float, shift: Point, scale: float, shear: Point, centre: Point) -> Matrix:
    """Return torchvision's matrix for a shear, a clockwise rotation, a scale and a shift."""
    angle = math.radians(degrees)
    shear_y = math.radians(shear[1])
    slope = math.tan(math.radians(shear[0]))
    # These four take the source to the result, with a determinant of 1.
    forward_xx = math.cos(angle - shear_y) / math.cos(shear_y)
    forward_yx = math.sin(angle - shear_y) / math.cos(shear_y)
    forward_xy = -(forward_xx * slope + math.sin(angle))
    forward_yy = math.cos(angle) - forward_yx * slope

    xx = forward_yy / scale
    xy = -forward_xy / scale
    yx = -forward_yx / scale
    yy = forward_xx / scale
    moved_x = centre[0] + shift[0]
    moved_y = centre[1] + shift[1]
    x0 = centre[0] - xx * moved_x - xy * moved_y
    y0 = centre[1] - yx * moved_x - yy * moved_y
    return xx, xy, x0, yx, yy, y0


def policy_motion(motion: int, unit: int, amount: float, size: tuple[int, int]) -> Matrix:
    """Return the matrix that shears by a slope, shifts back, or rotates by degrees."""
    height, width = size
    if unit != code.PIXELS:
        amount *= width if motion == code.SHIFT_X else height
    if unit == code.SIDES_IN_WHOLE_PIXELS:  # A whole number must not fall short by rounding.
        amount = float(int(amount * (1 + 1e-9)))
    if motion == code.SHEAR_X:
        return 1.0, amount, 0.0, 0.0, 1.0, 0.0
    if motion == code.SHEAR_Y:
        return 1.0, 0.0, 0.0, amount, 1.0, 0.0
    if motion == code.SHIFT_X:
        return 1.0, 0.0, amount, 0.0, 1.0, 0.0
    if motion == code.SHIFT_Y:
        return 1.0, 0.0, 0.0, 0.0, 1.0, amount
    return rotation(amount, (width / 2, height / 2))

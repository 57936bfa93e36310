"""Running the instructions that move pixels: each adds an operation, and moves the boxes too.

`arguments` are those of one instruction, as `code` lists them. `rows` are the image's operations.
A function that adds to them takes the index of the last row so far, and returns the new one. The
same source runs as plain Python and under Numba.
"""

from __future__ import annotations

from numpy import float32 as f32
from numpy import float64 as f64

from tfbridge.images.augment.drawing import boxes, code, geometry, matrices, sampling
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.boxes import Objects
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.drawing.sampling import RandomState

_VALUES_PER_COLUMN = 32  # What a horizontal resize holds for each column of its source.
# What undoes each EXIF orientation, in this order.
_TRANSPOSED = (5, 6, 7, 8)
_FLIPPED_VERTICALLY = (3, 4, 7, 8)
_FLIPPED_HORIZONTALLY = (2, 3, 6, 7)


def add_resize(
    size: tuple[int, int], arguments: Rows, max_pixels: int, objects: Objects, rows: Rows, last: int
) -> int:
    """Add a resize, or a failure if it would leave no pixels or need memory for too many."""
    height, width = size
    old_height, old_width = geometry.size_of(rows[last])
    if min(height, width) < 1:
        return geometry.append_failure(rows, last, op.TOO_SMALL, 0, 0)
    if float(height) * width > max_pixels or _VALUES_PER_COLUMN * old_width > max_pixels:
        return geometry.append_failure(rows, last, op.TOO_LARGE, height, width)
    if size == (old_height, old_width):
        return last
    filter_kind = int(arguments[0])
    pass_order = int(arguments[1])
    last = geometry.resize(rows, last, size, filter_kind, pass_order)
    if geometry.pixels_between_passes(rows[last]) > max_pixels:
        return geometry.append_failure(rows, last, op.TOO_LARGE, height, width)
    rows[last, op.FOR_MASKS] = arguments[2]
    boxes.scale(objects, height / old_height, width / old_width)
    return last


def add_crop(
    state: RandomState, opcode: int, arguments: Rows, objects: Objects, rows: Rows, last: int
) -> int:
    """Run a `RANDOM_BOX`, a `RANDOM_CROP` or a `CENTRE_CROP`."""
    height, width = geometry.size_of(rows[last])
    if opcode == code.RANDOM_BOX:
        top, left, crop_height, crop_width = sampling.crop_box(state, height, width, arguments)
    else:
        crop_height = int(arguments[0])
        crop_width = int(arguments[1])
        if crop_height > height or crop_width > width:
            return geometry.append_failure(rows, last, op.TOO_SMALL, crop_height, crop_width)
        if opcode == code.RANDOM_CROP:
            top = sampling.integer_up_to(state, height - crop_height)
            left = sampling.integer_up_to(state, width - crop_width)
        else:
            top = sampling.round_half_even((height - crop_height) / 2)
            left = sampling.round_half_even((width - crop_width) / 2)
    size = (crop_height, crop_width)
    # A `RandomCrop` that cuts nothing off does not clamp the boxes either.
    if opcode != code.RANDOM_CROP or size != (height, width):
        boxes.shift(objects, -top, -left, size)
    return geometry.crop(rows, last, (top, left), size)


def add_iou_crop(
    state: RandomState, arguments: Rows, options: Rows, objects: Objects, rows: Rows, last: int
) -> int:
    crop = boxes.iou_crop(state, objects, geometry.size_of(rows[last]), arguments, options)
    if crop == boxes.NO_CROP:
        return last
    boxes.crop_by_centres(objects, crop)
    top, left, height, width = crop
    return geometry.crop(rows, last, (top, left), (height, width))


def add_flip(axis: int, objects: Objects, rows: Rows, last: int) -> int:
    boxes.flip(objects, axis, geometry.size_of(rows[last]))
    return geometry.flip(rows, last, axis)


def turn_upright(orientation: int, rows: Rows, last: int) -> int:
    """Undo an EXIF orientation. The image is still as stored, and has no boxes."""
    is_transposed = orientation in _TRANSPOSED
    # The flips are made first, because they fold into the first row. So their axes may swap.
    if orientation in _FLIPPED_VERTICALLY:
        last = geometry.flip(rows, last, int(is_transposed))
    if orientation in _FLIPPED_HORIZONTALLY:
        last = geometry.flip(rows, last, 1 - int(is_transposed))
    if not is_transposed:
        return last
    height, width = geometry.size_of(rows[last])
    last = geometry.append(rows, last, op.TRANSPOSE)
    rows[last, op.HEIGHT] = width
    rows[last, op.WIDTH] = height
    return last


def _share_before(state: RandomState, placement: float, shortfall: int) -> int:
    """Return how much of the padding that a minimum size needs goes above or to the left."""
    if placement == code.ON_BOTH_SIDES:
        return shortfall
    if placement == code.CENTRED:
        return shortfall // 2
    return sampling.integer_up_to(state, shortfall)


def _append_padding(rows: Rows, last: int, corner: tuple[int, int], size: tuple[int, int]) -> int:
    """Add a `PAD` that puts the image at `corner` in one of this size."""
    row = rows[geometry.append(rows, last, op.PAD)]
    for axis in range(2):
        row[op.RECT_START + axis] = corner[axis]
        row[op.RECT_SIZE + axis] = row[op.HEIGHT + axis]
        row[op.HEIGHT + axis] = size[axis]
    return last + 1


def add_padding(
    state: RandomState, arguments: Rows, objects: Objects, rows: Rows, last: int
) -> int:
    """Run a `PAD`. `code` lists its arguments."""
    height, width = geometry.size_of(rows[last])
    top = int(arguments[0])
    left = int(arguments[1])
    padded_height = top + height + int(arguments[2])
    padded_width = left + width + int(arguments[3])
    missing_rows = max(int(arguments[4]) - padded_height, 0)
    missing_columns = max(int(arguments[5]) - padded_width, 0)
    placement = arguments[6]
    top += _share_before(state, placement, missing_rows)
    left += _share_before(state, placement, missing_columns)
    repeats = 2 if placement == code.ON_BOTH_SIDES else 1
    size = (padded_height + repeats * missing_rows, padded_width + repeats * missing_columns)
    if size == (height, width):
        return last
    last = _append_padding(rows, last, (top, left), size)
    rows[last, op.PAD_MODE] = arguments[7]
    rows[last, op.COLOUR] = arguments[8]
    rows[last, op.FOR_MASKS] = arguments[9]
    if placement == code.CENTRED:  # For boxes, torchvision's `CenterCrop` rounds in another way.
        top += sampling.round_half_even(missing_rows / 2) - missing_rows // 2
        left += sampling.round_half_even(missing_columns / 2) - missing_columns // 2
    boxes.shift(objects, top, left, size)
    return last


def add_zoom_out(
    state: RandomState, arguments: Rows, max_pixels: int, objects: Objects, rows: Rows, last: int
) -> int:
    height, width = geometry.size_of(rows[last])
    factor = sampling.uniform32(state, arguments[0], arguments[1])
    new_height = max(int(f32(height) * factor), height)
    new_width = max(int(f32(width) * factor), width)
    if float(new_height) * new_width > max_pixels:
        return geometry.append_failure(rows, last, op.TOO_LARGE, new_height, new_width)
    left = sampling.offset_below(state, new_width - width)
    top = sampling.offset_below(state, new_height - height)
    size = (new_height, new_width)
    boxes.shift(objects, top, left, size)
    if size == (height, width):
        return last
    last = _append_padding(rows, last, (top, left), size)
    rows[last, op.COLOUR] = arguments[2]
    rows[last, op.FOR_MASKS] = arguments[3]
    return last


def _append_warp(options: Rows, matrix: matrices.Matrix, rows: Rows, last: int) -> int:
    """Add a warp. Its `options` start as the arguments of an `AFFINE` do."""
    row = rows[geometry.append(rows, last, int(options[code.WARP_KIND]))]
    matrices.store(row, matrix)
    for axis in range(2):
        row[op.SOURCE + axis] = row[op.HEIGHT + axis]
    row[op.FILTER] = options[code.WARP_FILTER]
    row[op.COLOUR] = options[code.WARP_COLOUR]
    row[op.IS_FUSED] = options[code.WARP_IS_FUSED]
    return last + 1


def add_policy_warp(arguments: Rows, amount: float, rows: Rows, last: int) -> int:
    """Run a `WARP`. The policies that have such steps take no boxes or masks."""
    motion = int(arguments[0])
    unit = int(arguments[1])
    matrix = matrices.policy_motion(motion, unit, amount, geometry.size_of(rows[last]))
    return _append_warp(arguments[2:], matrix, rows, last)


def _draw_in_range(state: RandomState, arguments: Rows, position: int) -> float:
    """Draw between a pair of arguments. torchvision's results have passed through a float32."""
    return f64(f32(sampling.uniform(state, arguments[position], arguments[position + 1])))


def _draw_shift(state: RandomState, max_shift: float) -> float:
    return float(sampling.round_half_even(sampling.uniform(state, -max_shift, max_shift)))


def add_affine(
    state: RandomState, arguments: Rows, max_pixels: int, objects: Objects, rows: Rows, last: int
) -> int:
    """Run an `AFFINE`, which is a `RandomAffine` or a `RandomRotation`."""
    size = geometry.size_of(rows[last])
    height, width = size
    degrees = _draw_in_range(state, arguments, code.ANGLE)
    shift_x = _draw_shift(state, arguments[code.MAX_SHIFT] * width)
    shift_y = _draw_shift(state, arguments[code.MAX_SHIFT + 1] * height)
    scale = _draw_in_range(state, arguments, code.SCALE)
    shear_x = _draw_in_range(state, arguments, code.SHEAR_ACROSS)
    shear_y = _draw_in_range(state, arguments, code.SHEAR_DOWN)
    centre = (width / 2, height / 2)
    if arguments[code.HAS_CENTRE]:
        centre = (arguments[code.CENTRE], arguments[code.CENTRE + 1])

    if arguments[code.IS_ROTATION]:
        matrix = matrices.rotation(degrees, centre)
    else:
        matrix = matrices.affine(degrees, (shift_x, shift_y), scale, (shear_x, shear_y), centre)
    if arguments[code.EXPANDS]:
        is_transposed = degrees % 180 == 90 and not arguments[code.HAS_CENTRE]
        matrix, size = matrices.expanded(matrix, size, is_transposed)
        if float(size[0]) * size[1] > max_pixels:
            return geometry.append_failure(rows, last, op.TOO_LARGE, size[0], size[1])
    row = rows[_append_warp(arguments, matrix, rows, last)]
    row[op.HEIGHT] = size[0]
    row[op.WIDTH] = size[1]
    row[op.FOR_MASKS] = arguments[code.WARP_FOR_MASKS]
    boxes.warp(objects, matrix, size)
    return last + 1

"""Running a transform's code for each image, which gives that image's operations.

`arguments` are those of one instruction, as `code` lists them. `rows` are the image's operations.
A function that adds to them takes the index of the last row so far, and returns the new one. The
same source runs as plain Python and under Numba.
"""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Ints, Mask, UInts
from tfbridge.images.augment.drawing import boxes, code, geometry, moving, sampling
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.boxes import BoxArray, Objects
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.drawing.sampling import RandomState

_MAX_NOISE_KEY = 0xFFFFFFFF


def _next_amount(state: RandomState, opcode: int, arguments: Rows, amount: float) -> float:
    """Run an instruction that sets the amount, and return the new one."""
    if opcode == code.UNIFORM:
        return sampling.uniform(state, arguments[0], arguments[1])
    if opcode == code.NORMAL:
        mean = arguments[0]
        deviation = arguments[1]
        return float(mean + deviation * sampling.normal(state))
    if opcode == code.UP_TO:
        return sampling.uniform(state, arguments[0], amount)
    if opcode == code.EITHER_SIGN:
        return -amount if sampling.random(state) < 0.5 else amount
    divisor = arguments[0]
    factor = arguments[1]
    truncate = arguments[2]
    offset = arguments[3]
    minimum = arguments[4]
    maximum = arguments[5]
    amount = amount / divisor * factor
    if truncate:
        amount = float(int(amount))
    return float(min(max(offset + amount, minimum), maximum))


def _next_size(state: RandomState, opcode: int, arguments: Rows, row: Rows) -> tuple[int, int]:
    """Run an instruction that sets the size, for an image that is the result of `row`."""
    height, width = geometry.size_of(row)
    first = int(arguments[0])
    second = int(arguments[1])
    if opcode == code.SIZE:
        return first, second
    if opcode == code.SHORT_SIDE:
        return sampling.size_for_short_side(height, width, first, second)
    if opcode == code.RANDOM_SHORT_SIDE:
        short_side = first + sampling.integer_up_to(state, second - first - 1)
        return sampling.size_for_short_side(height, width, short_side, 0)
    if opcode == code.SCALE_SHORT_SIDE:
        return sampling.scaled_for_short_side(height, width, first, second)
    if opcode == code.JITTER:
        return sampling.jittered_size(state, height, width, arguments)
    return sampling.size_keeping_ratio(state, height, width, arguments)


def _change_boxes(opcode: int, arguments: Rows, objects: Objects, row: Rows) -> None:
    """Run an instruction that changes only the boxes of an image that is the result of `row`."""
    if opcode == code.CLAMP_BOXES:
        boxes.clamp(objects, geometry.size_of(row))
    elif opcode == code.CONVERT_BOXES:
        boxes.convert(objects, int(arguments[0]))
    else:
        boxes.sanitize(objects, geometry.size_of(row), arguments[0], arguments[1])


def _add_erasures(state: RandomState, arguments: Rows, rows: Rows, last: int) -> int:
    min_patches = arguments[4]
    max_patches = arguments[5]
    kind = int(arguments[6])
    table_or_colour = arguments[7]
    is_per_pixel = arguments[8]
    num_patches = int(min_patches) + sampling.integer_up_to(state, int(max_patches - min_patches))
    for _ in range(num_patches):
        last = geometry.append(rows, last, kind)
        row = rows[last]
        height, width = geometry.size_of(row)
        box = sampling.erase_box(state, height, width, arguments, num_patches)
        for column in range(4):  # The columns of its size follow those of its start.
            row[op.RECT_START + column] = box[column]
        if kind == op.COVER:
            row[op.COLOUR] = table_or_colour
        else:
            row[op.TABLE] = table_or_colour
            row[op.IS_PER_PIXEL] = is_per_pixel
            row[op.KEY] = sampling.integer_up_to(state, _MAX_NOISE_KEY)
    return last


def _add_pixel_operation(arguments: Rows, amount: float, rows: Rows, last: int) -> int:
    """Run an `APPLY`."""
    height, width = geometry.size_of(rows[last])
    kernel_height = arguments[2]
    kernel_width = arguments[3]
    # A blur reflects the image just once, so half its kernel must fit.
    min_height = int(kernel_height) // 2 + 1
    min_width = int(kernel_width) // 2 + 1
    if min_height > height or min_width > width:
        return geometry.append_failure(rows, last, op.TOO_SMALL, min_height, min_width)
    row = rows[geometry.append(rows, last, int(arguments[0]))]
    row[op.AMOUNT] = amount
    row[op.ON_TENSOR] = arguments[1]
    row[op.KERNEL] = kernel_height
    row[op.KERNEL + 1] = kernel_width
    return last + 1


def _run_program(
    program: Rows,
    state: RandomState,
    max_pixels: int,
    orientation: int,
    objects: Objects,
    rows: Rows,
) -> bool:
    """Fill one image's `rows`, whose first is set up. Return whether it suits the transform."""
    position = 0
    last = 0
    chosen_in_series = 0  # A bit for each option.
    amount = 0.0
    size = (0, 0)
    while position < len(program):
        opcode = int(program[position, 0])
        arguments = program[position, 1:]
        if opcode == code.JUMP:
            position += int(arguments[0])
        elif opcode == code.CHANCE:
            goes_on = sampling.random(state) < arguments[0]
            if not goes_on:
                position += int(arguments[1])
        elif opcode == code.CHOOSE:
            num_options = int(arguments[0])
            mode = arguments[1]
            options = program[position + 1 : position + 1 + num_options]
            excluded = chosen_in_series if mode == code.REST_OF_SERIES else 0
            chosen = sampling.choose_option(state, options, excluded)
            if mode != code.INDEPENDENT:
                chosen_in_series = excluded | (1 << chosen)
            position += int(options[chosen, code.OPTION_DISTANCE]) - 1
        elif opcode <= code.MAP:
            amount = _next_amount(state, opcode, arguments, amount)
        elif opcode <= code.JITTER:
            size = _next_size(state, opcode, arguments, rows[last])
        elif opcode <= code.SANITIZE_BOXES:
            _change_boxes(opcode, arguments, objects, rows[last])
        elif opcode == code.RESIZE:
            last = moving.add_resize(size, arguments, max_pixels, objects, rows, last)
        elif opcode == code.IOU_CROP:
            options = program[position + 1 : position + 1 + int(arguments[5])]
            last = moving.add_iou_crop(state, arguments, options, objects, rows, last)
            position += len(options)
        elif opcode <= code.RANDOM_CROP:
            last = moving.add_crop(state, opcode, arguments, objects, rows, last)
        elif opcode == code.FLIP:
            last = moving.add_flip(int(arguments[0]), objects, rows, last)
        elif opcode == code.UPRIGHT:
            last = moving.turn_upright(orientation, rows, last)
        elif opcode == code.PAD:
            last = moving.add_padding(state, arguments, objects, rows, last)
        elif opcode == code.ZOOM_OUT:
            last = moving.add_zoom_out(state, arguments, max_pixels, objects, rows, last)
        elif opcode == code.WARP:
            last = moving.add_policy_warp(arguments, amount, rows, last)
        elif opcode == code.AFFINE:
            last = moving.add_affine(state, arguments, max_pixels, objects, rows, last)
        elif opcode == code.APPLY:
            last = _add_pixel_operation(arguments, amount, rows, last)
        else:
            last = _add_erasures(state, arguments, rows, last)
        if rows[last, op.KIND] >= op.TOO_SMALL:
            return False
        position += 1
    geometry.append(rows, last, op.END)
    return True


def _reset_objects(stored: BoxArray, are_fractions: bool, size: Ints, objects: Objects) -> None:
    """Give an image's objects their stored boxes, as corners in pixels."""
    for index in range(len(stored)):
        objects.is_kept[index] = True
        for column in range(4):
            objects.boxes[index, column] = stored[index, column]
    objects.box_format[0] = code.XYXY
    if are_fractions:
        boxes.scale(objects, float(size[0]), float(size[1]))


def draw(
    program: Rows,
    view: int,
    sizes: Ints,
    seeds: UInts,
    max_pixels: int,
    annotations: tuple[Ints, Ints, BoxArray, bool],
    out: tuple[Rows, BoxArray, Mask],
) -> int:
    """Draw the operations of one view of each image, and move its boxes.

    Args:
        program: the view's assembled code.
        view: its number, which makes its random numbers differ from those of other views.
        sizes: the height and width of each image. One whose height is 0 is skipped.
        seeds: the seed of each image.
        max_pixels: the most that an operation may hold.
        annotations: the fields of `draws.Annotations`.
        out: the fields of a `draws.DrawnView`, to fill.

    Returns:
        The first image that does not suit the transform, or -1.
    """
    orientations, box_bounds, stored_boxes, are_fractions = annotations
    drawn, moved_boxes, is_kept = out
    state = np.empty(3, np.uint64)
    box_format = np.empty(1, np.int64)
    for image in range(len(sizes)):
        if not sizes[image, 0]:
            continue
        state[sampling.SEED] = seeds[image]
        state[sampling.VIEW] = view
        state[sampling.NUM_DRAWS] = 0
        start = box_bounds[image]
        stop = box_bounds[image + 1]
        objects = Objects(moved_boxes[start:stop], is_kept[start:stop], box_format)
        _reset_objects(stored_boxes[start:stop], are_fractions, sizes[image], objects)
        rows = drawn[image]
        for row in rows:  # An image is drawn again if its first decoder declines it.
            geometry.clear(row)
        rows[0, op.HEIGHT] = sizes[image, 0]
        rows[0, op.WIDTH] = sizes[image, 1]
        geometry.init_resample(rows[0])
        if not _run_program(program, state, max_pixels, orientations[image], objects, rows):
            return image
    return -1

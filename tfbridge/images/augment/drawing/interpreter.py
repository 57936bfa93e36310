"""Running a transform's code for each image, which gives that image's operations.

`arguments` are those of one instruction, as `code` lists them. `rows` are the image's operations.
A function that adds to them takes the index of the last row so far, and returns the new one. The
same source runs as plain Python and under Numba.
"""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Ints, UInts
from tfbridge.images.augment.drawing import code, geometry, sampling
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.drawing.sampling import RandomState

_VALUES_PER_COLUMN = 32  # What a horizontal resize holds for each column of its source.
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


def _add_padding(state: RandomState, arguments: Rows, rows: Rows, last: int) -> int:
    placement = arguments[6]
    mode = arguments[7]
    colour = arguments[8]
    row = rows[geometry.append(rows, last, op.PAD)]
    total_padding = 0
    for axis in range(2):
        size = int(row[op.HEIGHT + axis])
        before = int(arguments[axis])
        after = int(arguments[2 + axis])
        min_size = int(arguments[4 + axis])
        shortfall = max(min_size - size - before - after, 0)
        if placement == code.ON_BOTH_SIDES:
            before += shortfall
            after += shortfall
        else:
            if placement == code.CENTRED:
                extra_before = shortfall // 2
            else:
                extra_before = sampling.integer_up_to(state, shortfall)
            before += extra_before
            after += shortfall - extra_before
        row[op.RECT_START + axis] = before
        row[op.RECT_SIZE + axis] = size
        row[op.HEIGHT + axis] = before + size + after
        total_padding += before + after
    row[op.PAD_MODE] = mode
    row[op.COLOUR] = colour
    if total_padding:
        return last + 1
    for column in range(op.COLUMNS):  # Left out, so that a crop can still fold into the row before.
        row[column] = 0
    return last


def _add_erasures(state: RandomState, arguments: Rows, rows: Rows, last: int) -> int:
    min_boxes = arguments[4]
    max_boxes = arguments[5]
    kind = int(arguments[6])
    table_or_colour = arguments[7]
    is_per_pixel = arguments[8]
    num_boxes = int(min_boxes) + sampling.integer_up_to(state, int(max_boxes - min_boxes))
    for _ in range(num_boxes):
        last = geometry.append(rows, last, kind)
        row = rows[last]
        height = int(row[op.HEIGHT])
        width = int(row[op.WIDTH])
        box = sampling.erase_box(state, height, width, arguments, num_boxes)
        for column in range(4):  # The columns of its size follow those of its start.
            row[op.RECT_START + column] = box[column]
        if kind == op.COVER:
            row[op.COLOUR] = table_or_colour
        else:
            row[op.TABLE] = table_or_colour
            row[op.IS_PER_PIXEL] = is_per_pixel
            row[op.KEY] = sampling.integer_up_to(state, _MAX_NOISE_KEY)
    return last


def _add_operation(
    state: RandomState, opcode: int, arguments: Rows, amount: float, rows: Rows, last: int
) -> int:
    """Run any instruction that adds operations, except `RESIZE`."""
    height = int(rows[last, op.HEIGHT])
    width = int(rows[last, op.WIDTH])
    if opcode == code.RANDOM_BOX:
        top, left, crop_height, crop_width = sampling.crop_box(state, height, width, arguments)
        return geometry.crop(rows, last, (top, left), (crop_height, crop_width))

    if opcode == code.CENTRE_CROP or opcode == code.RANDOM_CROP:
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
        return geometry.crop(rows, last, (top, left), (crop_height, crop_width))

    if opcode == code.FLIP:
        return geometry.flip(rows, last, int(arguments[0]))
    if opcode == code.PAD:
        return _add_padding(state, arguments, rows, last)
    if opcode == code.ERASE:
        return _add_erasures(state, arguments, rows, last)

    kind = int(arguments[0])
    if opcode == code.WARP:
        motion = int(arguments[1])
        unit = int(arguments[2])
        row = rows[geometry.append(rows, last, kind)]
        geometry.set_matrix(row, motion, unit, amount)
        row[op.FILTER] = arguments[3]
        row[op.COLOUR] = arguments[4]
        return last + 1

    # That leaves APPLY. A blur reflects the image just once, so half its kernel must fit.
    kernel_height = arguments[2]
    kernel_width = arguments[3]
    min_height = int(kernel_height) // 2 + 1
    min_width = int(kernel_width) // 2 + 1
    if min_height > height or min_width > width:
        return geometry.append_failure(rows, last, op.TOO_SMALL, min_height, min_width)
    row = rows[geometry.append(rows, last, kind)]
    row[op.AMOUNT] = amount
    row[op.ON_TENSOR] = arguments[1]
    row[op.KERNEL] = kernel_height
    row[op.KERNEL + 1] = kernel_width
    return last + 1


def _add_resize(
    size: tuple[int, int], arguments: Rows, max_pixels: int, rows: Rows, last: int
) -> int:
    """Add a resize, or a failure if it would leave no pixels or need memory for too many."""
    height, width = size
    if min(height, width) < 1:
        return geometry.append_failure(rows, last, op.TOO_SMALL, 0, 0)
    result_fits = float(height) * width <= max_pixels
    if result_fits and _VALUES_PER_COLUMN * rows[last, op.WIDTH] <= max_pixels:
        filter_kind = int(arguments[0])
        pass_order = int(arguments[1])
        last = geometry.resize(rows, last, size, filter_kind, pass_order)
        is_resample = rows[last, op.KIND] == op.RESAMPLE
        if not is_resample or geometry.pixels_between_passes(rows[last]) <= max_pixels:
            return last
    return geometry.append_failure(rows, last, op.TOO_LARGE, height, width)


def _run_program(program: Rows, state: RandomState, max_pixels: int, rows: Rows) -> bool:
    """Fill one image's `rows`, whose first is set up. Return whether it suits the transform."""
    position = 0
    last = 0
    chosen_in_series = 0  # A bit for each option.
    amount = 0.0
    size = (0, 0)
    while position < len(program):
        opcode = int(program[position, 0])
        arguments = program[position, 1:]
        height = int(rows[last, op.HEIGHT])
        width = int(rows[last, op.WIDTH])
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
        elif opcode == code.SIZE:
            size = (int(arguments[0]), int(arguments[1]))
        elif opcode == code.SHORT_SIDE:
            size = sampling.size_for_short_side(height, width, int(arguments[0]), int(arguments[1]))
        elif opcode == code.FIT:
            size = sampling.size_keeping_ratio(state, height, width, arguments)
        elif opcode == code.RESIZE:
            last = _add_resize(size, arguments, max_pixels, rows, last)
        else:
            last = _add_operation(state, opcode, arguments, amount, rows, last)
        if rows[last, op.KIND] >= op.TOO_SMALL:
            return False
        position += 1
    geometry.append(rows, last, op.END)
    return True


def draw(
    program: Rows, view: int, sizes: Ints, seeds: UInts, max_pixels: int, drawn: Rows, areas: Ints
) -> int:
    """Draw the operations of one view of each image.

    Args:
        program: the view's assembled code.
        view: its number, which makes its random numbers differ from those of other views.
        sizes: the height and width of each image. One whose height is 0 is skipped.
        seeds: the seed of each image.
        max_pixels: the most that a resize may hold.
        drawn: gets each image's operations. It must be all 0.
        areas: the top, left, bottom and right of each image's pixels that are needed, or all 0.
            Each is widened to hold what this view needs.

    Returns:
        The first image that does not suit the transform, or -1.
    """
    state = np.empty(3, np.uint64)
    for image in range(len(sizes)):
        if not sizes[image, 0]:
            continue
        state[sampling.SEED] = seeds[image]
        state[sampling.VIEW] = view
        state[sampling.NUM_DRAWS] = 0
        rows = drawn[image]
        rows[0, op.HEIGHT] = sizes[image, 0]
        rows[0, op.WIDTH] = sizes[image, 1]
        geometry.init_resample(rows[0])
        if not _run_program(program, state, max_pixels, rows):
            return image
        for axis in range(2):
            start, stop = geometry.span_needed(rows[0], axis)
            stop_so_far = areas[image, 2 + axis]
            if stop_so_far != 0:  # An earlier view needs pixels too.
                start = min(areas[image, axis], start)
            areas[image, axis] = start
            areas[image, 2 + axis] = max(stop_so_far, stop)
    return -1

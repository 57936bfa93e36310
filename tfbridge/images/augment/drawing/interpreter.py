"""Running a transform's code for each image, which gives that image's operations.

The same source runs as plain Python and under Numba.
"""

from __future__ import annotations

import numpy as np

from tfbridge.arrays import Ints, UInts
from tfbridge.images.augment.drawing import code, geometry, sampling
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Rows
from tfbridge.images.augment.drawing.sampling import Stream

_VALUES_A_COLUMN = 32  # What resizing across holds for each column of its source.


def _amount(stream: Stream, name: int, given: Rows, amount: float) -> float:
    if name == code.UNIFORM:
        return sampling.uniform(stream, given[0], given[1])
    if name == code.NORMAL:
        return float(given[0] + given[1] * sampling.normal(stream))
    if name == code.UP_TO:
        return sampling.uniform(stream, given[0], amount)
    if name == code.EITHER_SIGN:
        return -amount if sampling.fraction(stream) < 0.5 else amount
    amount = amount / given[0] * given[1]
    amount = float(int(amount)) if given[2] else amount
    return float(min(max(given[3] + amount, given[4]), given[5]))


def _pad(stream: Stream, given: Rows, rows: Rows, last: int) -> int:
    row, added = rows[geometry.append(rows, last, op.PAD)], 0
    for axis in range(2):
        size, before, after = int(row[op.HEIGHT + axis]), int(given[axis]), int(given[2 + axis])
        lacking = max(int(given[4 + axis]) - size - before - after, 0)
        if given[6] == code.ON_BOTH_SIDES:
            before, after = before + lacking, after + lacking
        else:
            first = lacking // 2 if given[6] == code.CENTRED else sampling.up_to(stream, lacking)
            before, after = before + first, after + lacking - first
        row[op.INSET_AT + axis], row[op.INSET + axis] = before, size
        row[op.HEIGHT + axis], added = before + size + after, added + before + after
    row[op.PAD_MODE], row[op.COLOUR] = given[7], given[8]
    if added:
        return last + 1
    for column in range(op.COLUMNS):  # Left out, so that a crop can still fold into the row before.
        row[column] = 0
    return last


def _erase(stream: Stream, given: Rows, rows: Rows, last: int) -> int:
    count = int(given[4]) + sampling.up_to(stream, int(given[5] - given[4]))
    for _ in range(count):
        last = geometry.append(rows, last, int(given[6]))
        row = rows[last]
        patch = sampling.patch(stream, int(row[op.HEIGHT]), int(row[op.WIDTH]), given, count)
        for column in range(4):
            row[op.INSET_AT + column] = patch[column]
        if given[6] == op.COVER:
            row[op.COLOUR] = given[7]
        else:
            row[op.TABLE], row[op.IS_PER_PIXEL] = given[7], given[8]
            row[op.KEY] = sampling.up_to(stream, 0xFFFFFFFF)
    return last


def _add(stream: Stream, name: int, given: Rows, amount: float, rows: Rows, last: int) -> int:
    height, width = int(rows[last, op.HEIGHT]), int(rows[last, op.WIDTH])
    if name == code.RANDOM_BOX:
        top, left, h, w = sampling.box(stream, height, width, given)
        return geometry.crop(rows, last, (top, left), (h, w))
    if name == code.CENTRE_CROP or name == code.RANDOM_CROP:
        h, w = int(given[0]), int(given[1])
        if h > height or w > width:
            return geometry.refuse(rows, last, op.TOO_SMALL, h, w)
        top, left = sampling.rounded((height - h) / 2), sampling.rounded((width - w) / 2)
        if name == code.RANDOM_CROP:
            top, left = sampling.up_to(stream, height - h), sampling.up_to(stream, width - w)
        return geometry.crop(rows, last, (top, left), (h, w))
    if name == code.FLIP:
        return geometry.flip(rows, last, int(given[0]))
    if name == code.PAD:
        return _pad(stream, given, rows, last)
    if name == code.ERASE:
        return _erase(stream, given, rows, last)
    h, w = int(given[2]) // 2 + 1, int(given[3]) // 2 + 1
    if name == code.APPLY and (h > height or w > width):  # A blur reflects the image just once.
        return geometry.refuse(rows, last, op.TOO_SMALL, h, w)
    row = rows[geometry.append(rows, last, int(given[0]))]
    if name == code.WARP:
        geometry.set_matrix(row, int(given[1]), int(given[2]), amount)
        row[op.FILTER], row[op.COLOUR] = given[3], given[4]
    else:
        row[op.AMOUNT], row[op.ON_TENSOR] = amount, given[1]
        row[op.KERNEL], row[op.KERNEL + 1] = given[2], given[3]
    return last + 1


def _resize(size: tuple[int, int], given: Rows, most: int, rows: Rows, last: int) -> int:
    height, width = size
    if min(height, width) < 1:
        return geometry.refuse(rows, last, op.TOO_SMALL, 0, 0)
    if float(height) * width <= most and _VALUES_A_COLUMN * rows[last, op.WIDTH] <= most:
        last = geometry.resize(rows, last, size, int(given[0]), int(given[1]))
        if rows[last, op.KIND] != op.RESAMPLE or geometry.pixels_between_passes(rows[last]) <= most:
            return last
    return geometry.refuse(rows, last, op.TOO_LARGE, height, width)


def _run(program: Rows, stream: Stream, most_pixels: int, rows: Rows) -> bool:
    """Fill `rows`, whose first is begun. Returns whether the image suits the transform."""
    at, last, taken, amount, size = 0, 0, 0, 0.0, (0, 0)
    while at < len(program):
        name, given = int(program[at, 0]), program[at, 1:]
        height, width = int(rows[last, op.HEIGHT]), int(rows[last, op.WIDTH])
        if name == code.JUMP:
            at += int(given[0])
        elif name == code.CHANCE:
            at += 0 if sampling.fraction(stream) < given[0] else int(given[1])
        elif name == code.CHOOSE:
            barred = taken if given[1] == code.WITHOUT_REPEATS else 0
            chosen = sampling.option(stream, program[at + 1 : at + 1 + int(given[0])], barred)
            taken = taken if given[1] == code.FREELY else barred | 1 << chosen
            at += int(program[at + 1 + chosen, 2]) - 1
        elif name <= code.MAP:
            amount = _amount(stream, name, given, amount)
        elif name == code.SIZE:
            size = int(given[0]), int(given[1])
        elif name == code.SHORT_SIDE:
            size = sampling.by_short_side(height, width, int(given[0]), int(given[1]))
        elif name == code.FIT:
            size = sampling.fitted(stream, height, width, given)
        elif name == code.RESIZE:
            last = _resize(size, given, most_pixels, rows, last)
        else:
            last = _add(stream, name, given, amount, rows, last)
        if rows[last, op.KIND] >= op.TOO_SMALL:
            return False
        at += 1
    geometry.append(rows, last, op.END)
    return True


def draw(
    program: Rows, view: int, sizes: Ints, seeds: UInts, most_pixels: int, drawn: Rows, areas: Ints
) -> int:
    """Write each image's operations into `drawn`, which is all 0. A size of 0 is passed over.

    It widens each of `areas` (top, left, bottom, right) to hold the pixels that are needed. Returns
    the first image that does not suit the transform, or -1.
    """
    stream = np.empty(3, np.uint64)
    for image in range(len(sizes)):
        if not sizes[image, 0]:
            continue
        rows = drawn[image]
        stream[0], stream[1], stream[2] = seeds[image], view, 0
        rows[0, op.HEIGHT], rows[0, op.WIDTH] = sizes[image, 0], sizes[image, 1]
        geometry.begin_resampling(rows[0])
        if not _run(program, stream, most_pixels, rows):
            return image
        for axis in range(2):
            start, stop = geometry.span_needed(rows[0], axis)
            is_first = areas[image, 2 + axis] == 0
            areas[image, axis] = start if is_first else min(areas[image, axis], start)
            areas[image, 2 + axis] = max(areas[image, 2 + axis], stop)
    return -1

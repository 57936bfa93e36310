"""Code: a transform as a list of instructions, which `drawing` runs for each image.

An instruction is its name's number and then its arguments. Jumps are relative and go forward, so
pieces of code are joined by adding the lists. Some instructions set an *amount* or a *size*, which
a later one uses.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfbridge.images.augment.drawing import operations
from tfbridge.images.augment.drawing.operations import Rows

Code = list[tuple[float, ...]]

JUMP = 0  # rows to skip
CHANCE = 1  # probability of going on, rows to skip otherwise
CHOOSE = 2  # the number of OPTION rows that follow, and one of the three ways below
OPTION = 3  # weight, rows from CHOOSE to its code
UNIFORM = 4  # low, high
NORMAL = 5  # mean, deviation
UP_TO = 6  # low; the amount so far is the high end
EITHER_SIGN = 7
MAP = 8  # divisor, factor, whether to truncate, offset, least, most
SIZE = 9  # height, width
SHORT_SIDE = 10  # its length or 0, the most for the long side or 0
FIT = 11  # timm's ResizeKeepRatio: its arguments in their order, without the filter
# Each of the rest adds at most one operation.
RESIZE = 12  # filter, one of the three orders below
RANDOM_BOX = 13  # least and most share of the area, least and most ratio of width to height
CENTRE_CROP = 14  # height, width
RANDOM_CROP = 15  # height, width
FLIP = 16  # axis
PAD = 17  # top, left, bottom, right, least height and width, how to reach them, mode, colour
APPLY = 18  # kind, whether on a tensor, a kernel's height and width
WARP = 19  # kind, one of the five motions below, unit, filter, colour
ERASE = 20  # as RANDOM_BOX; least and most boxes, kind, table or colour, whether per pixel

FREELY, FIRST_OF_SEVERAL, WITHOUT_REPEATS = range(3)
ACROSS_FIRST, DOWN_FIRST_IF_THIN, DOWN_FIRST_IF_CHEAPER = range(3)
ON_BOTH_SIDES, CENTRED, AT_RANDOM = range(3)
SHEAR_X, SHEAR_Y, SHIFT_X, SHIFT_Y, ROTATE = range(5)
PIXELS, SIDES, SIDES_IN_WHOLE_PIXELS = range(3)

MAX_OPTIONS_WITHOUT_REPEATS = 62
_COLUMNS = 11


def chance(probability: float, body: Code) -> Code:
    return [(CHANCE, probability, len(body)), *body]


def choice(
    bodies: Sequence[Code], weights: Sequence[float] | None = None, way: int = FREELY
) -> Code:
    """Return code that runs one of the bodies, each as likely as its weight."""
    if not bodies:
        raise ValueError("there is nothing to choose from")
    starts = np.cumsum([1 + len(bodies), *(len(body) + 1 for body in bodies)]).tolist()
    weights = [1] * len(bodies) if weights is None else weights
    code: Code = [(CHOOSE, len(bodies), way)]
    code += [(OPTION, weight, start) for weight, start in zip(weights, starts)]
    for body, end in zip(bodies, starts[1:]):
        code += [*body, (JUMP, starts[-1] - end)]
    return code


def several(count: int, bodies: Sequence[Code], weights: Sequence[float] | None = None) -> Code:
    """Return code that runs `count` different bodies, in a random order."""
    ways = [FIRST_OF_SEVERAL, *[WITHOUT_REPEATS] * count][:count]
    return [row for way in ways for row in choice(bodies, weights, way)]


def amount(value: float) -> Code:
    return [(UNIFORM, value, value)]


def mapped(
    factor: float = 1,
    offset: float = 0,
    least: float = -np.inf,
    most: float = np.inf,
    divisor: float = 1,
    is_whole: bool = False,
) -> Code:
    """Return code that divides and multiplies the amount, may truncate it, adds, and clamps."""
    return [(MAP, divisor, factor, is_whole, offset, least, most)]


def assembled(code: Code) -> Rows:
    rows = np.zeros((len(code), _COLUMNS))
    for row, instruction in zip(rows, code):
        row[: len(instruction)] = instruction
    return rows


def most_operations(code: Code) -> int:
    """Return a bound on the rows that one image's operations take."""
    after = [2] * (len(code) + 1)  # The first row and the last are always there.
    for at, (name, *arguments) in reversed(list(enumerate(code))):
        if name == JUMP:
            after[at] = after[at + 1 + int(arguments[0])]
        elif name == CHOOSE:
            options = code[at + 1 : at + 1 + int(arguments[0])]
            after[at] = max(after[at + int(option[2])] for option in options)
        else:
            after[at] = after[at + 1] + (int(arguments[5]) if name == ERASE else name >= RESIZE)
    return after[0]


def may_draw(code: Code) -> bool:
    """Return whether the code does more than resize, pad evenly and crop the centre."""
    names = {row[0] for row in code if row[0] != PAD or row[7] == AT_RANDOM}
    return not names <= {SIZE, SHORT_SIDE, RESIZE, CENTRE_CROP}


def is_exact(code: Code) -> bool:
    """Return whether the backends give the same bits for it, and not just within a level."""
    inexact = {operations.GAUSSIAN_BLUR, operations.TENSOR_HUE, operations.TENSOR_WARP}
    return not (kinds_in(code) & inexact or any(row[0] == APPLY and any(row[2:3]) for row in code))


def kinds_in(code: Code) -> frozenset[int]:
    """Return the kinds of operation that the code may give, beyond `RESAMPLE`."""
    places = {APPLY: 1, WARP: 1, ERASE: 7}
    kinds = {int(row[places[int(row[0])]]) for row in code if row[0] in places}
    return frozenset(kinds | {operations.PAD for row in code if row[0] == PAD})

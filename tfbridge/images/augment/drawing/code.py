"""The instruction set that transforms are compiled to, and functions that build and inspect code.

Code is a list of instructions, which `interpreter` runs for each image. An instruction is a tuple
of an opcode and its arguments. Jumps are relative and go forward, so pieces of code are joined by
adding the lists. The interpreter has two registers: some instructions set the *amount* or the
*size*, and a later one uses it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tfbridge.images.augment.drawing import operations
from tfbridge.images.augment.drawing.operations import Rows

Code = list[tuple[float, ...]]

# The opcodes, each with its arguments. The interpreter relies on the order of the groups.
# These control the flow.
JUMP = 0  # instructions to skip
CHANCE = 1  # probability of going on, instructions to skip otherwise
CHOOSE = 2  # the number of OPTION instructions that follow, choice mode
OPTION = 3  # weight, distance from the CHOOSE to this option's code
# These set the amount.
UNIFORM = 4  # low, high
NORMAL = 5  # mean, standard deviation
UP_TO = 6  # low; draws uniformly from there to the amount so far
EITHER_SIGN = 7  # none; negates the amount half of the time
MAP = 8  # divisor, factor, whether to truncate, offset, minimum, maximum
# These set the size.
SIZE = 9  # height, width
SHORT_SIDE = 10  # its length or 0, the maximum of the long side or 0
FIT = 11  # the arguments of timm's ResizeKeepRatio; see `sampling.size_keeping_ratio`
# Each of these adds at most one operation, except that ERASE adds one for each box.
RESIZE = 12  # filter, pass order
RANDOM_BOX = 13  # min and max share of the area, min and max ratio of width to height
CENTRE_CROP = 14  # height, width
RANDOM_CROP = 15  # height, width
FLIP = 16  # axis
PAD = 17  # top, left, bottom, right, min height, min width, placement, mode, colour
APPLY = 18  # kind of operation, whether on a tensor, a blur kernel's height and width
WARP = 19  # kind of operation, motion, unit, filter, colour
ERASE = 20  # as RANDOM_BOX; min and max boxes, kind, table or colour, whether noise is per pixel

# Choice modes: alone, or as part of a series of choices that must all differ.
INDEPENDENT, FIRST_OF_SERIES, REST_OF_SERIES = range(3)
# Pass orders: which axis is resized first.
ACROSS_FIRST, DOWN_FIRST_IF_THIN, DOWN_FIRST_IF_CHEAPER = range(3)
# Placements of the padding that a minimum size needs: all of it on both sides, or divided.
ON_BOTH_SIDES, CENTRED, AT_RANDOM = range(3)
# The motions of a warp, and the units of its amount. SIDES is a share of the image's side.
SHEAR_X, SHEAR_Y, SHIFT_X, SHIFT_Y, ROTATE = range(5)
PIXELS, SIDES, SIDES_IN_WHOLE_PIXELS = range(3)

MAX_OPTIONS_IN_SERIES = 62  # Those already chosen are bits of an int64.

# Positions within an instruction, where the opcode is at 0.
OPTION_WEIGHT = 1
OPTION_DISTANCE = 2
_APPLY_ON_TENSOR = 2
_PAD_PLACEMENT = 7
_ERASE_MAX_BOXES = 6
_KIND_POSITIONS = {APPLY: 1, WARP: 1, ERASE: 7}
_MAX_INSTRUCTION_LENGTH = 11

_INEXACT_KINDS = {operations.GAUSSIAN_BLUR, operations.TENSOR_HUE, operations.TENSOR_WARP}


def with_probability(probability: float, body: Code) -> Code:
    """Return code that runs `body` with this probability."""
    return [(CHANCE, probability, len(body)), *body]


def choose_one(
    bodies: Sequence[Code], weights: Sequence[float] | None = None, mode: int = INDEPENDENT
) -> Code:
    """Return code that runs one of the bodies, each as likely as its weight."""
    if not bodies:
        raise ValueError("there is nothing to choose from")
    if weights is None:
        weights = [1] * len(bodies)
    # The CHOOSE and its OPTIONs come first. Each body then ends with a jump past the others.
    lengths = [len(body) + 1 for body in bodies]
    starts = np.cumsum([1 + len(bodies), *lengths]).tolist()
    end = starts[-1]
    code: Code = [(CHOOSE, len(bodies), mode)]
    code += [(OPTION, weight, start) for weight, start in zip(weights, starts)]
    for body, next_start in zip(bodies, starts[1:]):
        code += [*body, (JUMP, end - next_start)]
    return code


def choose_distinct(
    count: int, bodies: Sequence[Code], weights: Sequence[float] | None = None
) -> Code:
    """Return code that runs `count` different bodies, in a random order."""
    code: Code = []
    for turn in range(count):
        mode = FIRST_OF_SERIES if turn == 0 else REST_OF_SERIES
        code += choose_one(bodies, weights, mode)
    return code


def set_amount(value: float) -> Code:
    """Return code that sets the amount to a constant. It draws no random number."""
    return [(UNIFORM, value, value)]


def map_amount(
    factor: float = 1,
    offset: float = 0,
    minimum: float = -np.inf,
    maximum: float = np.inf,
    divisor: float = 1,
    truncate: bool = False,
) -> Code:
    """Return code that divides and multiplies the amount, may truncate it, adds, and clamps."""
    return [(MAP, divisor, factor, truncate, offset, minimum, maximum)]


def assemble(code: Code) -> Rows:
    """Return code as the interpreter takes it: an array with a row for each instruction."""
    rows = np.zeros((len(code), _MAX_INSTRUCTION_LENGTH))
    for row, instruction in zip(rows, code):
        row[: len(instruction)] = instruction
    return rows


def max_operations(code: Code) -> int:
    """Return an upper bound on the number of operations that the code gives one image."""
    # The bound from each instruction on. The first RESAMPLE and the END are always there.
    bounds = [2] * (len(code) + 1)
    for position, instruction in reversed(list(enumerate(code))):
        opcode = instruction[0]
        following = position + 1
        if opcode == JUMP:
            num_skipped = int(instruction[1])
            bounds[position] = bounds[following + num_skipped]
        elif opcode == CHOOSE:
            num_options = int(instruction[1])
            options = code[following : following + num_options]
            starts = [position + int(option[OPTION_DISTANCE]) for option in options]
            bounds[position] = max(bounds[start] for start in starts)
        elif opcode == ERASE:
            bounds[position] = bounds[following] + int(instruction[_ERASE_MAX_BOXES])
        elif opcode >= RESIZE:
            bounds[position] = bounds[following] + 1
        else:
            bounds[position] = bounds[following]
    return bounds[0]


def may_draw(code: Code) -> bool:
    """Return whether the code may be random: it does more than resize, pad evenly and centre."""
    for instruction in code:
        opcode = instruction[0]
        if opcode == PAD:
            if instruction[_PAD_PLACEMENT] == AT_RANDOM:
                return True
        elif opcode not in (SIZE, SHORT_SIDE, RESIZE, CENTRE_CROP):
            return True
    return False


def is_exact(code: Code) -> bool:
    """Return whether all backends give the same pixels for the code. If not, they differ by 1."""
    if kinds_in(code) & _INEXACT_KINDS:
        return False
    return not any(row[0] == APPLY and row[_APPLY_ON_TENSOR] for row in code)


def kinds_in(code: Code) -> frozenset[int]:
    """Return the kinds of operation that the code may give, other than `RESAMPLE`."""
    kinds = set()
    for instruction in code:
        opcode = int(instruction[0])
        if opcode == PAD:
            kinds.add(operations.PAD)
        elif opcode in _KIND_POSITIONS:
            kinds.add(int(instruction[_KIND_POSITIONS[opcode]]))
    return frozenset(kinds)

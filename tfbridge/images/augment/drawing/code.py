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

# A pickled dataset holds code. Raise this when a number here or in `operations` changes meaning.
VERSION = 2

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
RANDOM_SHORT_SIDE = 12  # its minimum, and one more than its maximum
SCALE_SHORT_SIDE = 13  # as SHORT_SIDE, but both sides are rounded down
JITTER = 14  # the height and width to fit into, min and max scale from there
# These change only the boxes.
CLAMP_BOXES = 15  # none
CONVERT_BOXES = 16  # box format
SANITIZE_BOXES = 17  # min side, min area
# Each of the rest adds one operation at most, except that ERASE adds one for each patch.
# These move pixels. "For masks" is the value for an operation's column of that name.
RESIZE = 18  # filter, pass order, for masks
RANDOM_BOX = 19  # min and max share of the area, min and max ratio of width to height
IOU_CROP = 20  # min and max share of a side, min and max ratio, trials, the number of OPTIONs next
CENTRE_CROP = 21  # height, width
RANDOM_CROP = 22  # height, width
FLIP = 23  # axis
UPRIGHT = 24  # none; undoes the image's EXIF orientation
PAD = 25  # top, left, bottom, right, min height, min width, placement, mode, colour, for masks
ZOOM_OUT = 26  # min and max factor of the sides, colour, for masks
WARP = 27  # motion, unit, and then the first four of AFFINE
AFFINE = 28  # see the positions below
# These change pixels where they are.
APPLY = 29  # kind of operation, whether on a tensor, a blur kernel's height and width
ERASE = 30  # as RANDOM_BOX; min and max patches, kind, table or colour, whether noise is per pixel

# The positions of AFFINE's arguments. Those from ANGLE to CENTRE are pairs.
WARP_KIND, WARP_FILTER, WARP_COLOUR, WARP_IS_FUSED, WARP_FOR_MASKS = range(5)
IS_ROTATION = 5  # A rotation goes the other way round, and Pillow makes its matrix.
EXPANDS = 6
HAS_CENTRE = 7
ANGLE = 8  # Min and max, in degrees. So are the shears.
MAX_SHIFT = 10  # Across and down, as shares of the sides.
SCALE = 12
SHEAR_ACROSS = 14
SHEAR_DOWN = 16
CENTRE = 18  # Across and down.

# Choice modes: alone, or as part of a series of choices that must all differ.
INDEPENDENT, FIRST_OF_SERIES, REST_OF_SERIES = range(3)
# Pass orders: which axis is resized first.
ACROSS_FIRST, DOWN_FIRST_IF_THIN, DOWN_FIRST_IF_CHEAPER = range(3)
# Placements of the padding that a minimum size needs: all of it on both sides, or divided.
ON_BOTH_SIDES, CENTRED, AT_RANDOM = range(3)
# The motions of a warp, and the units of its amount. SIDES is a share of the image's side.
SHEAR_X, SHEAR_Y, SHIFT_X, SHIFT_Y, ROTATE = range(5)
PIXELS, SIDES, SIDES_IN_WHOLE_PIXELS = range(3)
# Box formats, by torchvision's names.
BOX_FORMATS = "XYXY", "XYWH", "CXCYWH"
XYXY, XYWH, CXCYWH = range(3)

MAX_OPTIONS_IN_SERIES = 62  # Those already chosen are bits of an int64.

# Positions within an instruction, where the opcode is at 0.
OPTION_WEIGHT = 1
OPTION_DISTANCE = 2
_APPLY_ON_TENSOR = 2
_PAD_PLACEMENT = 7
_FIT_PROBABILITIES = 4, 8
_ERASE_MAX_PATCHES = 6
_KIND_POSITIONS = {APPLY: 1, WARP: 3, AFFINE: 1, ERASE: 7}
_MAX_INSTRUCTION_LENGTH = 21

_FIXED_KINDS = {PAD: operations.PAD, ZOOM_OUT: operations.PAD, UPRIGHT: operations.TRANSPOSE}
_FIXED_GEOMETRY = {SIZE, SHORT_SIDE, SCALE_SHORT_SIDE, CENTRE_CROP, FLIP, UPRIGHT, PAD, FIT}
_RANDOM_SIZES = {RANDOM_SHORT_SIDE, JITTER}
_RANDOM_GEOMETRY = {*_RANDOM_SIZES, RANDOM_BOX, IOU_CROP, RANDOM_CROP, ZOOM_OUT, WARP, AFFINE}
_BOX_OPCODES = {CLAMP_BOXES, CONVERT_BOXES, SANITIZE_BOXES}
_TYPICAL_ASPECT_RATIO = 1.5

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
    # The bound from each instruction on. There is always the first RESAMPLE and the END, and
    # `hoisting` needs a spare row.
    bounds = [3] * (len(code) + 1)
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
            bounds[position] = bounds[following] + int(instruction[_ERASE_MAX_PATCHES])
        elif opcode >= RESIZE:
            bounds[position] = bounds[following] + 1
        else:
            bounds[position] = bounds[following]
    return bounds[0]


def may_draw(code: Code) -> bool:
    """Return whether the code may be random: it does more than fixed geometry."""
    never_random = {RESIZE, *_FIXED_GEOMETRY, *_BOX_OPCODES}
    return any(row[0] not in never_random or _draws_geometry(row) for row in code)


def moves_at_random(code: Code) -> bool:
    """Return whether chance decides where a pixel of the stored image ends up."""
    certain_from = 0  # The instructions before this one may be skipped.
    position = 0
    while position < len(code):
        instruction = code[position]
        opcode = instruction[0]
        if _draws_geometry(instruction) or (opcode in _FIXED_GEOMETRY and position < certain_from):
            return True
        position += 1
        if opcode == CHANCE and instruction[1] <= 0:
            position += int(instruction[2])
        elif opcode in (CHANCE, JUMP):
            certain_from = max(certain_from, position + int(instruction[-1]))
        elif opcode == CHOOSE:  # The jump just before the last option's code covers that one.
            last_option = code[position + int(instruction[1]) - 1]
            certain_from = max(certain_from, position - 1 + int(last_option[OPTION_DISTANCE]))
    return False


def _draws_geometry(instruction: tuple[float, ...]) -> bool:
    opcode = instruction[0]
    if opcode == PAD:
        return instruction[_PAD_PLACEMENT] == AT_RANDOM
    if opcode == FIT:
        return any(instruction[position] for position in _FIT_PROBABILITIES)
    return opcode in _RANDOM_GEOMETRY


def typical_pixels(code: Code) -> int:
    """Return about how many pixels the largest resize gives an ordinary photograph, or 0."""
    pixels = [0.0]
    for opcode, *arguments in code:
        if opcode in (SIZE, FIT):
            pixels.append(arguments[0] * arguments[1])
        elif opcode in (SHORT_SIDE, SCALE_SHORT_SIDE):
            pixels.append(_TYPICAL_ASPECT_RATIO * (arguments[0] or arguments[1]) ** 2)
        elif opcode == RANDOM_SHORT_SIDE:
            pixels.append(_TYPICAL_ASPECT_RATIO * arguments[1] ** 2)
        elif opcode == JITTER:
            pixels.append(arguments[0] * arguments[1] * arguments[3] ** 2)
    return int(max(pixels))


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
        if opcode in _FIXED_KINDS:
            kinds.add(_FIXED_KINDS[opcode])
        elif opcode in _KIND_POSITIONS:
            kinds.add(int(instruction[_KIND_POSITIONS[opcode]]))
    return frozenset(kinds)

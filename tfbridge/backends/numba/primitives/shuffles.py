"""Moving numbers between the lanes of vectors: gathering, interleaving, transposing and pairing.

These are intrinsics, written as `vectors` describes.
"""

from __future__ import annotations

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext as Context

from tfbridge.backends.numba.jit import has_instructions
from tfbridge.backends.numba.primitives.pointers import pointer_to
from tfbridge.backends.numba.primitives.vectors import (
    LANES,
    WIDE,
    Definition,
    Vector,
    call_llvm,
    shuffle,
    vector_intrinsic,
    vector_pointer,
)

_INT8 = ir.IntType(8)
_INT32 = ir.IntType(32)
_INT32_LANES = ir.VectorType(_INT32, LANES)
# Where each lane's pair is loaded to, so that no number has to cross the middle of a register.
_PAIR_PLACES = 0, 1, 4, 5, 2, 3, 6, 7


@vector_intrinsic
def load_pairs(
    array: types.Array, base: types.Integer, offsets: types.Array, first: types.Integer
) -> Definition:
    """Gather `LANES` pairs of neighbours, and return the left ones and the right ones.

    The pair for lane i starts at `array[base + offsets[first + i]]`. The offsets are uint32.
    """
    result = types.UniTuple(Vector(array.dtype), 2)

    def build(context: Context, builder: IRBuilder, *values: Value) -> Value:
        source, base_index, offset_array, first_offset = values
        pair_type = ir.IntType(2 * array.dtype.bitwidth)  # One load gets both elements.
        pairs = ir.VectorType(pair_type, LANES)(None)
        for lane, place in enumerate(_PAIR_PLACES):
            number = builder.add(first_offset, first_offset.type(lane))
            offset = builder.load(pointer_to(context, builder, offsets, offset_array, number, 1))
            index = builder.add(base_index, builder.zext(offset, base_index.type))
            pointer = pointer_to(context, builder, array, source, index, 2)
            pair = builder.load(builder.bitcast(pointer, pair_type.as_pointer()), align=1)
            pairs = builder.insert_element(pairs, pair, _INT32(place))
        elements = builder.bitcast(pairs, context.get_value_type(Vector(array.dtype, 2 * LANES)))
        lefts = shuffle(builder, elements, elements, [2 * place for place in _PAIR_PLACES])
        rights = shuffle(builder, elements, elements, [2 * place + 1 for place in _PAIR_PLACES])
        return context.make_tuple(builder, result, [lefts, rights])

    return result, build


@vector_intrinsic
def look_up_channel(table: types.Array, pixels: types.Array, first: types.Integer) -> Definition:
    """Return the table's entry for every fourth byte of `pixels`, from `first` on."""
    result = Vector(table.dtype)

    def build(context: Context, builder: IRBuilder, *values: Value) -> Value:
        entries, source, start = values
        found = context.get_value_type(result)(None)
        for lane in range(LANES):
            position = builder.add(start, start.type(4 * lane))
            byte = builder.load(pointer_to(context, builder, pixels, source, position, 1))
            index = builder.zext(byte, start.type)
            entry = builder.load(pointer_to(context, builder, table, entries, index, 1))
            found = builder.insert_element(found, entry, _INT32(lane))
        return found

    return result, build


@vector_intrinsic
def interleave(first: Vector, second: Vector) -> Definition:
    """Return a vector twice as long, with a lane of each in turn."""
    lanes = []
    for lane in range(first.count):
        lanes += [lane, first.count + lane]

    def build(_: Context, builder: IRBuilder, even: Value, odd: Value) -> Value:
        return shuffle(builder, even, odd, lanes)

    return Vector(first.element, len(lanes)), build


def _unpacking_lanes(count: int, width: int, half: int) -> list[int]:
    """Return the shuffle that takes `width` lanes from each of two vectors of `count` in turn.

    It draws on the first or the second `half` of each block of 8 lanes.
    """
    lanes: list[int] = []
    for block in range(0, count, 8):
        for group in range(0, 4, width):
            start = block + 4 * half + group
            lanes += range(start, start + width)
            lanes += range(count + start, count + start + width)
    return lanes


@vector_intrinsic
def transpose_blocks(rows: types.UniTuple) -> Definition:
    """Transpose each of the blocks of 8 x 8 that lie side by side in a tuple of 8 vectors."""

    def build(context: Context, builder: IRBuilder, row_tuple: Value) -> Value:
        vectors = cgutils.unpack_tuple(builder, row_tuple)
        for width in 1, 2, 4:  # Each round interleaves the rows that are `width` apart.
            pairs = [(vectors[i], vectors[i + width]) for i in range(8) if not i & width]
            vectors = []
            for upper, lower in pairs:
                for half in 0, 1:
                    lanes = _unpacking_lanes(rows.dtype.count, width, half)
                    vectors.append(shuffle(builder, upper, lower, lanes))
        return context.make_tuple(builder, rows, vectors)

    return rows, build


@vector_intrinsic
def store_colours(array: types.Array, index: types.Integer, pixels: Vector) -> Definition:
    """Write the three low bytes of each int32 lane into an array of bytes, from `index` on."""
    kept_bytes = [byte for byte in range(4 * LANES) if byte % 4 != 3]

    def build(context: Context, builder: IRBuilder, out: Value, start: Value, data: Value) -> Value:
        all_bytes = builder.bitcast(data, ir.VectorType(_INT8, 4 * LANES))
        for offset in range(0, len(kept_bytes), LANES):
            position = builder.add(start, start.type(offset))
            pointer = vector_pointer(context, builder, array, out, position)
            part = shuffle(builder, all_bytes, all_bytes, kept_bytes[offset : offset + LANES])
            builder.store(part, pointer, align=1)
        return context.get_dummy_value()

    return types.void, build


# Three rounds transpose 8 rows by swapping blocks of 1, 2 and 4 lanes, in the patterns that
# processors have. Each has the distance between the two rows of a pair, the shuffle that makes the
# upper one, and what is added to that for the lower one.
_TRANSPOSE_ROUNDS = (
    (1, [0, 8, 1, 9, 4, 12, 5, 13], 2),
    (2, [0, 1, 8, 9, 4, 5, 12, 13], 2),
    (4, [0, 1, 2, 3, 8, 9, 10, 11], 4),
)
_COLUMN_ORDER = 0, 2, 1, 3, 4, 6, 5, 7  # The row in which the rounds leave each column.


@vector_intrinsic
def load_columns(
    array: types.Array, index: types.Integer, stride: types.Integer, last_row: types.Integer
) -> Definition:
    """Return the 8 columns of the 8 rows that start at `index` and are `stride` apart.

    Row number `last_row` is loaded again in place of any after it.
    """
    result = types.UniTuple(Vector(array.dtype), LANES)

    def build(context: Context, builder: IRBuilder, *values: Value) -> Value:
        source, start, step, last = values
        rows = []
        for number in map(start.type, range(LANES)):
            row = builder.select(builder.icmp_signed("<", number, last), number, last)
            row_start = builder.add(start, builder.mul(row, step))
            pointer = vector_pointer(context, builder, array, source, row_start)
            rows.append(builder.load(pointer, align=1))
        for distance, upper_lanes, shift in _TRANSPOSE_ROUNDS:
            lower_lanes = [lane + shift for lane in upper_lanes]
            for i in range(LANES):
                if not i & distance:
                    upper = rows[i]
                    lower = rows[i + distance]
                    rows[i] = shuffle(builder, upper, lower, upper_lanes)
                    rows[i + distance] = shuffle(builder, upper, lower, lower_lanes)
        return context.make_tuple(builder, result, [rows[i] for i in _COLUMN_ORDER])

    return result, build


@vector_intrinsic
def spread_colours(pixels: Vector) -> Definition:
    """Return three vectors of int32 with the three low bytes of each int32 lane, in their order.

    No number crosses the middle of a register: the first halves of the three have the bytes of the
    first four lanes, and their second halves those of the others.
    """
    result = types.UniTuple(pixels, 3)
    colour_bytes = [byte for byte in range(4 * LANES) if byte % 4 != 3]
    zero = 4 * LANES

    def build(context: Context, builder: IRBuilder, value: Value) -> Value:
        all_bytes = builder.bitcast(value, ir.VectorType(_INT8, 4 * LANES))
        vectors = []
        for start in 0, 4, 8:
            kept = colour_bytes[start : start + 4] + colour_bytes[start + 12 : start + 16]
            lanes = [lane for byte in kept for lane in (byte, zero, zero, zero)]
            spread = shuffle(builder, all_bytes, all_bytes.type(None), lanes)
            vectors.append(builder.bitcast(spread, value.type))
        return context.make_tuple(builder, result, vectors)

    return result, build


@vector_intrinsic
def store_halves(
    array: types.Array, index: types.Integer, distance: types.Integer, vector: Vector
) -> Definition:
    """Write a vector's first half from `index` on, and its second half `distance` further."""
    half = vector.count // 2

    def build(context: Context, builder: IRBuilder, *values: Value) -> Value:
        out, start, gap, data = values
        for first_lane, position in (0, start), (half, builder.add(start, gap)):
            part = shuffle(builder, data, data, list(range(first_lane, first_lane + half)))
            pointer = vector_pointer(context, builder, array, out, position, half)
            builder.store(part, pointer, align=1)
        return context.get_dummy_value()

    return types.void, build


@vector_intrinsic
def pair_up(first: Vector, second: Vector) -> Definition:
    """Return two vectors that hold each lane of `first` beside that of `second`.

    All four are wide vectors of int16. The order of the pairs is the one that `join_halves` undoes.
    """
    result = types.UniTuple(first, 2)

    def build(context: Context, builder: IRBuilder, left: Value, right: Value) -> Value:
        halves = [shuffle(builder, left, right, _unpacking_lanes(WIDE, 1, half)) for half in (0, 1)]
        return context.make_tuple(builder, result, halves)

    return result, build


@vector_intrinsic
def weigh_pairs(
    pairs: Vector, first_weight: types.Integer, second_weight: types.Integer
) -> Definition:
    """Return the weighted sum of each pair of int16, as int32. The weights must fit in an int16."""

    def build(_: Context, builder: IRBuilder, values: Value, *weight_values: Value) -> Value:
        wide_type = ir.VectorType(_INT32, WIDE)
        weights = values.type(None)
        for lane in range(WIDE):
            weight = builder.trunc(weight_values[lane % 2], values.type.element)
            weights = builder.insert_element(weights, weight, _INT32(lane))
        if has_instructions("avx2"):  # LLVM finds this in the code below only some of the time.
            return call_llvm(builder, "llvm.x86.avx2.pmadd.wd", _INT32_LANES, values, weights)
        products = builder.mul(builder.sext(values, wide_type), builder.sext(weights, wide_type))
        firsts = shuffle(builder, products, products, list(range(0, WIDE, 2)))
        seconds = shuffle(builder, products, products, list(range(1, WIDE, 2)))
        return builder.add(firsts, seconds)

    return Vector(types.int32), build


@vector_intrinsic
def join_halves(first: Vector, second: Vector) -> Definition:
    """Join the int32 results for the two vectors from `pair_up`, and clamp them to int16."""
    result = Vector(types.int16, WIDE)
    lanes = [*range(4), *range(8, 12), *range(4, 8), *range(12, 16)]

    def build(context: Context, builder: IRBuilder, low: Value, high: Value) -> Value:
        result_type = context.get_value_type(result)
        if has_instructions("avx2"):
            return call_llvm(builder, "llvm.x86.avx2.packssdw", result_type, low, high)
        values = shuffle(builder, low, high, lanes)
        for symbol, limit in ("<", -32768), (">", 32767):
            limits = values.type([limit] * WIDE)
            values = builder.select(builder.icmp_signed(symbol, values, limits), limits, values)
        return builder.trunc(values, result_type)

    return result, build

"""Short vectors for kernels, in LLVM's portable form.

Numba widens every integer to 64 bits, and which loops LLVM then vectorises depends on its version.
A `Vector` keeps its element type. Operators work lane by lane, and a number beside a vector is
converted to that type. Loads and stores are checked under NUMBA_BOUNDSCHECK only.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tfbridge.backends.numba.primitives.pointers import pointer_to

LANES = 8
WIDE = 16  # The lanes of a vector of int16.
_INDEX = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    """The Numba type of `count` numbers that are worked on together."""

    def __init__(self, element: Any, count: int = LANES) -> None:
        self.element, self.count = element, count
        super().__init__(f"Vector({element}, {count})")

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, types.Float)


@register_model(Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.count))


def _built_in(function: Callable[..., Any]) -> Any:
    """`intrinsic`, for a function that returns its result's type and `build(context, builder,
    *arguments)`."""

    def typed(_: Any, *kinds: Any) -> Any:
        result, build = function(*kinds)
        return result(*kinds), lambda context, builder, _, given: build(context, builder, *given)

    # Numba reads the parameters' names.
    arity = function.__code__.co_argcount
    by_arity = {
        1: lambda _, a: typed(_, a),
        2: lambda _, a, b: typed(_, a, b),
        3: lambda _, a, b, c: typed(_, a, b, c),
        4: lambda _, a, b, c, d: typed(_, a, b, c, d),
    }
    return intrinsic(by_arity[arity])


def _shuffled(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, len(lanes))(lanes))


def _spread(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    """Return a vector as it is, and a number in every lane."""
    if isinstance(kind, Vector):
        return value
    empty = context.get_value_type(vector)(None)
    first = builder.insert_element(
        empty, context.cast(builder, value, kind, vector.element), _INDEX(0)
    )
    return _shuffled(builder, first, empty, [0] * vector.count)


def _define(functions: list[Any], build: Callable[..., Any], is_test: bool = False) -> None:
    """Give vectors a binary operator, as `build(builder, is_float, left, right)` makes it."""

    def typer(left: Any, right: Any) -> Any:
        vectors = {own for own in (left, right) if isinstance(own, Vector)}
        if len(vectors) != 1:
            return None
        vector = vectors.pop()
        return Vector(types.boolean, vector.count) if is_test else vector

    def lower(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        vector = next(own for own in signature.args if isinstance(own, Vector))
        operands = (_spread(context, builder, *own, vector) for own in zip(given, signature.args))
        return build(builder, vector.is_float, *operands)

    for function in functions:
        type_callable(function)(lambda _: typer)
        for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(function, *kinds)(lower)


def _instruction(for_integers: str, for_floats: str = "") -> Callable[..., Any]:
    return lambda builder, is_float, *both: getattr(
        builder, for_floats if is_float else for_integers
    )(*both)


def _comparison(sign: str) -> Callable[..., Any]:
    return lambda builder, is_float, *both: (
        builder.fcmp_ordered if is_float else builder.icmp_signed
    )(sign, *both)


def _selection(sign: str) -> Callable[..., Any]:
    return lambda builder, is_float, *both: builder.select(
        _comparison(sign)(builder, is_float, *both), *both
    )


def least(first: Any, second: Any) -> Any:
    """The lesser of each pair of lanes."""


def most(first: Any, second: Any) -> Any:
    """The greater of each pair of lanes."""


_define([operator.add, operator.iadd], _instruction("add", "fadd"))
_define([operator.sub], _instruction("sub", "fsub"))
_define([operator.mul], _instruction("mul", "fmul"))
_define([operator.truediv], _instruction("", "fdiv"))
_define([operator.and_], _instruction("and_"))
_define([operator.or_, operator.ior], _instruction("or_"))
_define([operator.lshift], _instruction("shl"))
_define([operator.rshift], _instruction("ashr"))
_define([operator.eq], _comparison("=="), is_test=True)
_define([operator.lt], _comparison("<"), is_test=True)
_define([operator.gt], _comparison(">"), is_test=True)
_define([least], _selection("<"))
_define([most], _selection(">"))


@_built_in
def where(mask: Any, chosen: Any, other: Any) -> Any:
    """Each lane from `chosen` where `mask` is true, and from `other` elsewhere."""
    vector = chosen if isinstance(chosen, Vector) else other

    def build(context: Any, builder: Any, test: Any, *both: Any) -> Any:
        operands = (_spread(context, builder, *own, vector) for own in zip(both, (chosen, other)))
        return builder.select(test, *operands)

    return vector, build


@_built_in
def repeated(number: Any) -> Any:
    """A vector with one number, of its own type, in every lane."""
    vector = Vector(number)
    return vector, lambda context, builder, value: _spread(context, builder, value, number, vector)


@_built_in
def cast(vector: Any, dtype: Any) -> Any:
    """Convert between signed integers and floats. Floats are truncated, and must fit."""
    result = Vector(dtype.instance_type, vector.count)
    is_wider = result.element.bitwidth > vector.element.bitwidth
    if vector.is_float:
        name = "fptosi" if not result.is_float else "fpext" if is_wider else "fptrunc"
    else:
        name = "sitofp" if result.is_float else "sext" if is_wider else "trunc"

    def build(context: Any, builder: Any, value: Any, _: Any) -> Any:
        return getattr(builder, name)(value, context.get_value_type(result))

    return result, build


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: int = LANES) -> Any:
    """Return the pointer to `count` elements of a flat array, as a vector."""
    vector = context.get_value_type(Vector(kind.dtype, count))
    return builder.bitcast(
        pointer_to(context, builder, kind, array, at, count), vector.as_pointer()
    )


def _loader(count: int) -> Any:
    """Make `load(array, at)`, for the `count` elements of a flat array from the int64 `at` on."""

    def typed(array: Any, at: Any) -> Any:
        def build(context: Any, builder: Any, source: Any, place: Any) -> Any:
            return builder.load(_address(context, builder, array, source, place, count), align=1)

        return Vector(array.dtype, count), build

    return _built_in(typed)


load, load_wide = _loader(LANES), _loader(WIDE)


@_built_in
def store(array: Any, at: Any, vector: Any) -> Any:
    """Write a vector where `load` would read it."""

    def build(context: Any, builder: Any, target: Any, place: Any, value: Any) -> Any:
        address = _address(context, builder, array, target, place, vector.count)
        builder.store(value, address, align=1)
        return context.get_dummy_value()

    return types.void, build


@_built_in
def load_pairs(array: Any, at: Any, places: Any, first: Any) -> Any:
    """Two vectors: the elements at `at` plus each of the `LANES` uint32 `places` from `first` on,
    and the elements after those."""
    result = types.UniTuple(Vector(array.dtype), 2)

    def build(context: Any, builder: Any, source: Any, base: Any, offsets: Any, start: Any) -> Any:
        whole = ir.IntType(2 * array.dtype.bitwidth)  # One load gets both.
        pairs = ir.VectorType(whole, LANES)(None)
        for lane in range(LANES):
            number = builder.add(start, start.type(lane))
            offset = builder.load(pointer_to(context, builder, places, offsets, number, 1))
            place = builder.add(base, builder.zext(offset, base.type))
            address = pointer_to(context, builder, array, source, place, 2)
            pair = builder.load(builder.bitcast(address, whole.as_pointer()), align=1)
            pairs = builder.insert_element(pairs, pair, _INDEX(lane))
        both = builder.bitcast(pairs, context.get_value_type(Vector(array.dtype, 2 * LANES)))
        own = [_shuffled(builder, both, both, list(range(n, 2 * LANES, 2))) for n in (0, 1)]
        return context.make_tuple(builder, result, own)

    return result, build


@_built_in
def bits_of(mask: Any) -> Any:
    """The number whose bit i says whether lane i of a mask is true."""

    def build(_: Any, builder: Any, value: Any) -> Any:
        return builder.zext(builder.bitcast(value, ir.IntType(mask.count)), ir.IntType(64))

    return types.int64, build


@_built_in
def interleaved(first: Any, second: Any) -> Any:
    """A vector twice as long, with a lane of each in turn."""
    lanes = [lane + own * first.count for lane in range(first.count) for own in (0, 1)]
    result = Vector(first.element, len(lanes))
    return result, lambda _, builder, even, odd: _shuffled(builder, even, odd, lanes)


@_built_in
def transposed(rows: Any) -> Any:
    """Transpose each of the blocks of 8 x 8 that lie side by side in a tuple of 8 vectors."""
    count = rows.dtype.count

    def merged(width: int, half: int) -> list[int]:
        """The lanes that take `width` from each of two rows in turn, in one half of each block."""
        return [
            block + 4 * half + group + row + lane
            for block in range(0, count, 8)
            for group in range(0, 4, width)
            for row in (0, count)
            for lane in range(width)
        ]

    def build(context: Any, builder: Any, given: Any) -> Any:
        own = cgutils.unpack_tuple(builder, given)
        for width in 1, 2, 4:
            lows = (number for number in range(8) if not number & width)
            pairs = [(own[low], own[low + width]) for low in lows]
            own = [_shuffled(builder, a, b, merged(width, h)) for a, b in pairs for h in (0, 1)]
        return context.make_tuple(builder, rows, own)

    return rows, build


@_built_in
def store_colours(array: Any, at: Any, pixels: Any) -> Any:
    """Write the three low bytes of each int32 lane into a flat array of bytes."""
    lanes = [4 * pixel + channel for pixel in range(LANES) for channel in range(3)]

    def build(context: Any, builder: Any, target: Any, place: Any, value: Any) -> Any:
        value = builder.bitcast(value, ir.VectorType(ir.IntType(8), 4 * LANES))
        for first in range(0, len(lanes), LANES):
            address = _address(
                context, builder, array, target, builder.add(place, place.type(first))
            )
            builder.store(_shuffled(builder, value, value, lanes[first:][:LANES]), address, align=1)
        return context.get_dummy_value()

    return types.void, build


@_built_in
def load_columns(array: Any, at: Any, stride: Any, last: Any) -> Any:
    """The 8 columns of the 8 rows that start at `at`, `stride` apart. Row `last` stands for any
    after it."""
    result = types.UniTuple(Vector(array.dtype), LANES)
    # Three rounds swap blocks of 1, 2 and 4 lanes, in the patterns that processors have.
    rounds = (
        (1, [0, 8, 1, 9, 4, 12, 5, 13], 2),
        (2, [0, 1, 8, 9, 4, 5, 12, 13], 2),
        (4, [0, 1, 2, 3, 8, 9, 10, 11], 4),
    )

    def build(context: Any, builder: Any, source: Any, first: Any, step: Any, final: Any) -> Any:
        rows = []
        for number in map(first.type, range(LANES)):
            row = builder.select(builder.icmp_signed("<", number, final), number, final)
            place = builder.add(first, builder.mul(row, step))
            rows.append(builder.load(_address(context, builder, array, source, place), align=1))
        for distance, lanes, shift in rounds:
            for low in (number for number in range(LANES) if not number & distance):
                pair = rows[low], rows[low + distance]
                rows[low] = _shuffled(builder, *pair, lanes)
                rows[low + distance] = _shuffled(builder, *pair, [own + shift for own in lanes])
        return context.make_tuple(builder, result, [rows[own] for own in (0, 2, 1, 3, 4, 6, 5, 7)])

    return result, build


_FOUR_BYTES, _FOUR_WORDS = (ir.VectorType(ir.IntType(bits), 4) for bits in (8, 32))


@_built_in
def bytes_of(word: Any) -> Any:
    """The four bytes of an int32, as int32 lanes."""

    def build(_: Any, builder: Any, value: Any) -> Any:
        return builder.zext(builder.bitcast(value, _FOUR_BYTES), _FOUR_WORDS)

    return Vector(types.int32, 4), build


@_built_in
def word_of(vector: Any) -> Any:
    """The inverse of `bytes_of`."""

    def build(_: Any, builder: Any, value: Any) -> Any:
        return builder.bitcast(builder.trunc(value, _FOUR_BYTES), _INDEX)

    return types.int32, build

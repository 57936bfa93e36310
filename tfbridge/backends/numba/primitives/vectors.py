"""Short SIMD vectors for kernels, in LLVM's portable form.

Numba widens every integer to 64 bits, and which loops LLVM then vectorises depends on its version.
A `Vector` keeps its element type. Operators work lane by lane, and a number beside a vector is
converted to that type. Integers compare and shift as signed. Loads and stores take a flat array and
an int64 index, and are checked under NUMBA_BOUNDSCHECK only.

A function under `@vector_intrinsic` runs when a kernel is compiled. It gets the Numba types of the
arguments, and returns the result's type and a `build` function, which gets their LLVM values.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core.base import BaseContext as Context
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tfbridge.backends.numba.primitives.pointers import pointer_to

LANES = 8
WIDE = 16  # The lanes of a vector of int16.
BYTE_LANES = 32  # And of a vector of bytes.
_INT8 = ir.IntType(8)
_INT32 = ir.IntType(32)

Definition = tuple[types.Type, Callable[..., Value]]  # The result's type, and `build`.
_BuildOperator = Callable[[IRBuilder, bool, Value, Value], Value]  # The flag is true for floats.


class Vector(types.Type):  # type: ignore[misc]
    """The Numba type of `count` numbers that are worked on together."""

    def __init__(self, element: types.Type, count: int = LANES) -> None:
        self.element = element
        self.count = count
        super().__init__(f"Vector({element}, {count})")

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, types.Float)

    if TYPE_CHECKING:  # Kernels annotate their vectors with this class, and use these operators.

        def __add__(self, other: object) -> Vector: ...

        __sub__ = __mul__ = __truediv__ = __and__ = __or__ = __lshift__ = __rshift__ = __add__


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """Tells Numba to represent a `Vector` as an LLVM vector."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.count))


def vector_intrinsic(define: Callable[..., Definition]) -> Any:
    """Make a Numba intrinsic of a function that is written as the module's docstring says."""

    def type_call(*argument_types: types.Type) -> tuple[Signature, Callable[..., Value]]:
        result_type, build = define(*argument_types)

        def generate(context: Context, builder: IRBuilder, _: object, values: list[Value]) -> Value:
            return build(context, builder, *values)

        return result_type(*argument_types), generate

    # Numba reads the parameters' names, so it must be given a function of the right arity.
    by_arity = {
        1: lambda _, first: type_call(first),
        2: lambda _, first, second: type_call(first, second),
        3: lambda _, first, second, third: type_call(first, second, third),
        4: lambda _, first, second, third, fourth: type_call(first, second, third, fourth),
    }
    return intrinsic(by_arity[define.__code__.co_argcount])


def shuffle(builder: IRBuilder, first: Value, second: Value, lanes: list[int]) -> Value:
    """Pick `lanes` from two vectors. Those of `second` are numbered after those of `first`."""
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))


def _broadcast(
    context: Context, builder: IRBuilder, value: Value, value_type: types.Type, vector: Vector
) -> Value:
    """Return a vector as it is, and put a number in every lane of a `vector`."""
    if isinstance(value_type, Vector):
        return value
    zeros = context.get_value_type(vector)(None)
    element = context.cast(builder, value, value_type, vector.element)
    in_first_lane = builder.insert_element(zeros, element, _INT32(0))
    return shuffle(builder, in_first_lane, zeros, [0] * vector.count)


def _define_operator(
    functions: list[Callable[..., object]], build: _BuildOperator, gives_mask: bool = False
) -> None:
    """Let binary `functions` take two vectors of one type, or a vector and a number."""

    def type_result(left: types.Type, right: types.Type) -> Vector | None:
        vectors = {operand for operand in (left, right) if isinstance(operand, Vector)}
        if len(vectors) != 1:
            return None
        vector = vectors.pop()
        return Vector(types.boolean, vector.count) if gives_mask else vector

    def lower(context: Context, builder: IRBuilder, call: Signature, values: list[Value]) -> Value:
        left_type, right_type = call.args
        vector = left_type if isinstance(left_type, Vector) else right_type
        left = _broadcast(context, builder, values[0], left_type, vector)
        right = _broadcast(context, builder, values[1], right_type, vector)
        return build(builder, vector.is_float, left, right)

    for function in functions:
        type_callable(function)(lambda _: type_result)
        lower_builtin(function, Vector, Vector)(lower)
        lower_builtin(function, Vector, types.Number)(lower)
        lower_builtin(function, types.Number, Vector)(lower)


def _instruction(for_integers: str = "", for_floats: str = "") -> _BuildOperator:
    """Make an operator that is one instruction, given the builder's methods for it."""

    def build(builder: IRBuilder, is_float: bool, left: Value, right: Value) -> Value:
        return getattr(builder, for_floats if is_float else for_integers)(left, right)

    return build


def _comparison(symbol: str) -> _BuildOperator:
    def build(builder: IRBuilder, is_float: bool, left: Value, right: Value) -> Value:
        if is_float:
            return builder.fcmp_ordered(symbol, left, right)
        return builder.icmp_signed(symbol, left, right)

    return build


def _selection(symbol: str) -> _BuildOperator:
    """Make an operator that takes the left lane where the comparison holds, and else the right."""

    def build(builder: IRBuilder, is_float: bool, left: Value, right: Value) -> Value:
        return builder.select(_comparison(symbol)(builder, is_float, left, right), left, right)

    return build


def minimum(first: Vector | float, second: Vector | float) -> Any:
    """Return the lesser of each pair of lanes. It works only in a kernel."""


def maximum(first: Vector | float, second: Vector | float) -> Any:
    """Return the greater of each pair of lanes. It works only in a kernel."""


_define_operator([operator.add, operator.iadd], _instruction("add", "fadd"))
_define_operator([operator.sub], _instruction("sub", "fsub"))
_define_operator([operator.mul], _instruction("mul", "fmul"))
_define_operator([operator.truediv], _instruction(for_floats="fdiv"))
_define_operator([operator.and_], _instruction("and_"))
_define_operator([operator.or_, operator.ior], _instruction("or_"))
_define_operator([operator.lshift], _instruction("shl"))
_define_operator([operator.rshift], _instruction("ashr"))
_define_operator([operator.eq], _comparison("=="), gives_mask=True)
_define_operator([operator.lt], _comparison("<"), gives_mask=True)
_define_operator([operator.gt], _comparison(">"), gives_mask=True)
_define_operator([operator.ge], _comparison(">="), gives_mask=True)
_define_operator([minimum], _selection("<"))
_define_operator([maximum], _selection(">"))


@vector_intrinsic
def where(mask: Vector, if_true: types.Type, if_false: types.Type) -> Definition:
    """Take each lane from `if_true` or `if_false`, as `mask` says. One may be a number."""
    vector = if_true if isinstance(if_true, Vector) else if_false

    def build(context: Context, builder: IRBuilder, test: Value, yes: Value, no: Value) -> Value:
        yes = _broadcast(context, builder, yes, if_true, vector)
        no = _broadcast(context, builder, no, if_false, vector)
        return builder.select(test, yes, no)

    return vector, build


@vector_intrinsic
def broadcast(number: types.Number) -> Definition:
    """Return a vector with this number, in its type, in every lane."""
    vector = Vector(number)

    def build(context: Context, builder: IRBuilder, value: Value) -> Value:
        return _broadcast(context, builder, value, number, vector)

    return vector, build


@vector_intrinsic
def cast(vector: Vector, dtype: types.NumberClass) -> Definition:
    """Convert between signed integers and floats. Floats are truncated, and must fit."""
    result = Vector(dtype.instance_type, vector.count)
    is_wider = result.element.bitwidth > vector.element.bitwidth
    if vector.is_float != result.is_float:
        instruction = "fptosi" if vector.is_float else "sitofp"
    elif vector.is_float:
        instruction = "fpext" if is_wider else "fptrunc"
    else:
        instruction = "sext" if is_wider else "trunc"

    def build(context: Context, builder: IRBuilder, value: Value, _dtype: Value) -> Value:
        if result == vector:
            return value
        return getattr(builder, instruction)(value, context.get_value_type(result))

    return result, build


def call_llvm(builder: IRBuilder, name: str, result: ir.Type, *operands: Value) -> Value:
    """Generate a call of the LLVM intrinsic with this full name."""
    function_type = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(builder.module.declare_intrinsic(name, fnty=function_type), operands)


@vector_intrinsic
def floor(vector: Vector) -> Definition:
    """Round floats down."""
    name = f"llvm.floor.v{vector.count}f{vector.element.bitwidth}"

    def build(_: Context, builder: IRBuilder, value: Value) -> Value:
        return call_llvm(builder, name, value.type, value)

    return vector, build


def vector_pointer(
    context: Context,
    builder: IRBuilder,
    array_type: types.Array,
    array: Value,
    index: Value,
    count: int = LANES,
) -> Value:
    """Generate the pointer to `count` elements of a flat array, as a vector."""
    llvm_type = context.get_value_type(Vector(array_type.dtype, count))
    first_element = pointer_to(context, builder, array_type, array, index, count)
    return builder.bitcast(first_element, llvm_type.as_pointer())


def _make_loader(count: int) -> Any:
    """Make `load(array, index)`, which gives the `count` elements from `index` on."""

    def define(array: types.Array, index: types.Integer) -> Definition:
        def build(context: Context, builder: IRBuilder, source: Value, start: Value) -> Value:
            pointer = vector_pointer(context, builder, array, source, start, count)
            return builder.load(pointer, align=1)

        return Vector(array.dtype, count), build

    return vector_intrinsic(define)


load = _make_loader(LANES)
load_wide = _make_loader(WIDE)
load_bytes = _make_loader(BYTE_LANES)


@vector_intrinsic
def store(array: types.Array, index: types.Integer, vector: Vector) -> Definition:
    """Write a vector's lanes into `array` from `index` on."""

    def build(context: Context, builder: IRBuilder, out: Value, start: Value, data: Value) -> Value:
        pointer = vector_pointer(context, builder, array, out, start, vector.count)
        builder.store(data, pointer, align=1)
        return context.get_dummy_value()

    return types.void, build


@vector_intrinsic
def bits_of(mask: Vector) -> Definition:
    """Return the number whose bit i says whether lane i of a mask is true."""

    def build(_: Context, builder: IRBuilder, value: Value) -> Value:
        return builder.zext(builder.bitcast(value, ir.IntType(mask.count)), ir.IntType(64))

    return types.int64, build


@vector_intrinsic
def bytes_of(word: types.Integer) -> Definition:
    """Return the four bytes of an int32, as int32 lanes."""

    def build(_: Context, builder: IRBuilder, value: Value) -> Value:
        four_bytes = builder.bitcast(value, ir.VectorType(_INT8, 4))
        return builder.zext(four_bytes, ir.VectorType(_INT32, 4))

    return Vector(types.int32, 4), build


@vector_intrinsic
def word_of(vector: Vector) -> Definition:
    """Return the int32 whose bytes are the low bytes of four lanes. It undoes `bytes_of`."""

    def build(_: Context, builder: IRBuilder, value: Value) -> Value:
        return builder.bitcast(builder.trunc(value, ir.VectorType(_INT8, 4)), _INT32)

    return types.int32, build

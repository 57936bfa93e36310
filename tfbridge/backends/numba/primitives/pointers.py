"""Pointers into arrays. All raw loads and stores get theirs here, so that they can be checked."""

from __future__ import annotations

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext


def pointer_to(
    context: BaseContext,
    builder: ir.IRBuilder,
    array_type: types.Array,
    array: ir.Value,
    index: ir.Value,
    count: int,
) -> ir.Value:
    """Generate the pointer to `count` elements of a flat array, from `index` on.

    Under NUMBA_BOUNDSCHECK, the code raises IndexError unless they are all inside the array.
    """
    array_struct = context.make_array(array_type)(context, builder, array)
    if numba.config.BOUNDSCHECK:
        last_index = builder.add(index, index.type(count - 1))
        for checked_index in index, last_index:
            is_outside = builder.icmp_unsigned(">=", checked_index, array_struct.nitems)
            with cgutils.if_unlikely(builder, is_outside):
                context.call_conv.return_user_exc(builder, IndexError, ("outside the array",))
    return builder.gep(array_struct.data, [index])

"""The one way in which raw loads and stores reach into an array."""

from __future__ import annotations

from typing import Any

import numba
from numba.core import cgutils


def pointer_to(context: Any, builder: Any, kind: Any, array: Any, at: Any, count: int) -> Any:
    """Build the pointer to `count` elements of a flat array, checked under NUMBA_BOUNDSCHECK."""
    parts = context.make_array(kind)(context, builder, array)
    if numba.config.BOUNDSCHECK:
        for end in at, builder.add(at, at.type(count - 1)):
            is_outside = builder.icmp_unsigned(">=", end, parts.nitems)
            with cgutils.if_unlikely(builder, is_outside):
                context.call_conv.return_user_exc(builder, IndexError, ("outside the array",))
    return builder.gep(parts.data, [at])

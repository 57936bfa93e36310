"""Moving a pass from stand-ins to Numba's kernels, once those have been compiled."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator
from typing import Any

from tfbridge.backends import compiling

Items = Generator[Any, None, None]


def warmed(items_of: Callable[[range], Items], steps: range) -> Items:
    """Yield an item for each step. If it opens with stand-ins, it later resumes without them."""
    while True:
        refusals = compiling.num_refusals
        with contextlib.closing(items_of(steps)) as items:
            yield from itertools.islice(items, 1)
            if compiling.num_refusals == refusals:
                yield from items
                return
            while (steps := steps[1:]) and compiling.is_waiting():
                yield next(items)
        if not steps:
            return

"""Loading a backend's function that numbers the tokens of packed documents."""

from __future__ import annotations

from collections.abc import Callable

from tfbridge.arrays import Ints
from tfbridge.backends.selection import Backend, Kernels

POSITION_KERNELS = Kernels("text.positions_kernel", "text.positions_reference")

# `positions_reference.write_positions` describes the arguments.
WritePositions = Callable[[Ints, Ints, int, int, Ints, Ints], None]


def load_write_positions(backend: Backend) -> WritePositions:
    """Return the function that writes each token's position in its document."""
    write_positions: WritePositions = backend.load(POSITION_KERNELS).write_positions
    return write_positions

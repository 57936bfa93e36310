"""Making user code that draws from the process-wide generators depend on the record alone."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch (CPU) after the block.

    That leaves the training loop's own random streams as they were.
    """
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def seed_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch (CPU) from one 64-bit seed."""
    # All three are Mersenne Twisters, so equal seeds would make their draws alike.
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)  # torch.manual_seed reseeds CUDA too.

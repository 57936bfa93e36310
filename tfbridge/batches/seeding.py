"""Making the random draws of a user's function depend on the record alone."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tfbridge.batches.held_generators import Generator, find_generators

_MULTIPLIER = 0x9E3779B97F4A7C15  # Keeps held generators off the seeds of the global ones.


class SeededFunction:
    """A user's function, which is called with a seed for every generator that it draws from.

    Those are the global ones, which the caller restores with `generators_restored`, and those that
    the function holds when this is created and any `others`, which are restored after each call.
    """

    def __init__(self, function: Callable[[Any], Any], others: Sequence[Generator] = ()) -> None:
        self._function = function
        self._generators = [*find_generators(function), *others]

    def __call__(self, seed: int, argument: object) -> object:
        _seed_global_generators(seed)
        if not self._generators:
            return self._function(argument)
        states = [_get_state(generator) for generator in self._generators]
        try:
            for number, generator in enumerate(self._generators):
                _seed(generator, (seed + number + 1) * _MULTIPLIER % 2**64)
            return self._function(argument)
        finally:
            for generator, state in zip(self._generators, states):
                _set_state(generator, state)


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch (CPU) after the block.

    That leaves the training loop's own random streams as they were.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def _seed_global_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch (CPU) from one 64-bit seed."""
    # All three are Mersenne Twisters, so equal seeds would make their draws alike.
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)  # torch.manual_seed reseeds CUDA too.


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    else:
        algorithm = _get_state(generator)["bit_generator"]
        if algorithm == "MT19937":
            generator.seed([seed >> 32, seed & 0xFFFFFFFF])
        else:  # RandomState seeds only its usual algorithm itself.
            generator.set_state(getattr(np.random, algorithm)(seed).state)


def _get_state(generator: Generator) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.get_state(legacy=False)


def _set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)

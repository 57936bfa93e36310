"""What a recipe is to the code that runs it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfbridge.backends.interface import Column, Pixels
from tfbridge.example.specs import Spec


class Output(NamedTuple):
    """One tensor of one example. With dtype "object", a batch of it is a list instead."""

    shape: tuple[int, ...]
    dtype: str


class Recipe(ABC):
    """A transform that takes its randomness from a seed, so that it can run on many threads.

    The methods are private because recipes are public and this protocol is not.
    """

    _decodes_images = True  # Each record is much work, so threads share a batch.
    _finishes_on_device = False  # Its batches are of no use until `_finish` has run.

    @property
    def _cached_key(self) -> str | None:
        """The feature that a cache keeps as `_whole_images`. With None, it keeps payloads."""
        return None

    def _whole_images(self, data: memoryview, column: Column, pixels: Pixels) -> NDArray[Any]:
        """RGBA arrays, which `_fill` later gets as a column of dtype "pixels"."""
        raise NotImplementedError

    @abstractmethod
    def _features(self) -> dict[str, Spec]: ...

    @abstractmethod
    def _outputs(self) -> Sequence[Output]: ...

    @abstractmethod
    def _fill(
        self,
        outputs: Sequence[NDArray[Any]],
        data: memoryview,
        columns: dict[str, Column],
        seeds: NDArray[np.uint64],
        pixels: Pixels,
    ) -> None:
        """Write every element of some rows of the outputs, or raise `RowError`."""

    @abstractmethod
    def _assemble(self, tensors: Sequence[Any]) -> Any:
        """Make the item that users see from the outputs of a batch, or of one example."""

    def _finish(self, batch: Any, device: Any) -> Any:
        """Complete a batch whose tensors are on `device`, or raise `RowError`."""
        return batch

"""The base class of recipes, which is all that the code that runs them knows of one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from tfbridge.arrays import Array, UInts
from tfbridge.backends.selection import Backend
from tfbridge.features.fields import Field, Leaf
from tfbridge.fixed_arguments import FixedArguments

IMAGE_INFLATION = 16  # About how much larger a photograph's RGBA pixels are than its JPEG.


class Output(NamedTuple):
    """One tensor of one example. With dtype "object", a batch of it is a list instead.

    With a `padding` too, the objects are flat int64 arrays, and a batch is padded to its longest.
    """

    shape: tuple[int, ...]
    dtype: str
    padding: int | None = None


class Recipe(FixedArguments, ABC):
    """A transform that takes its randomness from a seed, so that it can run on many threads.

    It names leaves, as specs do, and fills a batch from their fields. The methods are private
    because recipes are public and this protocol is not.
    """

    _decodes_images = True  # Each record is much work, so threads share a batch.
    _finishes_on_device = False  # Its batches are of no use until `_finish` has run.
    _keep: Any = None  # The features that the decoder adds to each item, as a last part.
    _is_loose = False  # Its images have sizes of their own, and may be as large as the stored ones.
    _other_dtype = "name another key in the recipe."  # The advice where a feature has one.

    @abstractmethod
    def _leaves(self) -> dict[str, Leaf]:
        """Return the leaves that it reads, under the names by which `_fill` gets the fields."""

    def _cached_leaves(self) -> dict[str, Leaf] | None:
        """Return the leaves that it reads when there is a cache, or None to cache payloads."""
        return None

    def _for_records(self, sample: Callable[[Sequence[str]], list[dict[str, Any]]]) -> Recipe:
        """Return the recipe as it suits a dataset. `sample` gives some records' values by key."""
        return self

    def _live_transforms(self) -> Sequence[Any]:
        """Return the user's objects that it has read, and whose later edits it would miss."""
        return ()

    def _assignable_values(self) -> object:
        """Return what users may assign to it between passes."""
        return None

    def _is_random(self) -> bool:
        """Return whether `_fill` may depend on the seeds."""
        return True

    def _kernels(self, backend: Backend) -> Any:
        """Load the part of the backend that `_fill` gets as `pixels`."""
        return backend.pixels() if self._decodes_images else None

    @abstractmethod
    def _outputs(self) -> Sequence[Output]:
        """Return the shape and dtype of each tensor of one example."""

    def _item_keys(self) -> tuple[str, ...]:
        """Return the keys of an item, if that is a dict."""
        return ()

    def _layout(self) -> Hashable:
        """A value that is equal for recipes whose rows can share a batch."""
        return type(self), tuple(self._outputs())

    @abstractmethod
    def _fill(
        self,
        outputs: Sequence[Array],
        fields: Mapping[str, Field],
        seeds: UInts,
        pixels: Any,
    ) -> None:
        """Write every element of some rows of the outputs, or raise `RowError`."""

    @abstractmethod
    def _assemble(self, tensors: Sequence[Any]) -> Any:
        """The item that users see, from the outputs of a batch or of one example."""

    def _in_python(self) -> Callable[[Any], Any] | None:
        """Return the user's code that completes each item, if there is any."""
        return None

    def _collation(self) -> Callable[[list[Any]], Any] | None:
        """Return how its items make a batch, or None if `_assemble` can make one at once."""
        return None

    def _finish(self, batch: Any) -> Any:
        """Complete a batch on the device that its tensors are on, or raise `RowError`."""
        return batch

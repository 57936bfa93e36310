"""What a decoder gives: an `OutputSpec` describes it, and a `DecodedBatch` holds it."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from torch.utils.data import default_collate

from tfbridge.arrays import storage_dtype
from tfbridge.features.fields import Tree
from tfbridge.plan.schedule import BatchIndices

Collate = Callable[[list[Any]], Any]


class ArraySpec(NamedTuple):
    """One array of a batch. It has a row for each sample.

    Attributes:
        name: what the array holds.
        dtype: the name of a torch dtype, or "bytes", "str" or "object".
        shape: the shape of one value, with None for a size that varies.
        window: the axes in front of `shape`, where a sample has several values, as a frame has
            for a window of steps.
    """

    name: str
    dtype: str
    shape: tuple[int | None, ...] = ()
    window: tuple[int, ...] = ()

    @property
    def holds_objects(self) -> bool:
        """Whether each value is a Python object, because its size varies."""
        return self.dtype in ("bytes", "str", "object") or None in self.shape

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row of the NumPy array."""
        if self.holds_objects:
            return self.window
        return self.window + cast("tuple[int, ...]", self.shape)

    @property
    def numpy_dtype(self) -> str:
        """The dtype of the NumPy array. For a dtype that NumPy lacks, it holds the bits."""
        return "object" if self.holds_objects else storage_dtype(self.dtype)


class MixableCollate(ABC):
    """A collate function that can also batch the samples of a dataset with other settings."""

    @abstractmethod
    def __call__(self, samples: list[Any]) -> Any:
        """Return the samples as one batch."""

    @abstractmethod
    def mixed_with(self, other: Collate) -> Collate:
        """Return the function for a mixture of these samples and those that `other` takes."""


def mixed_collate(first: Collate, second: Collate) -> Collate:
    """Return the function that batches samples of two kinds, given that for each."""
    if isinstance(first, MixableCollate):
        return first.mixed_with(second)
    return first if first == second else default_collate


class Assembler(ABC):
    """Turns decoded values into what users see, such as a dict of tensors.

    Subclasses are frozen dataclasses, because a mixture compares them.
    """

    @abstractmethod
    def make_batch(self, decoded: DecodedBatch) -> object:
        """Return all rows as one batch."""

    @abstractmethod
    def make_samples(self, decoded: DecodedBatch) -> Iterable[object]:
        """Return each row as a sample."""

    @property
    def sample_collate(self) -> Collate:
        """The function that batches its samples, where they cannot be taken as one batch."""
        return default_collate

    @property
    def gives_pairs(self) -> bool:
        """Whether a sample is known to be `(image, label)`."""
        return False

    def require_mixable(self, outputs: Sequence[OutputSpec], is_batched: bool) -> None:  # noqa: B027
        """Raise `ArgumentError` if a mixture's outputs are known not to fit in one batch.

        It is called on the first output's assembler, and only if there is no `collate_fn`.
        """


class Randomness(enum.IntEnum):
    """What a decoder's results depend on, beside the stored data."""

    NONE = 0
    SEEDS = 1  # Each sample's seed.
    GLOBAL_GENERATORS = 2  # A user's function draws from them, after they are seeded.


@dataclass(frozen=True)
class OutputSpec:
    """What a decoder gives for each sample.

    Attributes:
        assembler: makes a batch or samples from the decoded values.
        arrays: the arrays that `BatchBuilder` allocates. Empty if the decoder makes its own.
        collate: makes a batch from samples. None if the assembler can make one directly.
        has_fixed_shapes: whether no record can change the shape of a tensor.
        randomness: what the values depend on.
        trees: where samples are stored features, their tree of leaves. A mixture has several.
    """

    assembler: Assembler
    arrays: tuple[ArraySpec, ...] = ()
    collate: Collate | None = None
    has_fixed_shapes: bool = True
    randomness: Randomness = Randomness.NONE
    trees: tuple[Tree, ...] = ()

    @property
    def sample_collate(self) -> Collate:
        """The function that batches its samples, for a wrapper that takes them one by one."""
        return self.collate or self.assembler.sample_collate

    @property
    def runs_user_code(self) -> bool:
        return self.randomness is Randomness.GLOBAL_GENERATORS

    def can_merge_with(self, other: OutputSpec) -> bool:
        """Return whether the rows of both outputs can be copied into one batch of arrays."""
        if not self.arrays or self.collate or other.collate:
            return False
        return self.arrays == other.arrays and self.assembler == other.assembler


class DecodedBatch(NamedTuple):
    """The decoded values of some samples. Take them as a batch or as samples, but not as both.

    `values` has an array for each of `output.arrays`, or else whatever the assembler expects.
    """

    indices: BatchIndices
    output: OutputSpec
    values: Any

    def as_batch(self) -> object:
        return self.output.assembler.make_batch(self)

    def as_samples(self) -> Iterable[object]:
        return self.output.assembler.make_samples(self)

    def rows(self, rows: slice) -> DecodedBatch:
        """Return some rows of a batch of arrays, without copying them."""
        arrays = [array[rows] for array in self.values]
        return DecodedBatch(self.indices.rows(rows), self.output, arrays)


@dataclass(frozen=True)
class ReadySamples(Assembler):
    """The assembler of values that are finished samples already."""

    def make_batch(self, decoded: DecodedBatch) -> object:
        return default_collate(list(decoded.values))

    def make_samples(self, decoded: DecodedBatch) -> Iterable[object]:
        samples: Iterable[Any] = decoded.values
        return samples


_READY_SAMPLES = OutputSpec(ReadySamples())


def batch_of_samples(indices: BatchIndices, samples: Iterable[object]) -> DecodedBatch:
    """Return a `DecodedBatch` that holds finished samples."""
    return DecodedBatch(indices, _READY_SAMPLES, samples)

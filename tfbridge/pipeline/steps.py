"""The batch steps: from decoded values to what users are handed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from tfbridge.batches.misfits import NONE_RETURNED, misfit_in
from tfbridge.batches.seeding import SeededFunction, generators_restored
from tfbridge.errors import ArgumentError, FeatureError, RowError, require_choice, require_int
from tfbridge.host import upstream
from tfbridge.pipeline.parts import BatchStep, Decoded, Traits
from tfbridge.plan.schedule import REMAINDERS, Slots
from tfbridge.recipes.recipe import Recipe


@dataclass(frozen=True)
class Batching:
    """A dataset's `batch_size`, `collate_fn` and `remainder`, which decide its steps."""

    size: int | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    remainder: str = "repeat"

    def __post_init__(self) -> None:
        require_choice("remainder", self.remainder, REMAINDERS)
        if self.collate_fn is not None and (self.size is None or not callable(self.collate_fn)):
            raise ArgumentError(
                "collate_fn must be a function, and needs batch_size. Where the DataLoader does "
                "the batching, give collate_fn to it."
            )
        if self.size is not None:
            object.__setattr__(self, "size", require_int("batch_size", self.size, 1))

    def steps(self, traits: Traits) -> tuple[BatchStep, ...]:
        """One pass's steps for a decoder. With no `size`, a batch is an iterable of examples."""
        first: BatchStep
        if self.size is None:
            first = _seeded_examples if traits.runs_user_code else _examples
        elif traits.has_batches and self.collate_fn is None:
            first = _whole_batch
        else:
            first = _Collation(self.collate_fn or traits.collate or default_collate)
        if self.remainder != "mask":
            return (first,)
        return first, _masked_examples if self.size is None else _masked


@dataclass(frozen=True)
class Finishing:
    """The step in which a recipe completes a batch, once a `Loader` has moved it to a device."""

    recipe: Recipe
    is_masked: bool

    def __call__(self, batch: Any, slots: Slots) -> Any:
        if self.is_masked:
            return self.recipe._finish(batch[0]), batch[1]
        return self.recipe._finish(batch)


class _Collation:
    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._is_default = collate is default_collate
        self._collate = SeededFunction(collate)

    def __call__(self, decoded: Decoded, slots: Slots) -> Any:
        with generators_restored():
            examples = list(decoded.examples())
            # A collate_fn may be random too, as MixUp is. It gets a stream that no record uses.
            try:
                return self._collate(int(~slots.seeds[0]), examples)
            except (TypeError, RuntimeError):
                if self._is_default and (misfit := misfit_in(examples)):
                    raise misfit from None
                raise


def _whole_batch(decoded: Decoded, _: Slots) -> Any:
    return decoded.batch()


def _examples(decoded: Decoded, _: Slots) -> Iterable[Any]:
    return decoded.examples()


def _seeded_examples(decoded: Decoded, slots: Slots) -> Iterator[Any]:
    examples = iter(decoded.examples())
    for row in range(len(slots.records)):
        with generators_restored():
            example = next(examples)
        if example is None:
            _object_to_none(row)
        yield example


def _object_to_none(row: int) -> None:
    """Raise where PyTorch would. A collate_fn or the loop may be meant to leave it out."""
    collations = [collate for _, collate in upstream.datasets_being_batched()]
    if default_collate in collations:
        raise RowError(row, FeatureError(NONE_RETURNED))
    if not collations:
        warnings.warn(NONE_RETURNED, stacklevel=1)


def _masked(batch: Any, slots: Slots) -> Any:
    return batch, torch.tensor(slots.valid)


def _masked_examples(examples: Iterable[Any], slots: Slots) -> Iterable[Any]:
    return zip(examples, slots.valid.tolist())

"""Collation: the stage that turns a decoded batch into what users are handed."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from tfbridge.batches.mismatches import NONE_RETURNED, find_mismatch
from tfbridge.batches.seeding import SeededFunction, generators_restored
from tfbridge.errors import ArgumentError, FeatureError, RowError, require_choice, require_int
from tfbridge.host import upstream
from tfbridge.pipeline.outputs import Collate, DecodedBatch, OutputSpec
from tfbridge.pipeline.stages import Stage
from tfbridge.plan.schedule import REMAINDERS

_Collation = Callable[[DecodedBatch], Any]


@dataclass(frozen=True)
class Batching:
    """A dataset's `batch_size`, `collate_fn` and `remainder`, checked."""

    size: int | None = None
    collate_fn: Collate | None = None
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

    @property
    def is_masked(self) -> bool:
        """Whether each item is a pair, whose second part says which samples are not filler."""
        return self.remainder == "mask"

    def collation(self, output: OutputSpec) -> Stage:
        """Return one pass's stage from a `DecodedBatch` to a batch.

        Without a `size`, the stage gives an iterable of samples instead.
        """
        function: _Collation
        collate = self.collate_fn or output.collate
        if self.size is None:
            function = _seeded_samples if output.runs_user_code else DecodedBatch.as_samples
        elif collate is None:
            function = DecodedBatch.as_batch
        else:
            function = _SampleCollation(collate)
        if self.is_masked:
            add_mask = _mask_samples if self.size is None else _mask_batch
            function = functools.partial(add_mask, function)
        return Stage("collate", function)


class _SampleCollation:
    """Makes a batch by collating samples one by one."""

    def __init__(self, collate: Collate) -> None:
        self._is_default = collate is default_collate
        self._collate = SeededFunction(collate)

    def __call__(self, decoded: DecodedBatch) -> object:
        # A collate_fn may be random too, as MixUp is. It gets a seed that no sample uses.
        seed = int(~decoded.indices.seeds[0])
        with generators_restored():
            samples = list(decoded.as_samples())
            try:
                return self._collate(seed, samples)
            except (TypeError, RuntimeError):
                if self._is_default and (mismatch := find_mismatch(samples)):
                    raise mismatch from None
                raise


def _seeded_samples(decoded: DecodedBatch) -> Iterator[object]:
    """Yield samples whose making runs a user's function, and leave the loop's generators alone."""
    samples = iter(decoded.as_samples())
    for row in range(decoded.indices.num_rows):
        with generators_restored():
            sample = next(samples)
        if sample is None:
            _report_none(row)
        yield sample


def _report_none(row: int) -> None:
    """Raise where PyTorch would fail on a None. A collate_fn or the loop may want to drop it."""
    collate_functions = [collate for _, collate in upstream.datasets_being_batched()]
    if default_collate in collate_functions:
        raise RowError(row, FeatureError(NONE_RETURNED))
    if not collate_functions:
        warnings.warn(NONE_RETURNED, stacklevel=1)


def _mask_batch(make_batch: _Collation, decoded: DecodedBatch) -> tuple[object, torch.Tensor]:
    return make_batch(decoded), torch.tensor(decoded.indices.valid)


def _mask_samples(make_samples: _Collation, decoded: DecodedBatch) -> Iterator[tuple[object, bool]]:
    return zip(make_samples(decoded), decoded.indices.valid.tolist())

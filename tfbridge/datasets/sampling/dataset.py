"""The methods that examine a dataset's samples, or give a new dataset of some of them."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

import torch

from tfbridge.datasets.base import PlannedDataset
from tfbridge.datasets.indexed import IndexedShards, as_indexed
from tfbridge.datasets.options import warn_of_slow_shuffle
from tfbridge.datasets.sampling import arguments
from tfbridge.datasets.sampling.columns import Columns
from tfbridge.distributed.topology import Placement
from tfbridge.errors import ArgumentError
from tfbridge.pipeline.definition import Pipeline
from tfbridge.plan.orders import Order, Recorded, single_order
from tfbridge.plan.sampling import SampledOrder, Sampling

Self = TypeVar("Self", bound="SelectableDataset")


class SelectableDataset(PlannedDataset):
    """A dataset of stored samples, which can be examined and chosen from."""

    def __init__(self, placement: Placement, pipeline: Pipeline, columns: Columns) -> None:
        super().__init__(placement, pipeline)
        self._columns = columns
        self._plain_order = pipeline.order  # Before any selection, weights or buckets.
        self._sampling = Sampling(pipeline.order.size)

    def column(self, key: str, default: Any = None) -> Any:
        """Return every sample's value of the stored feature `key`, in unshuffled order.

        If every sample has one value, the result is a tensor of [samples], or a list of bytes. If
        all have the same count of numbers, it is a tensor of [samples, count]. Anything else gives
        a `Ragged`. The files are scanned once, and the result is kept beside their indexes.

        `default` is used where a record has no values, or has empty bytes in place of numbers.
        """
        return self._columns.values(key, self._sampling, default)

    def lengths(self, key: str, *, in_bytes: bool = False) -> torch.Tensor:
        """Return a tensor with every sample's number of values of the stored feature `key`.

        For a feature list, it is the number of steps. With `in_bytes`, it is the total size of a
        feature of bytes, such as a `RawArray`'s. It scans as `column` does, and keeps no values.
        """
        return self._columns.lengths(key, self._sampling, bool(in_bytes))

    def select(self: Self, samples: Any) -> Self:
        """Return a dataset of some `samples`: a boolean mask, or numbers in the order wanted.

        Each has the augmentation that it has here. The new dataset numbers them from 0.
        """
        return with_sampling(self, arguments.with_selection(self._sampling, samples))

    def weighted(self: Self, weights: Any, epoch_size: int | None = None) -> Self:
        """Return a shuffled dataset that draws each sample in proportion to its weight.

        Args:
            weights: a number for each sample. In every epoch, sample i comes within one of
                `epoch_size * weights[i] / sum(weights)` times, with new augmentations each time.
            epoch_size: draws in an epoch, over all ranks; by default the number of samples.
        """
        return with_sampling(self, arguments.with_weights(self._sampling, weights, epoch_size))

    def bucketed(self: Self, lengths: Any) -> Self:
        """Return a dataset in which the samples of a step have similar `lengths`, on all ranks.

        It takes a number for each sample, and needs `batch_size`, here or on its `Mix`.
        """
        return with_sampling(self, arguments.with_lengths(self._sampling, lengths))

    def indexed(self) -> IndexedShards:
        """Return the samples as a map-style dataset, unbatched and unsharded, for a sampler.

        Augmentations draw from PyTorch's generator until `set_epoch` is called. From then on they
        are this dataset's for that epoch.
        """
        _require_random_access(self._plain_order, "indexed()")
        effects = {
            "weighted()": self._sampling.weights,
            "bucketed()": self._sampling.lengths,
            "map_batches()": self._pipeline.batch_stages,
        }
        if dropped := [method for method, effect in effects.items() if effect]:
            raise ArgumentError(
                "indexed() leaves the order and the batches to a DataLoader, so it would drop "
                f"{' and '.join(dropped)}. Call it on the dataset from before that, and give the "
                "DataLoader a sampler or a collate_fn instead."
            )
        seed = self._plain_order.settings()["seed"]
        return as_indexed(self._pipeline, self._sampling, seed, self._state.now())


def sampling_of(dataset: SelectableDataset) -> Sampling:
    """Return the selection, weights and lengths that a dataset has been given."""
    return dataset._sampling


def with_new_source(dataset: Self, pipeline: Pipeline, columns: Columns) -> Self:
    """Return a copy of the dataset whose pipeline has other samples, and that has no sampling."""
    other = dataset._with_pipeline(pipeline)
    other._columns = columns
    other._plain_order = pipeline.order
    other._sampling = Sampling(pipeline.order.size)
    return other


def with_sampling(dataset: Self, sampling: Sampling) -> Self:
    """Return a copy of the dataset that has this sampling in place of its own."""
    plain_order = dataset._plain_order
    source = dataset._pipeline.source.info
    _require_random_access(plain_order, sampling.needs_random_access)
    settings = plain_order.settings()
    # The epoch is first planned over draws, which the sampling then turns into stored samples.
    draws = single_order(
        sampling.num_draws,
        settings["seed"],
        bool(sampling.weights or plain_order.shuffle),
        settings.get("shuffle_window", 0),
        sampling.draw_bounds(source.shard_bounds),
    )
    if isinstance(plain_order, Recorded):
        draws = Recorded(draws, plain_order.facts)
    order = SampledOrder(draws, [sampling])
    if order.shuffle and not dataset._pipeline.order.shuffle:
        warn_of_slow_shuffle(source)
    sampled = dataset._with_pipeline(dataclasses.replace(dataset._pipeline, order=order))
    sampled._sampling = sampling
    return sampled


def _require_random_access(order: Order, method: str | None) -> None:
    if method and order.shuffle == "stream":
        raise ArgumentError(
            f'{method} needs random access, and shuffle="stream" reads in sequence. Create the '
            "dataset with shuffle=True. A boolean mask in select() works with either."
        )

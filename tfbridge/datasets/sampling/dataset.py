"""The methods that choose and shape a dataset's samples, each by giving a new dataset."""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

from tfbridge.datasets.base import PlannedDataset
from tfbridge.datasets.indexed import IndexedShards, by_number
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
        self._columns, self._plain_order = columns, pipeline.order
        self._sampling = Sampling(pipeline.order.size)

    def column(self, key: str, default: Any = None) -> Any:
        """Every sample's value of the stored feature `key`, in the dataset's unshuffled order.

        One value each gives a tensor of [samples] or a list of bytes, and as many numbers each a
        tensor of [samples, count]. Anything else gives a `Ragged`. The files are scanned once, and
        the result is kept beside their indexes.

        `default` stands in where a record has no values, or has empty bytes in place of numbers.
        """
        return self._columns.values(key, self._sampling, default)

    def lengths(self, key: str, *, in_bytes: bool = False) -> Any:
        """A tensor with every sample's number of values of the stored feature `key`.

        For a feature list, it is the number of steps. With `in_bytes`, it is the total size of a
        feature of bytes, such as a `RawArray`'s. It scans as `column` does, and keeps no values.
        """
        return self._columns.lengths(key, self._sampling, bool(in_bytes))

    def select(self: Self, samples: Any) -> Self:
        """A dataset of some of the `samples`: a boolean mask, or numbers in the order wanted.

        Each has the augmentation that it has here. The new dataset numbers them from 0.
        """
        return with_sampling(self, arguments.selected(self._sampling, samples))

    def weighted(self: Self, weights: Any, epoch_size: int | None = None) -> Self:
        """A shuffled dataset that draws each sample in proportion to its weight.

        Args:
            weights: a number for each sample. In every epoch, sample i comes within one of
                `epoch_size * weights[i] / sum(weights)` times, with new augmentations each time.
            epoch_size: draws in an epoch, over all ranks; by default the number of samples.
        """
        return with_sampling(self, arguments.weighted(self._sampling, weights, epoch_size))

    def bucketed(self: Self, lengths: Any) -> Self:
        """A dataset in which the samples of a step have like `lengths`, on all ranks.

        It takes a number for each sample, and needs `batch_size`, here or on its `Mix`.
        """
        return with_sampling(self, arguments.bucketed(self._sampling, lengths))

    def indexed(self) -> IndexedShards:
        """The samples as a map-style dataset, unbatched and unsharded, for use with a sampler.

        Augmentations draw from PyTorch's generator until `set_epoch` is called. From then on they
        are this dataset's for that epoch.
        """
        pipeline, view = self._pipeline, self._sampling
        _require_random_access(self._plain_order, "indexed()")
        parts = {
            "weighted": view.weights,
            "bucketed": view.lengths,
            "map_batches": pipeline.host_stages,
        }
        if left_out := [f"{name}()" for name, part in parts.items() if part]:
            raise ArgumentError(
                "indexed() leaves the order and the batches to a DataLoader, so it would drop "
                f"{' and '.join(left_out)}. Call it on the dataset from before that, and give the "
                "DataLoader a sampler or a collate_fn instead."
            )
        return by_number(pipeline, view, self._plain_order.settings()["seed"], self._state.now())


def sampling_of(dataset: SelectableDataset) -> Sampling:
    """What has been chosen of a dataset, for what builds on it."""
    return dataset._sampling


def with_sampling(dataset: Self, view: Sampling) -> Self:
    """A copy of the dataset that has this view in place of its own."""
    plain, contents = dataset._plain_order, dataset._pipeline.source.info
    _require_random_access(plain, view.needs_random_access)
    settings, size = plain.settings(), view.num_draws
    shuffle, window = bool(view.weights or plain.shuffle), settings.get("shuffle_window", 0)
    draws = single_order(
        size, settings["seed"], shuffle, window, view.draw_bounds(contents.shard_bounds)
    )
    if isinstance(plain, Recorded):
        draws = Recorded(draws, plain.facts)
    order = SampledOrder(draws, [view])
    if order.shuffle and not dataset._pipeline.order.shuffle:
        warn_of_slow_shuffle(contents)
    changed = dataset._with(dataclasses.replace(dataset._pipeline, order=order))
    changed._sampling = view
    return changed


def _require_random_access(order: Order, needing: str | None) -> None:
    if needing and order.shuffle == "stream":
        raise ArgumentError(
            f'{needing} needs random access, and shuffle="stream" reads in sequence. Create the '
            "dataset with shuffle=True. A boolean mask in select() works with either."
        )

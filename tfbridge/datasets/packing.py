"""`packed()`: the dataset whose samples are rows of tokens, made from one of records."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn, TypeVar

from tfbridge.datasets.base import pipeline_of
from tfbridge.datasets.construction import load_kernels
from tfbridge.datasets.options import OrderOptions
from tfbridge.datasets.sampling.dataset import SelectableDataset, sampling_of, with_new_source
from tfbridge.errors import ArgumentError
from tfbridge.plan.orders import Recorded, single_order
from tfbridge.plan.sampling import Sampling
from tfbridge.text.packing.parts import build_packed_parts

Dataset = TypeVar("Dataset", bound=SelectableDataset)


class _NoColumns:
    """The `Columns` of packed rows, which have no stored features."""

    def values(self, key: str, sampling: Sampling, default: Any) -> NoReturn:
        raise _no_column_error("column")

    def lengths(self, key: str, sampling: Sampling, in_bytes: bool) -> NoReturn:
        raise _no_column_error("lengths")


def _no_column_error(method: str) -> ArgumentError:
    return ArgumentError(
        f"{method}() has a value for each record, and a packed row holds several. Call it, and any "
        "select() that uses it, before packed()."
    )


def pack(dataset: Dataset, split: bool, ordering: OrderOptions) -> Dataset:
    """Return a copy of a dataset that has packed rows in place of its records."""
    if not isinstance(split, bool):
        raise ArgumentError(f"split must be True or False, not {split!r}")
    sampling = sampling_of(dataset)
    if sampling.weights:
        raise ArgumentError(
            "packed() plans its rows once, and weighted() draws anew in each epoch. Repeat records "
            "with select(), or pack each kind of record by itself and weight those in a Mix."
        )
    if sampling.lengths:
        raise ArgumentError("packed rows all have one length, so drop bucketed()")
    pipeline = pipeline_of(dataset)
    source, decoder, digest = build_packed_parts(pipeline, sampling, split)
    load_kernels(source, decoder)
    num_rows = source.plan.num_rows
    window = ordering.window_size(num_rows, source.info.num_bytes)
    order = single_order(
        num_rows, ordering.seed, ordering.shuffle, window, source.info.shard_bounds
    )
    pipeline = dataclasses.replace(
        pipeline, order=Recorded(order, {"packing": digest}), source=source, decoder=decoder
    )
    return with_new_source(dataset, pipeline, _NoColumns())

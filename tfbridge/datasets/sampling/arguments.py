"""From the arguments of `select`, `weighted` and `bucketed` to the `Sampling` that they ask for."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tfbridge.arrays import Array, Ints, chunks, digest_of
from tfbridge.errors import ArgumentError, require_int
from tfbridge.host.shared_array import hold
from tfbridge.plan.sampling import Lengths, Sampling
from tfbridge.plan.selection import Selection
from tfbridge.plan.weights import Weights


def selected(view: Sampling, samples: Any) -> Sampling:
    """The view of some of a view's samples, each with its weight and its length."""
    chosen = _sample_numbers(samples, view.num_samples)
    view = view._replace(selection=Selection(view.stored(chosen), view.num_stored, hold))
    if view.weights:
        if not (weights := view.weights.of(chosen)).any():
            raise ArgumentError(
                f"expected a selected sample with a weight above 0, found none among {len(chosen)}."
                " Select other samples, or call select() before weighted()."
            )
        view = view._replace(weights=Weights(weights, hold))
    if view.lengths:
        view = view._replace(lengths=_lengths(view.lengths.held.values[chosen]))
    return view


def weighted(view: Sampling, weights: Any, epoch_size: int | None) -> Sampling:
    """The view with these weights, in place of any that it has."""
    size = None if epoch_size is None else require_int("epoch_size", epoch_size, 1)
    if not (given := _one_each("weights", weights, view.num_samples)).any():
        raise ArgumentError(
            f"weights: expected one above 0, found that all {len(given)} are 0. Give the samples "
            "that are wanted a weight."
        )
    return view._replace(weights=Weights(given, hold), epoch_size=size)


def bucketed(view: Sampling, lengths: Any) -> Sampling:
    """The view with these lengths, in place of any that it has."""
    return view._replace(lengths=_lengths(_one_each("lengths", lengths, view.num_samples)))


def _lengths(lengths: Array) -> Lengths:
    narrow = lengths.astype(np.float32)
    digest = digest_of(chunks(narrow.view(np.int32)))
    return Lengths(hold(f"lengths {digest}", len(narrow), chunks(narrow)), digest)


def _sample_numbers(samples: Any, total: int) -> Ints:
    expected = f"a boolean mask of {total} values, or a list of sample numbers"
    given = _numbers("select", samples, expected)
    if given.dtype == bool:
        _require_count("mask", given, total)
        given = np.flatnonzero(given)
    if not len(given):
        raise ArgumentError(
            f"select: expected at least one of the {total} samples, found an empty selection. "
            "Check the condition that it comes from."
        )
    if given.dtype.kind not in "iu":
        raise ArgumentError(
            f"select: expected {expected}, found {given.dtype} values. Compare them, as in "
            "values > 0, or give them to weighted()."
        )
    if given.min() < 0 or given.max() >= total:
        at = int(((given < 0) | (given >= total)).argmax())
        raise ArgumentError(
            f"select: expected sample numbers from 0 to {total - 1}, found {given[at]} at place "
            f"{at}. A selection numbers its own samples from 0."
        )
    if len(given) == total > 2 and given.max() <= 1 and given.min() < given.max():
        raise ArgumentError(
            f"select: expected {expected}, found {total} integers that are all 0 or 1, which would "
            "repeat the first two samples. For a mask, write values == 1."
        )
    return given.astype(np.int64, copy=False)


def _one_each(name: str, values: Any, total: int) -> Array:
    given = _numbers(name, values, f"{total} numbers, one for each sample")
    _require_count(name, given, total)
    if len(given) and not (given.min() >= 0 and given.max() < np.inf):
        at = int((np.isfinite(given) & (given >= 0)).argmin())
        raise ArgumentError(
            f"{name}: expected finite numbers that are not negative, found {given[at]} for sample "
            f"{at}. Correct it, or leave the sample out with select()."
        )
    return given


def _require_count(name: str, given: Array, total: int) -> None:
    if len(given) != total:
        raise ArgumentError(
            f"{name}: expected {total} values, one for each sample, found {len(given)}. Make them "
            "from this dataset's own column() or lengths(): a selection has fewer than the whole."
        )


def _numbers(name: str, values: Any, expected: str) -> Array:
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    elif isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    try:
        given = np.asarray(values)
    except (TypeError, ValueError):
        given = np.array(None)
    if given.ndim != 1 or given.dtype.kind not in "biuf":
        shape = f" of {given.dtype}, with the shape {given.shape}" if given.ndim else ""
        raise ArgumentError(f"{name}: expected {expected}, found {type(values).__name__}{shape}")
    return given

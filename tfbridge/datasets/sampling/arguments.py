"""Checking the arguments of `select`, `weighted` and `bucketed`, and applying them."""

from __future__ import annotations

import numpy as np
import torch

from tfbridge.arrays import Array, Ints, chunks, digest_of
from tfbridge.errors import ArgumentError, require_int
from tfbridge.host.shared_array import make_shared_array
from tfbridge.plan.sampling import Lengths, Sampling
from tfbridge.plan.selection import Selection
from tfbridge.plan.weights import Weights


def with_selection(sampling: Sampling, samples: object) -> Sampling:
    """Return a sampling of some of these samples. Each keeps its weight and its length."""
    chosen = _sample_numbers(samples, sampling.num_samples)
    selection = Selection(sampling.stored(chosen), sampling.num_stored, make_shared_array)
    sampling = sampling._replace(selection=selection)
    if sampling.weights:
        weights = sampling.weights.of(chosen)
        if not weights.any():
            raise ArgumentError(
                f"expected a selected sample with a weight above 0, found none among {len(chosen)}."
                " Select other samples, or call select() before weighted()."
            )
        sampling = sampling._replace(weights=Weights(weights, make_shared_array))
    if sampling.lengths:
        sampling = sampling._replace(lengths=_share_lengths(sampling.lengths.held.values[chosen]))
    return sampling


def with_weights(sampling: Sampling, weights: object, epoch_size: int | None) -> Sampling:
    """Return the sampling with these weights, in place of any that it has."""
    if epoch_size is not None:
        epoch_size = require_int("epoch_size", epoch_size, 1)
    checked = _number_per_sample("weights", weights, sampling.num_samples)
    if not checked.any():
        raise ArgumentError(
            f"weights: expected one above 0, found that all {len(checked)} are 0. Give the samples "
            "that are wanted a weight."
        )
    return sampling._replace(weights=Weights(checked, make_shared_array), epoch_size=epoch_size)


def with_lengths(sampling: Sampling, lengths: object) -> Sampling:
    """Return the sampling with these lengths, in place of any that it has."""
    checked = _number_per_sample("lengths", lengths, sampling.num_samples)
    return sampling._replace(lengths=_share_lengths(checked))


def _share_lengths(lengths: Array) -> Lengths:
    """Put the lengths where all processes of the host find them."""
    floats = lengths.astype(np.float32)
    digest = digest_of(chunks(floats.view(np.int32)))
    return Lengths(make_shared_array(f"lengths {digest}", len(floats), chunks(floats)), digest)


def _sample_numbers(samples: object, total: int) -> Ints:
    """Return the argument of `select`, which is a mask or sample numbers, as sample numbers."""
    expected = f"a boolean mask of {total} values, or a list of sample numbers"
    numbers = _as_flat_array("select", samples, expected)
    if numbers.dtype == bool:
        _require_count("mask", numbers, total)
        numbers = np.flatnonzero(numbers)
    if not len(numbers):
        raise ArgumentError(
            f"select: expected at least one of the {total} samples, found an empty selection. "
            "Check the condition that it comes from."
        )
    if numbers.dtype.kind not in "iu":
        raise ArgumentError(
            f"select: expected {expected}, found {numbers.dtype} values. Compare them, as in "
            "values > 0, or give them to weighted()."
        )
    lowest = numbers.min()
    highest = numbers.max()
    if lowest < 0 or highest >= total:
        position = int(((numbers < 0) | (numbers >= total)).argmax())
        raise ArgumentError(
            f"select: expected sample numbers from 0 to {total - 1}, found {numbers[position]} at "
            f"place {position}. A selection numbers its own samples from 0."
        )
    looks_like_mask = len(numbers) == total > 2 and lowest == 0 and highest == 1
    if looks_like_mask:
        raise ArgumentError(
            f"select: expected {expected}, found {total} integers that are all 0 or 1, which would "
            "repeat the first two samples. For a mask, write values == 1."
        )
    return numbers.astype(np.int64, copy=False)


def _number_per_sample(name: str, values: object, total: int) -> Array:
    """Return an argument that has a finite number, not below 0, for each sample."""
    numbers = _as_flat_array(name, values, f"{total} numbers, one for each sample")
    _require_count(name, numbers, total)
    if len(numbers) and not (numbers.min() >= 0 and numbers.max() < np.inf):
        sample = int((np.isfinite(numbers) & (numbers >= 0)).argmin())
        raise ArgumentError(
            f"{name}: expected finite numbers that are not negative, found {numbers[sample]} for "
            f"sample {sample}. Correct it, or leave the sample out with select()."
        )
    return numbers


def _require_count(name: str, values: Array, total: int) -> None:
    if len(values) != total:
        raise ArgumentError(
            f"{name}: expected {total} values, one for each sample, found {len(values)}. Make them "
            "from this dataset's own column() or lengths(): a selection has fewer than the whole."
        )


def _as_flat_array(name: str, values: object, expected: str) -> Array:
    if isinstance(values, torch.Tensor):
        if values.dtype == torch.bfloat16:
            values = values.float()
        values = values.numpy(force=True)
    elif isinstance(values, range):
        values = np.arange(values.start, values.stop, values.step)
    problem = f"{name}: expected {expected}, found {type(values).__name__}"
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        raise ArgumentError(problem) from None
    if array.ndim == 0:
        raise ArgumentError(problem)
    if array.ndim > 1 or array.dtype.kind not in "biuf":
        raise ArgumentError(f"{problem} of {array.dtype}, with the shape {array.shape}")
    return array

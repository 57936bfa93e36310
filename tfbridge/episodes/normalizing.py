"""`Normalizer`: scaling numbers by their statistics, and back."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from tfbridge import moved
from tfbridge.arrays import Array
from tfbridge.errors import ArgumentError, require_choice
from tfbridge.fixed_arguments import FixedArguments
from tfbridge.pickling import pickled_publicly, require_known_version

# The statistics that each method needs.
_NEEDED = {"normal": ("mean", "std"), "bounds": ("min", "max"), "quantiles": ("q01", "q99")}
_STATE_VERSION = 1


class _Scaling(NamedTuple):
    """What is done to each dimension. The origin is taken to 0, and the width to 1."""

    origin: Array | torch.Tensor
    width: Array | torch.Tensor
    mask: Array | torch.Tensor  # Whether it is scaled at all.
    is_constant: Array | torch.Tensor  # Whether it becomes 0.


@pickled_publicly
class Normalizer(FixedArguments):
    """A scaling of each dimension by its statistics, for `Frames(normalize=...)` and for inference.

        normalizer = Normalizer("quantiles", read_statistics("dataset_statistics.json")["action"])
        action = normalizer.inverse(policy(observation))

    It takes arrays or tensors, on any device, whose last axes are the dimensions.

    Args:
        method: "normal" subtracts the mean and divides by the deviation. "bounds" takes the
            minimum and the maximum to -1 and 1, and "quantiles" does so for q01 and q99.
        statistics: as from `Frames.statistics`. With None, `Frames` uses its own.
        mask: a bool for each dimension; those that are False pass unchanged. By default the
            "mask" in the statistics, or all.
        clip: clip to -1 and 1, except under "normal".
        epsilon: is added to the divisor.
        zero_constant: give 0 in a dimension whose minimum is its maximum, whatever the mask.
    """

    def __init__(
        self,
        method: str = "normal",
        statistics: Mapping[str, Any] | None = None,
        *,
        mask: Any = None,
        clip: bool = True,
        epsilon: float = 1e-8,
        zero_constant: bool = False,
    ) -> None:
        require_choice("method", method, _NEEDED)
        if not (isinstance(epsilon, numbers.Real) and 0 < epsilon < np.inf):
            raise ArgumentError(f"epsilon must be a positive number, not {epsilon!r}")
        self._method: str = method
        self._mask: Array | None = None if mask is None else _checked_mask(mask)
        self._clip: bool = bool(clip)
        self._epsilon: float = float(epsilon)
        self._zeroes: bool = bool(zero_constant)
        self._figures: dict[str, Array] = {}  # The statistics, and the mask in use.
        if statistics is not None:
            self._set_statistics(statistics)

    @property
    def statistics(self) -> dict[str, Array] | None:
        """A copy of the statistics that it uses, with its "mask"; or None if it has none yet."""
        if not self._figures:
            return None
        return {name: array.copy() for name, array in self._figures.items()}

    def __call__(self, values: Any) -> Any:
        """Normalise `values`. The result is float64 if they are, and otherwise float32."""
        values, scaling, library = self._prepare(values)
        scaled = (values - scaling.origin) / scaling.width
        if self._method != "normal":
            scaled = 2 * scaled - 1
            if self._clip:
                scaled = scaled.clip(-1, 1)
        scaled = library.where(scaling.mask, scaled, values)
        return library.where(scaling.is_constant, library.zeros_like(scaled), scaled)

    def inverse(self, values: Any) -> Any:
        """Return normalised `values` in their own units. What was clipped stays at its bound."""
        values, scaling, library = self._prepare(values)
        scaled = values
        if self._method != "normal":
            scaled = (values + 1) / 2
        restored = library.where(scaling.mask, scaled * scaling.width + scaling.origin, values)
        return library.where(scaling.is_constant, scaling.origin, restored)

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self._options().items() if name != "mask")
        return f"Normalizer({self._method!r}, {', '.join(options)})"

    def __getstate__(self) -> dict[str, Any]:
        """Store the arguments as plain lists, so that a later release can take them as it likes."""
        statistics = None
        if self._figures:
            statistics = {name: array.tolist() for name, array in self._figures.items()}
        arguments = {"method": self._method, "statistics": statistics, **self._options()}
        return {"version": _STATE_VERSION, "arguments": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_version("Normalizer", state["version"], _STATE_VERSION)
        Normalizer.__init__(self, **state["arguments"])

    def _options(self) -> dict[str, Any]:
        """Return the keyword-only arguments that it was made with."""
        mask = None if self._mask is None else self._mask.tolist()
        return {
            "mask": mask,
            "clip": self._clip,
            "epsilon": self._epsilon,
            "zero_constant": self._zeroes,
        }

    def _set_statistics(self, statistics: Mapping[str, Any]) -> None:
        needed = list(_NEEDED[self._method])
        if self._zeroes:
            needed += _NEEDED["bounds"]
        is_mapping = isinstance(statistics, Mapping)
        if not (is_mapping and statistics.keys() >= set(needed)):
            found = list(statistics) if is_mapping else statistics
            raise ArgumentError(
                f"{self!r} needs statistics that have {', '.join(dict.fromkeys(needed))}, found "
                f"{found!r}. Pass those of one key, such as read_statistics(path)['action']."
            )
        arrays = {
            name: _checked_statistic(name, statistics[name])
            for name in itertools.chain.from_iterable(_NEEDED.values())
            if name in statistics
        }
        shape = arrays[needed[0]].shape
        mask = self._mask
        if mask is None:
            mask = statistics.get("mask", np.ones(shape, bool))
        arrays["mask"] = _checked_mask(mask)
        for name, array in arrays.items():
            if array.shape != shape:
                raise ArgumentError(
                    f"expected {name} in the shape {shape}, as {needed[0]} is, found {array.shape}"
                )
        self._figures = arrays

    def _prepare(self, values: Any) -> tuple[Any, _Scaling, ModuleType]:
        """Return the values as floats, a scaling of their type and device, and NumPy or torch."""
        if not self._figures:
            raise ArgumentError(
                "this Normalizer has no statistics. Give it some, or take frames.normalizer(key)."
            )
        is_tensor = isinstance(values, torch.Tensor)
        if not is_tensor:
            values = np.asarray(values)
        shape = self._figures["mask"].shape
        if tuple(values.shape)[values.ndim - len(shape) :] != shape:
            raise ArgumentError(
                f"expected values whose shape ends in {shape}, as the statistics' is, found "
                f"{tuple(values.shape)}"
            )
        dtype = "float64" if str(values.dtype).endswith("float64") else "float32"
        scaling = self._scaling(dtype)
        if not is_tensor:
            return values.astype(dtype, copy=False), scaling, np
        on_device = _Scaling._make(torch.from_numpy(array).to(values.device) for array in scaling)
        return values.to(getattr(torch, dtype)), on_device, torch

    def _scaling(self, dtype: str) -> _Scaling:
        statistics = self._figures
        if self._method == "normal":
            origin = statistics["mean"]
            width = statistics["std"]
        else:
            low, high = _NEEDED[self._method]
            origin = statistics[low]
            width = statistics[high] - origin
        mask = statistics["mask"]
        if self._zeroes:
            is_constant = np.asarray(statistics["min"] == statistics["max"])
        else:
            is_constant = np.zeros_like(mask)
        return _Scaling(
            np.asarray(origin, dtype), np.asarray(width + self._epsilon, dtype), mask, is_constant
        )


def with_statistics(normalizer: Normalizer, statistics: Mapping[str, Any]) -> Normalizer:
    """Return a normalizer with the options of this one, and these statistics."""
    return Normalizer(normalizer._method, statistics, **normalizer._options())


def _as_lists(value: object) -> object:
    """Convert an array, or a tensor on any device, to lists. Return anything else as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value


def _checked_statistic(name: str, given: object) -> Array:
    try:
        array = np.array(_as_lists(given), np.float64)
    except (TypeError, ValueError, OverflowError):
        array = None
    if array is None or not np.isfinite(array).all():
        raise ArgumentError(f"expected finite numbers for the statistic {name!r}, found {given!r}")
    return array


def _checked_mask(mask: object) -> Array:
    flags = np.array(_as_lists(mask), object)
    if not all(isinstance(flag, (int, np.bool_)) and flag in (0, 1) for flag in flags.flat):
        raise ArgumentError(f"mask must have True or False for each dimension, not {mask!r}")
    return flags.astype(bool)


if torch.__version__ >= "2.6":  # So that a checkpoint which holds one opens by default.
    torch.serialization.add_safe_globals(moved.with_old_names(Normalizer))

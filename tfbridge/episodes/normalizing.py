"""`Normalizer`: scaling numbers by their statistics, and back."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tfbridge import moved
from tfbridge.arrays import Array
from tfbridge.errors import ArgumentError, require_choice
from tfbridge.fixed_arguments import FixedArguments
from tfbridge.pickling import pickled_publicly, require_known_version

_NEEDED = {"normal": ("mean", "std"), "bounds": ("min", "max"), "quantiles": ("q01", "q99")}
_STATE_VERSION = 1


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
        self._mask: Array | None = None if mask is None else _flags(mask)
        self._clip: bool = bool(clip)
        self._epsilon: float = float(epsilon)
        self._zeroes: bool = bool(zero_constant)
        self._figures: dict[str, Array] = {}
        if statistics is not None:
            self._take(statistics)

    @property
    def statistics(self) -> dict[str, Array] | None:
        """The figures that it uses, with its "mask"; or None if it has none yet."""
        return {name: own.copy() for name, own in self._figures.items()} or None

    def __call__(self, values: Any) -> Any:
        """The `values` normalised: float64 if they were, and otherwise float32."""
        values, (origin, width, mask, is_constant), library = self._beside(values)
        scaled = (values - origin) / width
        if self._method != "normal":
            scaled = (2 * scaled - 1).clip(-1, 1) if self._clip else 2 * scaled - 1
        scaled = library.where(mask, scaled, values)
        return library.where(is_constant, library.zeros_like(scaled), scaled)

    def inverse(self, values: Any) -> Any:
        """Normalised `values` in their own units again. What was clipped stays at its bound."""
        values, (origin, width, mask, is_constant), library = self._beside(values)
        scaled = values if self._method == "normal" else (values + 1) / 2
        return library.where(
            is_constant, origin, library.where(mask, scaled * width + origin, values)
        )

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self._options().items() if name != "mask")
        return f"Normalizer({self._method!r}, {', '.join(options)})"

    def __getstate__(self) -> dict[str, Any]:
        """The arguments as plain lists, so that a later release can take them as it likes."""
        figures = {name: own.tolist() for name, own in self._figures.items()} or None
        arguments = {"method": self._method, "statistics": figures, **self._options()}
        return {"version": _STATE_VERSION, "arguments": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_version("Normalizer", state["version"], _STATE_VERSION)
        Normalizer.__init__(self, **state["arguments"])

    def _options(self) -> dict[str, Any]:
        mask = None if self._mask is None else self._mask.tolist()
        return {
            "mask": mask,
            "clip": self._clip,
            "epsilon": self._epsilon,
            "zero_constant": self._zeroes,
        }

    def _take(self, statistics: Mapping[str, Any]) -> None:
        needed = _NEEDED[self._method] + _NEEDED["bounds"] * self._zeroes
        if not (isinstance(statistics, Mapping) and statistics.keys() >= set(needed)):
            found = list(statistics) if isinstance(statistics, Mapping) else statistics
            raise ArgumentError(
                f"{self!r} needs statistics that have {', '.join(dict.fromkeys(needed))}, found "
                f"{found!r}. Pass those of one key, such as read_statistics(path)['action']."
            )
        names = (name for pair in _NEEDED.values() for name in pair if name in statistics)
        figures = {name: _figure(name, statistics[name]) for name in names}
        shape = figures[needed[0]].shape
        mask = statistics.get("mask", np.ones(shape, bool)) if self._mask is None else self._mask
        figures["mask"] = _flags(mask)
        for name, own in figures.items():
            if own.shape != shape:
                raise ArgumentError(
                    f"expected {name} in the shape {shape}, as {needed[0]} is, found {own.shape}"
                )
        self._figures = figures

    def _beside(self, values: Any) -> tuple[Any, list[Any], Any]:
        """The values as floats, the figures in their type and place, and their library."""
        if not (figures := self._figures):
            raise ArgumentError(
                "this Normalizer has no statistics. Give it some, or take frames.normalizer(key)."
            )
        origin, second = (figures[name] for name in _NEEDED[self._method])
        width = (second if self._method == "normal" else second - origin) + self._epsilon
        mask = figures["mask"]
        is_constant = figures["min"] == figures["max"] if self._zeroes else np.zeros_like(mask)
        is_tensor = isinstance(values, torch.Tensor)
        values = values if is_tensor else np.asarray(values)
        if tuple(values.shape)[values.ndim - mask.ndim :] != mask.shape:
            raise ArgumentError(
                f"expected values whose shape ends in {mask.shape}, as the statistics' is, found "
                f"{tuple(values.shape)}"
            )
        dtype = "float64" if str(values.dtype).endswith("float64") else "float32"
        parts = [np.asarray(origin, dtype), np.asarray(width, dtype), mask, np.asarray(is_constant)]
        if not is_tensor:
            return values.astype(dtype, copy=False), parts, np
        moved = [torch.from_numpy(own).to(values.device) for own in parts]
        return values.to(getattr(torch, dtype)), moved, torch


def with_statistics(normalizer: Normalizer, statistics: Mapping[str, Any]) -> Normalizer:
    """A normalizer like this one, with these figures."""
    return Normalizer(normalizer._method, statistics, **normalizer._options())


def _figure(name: str, given: Any) -> Array:
    try:
        figure = np.array(given.tolist() if hasattr(given, "tolist") else given, np.float64)
    except (TypeError, ValueError, OverflowError):
        figure = np.array(np.nan)
    if not np.isfinite(figure).all():
        raise ArgumentError(f"expected finite numbers for the statistic {name!r}, found {given!r}")
    return figure


def _flags(mask: Any) -> Array:
    flags = np.array(mask.tolist() if hasattr(mask, "tolist") else mask, object)
    if not all(isinstance(own, (int, np.bool_)) and own in (0, 1) for own in flags.flat):
        raise ArgumentError(f"mask must have True or False for each dimension, not {mask!r}")
    return flags.astype(bool)


if torch.__version__ >= "2.6":  # So that a checkpoint which holds one opens by default.
    torch.serialization.add_safe_globals(moved.with_old_names(Normalizer))

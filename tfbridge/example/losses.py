"""What is lost when values become features, and the warnings that say so."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Floats

_NEGLIGIBLE = 1e-6
_FEW = 8
_MAX_KEYS = 1 << 16  # Records may each bring keys of their own.
_KEEP_FLOAT64 = (
    'To keep them, write array.tobytes() and read it with RawArray(shape, "float64"). If the '
    "rounding is meant, cast to float32 first."
)


def spoiling(wide: Array, narrow: Floats) -> str | None:
    """Say what became of the first float64 that does not survive as its float32, if there is one.

    One survives if it moves by a millionth at most and does not become 0, or if it moves by less
    than a half and still prints the same, as a price does.
    """
    with np.errstate(all="ignore"):
        errors = np.abs(narrow - wide)
        places = np.flatnonzero((errors > _NEGLIGIBLE) | ((narrow == 0) & (errors > 0)))
        if len(places) > _FEW:  # Printing is slow, so clear those of up to 7 digits by arithmetic.
            values = wide[places]
            scale = 10.0 ** (6 - np.floor(np.log10(np.abs(values))))
            is_short = np.rint(narrow[places] * scale) / scale == values
            places = places[~is_short | (errors[places] >= 0.5)]
    for place in places:
        stored = float(narrow[place] if errors[place] >= 0.5 else str(narrow[place]))
        if stored != wide[place]:
            return f"{float(wide[place])!r} became {stored!r}"
    return None


def warn_of_rounding(key: str, dtype: str | None, values: Any, wide: Array | None) -> None:
    """Warn if a feature's floats do not survive.

    The text is the same for every record, so that Python shows it once for a key.
    """
    if wide is not None and spoiling(wide, values):
        problem = "has float64 values that do not survive as float32"
        warnings.warn(f"feature {key!r} {problem}. {_KEEP_FLOAT64}", stacklevel=1)


class LossWatch:
    """A writer's memory of its keys, by which it warns of each loss once for a key."""

    def __init__(self, name: str) -> None:
        self.record = 0  # The number of the one being written.
        self._name = name
        self._first_types: dict[str, str] = {}
        self._rounded: set[str] = set()
        self._changed: set[str] = set()

    def see(self, key: str, dtype: str | None, values: Any, wide: Array | None) -> None:
        """Look at a feature's stored `values`, which were `wide` if they were float64."""
        first = self._first_types.get(key)
        if dtype is None or (first is None and len(self._first_types) >= _MAX_KEYS):
            return
        if first is None:
            self._first_types[key] = dtype
        elif first != dtype and key not in self._changed:
            self._changed.add(key)
            self._warn(
                key,
                f"is {dtype}, and was {first} before, so no one spec can read it. Give a key one "
                "type, and None for a missing value, where pandas gives the float NaN.",
            )
        if wide is not None and key not in self._rounded and (change := spoiling(wide, values)):
            self._rounded.add(key)
            self._warn(key, f"is stored as float32, so {change}. {_KEEP_FLOAT64}")

    def _warn(self, key: str, problem: str) -> None:
        warnings.warn(
            f"{self._name}: record {self.record}: feature {key!r} {problem}", stacklevel=1
        )

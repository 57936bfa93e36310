"""Refusing values that features cannot hold, and records that no one spec could read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Floats
from tfbridge.errors import ArgumentError

# Between these, a float32 is never 0, and is within a quarter of a unit.
_SMALLEST, _LARGEST = 1e-44, 2.0**23
_FEW = 32  # So few values are quicker in Python than in NumPy.
_MAX_KEYS = 1 << 16  # Records may each bring keys of their own.


def first_spoiled(wide: Array, narrow: Floats) -> int | None:
    """Return the index of the first float that its float32 spoils, if there is one.

    That is one which moves by half a unit or more, as timestamps and ids do, or which becomes 0.
    Any smaller change is the ordinary rounding of a measurement.
    """
    if _are_ordinary(wide, narrow):
        return None
    with np.errstate(invalid="ignore"):
        errors = np.abs(narrow - wide)
    is_spoiled = (errors >= 0.5) | ((narrow == 0) & (errors > 0))
    return int(is_spoiled.argmax()) if is_spoiled.any() else None


def _are_ordinary(wide: Array, narrow: Floats) -> bool:
    """Return whether the floats' sizes alone show that none is spoiled, which is quick to see."""
    if len(wide) <= _FEW:
        return all(not value or _SMALLEST < abs(value) < _LARGEST for value in wide.tolist())
    is_small = narrow.min() > -_LARGEST and narrow.max() < _LARGEST
    return bool(is_small) and np.array_equal(narrow == 0, wide == 0)


def first_rounded_integer(values: Sequence[Any], floats: Array) -> int | None:
    """Return the index of the first int among `values` that even its float64 does not equal."""
    if int not in map(type, values):
        return None
    large = np.flatnonzero(np.abs(floats) >= 2**53).tolist()
    return next(
        (n for n in large if isinstance(values[n], int) and values[n] != float(floats[n])), None
    )


def require_unspoiled(wide: Array, narrow: Floats) -> None:
    """Raise `ArgumentError` if storing these floats as their float32 would spoil one."""
    if (index := first_spoiled(wide, narrow)) is not None:
        raise ArgumentError(
            f"float32 would turn {float(wide[index])!r} into {float(narrow[index])!r}. To keep it, "
            'write numpy.float64(value).tobytes() and read that with RawArray(shape, "float64"), '
            "or write an int. To accept the change, write numpy.float32(value)."
        )


class KeyTypes:
    """The dtype that each key has had in a writer's records."""

    def __init__(self) -> None:
        self._dtypes: dict[str, str] = {}

    def add(self, dtypes: Mapping[str, str]) -> None:
        """Note the dtypes of a record's keys, or raise `ArgumentError` if one has changed."""
        if dtypes.items() <= self._dtypes.items():
            return
        for key, dtype in dtypes.items():
            if (before := self._dtypes.get(key, dtype)) != dtype:
                raise ArgumentError(
                    f"feature {key!r} is {dtype}, and was {before} before, so no one spec could "
                    "read it. Give a key one type, and None for a missing value, where pandas "
                    "gives the float NaN. If it is meant, write encode_example(record)."
                )
        if len(self._dtypes) < _MAX_KEYS:
            self._dtypes.update(dtypes)

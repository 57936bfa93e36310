"""Checks that writing loses nothing: that values survive float32, and that keys keep their dtype.

float32 *spoils* a value if it moves it by half a unit or more, as it does timestamps and ids, or
turns it into 0. Any smaller change is the ordinary rounding of a measurement.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tfbridge.arrays import Array, Floats
from tfbridge.errors import ArgumentError

# Between these, a float32 is never 0, and is within a quarter of a unit.
_SMALLEST_SAFE = 1e-44
_LARGEST_SAFE = 2.0**23
_FLOAT64_EXACT_INTEGERS = 2**53
_FEW_VALUES = 32  # So few are quicker in Python than in NumPy.
_MAX_KEYS = 1 << 16  # Records may each bring keys of their own.


def first_spoiled(wide: Array, narrow: Floats) -> int | None:
    """Return the index of the first `wide` float that its float32, in `narrow`, spoils, or None."""
    if _are_in_safe_range(wide, narrow):
        return None
    with np.errstate(invalid="ignore"):
        errors = np.abs(narrow - wide)
    is_spoiled = (errors >= 0.5) | ((narrow == 0) & (errors > 0))
    if not is_spoiled.any():
        return None
    return int(is_spoiled.argmax())


def _are_in_safe_range(wide: Array, narrow: Floats) -> bool:
    """Return whether the magnitudes alone show that nothing is spoiled, which is quick to see."""
    if len(wide) <= _FEW_VALUES:
        values = wide.tolist()
        return all(not value or _SMALLEST_SAFE < abs(value) < _LARGEST_SAFE for value in values)
    are_small = narrow.min() > -_LARGEST_SAFE and narrow.max() < _LARGEST_SAFE
    return bool(are_small) and np.array_equal(narrow == 0, wide == 0)


def first_rounded_integer(values: Sequence[object], floats: Array) -> int | None:
    """Return the index of the first int among `values` that even its float64 does not equal."""
    if int not in map(type, values):
        return None
    large_indices: list[int] = np.flatnonzero(np.abs(floats) >= _FLOAT64_EXACT_INTEGERS).tolist()
    for index in large_indices:
        if isinstance(values[index], int) and values[index] != float(floats[index]):
            return index
    return None


def require_unspoiled(wide: Array, narrow: Floats) -> None:
    """Raise `ArgumentError` if storing these floats as their float32 would spoil one."""
    index = first_spoiled(wide, narrow)
    if index is not None:
        raise ArgumentError(
            f"float32 would turn {float(wide[index])!r} into {float(narrow[index])!r}. To keep it, "
            'write numpy.float64(value).tobytes() and read that with RawArray(shape, "float64"), '
            "or write an int. To accept the change, write numpy.float32(value)."
        )


class KeyTypes:
    """The dtype that each key has had in a writer's records."""

    def __init__(self) -> None:
        self.dtypes: dict[str, str] = {}

    def add(self, dtypes: Mapping[str, str]) -> None:
        """Note the dtypes of a record's keys, or raise `ArgumentError` if one has changed."""
        if dtypes.items() <= self.dtypes.items():
            return
        for key, dtype in dtypes.items():
            before = self.dtypes.get(key, dtype)
            if before != dtype:
                raise ArgumentError(
                    f"feature {key!r} is {dtype}, and was {before} before, so no one spec could "
                    "read it. Give a key one type, and None for a missing value, where pandas "
                    "gives the float NaN. If it is meant, write encode_example(record)."
                )
        if len(self.dtypes) < _MAX_KEYS:
            self.dtypes.update(dtypes)

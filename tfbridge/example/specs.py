"""Feature specs: the dtype and shape that a caller asks of each feature."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Union

import numpy as np

from tfbridge.errors import ArgumentError, require_choice, require_int
from tfbridge.example.encode import flat_values
from tfbridge.example.encoded import ENCODED_SPECS, Encoded, shape_sizes
from tfbridge.pickling import pickled_publicly

DTYPES = ("int64", "float32", "bytes")


@pickled_publicly
@dataclass(frozen=True, init=False)
class FixedLen:
    """The spec of a feature with the same shape in every record.

    Args:
        shape: the size of each dimension, or one size; `()` is a scalar.
        dtype: "int64", "float32" or "bytes".
        default: the value where the key is absent or has no kind set. As in TensorFlow, it needs
            exactly as many values as the shape holds, and does not replace an empty list. For
            numbers, it also replaces one empty bytes value, which is img2dataset's null.
    """

    shape: tuple[int, ...]
    dtype: str
    default: tuple[int | float | bytes, ...] | None

    def __init__(self, shape: Iterable[int] | int, dtype: str, default: Any = None) -> None:
        require_choice("dtype", dtype, DTYPES)
        name = f"each dimension of shape {shape!r} (use VarLen for an unknown length)"
        sizes = tuple(require_int(name, size, 1) for size in shape_sizes(shape))
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", dtype)
        if default is not None:
            default = self._flatten_default(default)
        object.__setattr__(self, "default", default)

    @property
    def size(self) -> int:
        """The number of values that the shape holds."""
        return math.prod(self.shape)

    def _flatten_default(self, default: object) -> tuple[int | float | bytes, ...]:
        dtype, values = flat_values(default)
        if len(values) != self.size:
            raise ArgumentError(
                f"shape {self.shape} needs a default of {self.size} value(s), not {len(values)}"
            )
        is_int_for_float = dtype == "int64" and self.dtype == "float32"
        if dtype != self.dtype and not is_int_for_float:
            raise ArgumentError(f"default={default!r} is not of dtype {self.dtype!r}")
        if isinstance(values, np.ndarray):
            return tuple(values.tolist())
        return tuple(values)


@pickled_publicly
@dataclass(frozen=True)
class VarLen:
    """The spec of a feature of any length. A batch of it is a `Ragged`.

    `dtype` is "int64", "float32" or "bytes". A key that is absent or has no kind set is empty.
    """

    dtype: str

    def __post_init__(self) -> None:
        require_choice("dtype", self.dtype, DTYPES)


@pickled_publicly
@dataclass(frozen=True, init=False)
class FeatureList:
    """The spec of a feature list of a SequenceExample.

    A batch of it is a `Ragged`, with a row of steps for each record.

    Args:
        dtype: "int64", "float32" or "bytes"; or the `RawArray`, `SerializedTensor` or
            `EncodedImage` that each step holds, which has its own shape.
        shape: the shape of every step. With None, steps have any length, and an absent list is
            empty.
        allow_missing: with a shape, read an absent list as empty. Otherwise it is an error.
    """

    dtype: str | Encoded
    shape: tuple[int, ...] | None
    allow_missing: bool

    def __init__(
        self,
        dtype: str | Encoded,
        shape: Iterable[int] | int | None = None,
        *,
        allow_missing: bool = False,
    ) -> None:
        if not isinstance(dtype, ENCODED_SPECS):
            require_choice("dtype", dtype, DTYPES)
            if shape is not None:
                shape = FixedLen(shape, dtype).shape
        elif shape is not None:
            raise ArgumentError(f"the steps have the shape of {dtype}: leave shape={shape!r} out")
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "allow_missing", bool(allow_missing))


Spec = Union[FixedLen, VarLen]
AnySpec = Union[Spec, Encoded, FeatureList]

# The serialized Feature of one empty bytes value.
EMPTY_BYTES = b"\x0a\x02\x0a\x00"


def takes_empty_bytes(spec: Spec) -> bool:
    """Return whether a spec reads `EMPTY_BYTES` as an absent feature."""
    return isinstance(spec, FixedLen) and spec.default is not None and spec.dtype != "bytes"

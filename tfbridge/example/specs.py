"""Feature specs: the dtype and shape that a caller asks of each feature."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Union

import numpy as np

from tfbridge.errors import ArgumentError, require_choice, require_int
from tfbridge.example.encode import flat_values
from tfbridge.example.encoded import ENCODED, Encoded
from tfbridge.pickling import pickled_publicly

DTYPES = ("int64", "float32", "bytes")


@pickled_publicly
@dataclass(frozen=True, init=False)
class FixedLen:
    """The spec of a feature with the same shape in every record.

    Args:
        shape: the size of each dimension, or one size; `()` is a scalar.
        dtype: "int64", "float32" or "bytes".
        default: stands in where the key is absent or has no kind set. As in TensorFlow, it needs
            exactly as many values as the shape holds, and does not stand in for an empty list.
            For numbers, it also stands in for one empty bytes value, which is img2dataset's null.
    """

    shape: tuple[int, ...]
    dtype: str
    default: tuple[Any, ...] | None

    def __init__(self, shape: Iterable[int] | int, dtype: str, default: Any = None) -> None:
        require_choice("dtype", dtype, DTYPES)
        sizes = shape if isinstance(shape, Iterable) else (shape,)
        name = f"each dimension of shape {shape!r} (use VarLen for an unknown length)"
        object.__setattr__(self, "shape", tuple(require_int(name, size, 1) for size in sizes))
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "default", None if default is None else self._flatten(default))

    @property
    def size(self) -> int:
        """The number of values that the shape holds."""
        return math.prod(self.shape)

    def _flatten(self, default: Any) -> tuple[Any, ...]:
        dtype, values = flat_values(default)
        if len(values) != self.size:
            raise ArgumentError(
                f"shape {self.shape} needs a default of {self.size} value(s), not {len(values)}"
            )
        if dtype != self.dtype and (dtype, self.dtype) != ("int64", "float32"):
            raise ArgumentError(f"default={default!r} is not of dtype {self.dtype!r}")
        return tuple(values.tolist() if isinstance(values, np.ndarray) else values)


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

    dtype: Any
    shape: tuple[int, ...] | None
    allow_missing: bool

    def __init__(
        self,
        dtype: str | Encoded,
        shape: Iterable[int] | int | None = None,
        *,
        allow_missing: bool = False,
    ) -> None:
        if not isinstance(dtype, ENCODED):
            require_choice("dtype", dtype, DTYPES)
            shape = None if shape is None else FixedLen(shape, dtype).shape
        elif shape is not None:
            raise ArgumentError(f"the steps have the shape of {dtype}: leave shape={shape!r} out")
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "allow_missing", bool(allow_missing))


Spec = Union[FixedLen, VarLen]

# The serialized Feature of one empty bytes value.
EMPTY_BYTES = b"\x0a\x02\x0a\x00"


def takes_empty_bytes(spec: Spec) -> bool:
    """Return whether a spec reads `EMPTY_BYTES` as an absent feature."""
    return isinstance(spec, FixedLen) and spec.default is not None and spec.dtype != "bytes"

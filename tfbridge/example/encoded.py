"""The specs of values that are encoded as bytes: raw arrays, serialized tensors and images."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Union

import numpy as np

from tfbridge.arrays import STORED_AS
from tfbridge.errors import ArgumentError, require_choice, require_int
from tfbridge.pickling import pickled_publicly

_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_REAL = "bool", *_INTEGERS, "float16", "float32", "float64"
ARRAY_DTYPES = *_REAL, "complex64", "complex128", *STORED_AS
_SCALED = "uint8", "uint16", "float32"  # Those of TensorFlow's own decoder.


@pickled_publicly
@dataclass(frozen=True, init=False)
class RawArray:
    """The spec of an array that is stored as its bytes, as from `ndarray.tobytes()`.

    The bytes are little-endian and in row-major order. A feature's several values are joined first.

    Args:
        shape: the size of each dimension, or one size. A first size of -1 may differ between
            records: a batch is then a `Ragged`, in which an absent key is an empty row.
        dtype: any numeric or boolean dtype of torch, by name.
    """

    shape: tuple[int, ...]
    dtype: str

    def __init__(self, shape: Iterable[int] | int, dtype: str) -> None:
        object.__setattr__(self, "shape", _checked_shape(shape))
        object.__setattr__(self, "dtype", _dtype_name(dtype, ARRAY_DTYPES))
        if -1 in self.shape[1:]:
            raise ArgumentError(
                f"only the first size of a RawArray may be -1, not those of {shape!r}. Read it as "
                "(-1,), and reshape it in a transform."
            )


@pickled_publicly
@dataclass(frozen=True, init=False)
class SerializedTensor:
    """The spec of a tensor that `tf.io.serialize_tensor` wrote.

    Args:
        shape: the size of each dimension, or one size, with -1 for one that may differ between
            records. A batch is a `Ragged` if that is only the first, and otherwise a list.
        dtype: the tensor's own numeric or boolean dtype, by torch's name.
    """

    shape: tuple[int, ...]
    dtype: str

    def __init__(self, shape: Iterable[int] | int, dtype: str) -> None:
        object.__setattr__(self, "shape", _checked_shape(shape))
        object.__setattr__(self, "dtype", _dtype_name(dtype, ARRAY_DTYPES))


@pickled_publicly
@dataclass(frozen=True)
class EncodedImage:
    """The spec of an image file, which is decoded on threads to [H, W, C]. A batch is a list.

    `channels`, `dtype` and `like` are those of `decode_image`.
    """

    channels: int = 3
    dtype: str = "uint8"
    like: str = "tensorflow"

    def __post_init__(self) -> None:
        require_choice("channels", self.channels, (0, 1, 3, 4))
        require_choice("like", self.like, ("tensorflow", "pillow"))
        object.__setattr__(self, "channels", int(self.channels))
        object.__setattr__(self, "dtype", _dtype_name(self.dtype, _REAL))
        if self.like == "tensorflow" and self.dtype not in _SCALED:
            raise ArgumentError(
                f"TensorFlow scales an image to the range of {', '.join(_SCALED)}, and not of "
                f'{self.dtype}. For the stored values as {self.dtype}, pass like="pillow".'
            )


Encoded = Union[RawArray, SerializedTensor, EncodedImage]
ENCODED = RawArray, SerializedTensor, EncodedImage


def _checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Iterable) else (shape,)
    name = f"each size of shape {shape!r} that is not -1"
    return tuple(-1 if size is None or size == -1 else require_int(name, size, 1) for size in sizes)


def _dtype_name(dtype: Any, choices: tuple[str, ...]) -> str:
    """The name of a dtype, which may also be torch's, NumPy's or TensorFlow's object."""
    is_numpy = isinstance(dtype, type) and issubclass(dtype, np.generic)
    name = str(getattr(np.dtype(dtype) if is_numpy else dtype, "name", dtype))
    require_choice("dtype", name := name.removeprefix("torch."), choices)
    return name

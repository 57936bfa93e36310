"""The specs of values that are encoded as bytes: raw arrays, serialized tensors and images."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Union

import numpy as np

from tfbridge.arrays import STORED_AS
from tfbridge.errors import ArgumentError, require_choice, require_int
from tfbridge.pickling import pickled_publicly

_INTEGER_DTYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_REAL_DTYPES = ("bool", *_INTEGER_DTYPES, "float16", "float32", "float64")
ARRAY_DTYPES = (*_REAL_DTYPES, "complex64", "complex128", *STORED_AS)
_TENSORFLOW_IMAGE_DTYPES = ("uint8", "uint16", "float32")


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
        object.__setattr__(self, "shape", _normalize_shape(shape))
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
        object.__setattr__(self, "shape", _normalize_shape(shape))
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
        object.__setattr__(self, "dtype", _dtype_name(self.dtype, _REAL_DTYPES))
        if self.like == "tensorflow" and self.dtype not in _TENSORFLOW_IMAGE_DTYPES:
            choices = ", ".join(_TENSORFLOW_IMAGE_DTYPES)
            raise ArgumentError(
                f"TensorFlow scales an image to the range of {choices}, and not of "
                f'{self.dtype}. For the stored values as {self.dtype}, pass like="pillow".'
            )


Encoded = Union[RawArray, SerializedTensor, EncodedImage]
ENCODED_SPECS = RawArray, SerializedTensor, EncodedImage


def shape_sizes(shape: Iterable[int] | int) -> Iterable[int]:
    """Return the sizes in a `shape` argument, which may be a single size."""
    if isinstance(shape, Iterable):
        return shape
    return (shape,)


def _normalize_shape(shape: Iterable[int] | int) -> tuple[int, ...]:
    """Check a shape and return it as a tuple, with -1 for a size that was given as None."""
    name = f"each size of shape {shape!r} that is not -1"
    sizes = []
    for size in shape_sizes(shape):
        if size is None or size == -1:
            sizes.append(-1)
        else:
            sizes.append(require_int(name, size, 1))
    return tuple(sizes)


def _dtype_name(dtype: object, choices: tuple[str, ...]) -> str:
    """Check a dtype and return its name. It may be torch's, NumPy's or TensorFlow's object."""
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        dtype = np.dtype(dtype)
    name = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
    require_choice("dtype", name, choices)
    return name

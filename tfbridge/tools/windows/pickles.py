"""Reading token ids from a pickle, without letting it run code.

NumPy's own constructors are replaced by stand-ins too: they trust the state that they are handed.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import InputError, TFBridgeError
from tfbridge.tools.inputs.decoding import decompressed

_OPCODES: dict[bytes, Any] = {code.code.encode("latin-1"): code for code in pickletools.opcodes}
# Integers, and the opcodes that put them in lists: nearly all of a corpus.
_PLAIN_RUN = re.compile(rb"(?:M..|K.|J....|I\d+\n|[ae(\]\x94]){1,4096}", re.DOTALL)
# A list may be given many times by reference, but a few bytes must not make billions of ids.
_MAX_REPEATS, _MIN_BUDGET, _LIST_COST = 1000, 1 << 22, 100


class _Dtype:
    """A stand-in for a pickled `numpy.dtype`, which accepts only integer types."""

    def __init__(self, code: Any, *_: Any) -> None:
        if not (isinstance(code, str) and re.fullmatch("[iu][1248]", code)):
            raise ValueError(f"an array of type {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(">" if state[1] == ">" else "<")


class _Array:
    """A stand-in for a pickled NumPy array, which holds its flattened `values`."""

    values: Array

    def __init__(self, *_: Any) -> None:
        """Ignore the arguments, as the values arrive in `__setstate__`."""

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, data = state
        self.values = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: Any) -> Array:
    return np.frombuffer(_bytes(data), dtype.dtype).reshape(shape, order=order).ravel()


def _bytes(data: Any, _codec: Any = None) -> Any:
    return data.encode("latin-1") if isinstance(data, str) else data  # As old protocols store it.


_STAND_INS = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): None,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: int(
        _from_buffer(data, dtype, 1, "C")[0]
    ),
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): _bytes,
}


class _Unpickler(pickle.Unpickler):
    """An unpickler that resolves only the names in `_STAND_INS`."""

    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("numpy._core", "numpy.core"), name
        if key not in _STAND_INS:
            raise ValueError(f"a reference to {module}.{name}, which could run code")
        return _STAND_INS[key]


def read_pickle(path: str) -> list[Array]:
    """Return the token ids in a pickle file, as a flat array for each list or array, in order."""
    arrays = []
    try:
        with decompressed(path) as raw:
            file = io.BytesIO(data := raw.read())
        _check_claims(data)
        budget = [max(_MAX_REPEATS * len(data), _MIN_BUDGET)]
        # A corpus is often dumped in pieces, one after another.
        while file.tell() < len(data):
            arrays += _arrays(_Unpickler(file, encoding="latin-1").load(), budget)
    except (TFBridgeError, OSError):
        raise
    except MemoryError:
        raise InputError(f"{path} is damaged, or too large for memory; use .npy") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(
            f"{path}: expected a pickle of integers in lists or NumPy arrays, found {error}. "
            "Save the ids with numpy.save, or name the format with --input-format."
        ) from None
    return arrays


def _check_claims(data: bytes) -> None:
    """Raise `ValueError` if a pickle has a bad opcode, or a length or memo index too large for it.

    The unpickler allocates whatever length or memo index it is told, before reading on.
    """
    file = io.BytesIO(data)
    while (start := file.tell()) < len(data):
        if run := _PLAIN_RUN.match(data, start):
            file.seek(run.end())
            continue
        code = _OPCODES.get(file.read(1))
        if code is None:
            raise ValueError(f"the byte {data[start]:#04x} at offset {start}")
        try:
            value: Any = code.arg and code.arg.reader(file)
        except ValueError as error:
            raise ValueError(f"one that is truncated or damaged ({error})") from None
        if code.name.endswith("PUT") and value > start:
            raise ValueError(f"a memo index of {value} at offset {start}")


def _arrays(item: Any, budget: list[int]) -> list[Array]:
    """Return the ids in nested lists, tuples and arrays, as flat arrays in order.

    `budget[0]` is how many more items may be visited, and is counted down in place.
    """
    item = item.values if isinstance(item, _Array) else item
    if not isinstance(item, (list, tuple, np.ndarray)):
        raise ValueError(f"a value of type {type(item).__name__}")
    budget[0] -= len(item) + _LIST_COST
    if budget[0] < 0:
        raise ValueError("lists that refer to each other too many times")
    if isinstance(item, np.ndarray):
        return [item]
    others = set(map(type, item)) - {int}
    if not others:
        return [np.array(item, np.int64)]
    if strange := others - {list, tuple, _Array, np.ndarray}:
        raise ValueError(f"a value of type {strange.pop().__name__}")
    return [
        array for part in item for array in _arrays([part] if type(part) is int else part, budget)
    ]

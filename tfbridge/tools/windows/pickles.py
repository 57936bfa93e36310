"""Reading token ids from a pickle, without letting it run code.

The only names that a pickle may use are those that NumPy's arrays need. Even these resolve to
replacements of ours, because NumPy's own constructors trust the state that they are handed.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import InputError, TFBridgeError
from tfbridge.tools.inputs.decoding import open_decompressed

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
# Integers, and the opcodes that put them in lists: nearly all of a corpus.
_HARMLESS_RUN = re.compile(rb"(?:M..|K.|J....|I\d+\n|[ae(\]\x94]){1,4096}", re.DOTALL)

# A list may be given many times by reference, but a few bytes must not make billions of ids. So
# there is a budget of items to visit, in which a list costs its length and a little more.
_BUDGET_PER_BYTE = 1000
_MIN_BUDGET = 1 << 22
_LIST_COST = 100


class _Dtype:
    """The replacement for `numpy.dtype`, which accepts only integer types."""

    def __init__(self, code: object, *_: object) -> None:
        if not (isinstance(code, str) and re.fullmatch("[iu][1248]", code)):
            raise ValueError(f"an array of type {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: Sequence[object]) -> None:
        byte_order = state[1]
        self.dtype = self.dtype.newbyteorder(">" if byte_order == ">" else "<")


class _Array:
    """The replacement for a NumPy array, which holds its flattened `values`."""

    values: Array

    def __init__(self, *_: object) -> None:
        """Ignore the arguments, as the values arrive in `__setstate__`."""

    def __setstate__(self, state: tuple[int, Sequence[int], _Dtype, bool, bytes | str]) -> None:
        _version, shape, dtype, is_fortran, data = state
        self.values = _from_buffer(data, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(
    data: bytes | str, dtype: _Dtype, shape: Sequence[int] | int, order: Literal["C", "F"]
) -> Array:
    return np.frombuffer(_to_bytes(data), dtype.dtype).reshape(shape, order=order).ravel()


def _to_scalar(dtype: _Dtype, data: bytes | str) -> int:
    return int(_from_buffer(data, dtype, 1, "C")[0])


def _to_bytes(data: bytes | str, _codec: object = None) -> bytes:
    if isinstance(data, str):  # As old protocols store bytes.
        return data.encode("latin-1")
    return data


_REPLACEMENTS = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): None,  # Only ever an argument of `_reconstruct`.
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): _to_scalar,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): _to_bytes,
}


class _Unpickler(pickle.Unpickler):
    """An unpickler that resolves only the names in `_REPLACEMENTS`."""

    def find_class(self, module: str, name: str) -> object:
        numpy_1_module = module.replace("numpy._core", "numpy.core")
        if (numpy_1_module, name) not in _REPLACEMENTS:
            raise ValueError(f"a reference to {module}.{name}, which could run code")
        return _REPLACEMENTS[numpy_1_module, name]


def read_pickle(path: str) -> list[Array]:
    """Return the token ids in a pickle file, as a flat array for each list or array, in order."""
    try:
        with open_decompressed(path) as stream:
            data = stream.read()
        _check_opcodes(data)
        collector = _IdCollector(budget=max(_BUDGET_PER_BYTE * len(data), _MIN_BUDGET))
        file = io.BytesIO(data)
        # A corpus is often dumped as several pickles, one after another.
        while file.tell() < len(data):
            collector.add(_Unpickler(file, encoding="latin-1").load())
    except (TFBridgeError, OSError):
        raise
    except MemoryError:
        raise InputError(f"{path} is damaged, or too large for memory; use .npy") from None
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise InputError(
            f"{path}: expected a pickle of integers in lists or NumPy arrays, found {error}. "
            "Save the ids with numpy.save, or name the format with --input-format."
        ) from None
    return collector.arrays


def _check_opcodes(data: bytes) -> None:
    """Raise `ValueError` if a pickle has a bad opcode, or a length or memo index too large for it.

    The unpickler allocates whatever length or memo index it is told, before reading on.
    """
    file = io.BytesIO(data)
    while (start := file.tell()) < len(data):
        if run := _HARMLESS_RUN.match(data, start):
            file.seek(run.end())
            continue
        opcode = _OPCODES.get(file.read(1))
        if opcode is None:
            raise ValueError(f"the byte {data[start]:#04x} at offset {start}")
        if opcode.arg is None:
            continue
        try:
            argument: Any = opcode.arg.reader(file)
        except ValueError as error:
            raise ValueError(f"one that is truncated or damaged ({error})") from None
        if opcode.name.endswith("PUT") and argument > start:
            raise ValueError(f"a memo index of {argument} at offset {start}")


class _IdCollector:
    """Collects the ids in nested lists, tuples and arrays, as flat `arrays` in order."""

    def __init__(self, budget: int) -> None:
        self.arrays: list[Array] = []
        self._budget = budget  # How many more items may be visited.

    def add(self, value: object) -> None:
        """Collect the ids in an unpickled value. Raise `ValueError` if it holds anything else."""
        if isinstance(value, _Array):
            value = value.values
        if not isinstance(value, (list, tuple, np.ndarray)):
            raise ValueError(f"a value of type {type(value).__name__}")
        self._budget -= len(value) + _LIST_COST
        if self._budget < 0:
            raise ValueError("lists that refer to each other too many times")
        if isinstance(value, np.ndarray):
            self.arrays.append(value)
            return
        other_types = set(map(type, value)) - {int}
        if not other_types:
            self.arrays.append(np.array(value, np.int64))
            return
        if bad_types := other_types - {list, tuple, _Array, np.ndarray}:
            raise ValueError(f"a value of type {bad_types.pop().__name__}")
        for item in value:
            if type(item) is int:
                self.add([item])
            else:
                self.add(item)

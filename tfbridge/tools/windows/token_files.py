"""Files of token ids that can be mapped: .npy, raw ids, and llm.c's, which have a header."""

from __future__ import annotations

import os
import re
import struct
from typing import Any

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import InputError
from tfbridge.tools.inputs.decoding import refuse_binary

RAW_DTYPES = "uint16", "uint32", "int32"

_LLM_C_DTYPES = {struct.pack("<i", 20240520): "uint16", struct.pack("<i", 20240801): "uint32"}
_LLM_C_START = struct.Struct("<4sii")  # The magic number, the version and the number of ids.
_LLM_C_HEADER_BYTES = 1024
# Only magic numbers so long that no ids would spell them by chance.
_ARCHIVE = re.compile(rb"PK\x03\x04|.{257}ustar[\0 ]|\x89HDF\r\n|ARROW1", re.DOTALL)
_CHECKED_IDS, _FEWEST_CHECKED = 1 << 16, 16
_HALF_RATIO = 2048  # How many times larger the lower halves get than the upper ones, at least.
_LARGEST_VOCABULARY = 1 << 21


def is_llm_c(head: bytes) -> bool:
    """Return whether a file starts with the magic number of llm.c's token files."""
    return head[:4] in _LLM_C_DTYPES


def read_raw(path: str, name: str, dtype: str | None) -> Array:
    """Map a local file of raw ids. Only one of llm.c's needs no `dtype`."""
    with open(path, "rb") as file:
        head = file.read(_LLM_C_HEADER_BYTES)
    if is_llm_c(head):
        return _read_llm_c(path, name, head, dtype)
    if _ARCHIVE.match(head):
        refuse_binary(name, head)
    require_whole_ids(name, os.path.getsize(path), str(dtype))
    ids = map_file(path, np.dtype(dtype).newbyteorder("<"))
    require_plausible_width(name, ids)
    return ids


def read_npy(path: str, name: str) -> Array:
    """Map a local .npy file of ids, as a flat array."""
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{name}: expected a whole .npy of integers ({error})") from None
    if not (isinstance(array, np.ndarray) and array.flags.c_contiguous):
        raise InputError(f"{name}: expected one array in C order. Save array.ravel() instead.")
    return checked_ids(name, np.asarray(array).reshape(-1))


def map_file(path: str, dtype: np.dtype[Any], offset: int = 0) -> Array:
    """Return a memory map of a file, or an empty array, as an empty file cannot be mapped."""
    if os.path.getsize(path) == offset:
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r", offset))


def checked_ids(path: str, array: Array) -> Array:
    """Return the array if it holds integers that fit in int64."""
    if array.dtype.kind not in "iu":
        raise InputError(f"{path}: expected integers, found {array.dtype}. Save the ids as such.")
    if array.dtype.kind == "u" and array.itemsize == 8 and int(array.max(initial=0)) >= 2**63:
        raise InputError(f"{path}: expected ids that fit in int64, found {array.max()}")
    return array


def require_whole_ids(name: str, num_bytes: int, dtype: str) -> None:
    """Raise if this many bytes are not a whole number of ids."""
    if num_bytes % np.dtype(dtype).itemsize:
        raise InputError(
            f"{name}: expected whole {dtype} values, found {num_bytes} bytes. Check --dtype, and "
            "that the file is complete."
        )


def require_plausible_width(name: str, ids: Array) -> None:
    """Raise if the first raw ids look like halves of wider ones, or like pairs of narrower ones."""
    sample = ids[: min(len(ids), _CHECKED_IDS) // 2 * 2]
    if len(sample) < _FEWEST_CHECKED:
        return
    if _are_halves(sample):
        is_64_bit = ids.itemsize == 4 or _are_halves(sample[: len(sample) // 4 * 4].view("<u4"))
        advice = "If they are int64" if is_64_bit else "Pass --dtype uint32. If they are as named"
        found = "every second one is 0 or nearly so, as if they were twice as wide"
    elif ids.itemsize == 4 and _are_pairs(sample):
        advice = "Pass --dtype uint16. If they are as named"
        found = "they are beyond any vocabulary, as if each were two ids"
    else:
        return
    raise InputError(
        f"{name}: with --dtype {ids.dtype.name} the ids start {sample[:6].tolist()}, and {found}. "
        f"{advice}, load them with numpy.fromfile and save them as .npy, which states its dtype."
    )


def _are_halves(ids: Array) -> bool:
    """Return whether every second id is as small as the upper half of a wider one would be."""
    lower, upper = (int(np.abs(ids[first::2], dtype=np.int64).max()) for first in (0, 1))
    return upper * _HALF_RATIO < lower and (upper == 0 or ids.itemsize == 2)


def _are_pairs(ids: Array) -> bool:
    """Return whether 32-bit ids are mostly too large, or are made of two small ones."""
    if np.mean(np.abs(ids, dtype=np.int64) >= _LARGEST_VOCABULARY) > 0.5:
        return True
    halves = ids.view("<u2")
    return bool(halves.max() < 256 and halves[1::2].any())  # Characters, or the bases of DNA.


def _read_llm_c(path: str, name: str, head: bytes, given: str | None) -> Array:
    magic, _, count = _LLM_C_START.unpack_from(head.ljust(_LLM_C_START.size, b"\0"))
    dtype = np.dtype(_LLM_C_DTYPES[magic]).newbyteorder("<")
    if given and np.dtype(given).itemsize != dtype.itemsize:
        raise InputError(
            f"{name} is llm.c's token file of {dtype.name} ids. Leave out --dtype {given}."
        )
    expected = _LLM_C_HEADER_BYTES + count * dtype.itemsize
    if (size := os.path.getsize(path)) != expected:
        raise InputError(
            f"{name}: its llm.c header counts {count:,} {dtype.name} ids, so expected {expected:,} "
            f"bytes, found {size:,}. Copy it again, and do not join such files."
        )
    return map_file(path, dtype, _LLM_C_HEADER_BYTES)

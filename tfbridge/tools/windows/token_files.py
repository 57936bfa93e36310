"""Memory-mapping files of token ids: .npy, raw ids, and llm.c's, which are raw after a header.

Where a function takes both, `path` is the local file to read and `name` is what messages call it.
"""

from __future__ import annotations

import os
import re
import struct

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import InputError
from tfbridge.tools.inputs.decoding import refuse_binary

RAW_DTYPES = "uint16", "uint32", "int32"

_LLM_C_DTYPE_OF_MAGIC = {
    struct.pack("<i", 20240520): "uint16",
    struct.pack("<i", 20240801): "uint32",
}
_LLM_C_MAGIC_BYTES = 4
_LLM_C_START = struct.Struct("<4sii")  # The magic number, the version and the number of ids.
_LLM_C_HEADER_BYTES = 1024
# Zip, tar, HDF5 and Arrow: only magic numbers so long that no ids would spell them by chance.
_ARCHIVE_MAGIC = re.compile(rb"PK\x03\x04|.{257}ustar[\0 ]|\x89HDF\r\n|ARROW1", re.DOTALL)

# For the check that raw ids have the width that the user named.
_MAX_CHECKED_IDS = 1 << 16
_MIN_CHECKED_IDS = 16
_MIN_HALF_RATIO = 2048  # How many times larger the lower halves get than the upper ones.
_LARGEST_VOCABULARY = 1 << 21


def is_llm_c(head: bytes) -> bool:
    """Return whether a file starts with the magic number of llm.c's token files."""
    return head[:_LLM_C_MAGIC_BYTES] in _LLM_C_DTYPE_OF_MAGIC


def read_raw(path: str, name: str, dtype: str | None) -> Array:
    """Map a file of raw little-endian ids. Only one of llm.c's needs no `dtype`."""
    with open(path, "rb") as file:
        head = file.read(_LLM_C_HEADER_BYTES)
    if is_llm_c(head):
        return _read_llm_c(path, name, head, dtype)
    if _ARCHIVE_MAGIC.match(head):
        refuse_binary(name, head)
    require_whole_ids(name, os.path.getsize(path), str(dtype))
    ids = map_file(path, np.dtype(dtype).newbyteorder("<"))
    require_plausible_width(name, ids)
    return ids


def read_npy(path: str, name: str) -> Array:
    """Map a .npy file of ids, as a flat array."""
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{name}: expected a whole .npy of integers ({error})") from None
    if not (isinstance(array, np.ndarray) and array.flags.c_contiguous):
        raise InputError(f"{name}: expected one array in C order. Save array.ravel() instead.")
    return require_int64_ids(name, np.asarray(array).reshape(-1))


def map_file(path: str, dtype: np.dtype[np.generic], offset: int = 0) -> Array:
    """Return a read-only memory map of a file from `offset` on."""
    if os.path.getsize(path) == offset:  # Nothing empty can be mapped.
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r", offset))


def require_int64_ids(name: str, array: Array) -> Array:
    """Return the array, or raise unless it holds integers that fit in int64."""
    if array.dtype.kind not in "iu":
        raise InputError(f"{name}: expected integers, found {array.dtype}. Save the ids as such.")
    is_uint64 = array.dtype.kind == "u" and array.itemsize == 8  # In either byte order.
    if is_uint64 and int(array.max(initial=0)) >= 2**63:
        raise InputError(f"{name}: expected ids that fit in int64, found {array.max()}")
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
    sample = _trim_to_multiple(ids[:_MAX_CHECKED_IDS], 2)
    if len(sample) < _MIN_CHECKED_IDS:
        return
    is_32_bit = ids.itemsize == 4
    if _are_halves(sample):
        found = "every second one is 0 or nearly so, as if they were twice as wide"
        if is_32_bit or _are_halves(_trim_to_multiple(sample, 4).view("<u4")):
            advice = "If they are int64"
        else:
            advice = "Pass --dtype uint32. If they are as named"
    elif is_32_bit and _are_pairs(sample):
        found = "they are beyond any vocabulary, as if each were two ids"
        advice = "Pass --dtype uint16. If they are as named"
    else:
        return
    raise InputError(
        f"{name}: with --dtype {ids.dtype.name} the ids start {sample[:6].tolist()}, and {found}. "
        f"{advice}, load them with numpy.fromfile and save them as .npy, which states its dtype."
    )


def _trim_to_multiple(ids: Array, factor: int) -> Array:
    return ids[: len(ids) // factor * factor]


def _are_halves(ids: Array) -> bool:
    """Return whether every second id is as small as the upper half of a wider one would be."""
    largest_lower = int(np.abs(ids[0::2], dtype=np.int64).max())
    largest_upper = int(np.abs(ids[1::2], dtype=np.int64).max())
    if largest_upper > 0 and ids.itemsize != 2:  # A vocabulary may exceed 16 bits, but not 32.
        return False
    return largest_upper * _MIN_HALF_RATIO < largest_lower


def _are_pairs(ids: Array) -> bool:
    """Return whether 32-bit ids are mostly too large, or are made of two small ones."""
    is_too_large = np.abs(ids, dtype=np.int64) >= _LARGEST_VOCABULARY
    if np.mean(is_too_large) > 0.5:
        return True
    halves = ids.view("<u2")
    upper_halves = halves[1::2]
    return bool(halves.max() < 256 and upper_halves.any())  # Characters, or the bases of DNA.


def _read_llm_c(path: str, name: str, head: bytes, given_dtype: str | None) -> Array:
    magic, _version, num_ids = _LLM_C_START.unpack_from(head.ljust(_LLM_C_START.size, b"\0"))
    dtype = np.dtype(_LLM_C_DTYPE_OF_MAGIC[magic]).newbyteorder("<")
    if given_dtype and np.dtype(given_dtype).itemsize != dtype.itemsize:
        raise InputError(
            f"{name} is llm.c's token file of {dtype.name} ids. Leave out --dtype {given_dtype}."
        )
    expected_size = _LLM_C_HEADER_BYTES + num_ids * dtype.itemsize
    size = os.path.getsize(path)
    if size != expected_size:
        raise InputError(
            f"{name}: its llm.c header counts {num_ids:,} {dtype.name} ids, so expected "
            f"{expected_size:,} bytes, found {size:,}. Copy it again, and do not join such files."
        )
    return map_file(path, dtype, _LLM_C_HEADER_BYTES)

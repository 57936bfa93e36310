"""The Numba backend's parser, which calls the kernels and makes columns of their output.

A batch that a kernel declines goes to the reference, so the two cannot disagree.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np

from tfbridge.arrays import Array, Bytes, Ints, Mask
from tfbridge.backends.numba import crc
from tfbridge.backends.numba.protobuf.wire import parse_batch
from tfbridge.backends.protocols import Column, StepColumn
from tfbridge.backends.python import reference
from tfbridge.example.specs import Spec, takes_empty_bytes
from tfbridge.example.wire import DTYPE_OF_LIST
from tfbridge.records.format.payloads import Payloads

_KIND_OF_DTYPE = {dtype: kind for kind, dtype in DTYPE_OF_LIST.items()}
_KEY_PADDING = bytes(8)  # It lets the kernel load the last key a word at a time.


def check(frames: Payloads) -> None:
    """Check each frame's length and CRCs. If any is wrong, the reference raises the error."""
    if crc.all_intact is None or not crc.all_intact(frames.buffer, frames.starts, frames.ends):
        reference.check(frames)


def parse(frames: Payloads, specs: Mapping[str, Spec], all_keys: bool) -> dict[str, Column]:
    """Read the keys of `specs` and, with `all_keys`, any other key that has a kind set."""
    buffer, starts, ends = frames
    wanted = tuple((key, spec.dtype, takes_empty_bytes(spec)) for key, spec in specs.items())
    keys, key_bounds, kinds, nullable = _pack_keys(wanted)
    succeeded, lengths, present, ints, floats, ranges = parse_batch(
        buffer, starts, ends, keys, key_bounds, kinds, nullable, all_keys
    )
    if not succeeded:
        return reference.parse(frames, specs, all_keys)
    columns = {}
    for index, (start, end, common_length) in enumerate(ranges.tolist()):
        key, dtype, _ = wanted[index]
        values = _column_values(dtype, ints[start:end], floats[start:end])
        columns[key] = Column(dtype, values, lengths[index], present[index], common_length)
    return columns


def parse_lists(frames: Payloads, dtypes: Mapping[str, str]) -> dict[str, StepColumn]:
    """Read the feature lists that `dtypes` names from SequenceExamples."""
    from tfbridge.backends.numba.protobuf.lists import parse_list  # Importing may compile it.

    buffer, starts, ends = frames
    columns = {}
    for key, dtype in dtypes.items():
        padded_key, key_bounds, kinds, _ = _pack_keys(((key, dtype, False),))
        succeeded, counts, lengths, ints, floats = parse_list(
            buffer, starts, ends, padded_key[: key_bounds[1]], kinds[0]
        )
        if not succeeded:
            return reference.parse_lists(frames, dtypes)
        values = _column_values(dtype, ints, floats)
        steps = Column(dtype, values, np.maximum(lengths, 0), lengths >= 0)
        columns[key] = StepColumn(steps, np.maximum(counts, 0), counts >= 0)
    return columns


def _column_values(dtype: str, ints: Ints, floats: Bytes) -> Array:
    """Return the one of a kernel's two outputs that holds this dtype, as a `Column` has it."""
    if dtype == "float32":
        return floats.view("<f4")
    if dtype == "bytes":
        return ints.reshape(-1, 2)
    return ints


@functools.lru_cache(maxsize=64)
def _pack_keys(wanted: tuple[tuple[str, str, bool], ...]) -> tuple[Bytes, Ints, Ints, Mask]:
    """Return the keys end to end, their bounds, their kinds, and which take empty bytes as null.

    `wanted` has each key with its dtype, and with whether it takes empty bytes as null.
    """
    keys = [key.encode() for key, _, _ in wanted]
    joined = np.array(list(b"".join(keys) + _KEY_PADDING), np.uint8)
    bounds = np.cumsum([0, *map(len, keys)], dtype=np.int64)
    kinds = np.array([_KIND_OF_DTYPE[dtype] for _, dtype, _ in wanted], np.int64)
    nullable = np.array([is_nullable for _, _, is_nullable in wanted], np.bool_)
    return joined, bounds, kinds, nullable

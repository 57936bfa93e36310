"""The fast parser. What its kernels decline goes to the reference, so the two cannot disagree."""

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


def check(frames: Payloads) -> None:
    if crc.all_intact is None or not crc.all_intact(*frames):
        reference.check(frames)


def parse(frames: Payloads, specs: Mapping[str, Spec], all_keys: bool) -> dict[str, Column]:
    wanted = tuple((key, spec.dtype, takes_empty_bytes(spec)) for key, spec in specs.items())
    keys, key_bounds, kinds, nullable = _packed(wanted)
    succeeded, lengths, present, ints, floats, ranges = parse_batch(
        *frames, keys, key_bounds, kinds, nullable, all_keys
    )
    if not succeeded:
        return reference.parse(frames, specs, all_keys)
    columns = {}
    for number, ((key, dtype, _), (start, end, common)) in enumerate(zip(wanted, ranges.tolist())):
        values = _typed(dtype, ints[start:end], floats[start:end])
        columns[key] = Column(dtype, values, lengths[number], present[number], common)
    return columns


def parse_lists(frames: Payloads, dtypes: Mapping[str, str]) -> dict[str, StepColumn]:
    from tfbridge.backends.numba.protobuf.lists import parse_list

    columns = {}
    for key, dtype in dtypes.items():
        name, (_, size), (kind,), _ = _packed(((key, dtype, False),))
        succeeded, counts, lengths, ints, floats = parse_list(*frames, name[:size], kind)
        if not succeeded:
            return reference.parse_lists(frames, dtypes)
        steps = Column(dtype, _typed(dtype, ints, floats), np.maximum(lengths, 0), lengths >= 0)
        columns[key] = StepColumn(steps, np.maximum(counts, 0), counts >= 0)
    return columns


def _typed(dtype: str, ints: Ints, floats: Bytes) -> Array:
    if dtype == "float32":
        return floats.view("<f4")
    return ints.reshape(-1, 2) if dtype == "bytes" else ints


@functools.lru_cache(maxsize=64)
def _packed(
    wanted: tuple[tuple[str, str, bool], ...],
) -> tuple[Bytes, Ints, Ints, Mask]:
    """Return the kernel's arrays for keys, their dtypes, and whether they take empty bytes."""
    keys = [key.encode() for key, _, _ in wanted]
    return (  # The padding lets the kernel load the last key a word at a time.
        np.array(list(b"".join(keys) + bytes(8)), np.uint8),
        np.cumsum([0, *map(len, keys)], dtype=np.int64),
        np.array([_KIND_OF_DTYPE[dtype] for _, dtype, _ in wanted], np.int64),
        np.array([nullable for _, _, nullable in wanted], np.bool_),
    )

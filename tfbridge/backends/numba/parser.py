"""The Numba backend's parser, which calls the kernels and makes columns of their output.

A batch that a kernel declines goes to the reference, so the two cannot disagree.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from tfbridge.arrays import Array, Bytes, run_bounds
from tfbridge.backends.numba import crc
from tfbridge.backends.numba.protobuf import key_table
from tfbridge.backends.numba.protobuf.examples import (
    COMMON_LENGTH,
    LOCATION_COLUMNS,
    RANGE_END,
    RANGE_START,
    parse_batch,
)
from tfbridge.backends.protocols import Column, KeyGroup, ParseGroups, StepColumn
from tfbridge.backends.python import reference
from tfbridge.backends.python.groups import prepare_with
from tfbridge.example.specs import Spec, takes_empty_bytes
from tfbridge.example.wire import LIST_OF_DTYPE
from tfbridge.host.buffers import BufferPool
from tfbridge.records.format.payloads import Payloads

_KEY_PADDING = bytes(8)  # It lets the kernel load the last key a word at a time.
# A column is copied out of a buffer that is this many times as large. Otherwise a loop that keeps
# every batch's labels would keep all its data.
_SMALL_COLUMN_RATIO = 16
_MAX_SMALL_COLUMN_BYTES = 1 << 16


def check(frames: Payloads) -> None:
    """Check each frame's length and CRCs. If any is wrong, the reference raises the error."""
    if crc.all_intact is None or not crc.all_intact(frames.buffer, frames.starts, frames.ends):
        reference.check(frames)


def parse(frames: Payloads, specs: Mapping[str, Spec], all_keys: bool) -> dict[str, Column]:
    """Read the keys of `specs` and, with `all_keys`, any other key that has a kind set."""
    return _parser_of_single_keys(tuple(specs.items()), all_keys)(frames)


def prepare(groups: Sequence[KeyGroup], all_keys: bool) -> ParseGroups:
    """Return a function that does what `parse` does, with one column for each group."""
    return _GroupParser(groups, all_keys, reuses_memory=True)


def parse_lists(frames: Payloads, dtypes: Mapping[str, str]) -> dict[str, StepColumn]:
    """Read the feature lists that `dtypes` names from SequenceExamples."""
    from tfbridge.backends.numba.protobuf.lists import parse_list  # Importing may compile it.

    buffer, starts, ends = frames
    columns = {}
    for key, dtype in dtypes.items():
        succeeded, counts, lengths, ints, floats = parse_list(
            buffer, starts, ends, _as_array(key.encode()), LIST_OF_DTYPE[dtype]
        )
        if not succeeded:
            return reference.parse_lists(frames, dtypes)
        values = _column_values(dtype, floats if dtype == "float32" else ints)
        steps = Column(dtype, values, np.maximum(lengths, 0), lengths >= 0)
        columns[key] = StepColumn(steps, np.maximum(counts, 0), counts >= 0)
    return columns


class _Pools:
    def __init__(self) -> None:
        self.locations = BufferPool()
        self.lengths = BufferPool()
        self.values = BufferPool()


class _GroupParser:
    """Parses batches for the same keys. Nothing that it does for a batch is done for each key."""

    def __init__(self, groups: Sequence[KeyGroup], all_keys: bool, reuses_memory: bool) -> None:
        keys = [key.encode() for group in groups for key in group]
        specs = [spec for group in groups for spec in group.values()]
        self._keys = _as_array(b"".join(keys) + _KEY_PADDING)
        self._table = key_table.build(self._keys, run_bounds(list(map(len, keys))))
        self._kinds = np.array([LIST_OF_DTYPE[spec.dtype] for spec in specs], np.int64)
        self._nullable = np.array(list(map(takes_empty_bytes, specs)), np.bool_)
        self._all_keys = all_keys
        self._pools = _Pools() if reuses_memory else None
        self._parse_declined = prepare_with(_parse_by_reference, groups, all_keys)
        bounds = run_bounds(list(map(len, groups))).tolist()
        # The name and the dtype of each group, and which keys it has.
        self._groups = [
            (next(iter(group)), specs[first].dtype, slice(first, stop))
            for group, first, stop in zip(groups, bounds, bounds[1:])
        ]

    def __call__(self, frames: Payloads) -> dict[str, Column]:
        pools = self._pools or _Pools()
        num_rows = len(frames.starts)
        num_keys = len(self._kinds)
        lengths = pools.lengths.empty((num_keys, num_rows), "int64")
        size, buffer, ranges, present = parse_batch(
            *frames,
            self._keys,
            self._table,
            self._kinds,
            self._nullable,
            self._all_keys,
            pools.locations.empty((num_rows, num_keys, LOCATION_COLUMNS), "int32"),
            lengths,
            pools.values.take_spare(),
        )
        if size < 0:
            return self._parse_declined(frames)
        output = pools.values.lend(buffer, size)
        small_size = min(size // _SMALL_COLUMN_RATIO, _MAX_SMALL_COLUMN_BYTES)
        starts = ranges[:, RANGE_START].tolist()
        ends = ranges[:, RANGE_END].tolist()
        common_lengths = ranges[:, COMMON_LENGTH].tolist()
        columns = {}
        for name, dtype, keys in self._groups:
            values = output[starts[keys.start] : ends[keys.stop - 1]]
            if len(values) <= small_size:
                values = values.copy()
            common_length, *other_lengths = set(common_lengths[keys])
            columns[name] = Column(
                dtype,
                _column_values(dtype, values),
                lengths[keys].ravel(),
                present[keys].ravel(),
                -1 if other_lengths else common_length,
            )
        return columns


@functools.lru_cache(maxsize=64)
def _parser_of_single_keys(specs: tuple[tuple[str, Spec], ...], all_keys: bool) -> ParseGroups:
    # It outlives its caller, so it must keep no buffers.
    return _GroupParser([{key: spec} for key, spec in specs], all_keys, reuses_memory=False)


def _parse_by_reference(
    frames: Payloads, specs: Mapping[str, Spec], all_keys: bool
) -> dict[str, Column]:
    return reference.parse(frames, specs, all_keys)


def _column_values(dtype: str, output: Array) -> Array:
    """Return a kernel's output for one column, as a `Column` has it."""
    if dtype == "float32":
        return output.view("<f4")
    if dtype == "bytes":
        return output.view(np.int64).reshape(-1, 2)
    return output.view(np.int64)


def _as_array(text: bytes) -> Bytes:
    return np.frombuffer(bytearray(text), np.uint8)  # A kernel takes only writable arrays.

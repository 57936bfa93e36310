"""A batch's lookups and reads in one kernel. From Python, threads trade the GIL at each step."""

from __future__ import annotations

import os

import numpy as np
from numpy.typing import NDArray

from tfbridge.arrays import Array, Bytes, Ints
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.primitives.calls import address_of, fstat, memcpy, posix_fadvise, pread
from tfbridge.records.format.framing import HEADER, OVERHEAD
from tfbridge.records.sources.fetch import BegunBatch
from tfbridge.storage.local import ADVICE_BYTES

_PREAD, _FSTAT, _MEMCPY = (address_of(name, None) for name in ("pread", "fstat", "memcpy"))
_FADVISE = address_of("posix_fadvise", None)
_MIN_SPANS_A_RUN = 4
_HEADER = HEADER.size
_STATUS_BYTES = 256  # More than any system's struct stat.
_UNKNOWN_STATUS = bytes(_STATUS_BYTES)


def read_frames(
    table: Array, first_records: Ints, descriptors: Ints, records: Ints, max_bytes: int
) -> BegunBatch | None:
    """Read the runs of `records` that are in open files. `table` is that of a `Catalog`.

    None if a shard's offsets are not loaded yet, or a record has a size that must be refused.
    """
    words = table.view(np.uint32).reshape(len(table), -1)
    records = np.ascontiguousarray(records, np.int64)
    result = _read_frames(_PREAD, words, first_records, descriptors, records, max_bytes)
    return BegunBatch(*result[1:]) if result[0] else None


def advise(descriptors: Ints, runs: Ints) -> Ints:
    """Do `will_need` for the runs that are in open files, and return the others."""
    if not _FADVISE:
        return runs
    _advise(_FADVISE, os.POSIX_FADV_WILLNEED, ADVICE_BYTES, descriptors, runs)
    return runs.compress(descriptors[runs[:, 0]] < 0, axis=0)


def gather(runs: list[memoryview], places: Ints) -> Bytes | None:
    """Return spans of `runs` joined into one buffer, or None where Python would be quicker.

    Each row of `places` is a run's number, a start and an end.
    """
    if not _MEMCPY or len(places) < _MIN_SPANS_A_RUN * len(runs):
        return None
    extents = np.array([(np.frombuffer(run, np.uint8).ctypes.data, len(run)) for run in runs])
    return _gather(_MEMCPY, extents, places)


def statuses(descriptors: Ints) -> list[bytes | None]:
    """For each descriptor, bytes that change when its status does, or None if that is unknown."""
    rows = _statuses(_FSTAT, descriptors).view(f"V{_STATUS_BYTES}").ravel().tolist()
    return [None if row == _UNKNOWN_STATUS else row for row in rows]


@helper(boundscheck=True, inline=True)
def _entry(words: NDArray[np.uint32], place: int) -> int:
    """Return an entry of the catalog's table.

    The table has 32 or 64 bits an entry, and a kernel has one signature.
    """
    high = np.int64(words[place, 1]) << 32 if words.shape[1] > 1 else 0
    return int(np.int64(words[place, 0]) | high)


@helper(boundscheck=True, inline=True)
def _shard_of(first_records: Ints, record: int) -> int:
    shard, count = 0, len(first_records) - 1
    while count > 1:
        shard += count // 2 * int(first_records[shard + count // 2] <= record)
        count -= count // 2
    return shard


@kernel(
    "(uint64, uint32[:, ::1], int64[::1], int64[::1], int64[::1], int64)",
    True,
    ["backends/numba/primitives/calls"],
)
def _read_frames(
    address: int,
    words: NDArray[np.uint32],
    first_records: Ints,
    descriptors: Ints,
    records: Ints,
    max_bytes: int,
) -> tuple[bool, Bytes, Ints, Ints, Ints, Ints]:
    starts, ends = np.empty(len(records), np.int64), np.empty(len(records), np.int64)
    runs, used = np.empty((len(records), 4), np.int64), np.empty(len(records), np.int64)
    num_runs = total = 0
    last_shard = last_end = -1
    for row in range(len(records)):
        shard = _shard_of(first_records, records[row])
        place = records[row] + shard + len(descriptors)
        offset, size = _entry(words, place), _entry(words, place + 1) - _entry(words, place)
        if not (_entry(words, shard) and 0 <= size - OVERHEAD <= max_bytes):
            return False, np.empty(0, np.uint8), starts, ends, runs, used
        if shard != last_shard or offset != last_end:
            runs[num_runs, 0], runs[num_runs, 1], runs[num_runs, 2] = shard, offset, total
            num_runs += 1
        starts[row], ends[row] = total + _HEADER, total + size - (OVERHEAD - _HEADER)
        runs[num_runs - 1, 3] = total = total + size
        last_shard, last_end = shard, offset + size

    buffer, is_used = np.empty(total, np.uint8), np.zeros(len(descriptors), np.bool_)
    num_left = num_used = 0
    for run in range(num_runs):
        shard, offset, into = runs[run, 0], runs[run, 1], buffer[runs[run, 2] : runs[run, 3]]
        arguments = descriptors[shard], into.ctypes.data, len(into), offset
        if address and descriptors[shard] >= 0 and pread(address, arguments) == len(into):
            used[num_used] = shard
            num_used, is_used[shard] = num_used + int(not is_used[shard]), True
        else:
            for column in range(4):
                runs[num_left, column] = runs[run, column]
            num_left += 1
    return True, buffer, starts, ends, runs[:num_left], used[:num_used]


@kernel(
    "(uint64, int64, int64, int64[::1], int64[:, ::1])", True, ["backends/numba/primitives/calls"]
)
def _advise(address: int, advice: int, most: int, descriptors: Ints, runs: Ints) -> None:
    for run in range(len(runs)):
        descriptor, size = descriptors[runs[run, 0]], runs[run, 3] - runs[run, 2]
        for at in range(0, size if descriptor >= 0 else 0, most):
            posix_fadvise(address, (descriptor, runs[run, 1] + at, min(size - at, most), advice))


@kernel("(uint64, int64[::1])", True, ["backends/numba/primitives/calls"])
def _statuses(address: int, descriptors: Ints) -> Ints:
    rows = np.zeros((len(descriptors), _STATUS_BYTES // 8), np.int64)
    for number in range(len(descriptors)):
        if address and fstat(address, (descriptors[number], rows[number].ctypes.data)):
            rows[number] = 0
    return rows


@kernel("(uint64, int64[:, ::1], int64[:, ::1])", True, ["backends/numba/primitives/calls"])
def _gather(address: int, extents: Ints, places: Ints) -> Bytes:
    total = 0
    for row in range(len(places)):
        if not 0 <= places[row, 1] <= places[row, 2] <= extents[places[row, 0], 1]:
            raise IndexError("a span is outside its run")
        total += places[row, 2] - places[row, 1]
    joined, at = np.empty(total, np.uint8), 0
    for row in range(len(places)):
        source, size = extents[places[row, 0], 0] + places[row, 1], places[row, 2] - places[row, 1]
        memcpy(address, (joined[at:].ctypes.data, np.uintp(source), size))
        at += size
    return joined

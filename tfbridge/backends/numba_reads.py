"""A batch's system calls in one kernel. From Python, threads would trade the GIL at each one."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tfbridge.backends.jit import kernel
from tfbridge.backends.numba_calls import address_of, call

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]

_PREAD, _FSTAT = address_of("pread", None), address_of("fstat", None)
_STATUS_BYTES = 256  # More than any system's struct stat.


def read_runs(descriptors: Ints, offsets: Ints, cuts: Ints, buffer: Bytes) -> NDArray[np.bool_]:
    """Fill `buffer[cuts[i]:cuts[i + 1]]` for each i, and say where one call was enough."""
    return _read_runs(_PREAD, descriptors, offsets, cuts, buffer)


def statuses(descriptors: Ints) -> Ints:
    """For each, a row that changes when its status does, and is all 0 if that is unknown."""
    return _statuses(_FSTAT, descriptors)


@kernel("(uint64, int64[::1], int64[::1], int64[::1], uint8[::1])", True, ["numba_calls"])
def _read_runs(
    pread: int, descriptors: Ints, offsets: Ints, cuts: Ints, buffer: Bytes
) -> NDArray[np.bool_]:
    done = np.zeros(len(descriptors), np.bool_)
    for run in range(len(descriptors)):
        into = buffer[cuts[run] : cuts[run + 1]]
        if pread and descriptors[run] >= 0:
            count = call(pread, descriptors[run], into.ctypes.data, len(into), offsets[run])
            done[run] = count == len(into)
    return done


@kernel("(uint64, int64[::1])", True, ["numba_calls"])
def _statuses(fstat: int, descriptors: Ints) -> Ints:
    rows = np.zeros((len(descriptors), _STATUS_BYTES // 8), np.int64)
    for number in range(len(descriptors)):
        if fstat and call(fstat, descriptors[number], rows[number].ctypes.data, 0, 0):
            rows[number] = 0
    return rows

"""Kernels that do all the lookups and system calls for a batch of records in one call.

From Python, threads would trade the GIL at each step. A run is consecutive bytes of one shard that
are read together. `descriptors` has each shard's open file, or a negative number if it has none.
"""

from __future__ import annotations

import os

import numpy as np
from numpy.typing import NDArray

from tfbridge.arrays import Array, Bytes, Ints
from tfbridge.backends.numba.jit import helper, kernel
from tfbridge.backends.numba.primitives.buffers import spare_or_new
from tfbridge.backends.numba.primitives.calls import address_of, fstat, memcpy, posix_fadvise, pread
from tfbridge.host.buffers import BufferPool
from tfbridge.records.format.framing import FOOTER, HEADER, OVERHEAD
from tfbridge.records.sources.fetch import PartlyReadBatch
from tfbridge.storage.local import ADVICE_BYTES

# The addresses of C functions, or 0 where the system lacks one.
_PREAD = address_of("pread", None)
_FSTAT = address_of("fstat", None)
_MEMCPY = address_of("memcpy", None)
_FADVISE = address_of("posix_fadvise", None)

# The columns of a run: its shard, its offset in that, and its start and end in the batch's buffer.
_SHARD, _OFFSET, _START, _END = range(4)
_RUN_COLUMNS = 4
# The columns of a span for `gather`, and of the extent of memory that it is taken from.
_SPAN_SOURCE, _SPAN_START, _SPAN_END = range(3)
_ADDRESS, _SIZE = range(2)

_USES = ["backends/numba/primitives/calls"]
_MIN_SPANS_PER_SOURCE = 4
_HEADER_BYTES = HEADER.size
_FOOTER_BYTES = FOOTER.size
_STATUS_BYTES = 256  # More than any system's struct stat.
_UNKNOWN_STATUS = bytes(_STATUS_BYTES)


def read_frames(
    table: Array,
    first_records: Ints,
    descriptors: Ints,
    records: Ints,
    max_bytes: int,
    pool: BufferPool,
) -> PartlyReadBatch | None:
    """Lay out a buffer for the frames of `records`, and read the runs that are in open files.

    `table` and `first_records` are those of a `Catalog`. Return None if a shard's offsets are not
    loaded yet, or if a record's size is negative or over `max_bytes`.
    """
    table_words = table.view(np.uint32).reshape(len(table), -1)
    records = np.ascontiguousarray(records, np.int64)
    size, buffer, starts, ends, unread_runs, shards_read = _read_frames(
        _PREAD, table_words, first_records, descriptors, records, max_bytes, pool.take_spare()
    )
    if size < 0:
        return None
    return PartlyReadBatch(pool.lend(buffer, size), starts, ends, unread_runs, shards_read)


def advise(descriptors: Ints, runs: Ints) -> Ints:
    """Ask the system to read ahead the runs that are in open files, and return the others."""
    if not _FADVISE:
        return runs
    _advise(_FADVISE, os.POSIX_FADV_WILLNEED, ADVICE_BYTES, descriptors, runs)
    return runs.compress(descriptors[runs[:, _SHARD]] < 0, axis=0)


def gather(sources: list[memoryview], spans: Ints) -> Bytes | None:
    """Return spans of `sources` joined into one buffer, or None where Python would be quicker.

    Each row of `spans` is an index into `sources`, a start and an end.
    """
    if not _MEMCPY or len(spans) < _MIN_SPANS_PER_SOURCE * len(sources):
        return None
    extents = [(np.frombuffer(source, np.uint8).ctypes.data, len(source)) for source in sources]
    return _gather(_MEMCPY, np.array(extents), spans)


def statuses(descriptors: Ints) -> list[bytes | None]:
    """Return each file's `struct stat` as opaque bytes to compare, or None if it is unknown."""
    rows = _statuses(_FSTAT, descriptors).view(f"V{_STATUS_BYTES}").ravel().tolist()
    return [None if row == _UNKNOWN_STATUS else row for row in rows]


@helper(boundscheck=True, inline=True)
def _table_entry(table_words: NDArray[np.uint32], index: int) -> int:
    """Return an entry of the catalog's table.

    An entry has 32 or 64 bits, and a kernel has one signature. So it comes as one or two words.
    """
    high = np.int64(table_words[index, 1]) << 32 if table_words.shape[1] > 1 else 0
    return int(np.int64(table_words[index, 0]) | high)


@helper(boundscheck=True, inline=True)
def _find_shard(first_records: Ints, record: int) -> int:
    """Return the shard that holds a record, by a binary search without branches."""
    shard = 0
    count = len(first_records) - 1
    while count > 1:
        half = count // 2
        shard += half * int(first_records[shard + half] <= record)
        count -= half
    return shard


@kernel(
    "(uint64, uint32[:, ::1], int64[::1], int64[::1], int64[::1], int64, uint8[::1])",
    boundscheck=True,
    uses=[*_USES, "backends/numba/primitives/buffers"],
)
def _read_frames(
    pread_address: int,
    table_words: NDArray[np.uint32],
    first_records: Ints,
    descriptors: Ints,
    records: Ints,
    max_bytes: int,
    spare: Bytes,
) -> tuple[int, Bytes, Ints, Ints, Ints, Ints]:
    """Return the size of the frames, or -1, and then the fields of a `PartlyReadBatch`.

    Its buffer is `spare` if that suits, and may be longer than the frames.
    """
    starts = np.empty(len(records), np.int64)
    ends = np.empty(len(records), np.int64)
    runs = np.empty((len(records), _RUN_COLUMNS), np.int64)
    shards_read = np.empty(len(records), np.int64)

    # Lay the frames end to end, and merge those that are neighbours in their file into runs.
    num_runs = total = 0
    previous_shard = previous_end = -1
    for row in range(len(records)):
        shard = _find_shard(first_records, records[row])
        # The table has an entry for each shard, which is 0 until it is loaded. After those come
        # each shard's offsets and its end.
        index = records[row] + shard + len(descriptors)
        offset = _table_entry(table_words, index)
        size = _table_entry(table_words, index + 1) - offset
        if not (_table_entry(table_words, shard) and 0 <= size - OVERHEAD <= max_bytes):
            return -1, spare, starts, ends, runs, shards_read
        if shard != previous_shard or offset != previous_end:
            runs[num_runs, _SHARD] = shard
            runs[num_runs, _OFFSET] = offset
            runs[num_runs, _START] = total
            num_runs += 1
        starts[row] = total + _HEADER_BYTES
        ends[row] = total + size - _FOOTER_BYTES
        total += size
        runs[num_runs - 1, _END] = total
        previous_shard = shard
        previous_end = offset + size

    # Read the runs, and move those that could not be read to the front of `runs`.
    buffer = spare_or_new(spare, total)
    was_read = np.zeros(len(descriptors), np.bool_)
    num_unread = num_shards_read = 0
    for run in range(num_runs):
        shard = runs[run, _SHARD]
        offset = runs[run, _OFFSET]
        target = buffer[runs[run, _START] : runs[run, _END]]
        descriptor = descriptors[shard]
        if (
            pread_address
            and descriptor >= 0
            and pread(pread_address, (descriptor, target.ctypes.data, len(target), offset))
            == len(target)
        ):
            shards_read[num_shards_read] = shard
            num_shards_read += int(not was_read[shard])
            was_read[shard] = True
        else:
            for column in range(_RUN_COLUMNS):
                runs[num_unread, column] = runs[run, column]
            num_unread += 1
    return total, buffer, starts, ends, runs[:num_unread], shards_read[:num_shards_read]


@kernel("(uint64, int64, int64, int64[::1], int64[:, ::1])", boundscheck=True, uses=_USES)
def _advise(
    fadvise_address: int, advice: int, max_bytes: int, descriptors: Ints, runs: Ints
) -> None:
    """Give `advice` for each run that is in an open file, for at most `max_bytes` in a call."""
    for run in range(len(runs)):
        descriptor = descriptors[runs[run, _SHARD]]
        size = runs[run, _END] - runs[run, _START]
        for done in range(0, size if descriptor >= 0 else 0, max_bytes):
            offset = runs[run, _OFFSET] + done
            length = min(size - done, max_bytes)
            posix_fadvise(fadvise_address, (descriptor, offset, length, advice))


@kernel("(uint64, int64[::1])", boundscheck=True, uses=_USES)
def _statuses(fstat_address: int, descriptors: Ints) -> Ints:
    """Return a row with each file's `struct stat`, or with zeros where the call fails."""
    rows = np.zeros((len(descriptors), _STATUS_BYTES // 8), np.int64)
    for row in range(len(descriptors)):
        if fstat_address and fstat(fstat_address, (descriptors[row], rows[row].ctypes.data)):
            rows[row] = 0
    return rows


@kernel("(uint64, int64[:, ::1], int64[:, ::1])", boundscheck=True, uses=_USES)
def _gather(memcpy_address: int, extents: Ints, spans: Ints) -> Bytes:
    """Check that each span is inside its source's extent, and then copy them all."""
    total = 0
    for row in range(len(spans)):
        start = spans[row, _SPAN_START]
        if not 0 <= start <= spans[row, _SPAN_END] <= extents[spans[row, _SPAN_SOURCE], _SIZE]:
            raise IndexError("a span is outside its run")
        total += spans[row, _SPAN_END] - start
    joined = np.empty(total, np.uint8)
    position = 0
    for row in range(len(spans)):
        source = extents[spans[row, _SPAN_SOURCE], _ADDRESS] + spans[row, _SPAN_START]
        size = spans[row, _SPAN_END] - spans[row, _SPAN_START]
        memcpy(memcpy_address, (joined[position:].ctypes.data, np.uintp(source), size))
        position += size
    return joined

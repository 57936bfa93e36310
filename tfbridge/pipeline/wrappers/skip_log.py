"""Counting and logging the damaged records that `on_error="skip"` passes over."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.errors import ArgumentError, CorruptRecordError
from tfbridge.host import shared_memory
from tfbridge.plan.schedule import EpochPlan

_log = logging.getLogger("tfbridge")

# By default, the larger of these may be skipped.
_DEFAULT_COUNT = 10
_DEFAULT_FRACTION = 0.01

# The shared memory holds its key, then an epoch and a count, then an entry for each record.
_EPOCH = 0
_COUNT = 1
_HEADER_BYTES = shared_memory.KEY_BYTES + 16
_ENTRY_BYTES = 16  # A rank and a record.


class SkipLog:
    """The records that were skipped in the latest epoch, in memory that workers share."""

    def __init__(self, max_skipped: float | None) -> None:
        is_count = isinstance(max_skipped, int) and not isinstance(max_skipped, bool)
        is_fraction = isinstance(max_skipped, float) and max_skipped <= 1
        if max_skipped is not None and not ((is_count or is_fraction) and max_skipped >= 0):
            raise ArgumentError(
                f"max_skipped must be a count or a fraction from 0.0 to 1.0, not {max_skipped!r}"
            )
        self.max_skipped = max_skipped
        key = os.urandom(shared_memory.KEY_BYTES)
        self._memory = shared_memory.SharedMemory.attach(key, _HEADER_BYTES, _HEADER_BYTES)

    def records(self, rank: int) -> Ints:
        """Return the records that this rank has skipped."""
        stored = self._memory.read(_HEADER_BYTES, _ENTRY_BYTES * int(self._header()[_COUNT]))
        ranks, records = np.frombuffer(stored, np.int64).reshape(-1, 2).T
        return np.compress(ranks == rank, records)

    def begin_epoch(self, epoch: int) -> None:
        """Forget the records of any other epoch."""
        with self._memory.locked():
            if self._header()[_EPOCH] != epoch:
                self._header()[:] = epoch, 0

    def add(self, plan: EpochPlan, record: int, problem: str) -> None:
        """Count and log a damaged record, once in an epoch. Raise if there are too many."""
        rank = plan.schedule.rank
        with self._memory.locked():
            known = self.records(rank)
            is_new = record not in known
            if is_new:
                header = self._header()
                entry = np.array([rank, record], np.int64).tobytes()
                self._memory.write(_HEADER_BYTES + _ENTRY_BYTES * header[_COUNT], entry)
                header[_COUNT] += 1
        count = len(known) + is_new
        allowed = self._num_allowed(plan.schedule.num_records / plan.schedule.world_size)
        if count > allowed:
            raise CorruptRecordError(
                f"rank {rank} has met {count} damaged records in epoch {plan.epoch}, and may skip "
                f"{int(allowed)}. Find them with `tfbridge verify`, or raise max_skipped. The "
                f"last: {problem}"
            )
        if is_new:
            _log.warning("tfbridge skipped a record (%d on rank %d): %s", count, rank, problem)

    def leave_out(
        self, noun: str, damaged: Sequence[int], total: int, describe: Callable[[int], str]
    ) -> None:
        """Log the records that are known to be damaged, and give no samples. Raise if too many are.

        `noun` is the word for one of the `total` records, and `describe` says where one is.
        """
        allowed = self._num_allowed(total)
        if len(damaged) > allowed:
            raise CorruptRecordError(
                f"{len(damaged)} {noun}s are damaged, and {int(allowed)} may be skipped. Find them "
                f"with `tfbridge verify`, or raise max_skipped. The first: {describe(damaged[0])}"
            )
        for number in damaged:
            _log.warning("tfbridge left out a damaged %s: %s", noun, describe(number))

    def _num_allowed(self, total: float) -> float:
        if self.max_skipped is None:
            return max(_DEFAULT_COUNT, _DEFAULT_FRACTION * total)
        if isinstance(self.max_skipped, float):
            return self.max_skipped * total
        return self.max_skipped

    def _header(self) -> Ints:
        return np.frombuffer(self._memory.data, np.int64, 2, shared_memory.KEY_BYTES)

"""`on_error="skip"`: counting damaged records, and filling their slots."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.errors import ArgumentError, CorruptRecordError
from tfbridge.host import shared_memory
from tfbridge.host.prefetch import Job
from tfbridge.plan.schedule import Plan, Slots

Result = TypeVar("Result")

_log = logging.getLogger("tfbridge")
_USUAL_COUNT, _USUAL_FRACTION = 10, 0.01
_HEADER = shared_memory.KEY_BYTES + 16  # Then the epoch and a count; then ranks and records.
_MAX_ENTRIES = 1 << 26


class Nothing:
    """Stands for an item that `remainder="uneven"` leaves out, so that it is still counted."""


class Skips:
    """The records skipped in the latest epoch, in memory that workers share."""

    def __init__(self, max_skipped: float | None) -> None:
        is_count = isinstance(max_skipped, int) and not isinstance(max_skipped, bool)
        is_fraction = isinstance(max_skipped, float) and max_skipped <= 1
        if max_skipped is not None and not ((is_count or is_fraction) and max_skipped >= 0):
            raise ArgumentError(
                f"max_skipped must be a count or a fraction from 0.0 to 1.0, not {max_skipped!r}"
            )
        self._limit = max_skipped
        key = os.urandom(shared_memory.KEY_BYTES)
        self._memory = shared_memory.attach(key, _HEADER + 16 * _MAX_ENTRIES, _HEADER)

    def records(self, rank: int) -> Ints:
        count = 2 * int(self._header()[1])
        entries = np.frombuffer(self._memory.data, np.int64, count, _HEADER).reshape(-1, 2)
        return entries[:, 1].compress(entries[:, 0] == rank)

    def begin(self, epoch: int) -> None:
        with self._memory.locked():
            if self._header()[0] != epoch:
                self._header()[:] = epoch, 0

    def note(self, plan: Plan, error: CorruptRecordError) -> None:
        rank, share = plan.schedule.rank, plan.schedule.num_records / plan.schedule.world_size
        with self._memory.locked():
            known, header = self.records(rank), self._header()
            is_new = error._record not in known and header[1] < _MAX_ENTRIES
            if is_new:
                self._memory.write(
                    _HEADER + 16 * header[1], np.array([rank, error._record]).tobytes()
                )
                header[1] += 1
        count, limit = len(known) + is_new, self._limit
        if limit is None or isinstance(limit, float):
            limit = max(_USUAL_COUNT, _USUAL_FRACTION * share) if limit is None else limit * share
        if count > limit:
            raise CorruptRecordError(
                f"rank {rank} has met {count} damaged records in epoch {plan.epoch}, and may skip "
                f"{int(limit)}. Find them with `tfbridge verify`, or raise max_skipped. The last: "
                f"{error}"
            ) from None
        if is_new:
            _log.warning("tfbridge skipped a record (%d on rank %d): %s", count, rank, error)

    def _header(self) -> Ints:
        return np.frombuffer(self._memory.data, np.int64, 2, shared_memory.KEY_BYTES)


def tolerant(job: Job) -> Job:
    """The same job, whose result is the error if a record is damaged."""

    def finish(results: list[Any]) -> Any:
        errors = (result for result in results if isinstance(result, CorruptRecordError))
        return next(errors, None) or _attempt(functools.partial(job.finish, results))

    return Job([functools.partial(_attempt, task) for task in job.tasks], finish)


def _attempt(task: Callable[[], Any]) -> Any:
    try:
        return task()
    except CorruptRecordError as error:
        if error._record is None:
            raise
        return error.with_traceback(None)


def mended(
    skips: Skips,
    plan: Plan,
    slots: Slots,
    decoded: Any,
    decode: Callable[[Slots], Any],
    make: Callable[[Any, Slots], Result],
) -> tuple[Result | None, Ints]:
    """Return `make` of the slots once none is damaged, and which of the slots that stands for."""
    kept, origins, damaged = np.arange(len(slots.records)), slots.places, set()
    while True:
        if not isinstance(decoded, CorruptRecordError):
            decoded = _attempt(functools.partial(make, decoded, slots))
            if not isinstance(decoded, CorruptRecordError):
                return decoded, kept
        skips.note(plan, decoded)
        damaged.add(decoded._record)
        is_hit = slots.records == decoded._record
        if plan.schedule.remainder == "uneven":
            slots, kept = slots.rows(~is_hit), kept[~is_hit]
            if not len(kept):
                return None, kept
        else:
            slots = slots.rows(np.arange(len(kept)))  # A copy.
            for row in np.flatnonzero(is_hit):
                while slots.records[row] in damaged:
                    place = plan.after(int(slots.places[row]))
                    if place == origins[row]:
                        raise CorruptRecordError(f"no record can stand in for {decoded}")
                    for column, (value,) in zip(slots, plan.at(np.array([place]))):
                        column[row] = value
                slots.valid[row] = False
        decoded = decode(slots)

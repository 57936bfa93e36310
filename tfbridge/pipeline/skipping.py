"""`on_error="skip"`: a wrapper that counts damaged records and fills their slots."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.batches.seeding import generators_restored
from tfbridge.errors import ArgumentError, CorruptRecordError, RowError, among
from tfbridge.host import shared_memory
from tfbridge.host.prefetch import Job, run_now
from tfbridge.pipeline.parts import Context, Decode, Decoder, Reader, ReaderWrapper, Traits, located
from tfbridge.pipeline.transforms import Examples
from tfbridge.plan.schedule import EpochPlan, Slots
from tfbridge.records.format.payloads import DamagedFrames, Payloads

_log = logging.getLogger("tfbridge")
_USUAL_COUNT, _USUAL_FRACTION = 10, 0.01
_HEADER = shared_memory.KEY_BYTES + 16  # Then the epoch and a count; then ranks and records.
_MAX_TRANSFORMED_AT_ONCE = 32


class Skips:
    """The records skipped in the latest epoch, in memory that workers share and that grows."""

    def __init__(self, max_skipped: float | None) -> None:
        is_count = isinstance(max_skipped, int) and not isinstance(max_skipped, bool)
        is_fraction = isinstance(max_skipped, float) and max_skipped <= 1
        if max_skipped is not None and not ((is_count or is_fraction) and max_skipped >= 0):
            raise ArgumentError(
                f"max_skipped must be a count or a fraction from 0.0 to 1.0, not {max_skipped!r}"
            )
        self._limit = max_skipped
        self._memory = shared_memory.SharedMemory.attach(
            os.urandom(shared_memory.KEY_BYTES), _HEADER, _HEADER
        )

    @property
    def limit(self) -> float | None:
        """The `max_skipped` that it was given."""
        return self._limit

    def anew(self) -> Skips:
        """Another count, with the same limit."""
        return Skips(self._limit)

    def records(self, rank: int) -> Ints:
        stored = self._memory.read(_HEADER, 16 * int(self._header()[1]))
        entries = np.frombuffer(stored, np.int64).reshape(-1, 2)
        return entries[:, 1].compress(entries[:, 0] == rank)

    def begin(self, epoch: int) -> None:
        with self._memory.locked():
            if self._header()[0] != epoch:
                self._header()[:] = epoch, 0

    def note(self, plan: EpochPlan, record: int, problem: str) -> None:
        """Count and log a damaged record, once an epoch. Raises if there are too many."""
        rank, share = plan.schedule.rank, plan.schedule.num_records / plan.schedule.world_size
        with self._memory.locked():
            known, header = self.records(rank), self._header()
            if is_new := record not in known:
                self._memory.write(_HEADER + 16 * header[1], np.array([rank, record]).tobytes())
                header[1] += 1
        count, limit = len(known) + is_new, self._allowed(share)
        if count > limit:
            raise CorruptRecordError(
                f"rank {rank} has met {count} damaged records in epoch {plan.epoch}, and may skip "
                f"{int(limit)}. Find them with `tfbridge verify`, or raise max_skipped. The last: "
                f"{problem}"
            )
        if is_new:
            _log.warning("tfbridge skipped a record (%d on rank %d): %s", count, rank, problem)

    def leave_out(self, places: Sequence[str], total: int) -> None:
        """Log those of `total` episodes that damage leaves without frames, or raise if too many."""
        if len(places) > self._allowed(total):
            raise CorruptRecordError(
                f"{len(places)} episodes are damaged, and {int(self._allowed(total))} may be "
                f"skipped. Find them with `tfbridge verify`, or raise max_skipped. The first: "
                f"{places[0]}"
            )
        for place in places:
            _log.warning("tfbridge left out a damaged episode: %s", place)

    def _allowed(self, total: float) -> float:
        if self._limit is None:
            return max(_USUAL_COUNT, _USUAL_FRACTION * total)
        return self._limit * total if isinstance(self._limit, float) else self._limit

    def _header(self) -> Ints:
        return np.frombuffer(self._memory.data, np.int64, 2, shared_memory.KEY_BYTES)


@dataclass(frozen=True)
class Skipping:
    """A wrapper whose `Decoded` has other slots than were asked for, where those are damaged."""

    decoder: Decoder
    skips: Skips

    @property
    def traits(self) -> Traits:
        own = self.decoder.traits  # A user's function may find damage too, so it runs at once.
        limit = _MAX_TRANSFORMED_AT_ONCE if own.runs_user_code else own.max_group
        return own._replace(max_group=limit, max_bundle=0)

    def open(self, context: Context) -> Decode:
        decode, is_eager = self.decoder.open(context), self.traits.runs_user_code
        self.skips.begin(context.plan.epoch)

        def job(reader: Reader, slots: Slots) -> Job:
            mending = _Mending(decode, _Remembering(reader), context, self.skips, is_eager)
            tasks, finish, size = mending.tolerant_job(slots)
            size += slots.num_bytes
            return Job(tasks, lambda results: mending.mended(slots, finish(results)), size)

        return job


class _Mending:
    """The search for one group's damaged records, and for those that stand in for them."""

    def __init__(
        self, decode: Decode, reader: _Remembering, context: Context, skips: Skips, is_eager: bool
    ) -> None:
        self._decode, self._reader, self._skips, self._is_eager = decode, reader, skips, is_eager
        self._plan, self._num_threads = context.plan, context.num_threads
        self._damaged: dict[int, str] = {}

    def tolerant_job(self, slots: Slots) -> Job:
        """The job for these slots, whose result is the first `RowError` if there is one."""
        job = self._decode(self._reader, slots)

        def decoded(results: list[Any]) -> Any:
            made = job.finish(results)
            with generators_restored() if self._is_eager else contextlib.nullcontext():
                return Examples(slots, list(made.examples())) if self._is_eager else made

        def finish(results: list[Any]) -> Any:
            failures = (result for result in results if isinstance(result, RowError))
            return next(failures, None) or _attempt(functools.partial(decoded, results))

        return Job([functools.partial(_attempt, task) for task in job.tasks], finish, job.size)

    def mended(self, slots: Slots, outcome: Any) -> Any:
        """The `Decoded` of the slots once none is damaged, given how their first job ended."""
        origins = slots.places
        while isinstance(outcome, RowError):
            is_first_failure = not self._damaged
            rest = self._noted(slots, outcome)
            # A decoder stops at one damaged record. If there are more, find all in one sweep.
            while not is_first_failure and len(rest.records):
                failure = run_now(self._decode_now(rest), self._num_threads)
                rest = self._noted(rest, failure) if failure else rest.rows(slice(0))
            slots = self._without_damage(slots, origins)
            if not len(slots.records):
                return Examples(slots, [])
            outcome = run_now(self.tolerant_job(slots), self._num_threads)
        return outcome

    def _decode_now(self, slots: Slots) -> Job:
        return self.tolerant_job(slots).then(lambda own: own if isinstance(own, RowError) else None)

    def _noted(self, slots: Slots, failure: RowError) -> Slots:
        """Note all the damage that is known, and return the slots after this failure."""
        if not isinstance(failure.error, CorruptRecordError):
            raise located(failure, self._reader, slots)
        found = {int(slots.records[failure.row]): failure.error, **self._reader.recall()}
        for record in dict.fromkeys(slots.records[np.isin(slots.records, list(found))].tolist()):
            if record not in self._damaged:
                self._damaged[record] = f"{self._reader.describe(record)}: {found[record]}"
                self._skips.note(self._plan, record, self._damaged[record])
        rest = slots.rows(slice(failure.row + 1, None))
        return rest.rows(~np.isin(rest.records, list(self._damaged)))

    def _without_damage(self, slots: Slots, origins: Ints) -> Slots:
        is_hit = np.isin(slots.records, list(self._damaged))
        if self._plan.schedule.remainder == "uneven":
            return slots.rows(~is_hit)
        slots = slots.rows(np.arange(len(is_hit)))  # A copy.
        for row in np.flatnonzero(is_hit):
            others = (self._plan.at(np.array([at])) for at in self._plan.stand_ins(origins[row]))
            other = next((own for own in others if own.records[0] not in self._damaged), None)
            if other is None:
                problem = self._damaged[slots.records[row]]
                raise CorruptRecordError(f"no record can stand in for {problem}")
            for column, (value,) in zip(slots, (other.records, [False], other.seeds, other.places)):
                column[row] = value
        return slots


def _attempt(task: Callable[[], Any]) -> Any:
    """The task's result or its `RowError`, without the frames that would keep a batch alive."""
    try:
        return task()
    except RowError as failure:
        failure.error.__context__ = None
        return RowError(failure.row, failure.error.with_traceback(None))


class _Remembering(ReaderWrapper):
    """A reader for one group, which reads no intact record twice once `recall` has been called."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self._reads: list[tuple[Ints, Payloads, dict[int, CorruptRecordError]]] = []
        self._intact: dict[int, memoryview] = {}

    def read(self, samples: Ints) -> Payloads:
        if not self._intact:
            return self._first_read(samples)
        wanted = [self._intact.get(sample) for sample in samples.tolist()]
        if rows := [row for row, payload in enumerate(wanted) if payload is None]:
            with among(rows):
                fresh = self._first_read(samples[rows])
            for row, (start, end) in zip(rows, fresh.spans()):
                wanted[row] = fresh.buffer.data[start:end]
        return Payloads.joined(wanted)

    def recall(self) -> dict[int, CorruptRecordError]:
        """Keep what was read intact since the last call, and return the errors of the rest."""
        damaged = {}
        while self._reads:
            samples, payloads, errors = self._reads.pop()
            data = payloads.buffer.data
            for row, (sample, (start, end)) in enumerate(zip(samples.tolist(), payloads.spans())):
                if row in errors:
                    damaged[sample] = errors[row]
                else:
                    self._intact[sample] = data[start:end]
        return damaged

    def _first_read(self, samples: Ints) -> Payloads:
        try:
            payloads = self.reader.read(samples)
        except DamagedFrames as damage:
            self._reads.append((samples, damage.payloads, damage.errors))
            raise
        self._reads.append((samples, payloads, {}))
        return payloads

"""`on_error="skip"`: a wrapper around a decoder that replaces damaged records with others."""

from __future__ import annotations

import functools
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Union

import numpy as np

from tfbridge.arrays import Ints
from tfbridge.batches.seeding import generators_restored
from tfbridge.errors import CorruptRecordError, RowError, remap_error_rows
from tfbridge.host.prefetch import Job, run_now
from tfbridge.pipeline.outputs import DecodedBatch, OutputSpec, batch_of_samples
from tfbridge.pipeline.protocols import (
    Decoder,
    JobLimits,
    MakeJob,
    PassContext,
    Reader,
    ReaderWrapper,
    add_sample_location,
)
from tfbridge.pipeline.wrappers.skip_log import SkipLog
from tfbridge.plan.schedule import BatchIndices, EpochPlan
from tfbridge.records.format.payloads import DamagedFrames, Payloads

_MAX_TRANSFORMED_AT_ONCE = 32

_Outcome = Union[DecodedBatch, RowError]


@dataclass(frozen=True)
class SkippingDecoder:
    """A `Decoder` that gives other samples than it was asked for, where those are damaged.

    Under `remainder="uneven"`, it leaves the damaged ones out instead.
    """

    decoder: Decoder[Any]
    skip_log: SkipLog

    @property
    def output(self) -> OutputSpec:
        return self.decoder.output

    @property
    def job_limits(self) -> JobLimits:
        limits = self.decoder.job_limits._replace(max_bundled_samples=0)
        if self.output.runs_user_code:  # The results of a whole group are then held at once.
            return limits._replace(max_samples=_MAX_TRANSFORMED_AT_ONCE)
        return limits

    def open(self, context: PassContext) -> MakeJob[Any]:
        assert context.plan is not None, "random access does not skip"
        self.skip_log.begin_epoch(context.plan.epoch)
        make_inner_job = self.decoder.open(context)
        shared = _SharedByGroups(
            make_inner_job,
            context.plan,
            context.num_threads,
            self.skip_log,
            self.output.runs_user_code,
        )

        def make_job(reader: Reader[object], indices: BatchIndices) -> Job:
            repair = _GroupRepair(shared, _RememberingReader(reader))
            job = repair.tolerant_job(indices).then(functools.partial(repair.finish, indices))
            # The reader keeps the payloads until the job is finished.
            return job._replace(size=job.size + indices.num_bytes)

        return make_job


class _SharedByGroups(NamedTuple):
    make_job: MakeJob[Any]
    plan: EpochPlan
    num_threads: int
    skip_log: SkipLog
    runs_user_code: bool


class _GroupRepair:
    """Finds the damaged records of one group, and the replacement for each."""

    def __init__(self, shared: _SharedByGroups, reader: _RememberingReader) -> None:
        self._shared = shared
        self._reader = reader
        self._problems: dict[int, str] = {}  # By damaged record.

    def tolerant_job(self, indices: BatchIndices) -> Job:
        """Return the job for these samples. It returns its first `RowError`, and does not raise."""
        job = self._shared.make_job(self._reader, indices)

        def decode(results: list[Any]) -> DecodedBatch:
            decoded: DecodedBatch = job.finish(results)
            if not self._shared.runs_user_code:
                return decoded
            with generators_restored():  # A user's function may find damage too, so run it now.
                return batch_of_samples(indices, list(decoded.as_samples()))

        def finish(results: list[Any]) -> object:
            for result in results:
                if isinstance(result, RowError):
                    return result
            return _result_or_error(functools.partial(decode, results))

        tasks = [functools.partial(_result_or_error, task) for task in job.tasks]
        return Job(tasks, finish, job.size)

    def finish(self, indices: BatchIndices, outcome: _Outcome) -> DecodedBatch:
        """Given the outcome of the first job, decode again until no sample is damaged."""
        planned_places = indices.places
        while isinstance(outcome, RowError):
            has_failed_before = bool(self._problems)
            unchecked = self._log_damage(indices, outcome)
            if has_failed_before:
                self._find_all_damage(unchecked)
            indices = self._without_damage(indices, planned_places)
            if not indices.num_rows:
                return batch_of_samples(indices, [])
            outcome = self._decode_now(indices)
        return outcome

    def _find_all_damage(self, unchecked: BatchIndices) -> None:
        """Go through the samples once. A decoder stops at the first damaged one."""
        while unchecked.num_rows:
            outcome = self._decode_now(unchecked)
            if not isinstance(outcome, RowError):
                return
            unchecked = self._log_damage(unchecked, outcome)

    def _decode_now(self, indices: BatchIndices) -> _Outcome:
        outcome: _Outcome = run_now(self.tolerant_job(indices), self._shared.num_threads)
        return outcome

    def _log_damage(self, indices: BatchIndices, failure: RowError) -> BatchIndices:
        """Log all damage that is known. Return the other samples that come after this failure."""
        if not isinstance(failure.error, CorruptRecordError):
            raise add_sample_location(failure, self._reader, indices)
        errors = {int(indices.records[failure.row]): failure.error, **self._reader.take_errors()}
        for record in indices.records.tolist():
            if record in errors and record not in self._problems:
                problem = f"{self._reader.describe(record)}: {errors[record]}"
                self._problems[record] = problem
                identity = _identify_damage(record, errors[record])
                self._shared.skip_log.add(self._shared.plan, identity, problem)
        later = indices.rows(slice(failure.row + 1, None))
        return later.rows(~np.isin(later.records, list(self._problems)))

    def _without_damage(self, indices: BatchIndices, planned_places: Ints) -> BatchIndices:
        is_damaged = np.isin(indices.records, list(self._problems))
        if self._shared.plan.schedule.remainder == "uneven":
            return indices.rows(~is_damaged)
        repaired = indices.rows(np.arange(indices.num_rows))  # A copy.
        for row in np.flatnonzero(is_damaged):
            replacement = self._find_replacement(planned_places[row], indices.records[row])
            repaired.records[row] = replacement.records[0]
            repaired.seeds[row] = replacement.seeds[0]
            repaired.places[row] = replacement.places[0]
            repaired.valid[row] = False
        return repaired

    def _find_replacement(self, place: int, damaged_record: int) -> BatchIndices:
        plan = self._shared.plan
        for other_place in plan.replacement_places(place):
            candidate = plan.at(np.array([other_place]))
            if candidate.records[0] not in self._problems:
                return candidate
        raise CorruptRecordError(f"no record can stand in for {self._problems[damaged_record]}")


def _identify_damage(sample: int, error: CorruptRecordError) -> int:
    """Return a number for the damaged record: the sample's own, unless others share the record."""
    if error.shared_record:
        return ~zlib.crc32(os.fsencode(error.shared_record))
    return sample


def _result_or_error(task: Callable[[], Any]) -> object:
    """Return the task's result, or its `RowError` without the traceback that holds the batch."""
    try:
        return task()
    except RowError as failure:
        failure.error.__context__ = None
        return RowError(failure.row, failure.error.with_traceback(None))


class _Read(NamedTuple):
    records: Ints
    payloads: Payloads
    errors: dict[int, CorruptRecordError]  # By row.


class _RememberingReader(ReaderWrapper[Any]):
    """A reader for one group, which keeps whole records so that a retry need not read them again.

    Payloads of any other kind are read again.
    """

    def __init__(self, reader: Reader[object]) -> None:
        super().__init__(reader)
        self._reads: list[_Read] = []
        self._intact: dict[int, memoryview] = {}  # By record. Filled only after a failure.

    def read(self, indices: BatchIndices) -> Any:
        if not self._intact:
            return self._read_and_remember(indices)
        payloads = [self._intact.get(record) for record in indices.records.tolist()]
        missing_rows = [row for row, payload in enumerate(payloads) if payload is None]
        if len(missing_rows) == len(payloads):
            return self._read_and_remember(indices)
        if missing_rows:
            with remap_error_rows(missing_rows):
                fresh = self._read_and_remember(indices.rows(missing_rows))
            for row, (start, end) in zip(missing_rows, fresh.spans()):
                payloads[row] = fresh.buffer.data[start:end]
        return Payloads.joined(payloads)

    def take_errors(self) -> dict[int, CorruptRecordError]:
        """Keep the intact records that were read since the last call. Return the others' errors."""
        errors_by_record = {}
        while self._reads:
            records, payloads, errors = self._reads.pop()
            data = payloads.buffer.data
            for row, (start, end) in enumerate(payloads.spans()):
                record = int(records[row])
                if row in errors:
                    errors_by_record[record] = errors[row]
                else:
                    self._intact[record] = data[start:end]
        return errors_by_record

    def _read_and_remember(self, indices: BatchIndices) -> Any:
        try:
            payloads = self.reader.read(indices)
        except DamagedFrames as damage:
            self._reads.append(_Read(indices.records, damage.payloads, damage.errors))
            raise
        if isinstance(payloads, Payloads):
            self._reads.append(_Read(indices.records, payloads, {}))
        return payloads

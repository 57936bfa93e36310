"""Wrappers that make one source and one decoder of those of several datasets, the *members*.

A mixture numbers its samples through all members. Member m has those from `bases[m]` on.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Ints, run_bounds, run_index
from tfbridge.errors import remap_error_rows
from tfbridge.host.buffers import PAGEABLE
from tfbridge.host.prefetch import Job
from tfbridge.pipeline.batch_builder import BatchBuilder
from tfbridge.pipeline.outputs import (
    DecodedBatch,
    OutputSpec,
    ReadySamples,
    batch_of_samples,
    mixed_collate,
)
from tfbridge.pipeline.protocols import (
    Decoder,
    JobLimits,
    MakeJob,
    PassContext,
    Prefetcher,
    Reader,
    ReaderWrapper,
    Source,
    SourceInfo,
    split_for_device,
)
from tfbridge.pipeline.stages import Stage
from tfbridge.plan.schedule import BatchIndices, RecordRun
from tfbridge.records.sources.held_windows import Preloaded


class MixedSource:
    """A `Source` of several, from which an epoch takes `counts` samples."""

    def __init__(self, sources: Sequence[Source[object]], counts: Sequence[int]) -> None:
        self._sources = sources
        infos = [source.info for source in sources]
        self.bases = run_bounds([int(info.shard_bounds[-1]) for info in infos])
        self.info = _mixed_info(infos, counts, self.bases)

    def open(self, shuffle: bool | str, num_workers: int = 1) -> Reader[object]:
        readers = [source.open(shuffle, num_workers) for source in self._sources]
        return _MixedReader(readers, self.bases)


def _mixed_info(infos: Sequence[SourceInfo], counts: Sequence[int], bases: Ints) -> SourceInfo:
    shard_bounds = [info.shard_bounds + base for info, base in zip(infos, bases)]
    epoch_bytes = [
        count * info.num_bytes // int(info.shard_bounds[-1]) for info, count in zip(infos, counts)
    ]
    # Saved states hold the digest and the marks, so how they are made must never change.
    digests = ",".join(f"{info.digest}:{count}" for info, count in zip(infos, counts))
    marks = [f"{info.stream_mark}{member}" for member, info in enumerate(infos) if info.stream_mark]
    return SourceInfo(
        shard_bounds=np.unique(np.concatenate(shard_bounds)),
        num_bytes=sum(epoch_bytes),
        digest=hashlib.sha256(digests.encode()).hexdigest()[:32],
        is_remote=any(info.is_remote for info in infos),
        slowness=next((info.slowness for info in infos if info.slowness), None),
        stream_mark="".join(marks),
        samples=tuple(samples for info in infos for samples in info.samples),
        mix_counts=tuple(map(int, counts)),
        catalogs=tuple(catalog for info in infos for catalog in info.catalogs),
    )


class _MixedReader:
    """Passes each call on to the readers of the members. It is its own `Prefetcher`."""

    def __init__(self, readers: list[Reader[object]], bases: Ints) -> None:
        self._readers = readers
        self._bases = bases

    @property
    def prefetcher(self) -> Prefetcher:
        return self

    def read(self, indices: BatchIndices) -> object:
        """Read samples that are all of one member, as each member has its own decoder."""
        member = int(run_index(self._bases, indices.records[0]))
        return self._readers[member].read(_shifted(indices, -self._bases[member]))

    def sizes(self, samples: Ints) -> Ints:
        sizes = np.empty_like(samples)
        for member, rows in _rows_by_member(self._bases, samples):
            sizes[rows] = self._readers[member].sizes(samples[rows] - self._bases[member])
        return sizes

    def describe(self, sample: int) -> str:
        member = int(run_index(self._bases, sample))
        return self._readers[member].describe(sample - int(self._bases[member]))

    def close(self) -> None:
        for reader in self._readers:
            reader.close()

    def advise(self, samples: Ints) -> None:
        for member, rows in _rows_by_member(self._bases, samples):
            if prefetcher := self._readers[member].prefetcher:
                prefetcher.advise(samples[rows] - self._bases[member])

    def preload(self, runs: Sequence[RecordRun], wants_memory: bool) -> Preloaded:
        parts = []
        for reader, base, end in zip(self._readers, self._bases.tolist(), self._bases[1:]):
            member_runs = [(stream, run - base) for stream, run in runs if base <= run[0] < end]
            if member_runs and reader.prefetcher:
                parts.append(reader.prefetcher.preload(member_runs, wants_memory))

        def release() -> None:
            for part in parts:
                part.release()

        return Preloaded(any(part.is_in_memory for part in parts), release)


class _MemberReader(ReaderWrapper[Any]):
    """The mixture's reader as a member's decoder sees it, with samples numbered from 0."""

    def __init__(self, reader: Reader[object], base: int) -> None:
        super().__init__(reader)
        self._base = base

    def read(self, indices: BatchIndices) -> object:
        return self.reader.read(_shifted(indices, self._base))

    def sizes(self, samples: Ints) -> Ints:
        return self.reader.sizes(samples + self._base)

    def describe(self, sample: int) -> str:
        return self.reader.describe(sample + self._base)


class _MemberJob(NamedTuple):
    rows: Ints  # Where the member's samples are in the mixture's batch.
    job: Job


class _MemberBatch(NamedTuple):
    rows: Ints
    decoded: DecodedBatch


@dataclass(frozen=True)
class MixedDecoder:
    """A `Decoder` that leaves each sample to the decoder of its member."""

    decoders: Sequence[Decoder[Any]]
    bases: Ints

    @property
    def output(self) -> OutputSpec:
        outputs = [decoder.output for decoder in self.decoders]
        first = outputs[0]
        randomness = max(output.randomness for output in outputs)
        if all(first.can_merge_with(output) for output in outputs):
            return replace(first, randomness=randomness)
        collate = functools.reduce(mixed_collate, [output.sample_collate for output in outputs])
        return OutputSpec(
            ReadySamples(),
            collate=collate,
            has_fixed_shapes=False,
            randomness=randomness,
            trees=tuple(tree for output in outputs for tree in output.trees),
        )

    @property
    def job_limits(self) -> JobLimits:
        all_limits = [decoder.job_limits for decoder in self.decoders]
        return JobLimits(
            decodes_images=any(limits.decodes_images for limits in all_limits),
            max_samples=min(limits.max_samples for limits in all_limits),
            max_bytes=min(limits.max_bytes for limits in all_limits),
        )

    def split_for_device(self) -> tuple[Decoder[Any], Stage] | None:
        """Split the members' decoders, if one stage can finish a batch of them all."""
        splits = [split for decoder in self.decoders if (split := split_for_device(decoder))]
        if len(splits) < len(self.decoders) or not self.output.arrays:
            return None
        decoders, stages = zip(*splits)
        mixed = MixedDecoder(decoders, self.bases)
        if not mixed.output.arrays or any(stage != stages[0] for stage in stages):
            return None
        return mixed, stages[0]

    def open(self, context: PassContext) -> MakeJob[Any]:
        # The members share one budget, and their batches are copied.
        read_ahead = context.read_ahead // len(self.decoders)
        member_context = context._replace(read_ahead=read_ahead, memory=PAGEABLE)
        job_makers = [decoder.open(member_context) for decoder in self.decoders]
        output = self.output
        combine: Callable[[BatchIndices, list[_MemberBatch]], DecodedBatch] = _interleave_samples
        if output.arrays:
            combine = functools.partial(_merge_arrays, BatchBuilder(output, context.memory))

        def make_job(reader: Reader[object], indices: BatchIndices) -> Job:
            parts = []
            for member, rows in _rows_by_member(self.bases, indices.records):
                base = int(self.bases[member])
                member_indices = _shifted(indices.rows(rows), -base)
                job = job_makers[member](_MemberReader(reader, base), member_indices)
                parts.append(_MemberJob(rows, job))
            return _join_jobs(parts).then(functools.partial(combine, indices))

        return make_job


def _shifted(indices: BatchIndices, offset: int) -> BatchIndices:
    return indices._replace(records=indices.records + offset)


def _rows_by_member(bases: Ints, samples: Ints) -> list[tuple[int, Ints]]:
    """Return each member that has some of the samples, and the rows of those."""
    members = run_index(bases, samples)
    return [(member, np.flatnonzero(members == member)) for member in np.unique(members).tolist()]


def _join_jobs(parts: list[_MemberJob]) -> Job:
    """Return one job that does those of all members, and gives a `_MemberBatch` for each."""
    tasks = [remap_error_rows(rows)(task) for rows, job in parts for task in job.tasks]

    def finish(results: list[Any]) -> list[_MemberBatch]:
        batches = []
        start = 0
        for rows, job in parts:
            stop = start + len(job.tasks)
            with remap_error_rows(rows):
                batches.append(_MemberBatch(rows, job.finish(results[start:stop])))
            start = stop
        return batches

    return Job(tasks, finish, sum(job.size for _, job in parts))


def _merge_arrays(
    builder: BatchBuilder, indices: BatchIndices, parts: list[_MemberBatch]
) -> DecodedBatch:
    merged = builder.allocate(indices)
    for rows, decoded in parts:
        for merged_array, array in zip(merged.values, decoded.values):
            merged_array[rows] = array
    return merged


def _interleave_samples(indices: BatchIndices, parts: list[_MemberBatch]) -> DecodedBatch:
    def samples_of(part: _MemberBatch) -> Iterator[object]:
        with remap_error_rows(part.rows):
            yield from part.decoded.as_samples()

    iterator_by_row = {}
    for part in parts:
        iterator_by_row.update(dict.fromkeys(part.rows.tolist(), samples_of(part)))
    samples = (next(iterator_by_row[row]) for row in range(indices.num_rows))
    return batch_of_samples(indices, samples)

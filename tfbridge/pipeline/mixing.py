"""Wrappers that make one source and one decoder of several. Samples are numbered through all."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfbridge.arrays import Ints, bounds, owners, runs
from tfbridge.errors import among
from tfbridge.host.buffers import BufferPool
from tfbridge.host.prefetch import Job
from tfbridge.pipeline.parts import (
    Contents,
    Context,
    Decode,
    Decoded,
    Decoder,
    Reader,
    ReaderWrapper,
    Source,
    Traits,
)
from tfbridge.pipeline.transforms import Examples
from tfbridge.plan.schedule import Run, Slots
from tfbridge.records.format.payloads import Payloads


class MixedSource:
    """A `Source` of several, of which an epoch takes `counts` samples. They start at `bases`."""

    def __init__(self, sources: Sequence[Source], counts: Sequence[int]) -> None:
        self._sources, members = sources, [source.contents for source in sources]
        sizes = [int(own.shard_bounds[-1]) for own in members]
        self.bases = bounds(sizes)
        shard_bounds = [own.shard_bounds + base for own, base in zip(members, self.bases)]
        digests = ",".join(f"{own.digest}:{count}" for own, count in zip(members, counts))
        self.contents = Contents(
            np.unique(np.concatenate(shard_bounds)),
            sum(count * own.num_bytes // size for count, own, size in zip(counts, members, sizes)),
            hashlib.sha256(digests.encode()).hexdigest()[:32],
            any(own.is_remote for own in members),
            next((own.slowness for own in members if own.slowness), None),
            "".join(f"{own.stream_mark}{n}" for n, own in enumerate(members) if own.stream_mark),
            tuple(samples for member in members for samples in member.samples),
            tuple(map(int, counts)),
        )

    def open(self, shuffle: bool | str, num_workers: int = 1) -> Reader:
        return _MixedReader([own.open(shuffle, num_workers) for own in self._sources], self.bases)


class _MixedReader:
    def __init__(self, readers: list[Reader], bases: Ints) -> None:
        self._readers, self._bases = readers, bases

    def read(self, samples: Ints) -> Payloads:
        """The payloads of samples that are all of one source, as each has its own decoder."""
        member = int(owners(self._bases, samples[0]))
        return self._readers[member].read(samples - self._bases[member])

    def member(self, number: int) -> Reader:
        return self._readers[number]

    def sizes(self, samples: Ints) -> Ints:
        sizes = np.empty_like(samples)
        for member, rows in _divided(self._bases, samples):
            sizes[rows] = self._readers[member].sizes(samples[rows] - self._bases[member])
        return sizes

    def describe(self, sample: int) -> str:
        member = int(owners(self._bases, sample))
        return self._readers[member].describe(sample - int(self._bases[member]))

    def advise(self, samples: Ints) -> None:
        for member, rows in _divided(self._bases, samples):
            self._readers[member].advise(samples[rows] - self._bases[member])

    def preload(self, key: int, runs: Sequence[Run], is_wanted: bool) -> bool:
        is_held = False
        for reader, base, end in zip(self._readers, self._bases.tolist(), self._bases[1:]):
            if own := [(lane, run - base) for lane, run in runs if base <= run[0] < end]:
                is_held |= reader.preload(key, own, is_wanted)
        return is_held

    def release_before(self, key: int) -> None:
        for reader in self._readers:
            reader.release_before(key)

    def close(self) -> None:
        for reader in self._readers:
            reader.close()


def _renumbered(reader: Any, member: int, base: int) -> Reader:
    """A member's reader, whose reads still go through any wrappers of the mixture's."""
    return ReaderWrapper(reader.member(member), read=lambda samples: reader.read(samples + base))


@dataclass(frozen=True)
class MixedDecoder:
    """A `Decoder` that leaves each sample to the decoder of its source."""

    decoders: Sequence[Decoder]
    bases: Ints

    @property
    def traits(self) -> Traits:
        members = [decoder.traits for decoder in self.decoders]
        is_alike = members[0].layout is not None and len({own.layout for own in members}) == 1
        collate = members[0].collate if len({own.collate for own in members}) == 1 else None
        is_alike &= all(own.has_batches for own in members)
        return Traits(
            decodes_images=any(own.decodes_images for own in members),
            max_group=min(own.max_group for own in members),
            max_group_bytes=min(own.max_group_bytes for own in members),
            has_batches=is_alike,
            has_fixed_shapes=is_alike,
            runs_user_code=any(own.runs_user_code for own in members),
            collate=collate,
        )

    def open(self, context: Context) -> Decode:
        # The members share one budget.
        context = context._replace(read_ahead=context.read_ahead // len(self.decoders))
        decodes = [decoder.open(context) for decoder in self.decoders]
        buffers = BufferPool() if self.traits.has_batches else None

        def job(reader: Reader, slots: Slots) -> Job:
            parts = []
            for member, rows in _divided(self.bases, slots.records):
                base, own = int(self.bases[member]), slots.rows(rows)
                own = own._replace(records=own.records - base)
                parts.append((rows, decodes[member](_renumbered(reader, member, base), own)))

            def finish(results: list[Any]) -> Decoded:
                shares = runs(results, np.array([len(own.tasks) for _, own in parts]))
                made = [(rows, among(rows)(own.finish)(r)) for (rows, own), r in zip(parts, shares)]
                if buffers is None:
                    return Examples(slots, _interleaved(made))
                return _merged(slots, made, buffers)

            tasks = [among(rows)(task) for rows, own in parts for task in own.tasks]
            return Job(tasks, finish, sum(own.size for _, own in parts))

        return job


def _divided(bases: Ints, samples: Ints) -> list[tuple[int, Ints]]:
    """Each member that has some of the samples, and their rows."""
    members = owners(bases, samples)
    return [(own, np.flatnonzero(members == own)) for own in np.unique(members).tolist()]


def _interleaved(parts: list[tuple[Ints, Decoded]]) -> Iterator[Any]:
    def examples_of(rows: Ints, decoded: Decoded) -> Iterator[Any]:
        with among(rows):
            yield from decoded.examples()

    turns = {}
    for rows, decoded in parts:
        turns.update(dict.fromkeys(rows.tolist(), examples_of(rows, decoded)))
    return (next(turns[row]) for row in range(len(turns)))


def _merged(slots: Slots, parts: list[tuple[Ints, Any]], buffers: BufferPool) -> Decoded:
    """One `Rendered` or `FrameArrays` of several that have the same layout."""
    first, size = parts[0][1], len(slots.records)
    kinds = enumerate(first.arrays)
    arrays = [buffers.empty((size, *own.shape[1:]), own.dtype.name, n) for n, own in kinds]
    for rows, rendered in parts:
        for whole, own in zip(arrays, rendered.arrays):
            whole[rows] = own
    return first._replace(slots=slots, arrays=arrays)  # type: ignore[no-any-return]

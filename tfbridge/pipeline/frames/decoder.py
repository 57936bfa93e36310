"""The decoder of frames: numbers from the table, and the other values from the shards."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfbridge.arrays import Array
from tfbridge.backends.selection import Backend
from tfbridge.episodes.normalizing import Normalizer
from tfbridge.episodes.tables import Table
from tfbridge.errors import among
from tfbridge.features.cache import Cache
from tfbridge.host.buffers import BufferPool
from tfbridge.host.prefetch import Job
from tfbridge.pipeline.frames import layout as keys
from tfbridge.pipeline.frames.layout import FrameArrays, Layout
from tfbridge.pipeline.frames.pictures import Treatment
from tfbridge.pipeline.frames.source import FrameReader
from tfbridge.pipeline.frames.values import Filler
from tfbridge.pipeline.frames.windows import Shown, Steps, Windows
from tfbridge.pipeline.parts import Context, Decode, Traits
from tfbridge.plan.schedule import Slots

# Threads share a batch, in tasks large enough to make their fixed costs small.
_VALUES_A_TASK, _MAX_GROUP = 64, 32


@dataclass(frozen=True)
class FrameDecoder:
    """A `Decoder` for a `FrameSource`. The mappings are by the table's keys."""

    table: Table
    windows: Windows
    shown: Sequence[Shown]
    treatments: Mapping[str, Treatment]
    normalizers: Mapping[str, Normalizer]
    caches: Mapping[str, Cache]
    backend: Backend

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout.of(self.shown, self.treatments, self.normalizers)

    @property
    def traits(self) -> Traits:
        outputs, is_heavy = self.layout.outputs, any(map(self._is_large, self.shown))
        is_fixed = not any(None in own.shape for own in outputs)
        traits = Traits(
            is_heavy, has_fixed_shapes=is_fixed, is_random=True, layout=frozenset(outputs)
        )
        return traits._replace(max_group=_MAX_GROUP) if is_heavy else traits

    def open(self, context: Context) -> Decode:
        fillers = {
            key: Filler(key, self.table, own, self.backend, self.caches.get(key))
            for key, own in self.treatments.items()
            if own.key.readings or own.size or own.views
        }
        large, buffers = [own for own in self.shown if self._is_large(own)], BufferPool()
        small = [own for own in self.shown if not self._is_large(own)]
        frames_a_task = max(_VALUES_A_TASK // max(sum(own.offsets.size for own in large), 1), 1)
        held = [own.held for own in self.layout.outputs]
        frame_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in held)
        places = {name: self.layout.places(name) for name in self.layout.names}

        def job(reader: Any, slots: Slots) -> Job:
            size = len(slots.records)
            steps = self.windows.steps(self.table, slots.records, slots.seeds)
            arrays = [buffers.empty((size, *own[0]), own[1], n) for n, own in enumerate(held)]
            named = {name: [arrays[n] for n in own] for name, own in places.items()}
            batch = _Batch(self, fillers, reader, slots, steps, named)
            tasks: list[Callable[[], None]] = [functools.partial(batch.fill_small, small)]
            for first in range(0, size * bool(large), frames_a_task):
                tasks.append(
                    functools.partial(batch.fill, large, slice(first, first + frames_a_task))
                )
            made = FrameArrays(slots, self.layout, arrays)
            return Job(tasks, lambda _: made, size * frame_bytes + slots.num_bytes * bool(large))

        return job

    def _is_large(self, shown: Shown) -> bool:
        """Whether a key's values are worth dividing among threads: all but numbers and text."""
        key, size, views, _, _ = self.treatments[shown.key]
        stored = (own.column.leaf.form.dtype if own else "uint8" for own in key.readings)
        return bool(size or views) or any(dtype != "bytes" for dtype in stored)


@dataclass(frozen=True)
class _Batch:
    """One batch while it is filled. `arrays` has those of each key."""

    decoder: FrameDecoder
    fillers: Mapping[str, Filler]
    reader: FrameReader
    slots: Slots
    steps: Steps
    arrays: Mapping[str, list[Array]]

    def fill_small(self, shown: Sequence[Shown]) -> None:
        episodes, rows, goals, firsts, _ = self.steps
        indexes = keys.EPISODE_INDEX, keys.FRAME_INDEX, keys.GOAL_INDEX
        for name, values in zip(indexes, (episodes, rows - firsts, goals - firsts)):
            if name != keys.GOAL_INDEX or self.decoder.windows.goal:
                self.arrays[name][0][...] = values
        self.fill(shown, slice(None))

    def fill(self, shown: Sequence[Shown], frames: slice) -> None:
        table, steps = self.decoder.table, self.steps.part(frames)
        table.load(steps.episodes)
        for own in shown:
            (rows, is_pad), filler = own.rows(steps), self.fillers.get(own.key)
            outs, count = [array[frames] for array in self.arrays[own.name]], own.offsets.size
            is_optional = self.decoder.treatments[own.key].is_optional
            if own.is_windowed or is_optional:
                is_missing = filler is not None and is_optional and filler.is_missing(rows)
                self.arrays[own.name + keys.PAD][0][frames] = is_pad | is_missing
            if filler is None:
                values = table.column(own.key)[rows]
                normalizer = self.decoder.normalizers.get(own.key)
                outs[0][...] = values if normalizer is None else normalizer(values)
                continue
            flat = [out.reshape(rows.size, *out.shape[rows.ndim :]) for out in outs]
            seeds = self.slots.seeds[frames].repeat(count)
            with among(np.arange(len(self.slots.records))[frames].repeat(count)):
                filler.fill(self.reader, rows.ravel(), seeds, flat)

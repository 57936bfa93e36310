"""The decoder of frames: it copies numbers from the table, and decodes the other values."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tfbridge.arrays import Array
from tfbridge.backends.selection import Backend
from tfbridge.episodes.batches.image_options import ImageOptions
from tfbridge.episodes.batches.outputs import (
    EPISODE_INDEX,
    FRAME_INDEX,
    GOAL_INDEX,
    PAD_SUFFIX,
    frame_output,
)
from tfbridge.episodes.batches.source import FramePayloads
from tfbridge.episodes.batches.values import ValueDecoder
from tfbridge.episodes.batches.windows import Windows, WindowSpec
from tfbridge.episodes.normalizing import Normalizer
from tfbridge.episodes.table import Table
from tfbridge.errors import remap_error_rows
from tfbridge.features.cache import Cache
from tfbridge.host.counters import READ, timed
from tfbridge.host.prefetch import Job
from tfbridge.pipeline.batch_builder import BatchBuilder, FillTask, split_rows
from tfbridge.pipeline.outputs import OutputSpec
from tfbridge.pipeline.protocols import JobLimits, MakeJob, PassContext, Reader
from tfbridge.plan.schedule import BatchIndices

# Threads share a batch, in tasks that are large enough to make their fixed costs small.
_LARGE_VALUES_PER_TASK = 64
_CACHED_VALUES_PER_TASK = 128  # These are only copied, so the fixed costs weigh more.
_MAX_GROUP_FRAMES = 32


@dataclass(frozen=True)
class FrameDecoder:
    """A `Decoder[FramePayloads]`. `specs` has a frame's keys. The mappings are by table key."""

    table: Table
    windows: Windows
    specs: Sequence[WindowSpec]
    image_options: Mapping[str, ImageOptions]
    normalizers: Mapping[str, Normalizer]
    caches: Mapping[str, Cache]
    backend: Backend

    @functools.cached_property
    def output(self) -> OutputSpec:
        return frame_output(self.specs, self.image_options, self.normalizers)

    @property
    def job_limits(self) -> JobLimits:
        if self._large_values_per_frame:
            return JobLimits(decodes_images=True, max_samples=_MAX_GROUP_FRAMES)
        return JobLimits()

    def open(self, context: PassContext) -> MakeJob[FramePayloads]:
        builder = BatchBuilder(self.output, context.memory)
        filler = _Filler(self)
        num_large = self._large_values_per_frame
        values_per_task = self._large_values_per_task

        def make_job(reader: Reader[FramePayloads], indices: BatchIndices) -> Job:
            chunks = [range(indices.num_rows)]
            tasks = [FillTask(filler.fill_numbers, chunks)]
            if num_large:
                chunks = split_rows(indices.num_rows, max(values_per_task // num_large, 1))
            if filler.has_values_to_decode:
                fill_values = functools.partial(filler.fill_values, reader)
                tasks += [FillTask(fill_values, [chunk]) for chunk in chunks]
            return builder.job(indices, tasks, indices.num_bytes if num_large else 0)

        return make_job

    @property
    def _large_values_per_frame(self) -> int:
        """The values of a frame that are worth dividing among threads: all but numbers and text."""
        return sum(
            spec.offsets.size for spec in self.specs if self.image_options[spec.key].is_large
        )

    @property
    def _large_values_per_task(self) -> int:
        return _CACHED_VALUES_PER_TASK if self.caches else _LARGE_VALUES_PER_TASK


class _Filler:
    """Fills the arrays of batches during one pass. Any thread may use it."""

    def __init__(self, decoder: FrameDecoder) -> None:
        self._decoder = decoder
        self._table = decoder.table
        self._value_decoders = {
            key: ValueDecoder(key, decoder.table, options, decoder.backend, decoder.caches.get(key))
            for key, options in decoder.image_options.items()
            if options.needs_decoding
        }
        self.has_values_to_decode = bool(self._value_decoders)
        self._array_numbers: dict[str, list[int]] = {}  # By name. A list of views has several.
        for number, spec in enumerate(decoder.output.arrays):
            self._array_numbers.setdefault(spec.name, []).append(number)

    def fill_numbers(self, indices: BatchIndices, arrays: list[Array]) -> None:
        """Fill the indexes of the frames, and the keys whose numbers the table holds."""
        windows = self._decoder.windows
        positions = windows.positions(self._table, indices.records, indices.seeds)
        self._table.load(positions.episodes)
        self._array(arrays, EPISODE_INDEX)[...] = positions.episodes
        self._array(arrays, FRAME_INDEX)[...] = positions.rows - positions.firsts
        if windows.goal:
            self._array(arrays, GOAL_INDEX)[...] = positions.goals - positions.firsts
        for spec in self._decoder.specs:
            if spec.key in self._value_decoders:
                continue
            rows, is_pad = spec.rows(positions)
            values = self._table.column(spec.key)[rows]
            if normalizer := self._decoder.normalizers.get(spec.key):
                values = normalizer(values)
            self._array(arrays, spec.name)[...] = values
            if spec.is_windowed:
                self._array(arrays, spec.name + PAD_SUFFIX)[...] = is_pad

    def fill_values(
        self, reader: Reader[FramePayloads], indices: BatchIndices, arrays: list[Array]
    ) -> None:
        """Read some frames, and fill the keys whose values must be decoded, such as images."""
        with timed(READ):
            payloads = reader.read(indices)
        for spec in self._decoder.specs:
            value_decoder = self._value_decoders.get(spec.key)
            if value_decoder is None:
                continue
            rows, is_pad = spec.rows(payloads.positions)
            is_optional = self._decoder.image_options[spec.key].is_optional
            if is_optional:
                is_pad = is_pad | value_decoder.is_missing(rows)
            if is_optional or spec.is_windowed:
                self._array(arrays, spec.name + PAD_SUFFIX)[...] = is_pad
            # The value decoder sees the windows of all frames end to end.
            views = [arrays[number] for number in self._array_numbers[spec.name]]
            flat_views = [view.reshape(rows.size, *view.shape[rows.ndim :]) for view in views]
            frame_of_value = np.arange(indices.num_rows).repeat(spec.offsets.size)
            stored = payloads.stored.get(spec.key, {})
            with remap_error_rows(frame_of_value):
                value_decoder.fill(stored, rows.ravel(), indices.seeds[frame_of_value], flat_views)

    def _array(self, arrays: list[Array], name: str) -> Array:
        return arrays[self._array_numbers[name][0]]

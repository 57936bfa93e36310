"""Filling a batch with the values that are not plain numbers: decoded, resized and augmented."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Ints, UInts, objects, owners
from tfbridge.backends.resizing import resized
from tfbridge.backends.selection import Backend
from tfbridge.episodes.readings import Reading
from tfbridge.episodes.tables import Table
from tfbridge.errors import CorruptRecordError, FeatureError, RowError, among
from tfbridge.features.cache import Cache
from tfbridge.features.fields import Field
from tfbridge.pipeline.frames.pictures import Treatment
from tfbridge.pipeline.frames.source import FrameReader
from tfbridge.plan.hashing import CAMERA, derive_key, keyed
from tfbridge.tfds.leaves import require_shape
from tfbridge.vision.augmenting import Augmenter, Target
from tfbridge.vision.decode import decode_rgba, decode_with
from tfbridge.vision.jpeg_header import AlikeJpegs
from tfbridge.vision.pillow_formats import with_channels
from tfbridge.vision.scratch import scratch


class Filler:
    """What makes the values of one key in one pass. Any thread may use it."""

    def __init__(
        self, name: str, table: Table, treatment: Treatment, backend: Backend, cache: Cache | None
    ) -> None:
        self._name, self._table, self._treatment, self._cache = name, table, treatment, cache
        self._key = key = treatment.key
        self._decode_image = functools.partial(decode_with, pixels=backend.image_decoder())
        self._is_quick = [own is not None and own.is_stored_colour for own in key.readings]
        self._headers = AlikeJpegs()
        self._jpegs = backend.jpeg_decoder() if any(self._is_quick) else None
        self._resize = backend.lanczos() if treatment.is_colour else None
        # Cameras differ in their draws. Saved states refer to this.
        self._camera = derive_key(CAMERA, zlib.crc32(name.encode()))
        self._augmenter = None
        if treatment.views:
            views = [(own.view.code, own.encoding) for own in treatment.views]
            self._augmenter = Augmenter(backend, views)

    def is_missing(self, rows: Ints) -> Any:
        """Whether each row of an optional key has no image."""
        if self._name not in self._table.keys:
            return np.ones(rows.shape, bool)
        return self._table.column(self._name)["size"][rows] == 0

    def fill(self, reader: FrameReader, rows: Ints, seeds: UInts, outs: Sequence[Array]) -> None:
        """Write each row's value to its place in each view's array, or raise `RowError`."""
        stage = outs[0] if self._augmenter is None else self._stage(len(rows))
        distinct, firsts, inverse = np.unique(rows, return_index=True, return_inverse=True)
        with among(firsts):
            if self._cache is None:
                self._make(reader, distinct, stage, firsts.tolist())
            else:
                make = functools.partial(self._made, reader)
                (cached,) = self._cache.through(distinct, make, may_share=True)
                for slot, value in zip(firsts.tolist(), cached.values):
                    self._put(value.copy() if stage.dtype == object else value, stage, slot)
        for slot, first in enumerate(firsts[inverse].tolist()):
            if slot != first:
                stage[slot] = stage[first]
        if self._augmenter is not None:
            own_seeds = keyed(self._camera, seeds)  # type: ignore[arg-type]
            self._augmenter.from_pixels(dict(enumerate(stage)), own_seeds, list(map(Target, outs)))

    def _stage(self, count: int) -> Array:
        """Room for images as RGBA, which is how they are augmented."""
        if None in self._key.shape:
            return np.empty(count, object)
        shape: Any = (count, *self._key.shape[:2], 4)
        memory, size = scratch().frames, math.prod(shape)
        return memory[:size].reshape(shape) if size <= len(memory) else np.empty(shape, np.uint8)

    def _made(self, reader: FrameReader, rows: Ints) -> list[Field]:
        """The values of some rows, as a cache keeps them."""
        shape: Any = self._key.shape
        stage = (
            np.empty(len(rows), object) if None in shape else np.empty((len(rows), *shape), "u1")
        )
        self._make(reader, rows, stage, range(len(rows)))
        return [Field(objects([value[..., : shape[2]] for value in stage]))]

    def _make(self, reader: FrameReader, rows: Ints, stage: Array, slots: Sequence[int]) -> None:
        if self._name not in self._table.keys:
            stage[...] = 0
            return
        entries, readings = self._table.column(self._name)[rows], self._key.readings
        if not readings:  # The table holds them.
            for slot, value in zip(slots, entries):
                self._put(self._sized(value.astype(self._key.dtype)), stage, slot)
            return
        episodes = owners(self._table.bounds, rows)
        chosen = self._table.choices(self._name, rows).tolist()
        try:
            stored = reader.values(episodes, entries)
        except RowError as failure:
            at = failure.row
            raise self._failure(at, episodes, rows, readings[chosen[at]], failure.error) from None
        for at, (slot, number, data) in enumerate(zip(slots, chosen, stored)):
            try:
                self._write(number, data, stage, slot)
            except (CorruptRecordError, FeatureError) as error:
                raise self._failure(at, episodes, rows, readings[number], error) from None

    def _write(self, number: int, data: memoryview, stage: Array, slot: int) -> None:
        reading = self._key.readings[number]
        if reading is None or (self._treatment.is_optional and not len(data)):
            stage[slot] = 0
        elif self._is_quick[number] and stage.ndim > 1:
            rgba = decode_rgba(data, scratch().pixels, self._headers, self._jpegs)
            require_shape(reading.column.item.shape, (*rgba.shape[:2], 3))
            self._resize(rgba, stage[slot])  # type: ignore[misc]
        else:
            value = reading.value(data, self._decode_image)
            self._put(
                value.decode() if self._key.dtype == "str" else self._sized(value), stage, slot
            )

    def _sized(self, value: Any) -> Any:
        size = self._treatment.size
        if size is None:
            return value
        if not value.size:
            raise FeatureError(f"expected pixels to resize, found the shape {value.shape}.")
        if self._resize is None:  # As dlimp does, depth is not given the ringing of Lanczos.
            return resized(value, size, "lanczos3" if value.dtype == np.uint8 else "bilinear")
        self._resize(with_channels(value, 4), image := np.empty((*size, 3), np.uint8))
        return image

    def _put(self, value: Any, stage: Array, slot: int) -> None:
        if stage.ndim == 1 and stage.dtype == object:
            stage[slot] = with_channels(value, 4) if self._augmenter else value
        elif self._augmenter and stage.shape[-1] == 4:
            stage[slot, ..., :3] = value
        else:
            stage[slot] = value

    def _failure(
        self, at: int, episodes: Ints, rows: Ints, reading: Reading | None, error: Any
    ) -> RowError:
        step, stored = rows[at] - self._table.bounds[episodes[at]], reading and reading.column.key
        kind = FeatureError if isinstance(error, FeatureError) else CorruptRecordError
        return RowError(
            at, kind(f"key {self._name!r} of step {step} (feature {stored!r}): {error}")
        )

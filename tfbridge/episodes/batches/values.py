"""Decoding, resizing and augmenting the values of one key that are not plain numbers."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Ints, Mask, UInts, object_array
from tfbridge.backends.selection import Backend
from tfbridge.episodes.batches.image_options import ImageOptions
from tfbridge.episodes.table import Table
from tfbridge.errors import (
    CorruptRecordError,
    FeatureError,
    RowError,
    prefix_message,
    remap_error_rows,
)
from tfbridge.features.cache import Cache
from tfbridge.features.fields import Field
from tfbridge.images.augment.augmenter import Augmenter, Destination
from tfbridge.images.codecs.decode import decode_rgba
from tfbridge.images.codecs.jpeg_header import CachingJpegReader
from tfbridge.images.codecs.loading import load_codecs, load_jpeg_decoder
from tfbridge.images.codecs.pillow_formats import with_channels
from tfbridge.images.resizing.filters import resize_array
from tfbridge.images.resizing.loading import load_lanczos
from tfbridge.images.scratch import scratch
from tfbridge.plan.hashing import CAMERA, derive_key, hash_with_key
from tfbridge.tfds.leaves import require_shape

StoredValues = Mapping[int, memoryview]  # The bytes of some values, by their rows in the table.


class ValueDecoder:
    """Makes the values of one key of a table during one pass. Any thread may use it.

    Its methods write into `out`, an array with a slot for each value. If sizes vary, or the values
    are text, each slot holds an object.
    """

    def __init__(
        self, key: str, table: Table, options: ImageOptions, backend: Backend, cache: Cache | None
    ) -> None:
        self._key = key
        self._table = table
        self._options = options
        self._cache = cache
        self._spec = options.spec
        self._decode_image = load_codecs(backend).decode
        # For each of the key's readers: whether it gives a stored colour image, unchanged.
        self._is_stored_colour = [
            reader is not None and reader.is_stored_colour for reader in self._spec.readers
        ]
        self._jpeg_headers = CachingJpegReader()
        self._jpeg_decoder = load_jpeg_decoder(backend) if any(self._is_stored_colour) else None
        self._resize_colour = load_lanczos(backend) if options.is_colour else None
        # Cameras differ in their draws. Saved states depend on this key.
        self._camera_key = derive_key(CAMERA, zlib.crc32(key.encode()))
        self._augmenter = None
        if options.views:
            self._augmenter = Augmenter(backend, [view.program for view in options.views])

    def is_missing(self, rows: Ints) -> Mask:
        """Return whether each row of an optional key has no image."""
        if self._key not in self._table.keys:
            return np.ones(rows.shape, bool)
        is_empty: Mask = self._table.column(self._key)["size"][rows] == 0
        return is_empty

    def fill(self, stored: StoredValues, rows: Ints, seeds: UInts, views: Sequence[Array]) -> None:
        """Write the value of each table row to its slot in each view, or raise `RowError`."""
        out = views[0] if self._augmenter is None else self._rgba_buffer(len(rows))
        # Windows overlap, so each distinct row is decoded once, into the first slot that shows it.
        distinct_rows, first_slots, inverse = np.unique(
            rows, return_index=True, return_inverse=True
        )
        with remap_error_rows(first_slots):
            if self._cache is None:
                self._decode_rows(stored, distinct_rows, out, first_slots.tolist())
            else:
                decode = functools.partial(self._decode_for_cache, stored, distinct_rows)
                (cached,) = self._cache.get_or_decode(distinct_rows, decode, may_share=True)
                for slot, value in zip(first_slots.tolist(), cached.values):
                    self._put(value.copy() if out.dtype == object else value, out, slot)
        for slot, first_slot in enumerate(first_slots[inverse].tolist()):
            if slot != first_slot:
                out[slot] = out[first_slot]
        if self._augmenter is not None:
            camera_seeds = hash_with_key(self._camera_key, seeds)  # type: ignore[arg-type]
            draws = self._augmenter.new_draws(camera_seeds)
            self._augmenter.from_pixels(dict(enumerate(out)), draws, list(map(Destination, views)))

    def _rgba_buffer(self, num_images: int) -> Array:
        """Return room for images as RGBA, which is how they are augmented."""
        height, width = self._spec.shape[:2]
        if height is None or width is None:
            return np.empty(num_images, object)
        shape = (num_images, height, width, 4)
        memory = scratch().frames
        if math.prod(shape) > len(memory):
            return np.empty(shape, np.uint8)
        return memory[: math.prod(shape)].reshape(shape)

    def _decode_for_cache(self, stored: StoredValues, rows: Ints, misses: Ints) -> list[Field]:
        """Return the images of `rows[misses]` as a cache keeps them: resized, not augmented."""
        shape: Any = self._spec.shape
        if None in shape:
            out = np.empty(len(misses), object)
        else:
            out = np.empty((len(misses), *shape), np.uint8)
        self._decode_rows(stored, rows[misses], out, range(len(misses)))
        channels = shape[2]
        return [Field(object_array([image[..., :channels] for image in out]))]

    def _decode_rows(
        self, stored: StoredValues, rows: Ints, out: Array, slots: Sequence[int]
    ) -> None:
        table = self._table
        if self._key not in table.keys:  # An optional camera that this dataset lacks.
            out[...] = 0
            return
        if not self._spec.readers:  # The table holds the numbers, which are only resized.
            for slot, value in zip(slots, table.column(self._key)[rows]):
                self._put(self._resized(value.astype(self._spec.dtype)), out, slot)
            return
        reader_numbers = table.reader_numbers(self._key, rows).tolist()
        for position, row in enumerate(rows.tolist()):
            try:
                self._decode_value(reader_numbers[position], stored[row], out, slots[position])
            except (CorruptRecordError, FeatureError) as error:
                location = table.describe_value(self._key, row)
                raise RowError(position, prefix_message(error, location)) from None

    def _decode_value(self, reader_number: int, data: memoryview, out: Array, slot: int) -> None:
        reader = self._spec.readers[reader_number]
        if reader is None or (self._options.is_optional and not len(data)):
            out[slot] = 0
        elif self._is_stored_colour[reader_number] and self._resize_colour and out.ndim > 1:
            # The usual case goes straight into the batch, with no array in between.
            rgba = decode_rgba(data, scratch().pixels, self._jpeg_headers, self._jpeg_decoder)
            require_shape(reader.column.item.shape, (*rgba.shape[:2], 3))
            self._resize_colour(rgba, out[slot])
        elif self._spec.dtype == "str":
            self._put(reader.read(data).decode(), out, slot)
        else:
            self._put(self._resized(reader.read(data, self._decode_image)), out, slot)

    def _resized(self, value: Any) -> Any:
        size = self._options.size
        if size is None:
            return value
        if not value.size:
            raise FeatureError(f"expected pixels to resize, found the shape {value.shape}.")
        if self._resize_colour is None:
            # As in dlimp, depth is resized bilinearly, because Lanczos would add ringing.
            return resize_array(value, size, "lanczos3" if value.dtype == np.uint8 else "bilinear")
        image = np.empty((*size, 3), np.uint8)
        self._resize_colour(with_channels(value, 4), image)
        return image

    def _put(self, value: Any, out: Array, slot: int) -> None:
        is_rgba = self._augmenter is not None
        if out.ndim == 1 and out.dtype == object:
            out[slot] = with_channels(value, 4) if is_rgba else value
        elif is_rgba and out.shape[-1] == 4:
            out[slot, ..., :3] = value
        else:
            out[slot] = value

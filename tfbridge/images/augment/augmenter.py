"""Making the views of `Images`: draw each image's operations, decode what they need, run them.

A view is the image that one transform makes of a record. An area is a part of an image as its top,
left, bottom and right. A region is one as its top, left, height and width.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfbridge.arrays import Array, Bytes, Ints, Mask, UInts
from tfbridge.backends.selection import Backend
from tfbridge.errors import (
    CorruptRecordError,
    FeatureError,
    RowError,
)
from tfbridge.host.counters import TRANSFORM, count_as, timed
from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Encoding, Rows
from tfbridge.images.augment.draws import Annotations, Draws, Program, size_after
from tfbridge.images.augment.protocols import load_augment_kernels
from tfbridge.images.codecs.decode import decode_like_pillow
from tfbridge.images.codecs.jpeg import salvage_rows
from tfbridge.images.codecs.jpeg_header import MAGIC, read_jpeg
from tfbridge.images.codecs.ordinary_jpegs import OrdinaryJpegs
from tfbridge.images.scratch import scratch

_SMALL_IMAGE_BYTES = 1 << 17


class Destination(NamedTuple):
    """Where one view of some images goes.

    Attributes:
        images: has a row for each image. If it holds objects, each becomes a new array of the bits
            of the values.
        erasures: if given, gets the bytes of each image's `ERASE` operations.
    """

    images: Array
    erasures: Array | None = None


class Augmenter:
    """Runs a backend's kernels for some views, each given by its code and its encoding."""

    def __init__(self, backend: Backend, views: Sequence[tuple[code.Code, Encoding]]) -> None:
        programs = [program for program, _ in views]
        self._kernels = load_augment_kernels(backend, programs)
        self._encodings = [encoding for _, encoding in views]
        self._programs = list(map(Program.of, programs))
        kinds = {kind for program in programs for kind in code.kinds_in(program)}
        self._prepared = self._kernels.prepare(kinds)

    def new_draws(self, seeds: UInts, annotations: Annotations | None = None) -> Draws:
        """Return the draws for images with these seeds, which the other methods will make."""
        return Draws(self._kernels, self._programs, seeds, annotations)

    def from_encoded(
        self, data: memoryview, spans: Ints, draws: Draws, destinations: Sequence[Destination]
    ) -> None:
        """Fill the destinations from the image in each span of `data`, or raise `RowError`.

        Of the JPEGs that the backend's own decoder takes, only the needed area is decoded, and
        their operations are drawn together. Other images are decoded whole.
        """
        jpegs = OrdinaryJpegs(data, spans, self._kernels.jpegs)
        with timed(TRANSFORM):
            areas = draws.draw(jpegs.sizes)
        corners = areas[:, :2]
        regions = np.hstack([corners, areas[:, 2:] - corners])
        write = self._make_writer(draws, regions, destinations)
        is_done = self._run_in_one_call(jpegs, draws, areas, regions, destinations)
        other_rows = []
        for row in np.flatnonzero(~is_done).tolist():
            pixels = jpegs.decode(row, areas[row], False)
            if pixels is None:
                other_rows.append(row)
            else:
                with timed(TRANSFORM):
                    write(pixels, row)
        self._from_whole_images(other_rows, data, spans, draws, destinations)

    def from_pixels(
        self, images: Mapping[int, Bytes], draws: Draws, destinations: Sequence[Destination]
    ) -> None:
        """Fill some rows of the destinations from whole RGBA images, or raise `RowError`."""
        regions = np.zeros((len(draws.sizes), 4), np.int64)
        regions[list(images), 2:] = [image.shape[:2] for image in images.values()]
        with timed(TRANSFORM):
            draws.draw(regions[:, 2:].copy())
            write = self._make_writer(draws, regions, destinations)
            for row, image in images.items():
                write(_as_packed_pixels(image), row)

    def _from_whole_images(
        self,
        rows: list[int],
        data: memoryview,
        spans: Ints,
        draws: Draws,
        destinations: Sequence[Destination],
    ) -> None:
        """Decode the images of these rows whole, and fill the destinations from them."""
        memory = scratch().pixels
        # Small images wait to be drawn together, as drawing for one costs more than its pixels.
        waiting: dict[int, Bytes] = {}
        for row in rows:
            start, stop = spans[row]
            try:
                rgba = _decode_whole(data[start:stop], draws, row, memory)
            except (CorruptRecordError, FeatureError) as error:
                raise RowError(row, error) from None
            is_small = rgba.nbytes <= _SMALL_IMAGE_BYTES
            waiting[row] = rgba.copy() if is_small else rgba  # The next image reuses the memory.
            if not is_small or row == rows[-1]:
                self.from_pixels(waiting, draws, destinations)
                waiting = {}

    def _run_in_one_call(
        self,
        jpegs: OrdinaryJpegs,
        draws: Draws,
        areas: Ints,
        regions: Ints,
        destinations: Sequence[Destination],
    ) -> Mask:
        """Decode and run all the JPEGs in one call without the GIL. Return which rows were done.

        That is possible only for one view of one size.
        """
        decoder = self._kernels.jpegs
        run_jpegs = self._kernels.run_jpegs
        images = destinations[0].images
        if not (decoder and run_jpegs) or len(destinations) > 1 or images.dtype.hasobject:
            return np.zeros(len(regions), bool)
        encoding = self._encodings[0]
        is_done, run_seconds = run_jpegs(
            jpegs.data,
            jpegs.spans,
            areas,
            decoder.memory(),
            regions,
            draws.views[0].operations,
            scratch().work.view(np.int32),
            self._prepared,
            encoding.tables,
            encoding.item_size,
            encoding.planar,
            images.reshape(-1).view(np.uint8),
        )
        count_as(TRANSFORM, run_seconds)
        return is_done

    def _make_writer(
        self, draws: Draws, regions: Ints, destinations: Sequence[Destination]
    ) -> Callable[[Array, int], None]:
        """Fill the erasures. Return a function of an image's pixels and row that writes its views.

        Whatever does not depend on the image is looked up here, once.
        """
        run = self._kernels.run
        prepared = self._prepared
        work = scratch().work.view(np.int32)
        views = []
        for view, encoding, (images, erasures) in zip(draws.views, self._encodings, destinations):
            batch = None
            if not images.dtype.hasobject:
                batch = images.reshape(-1).view(np.uint8)
            views.append((view.operations, encoding, batch, images))
            if erasures is not None:
                _fill_erasures(view.operations, erasures)

        def write(pixels: Array, row: int) -> None:
            for operations, encoding, batch, images in views:
                if batch is None:  # Sizes vary, so each image is a batch of its own.
                    images[row] = _new_image(operations[row], encoding)
                    out = images[row].reshape(-1).view(np.uint8)
                    out_row = 0
                else:
                    out = batch
                    out_row = row
                tables, item_size, planar = encoding
                run(
                    pixels,
                    regions,
                    operations,
                    row,
                    work,
                    prepared,
                    tables,
                    item_size,
                    planar,
                    out,
                    out_row,
                )

        return write


def _decode_whole(encoded: memoryview, draws: Draws, row: int, memory: Bytes) -> Bytes:
    """Decode a row's image as RGBA. A truncated JPEG is accepted if it has the needed rows."""
    try:
        return decode_like_pillow(encoded, memory)
    except CorruptRecordError:
        if encoded[:3] != MAGIC:
            raise
    jpeg = read_jpeg(encoded)
    _, _, bottom, _ = draws.draw_one(row, (jpeg.height, jpeg.width))
    return salvage_rows(jpeg, int(bottom), is_fast=False)


def _fill_erasures(operations: Rows, erasures: Array) -> None:
    """Store the bytes of the `ERASE` operations of each image that has been drawn."""
    kinds = operations[..., op.KIND]
    is_drawn = kinds[:, 0] != op.END
    erasures[is_drawn] = b""
    is_erase = kinds == op.ERASE
    for row in np.flatnonzero(is_erase.any(axis=1)).tolist():
        erasures[row] = operations[row, is_erase[row]].tobytes()


def _as_packed_pixels(rgba: Bytes) -> Array:
    """Return an image as the kernels take it: flat, with an int32 for each pixel."""
    return np.ascontiguousarray(rgba).reshape(-1).view(np.int32)


def _new_image(operations: Rows, encoding: Encoding) -> Array:
    """Allocate the result of one image's operations, as integers that hold its values' bits."""
    height, width = size_after(operations)
    channels = encoding.tables.shape[1]
    dtype = "u1" if encoding.item_size == 1 else f"i{encoding.item_size}"
    if encoding.planar:
        return np.empty((channels, height, width), dtype)
    return np.empty((height, width, channels), dtype)

"""Making the views of `Images`: draw each image's operations, decode what they need, run them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbridge import limits
from tfbridge.arrays import Array, Bytes, Ints, Mask, UInts
from tfbridge.backends.selection import Backend
from tfbridge.errors import CorruptRecordError, FeatureError, RowError, remap_error_rows
from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.drawing.operations import Encoding, Rows
from tfbridge.images.augment.protocols import load_augment_kernels
from tfbridge.images.codecs.decode import decode_like_pillow
from tfbridge.images.codecs.jpeg import salvage_rows
from tfbridge.images.codecs.jpeg_header import MAGIC, read_jpeg
from tfbridge.images.codecs.ordinary_jpegs import OrdinaryJpegs
from tfbridge.images.scratch import scratch

# A lowered limit is meant for stored images, and should not refuse an ordinary transform.
_ALWAYS_ALLOWED_PIXELS = 1 << 26
_MAX_HELD_BYTES = 1 << 17


class Target(NamedTuple):
    """Where one view of some images goes.

    `images` has a row for each. If it holds objects, each becomes a new array of the bits of the
    values. `erasures`, if given, gets the bytes of each image's `ERASE` rows.
    """

    images: Array
    erasures: Array | None = None


class _Drawn(NamedTuple):
    rows: list[Rows]  # For each view.
    areas: Ints


class Augmenter:
    """A backend's kernels, made ready for the code and the encoding of each view."""

    def __init__(self, backend: Backend, views: Sequence[tuple[code.Code, Encoding]]) -> None:
        self._kernels = kernels = load_augment_kernels(backend, [own for own, _ in views])
        self._encodings = [encoding for _, encoding in views]
        self._programs = [(code.assembled(own), code.most_operations(own)) for own, _ in views]
        self._prepared = kernels.prepare({kind for own, _ in views for kind in code.kinds_in(own)})

    def from_encoded(
        self, data: memoryview, spans: Ints, seeds: UInts, targets: Sequence[Target]
    ) -> None:
        """Fill the targets from the image in each span of `data`, or raise `RowError`.

        Ordinary JPEGs are drawn together. For one view of one size, they are also decoded and run
        in one call without the GIL.
        """
        jpegs, memory = OrdinaryJpegs(data, spans, self._kernels.jpegs), scratch().pixels
        drawn = self._drawn(jpegs.sizes, seeds)
        areas, others = drawn.areas, []
        places = np.hstack([areas[:, :2], areas[:, 2:] - areas[:, :2]])
        write = self._writer(drawn, places, targets)
        for row in np.flatnonzero(~self._run_together(jpegs, drawn, places, targets)).tolist():
            if (words := jpegs.decode(row, areas[row], False)) is None:
                others.append(row)
            else:
                write(words, row)
        # Small images are drawn together too, as drawing for one costs more than its pixels.
        held: dict[int, Bytes] = {}
        for row in others:
            try:
                with remap_error_rows([row]):
                    rgba = self._decode(data[slice(*spans[row])], seeds[row : row + 1], memory)
            except (CorruptRecordError, FeatureError) as error:
                raise RowError(row, error) from None
            is_small = rgba.nbytes <= _MAX_HELD_BYTES
            held[row] = rgba.copy() if is_small else rgba
            if not is_small or row == others[-1]:
                self.from_pixels(held, seeds, targets)
                held = {}

    def from_pixels(
        self, images: Mapping[int, Bytes], seeds: UInts, targets: Sequence[Target]
    ) -> None:
        """Fill some rows of the targets from whole RGBA images, or raise `RowError`."""
        places = np.zeros((len(seeds), 4), np.int64)
        places[list(images), 2:] = [image.shape[:2] for image in images.values()]
        write = self._writer(self._drawn(places[:, 2:].copy(), seeds), places, targets)
        for row, image in images.items():
            write(_words(image), row)

    def _decode(self, encoded: memoryview, seed: UInts, memory: Bytes) -> Bytes:
        """Decode an image as RGBA. Of a JPEG that was cut short, the needed rows will do."""
        try:
            return decode_like_pillow(encoded, memory)
        except CorruptRecordError:
            if encoded[:3] != MAGIC:
                raise
        jpeg = read_jpeg(encoded)
        bottom = int(self._drawn(np.array([[jpeg.height, jpeg.width]]), seed).areas[0, 2])
        return salvage_rows(jpeg, bottom, is_fast=False)

    def _drawn(self, sizes: Ints, seeds: UInts) -> _Drawn:
        drawn, seeds = _Drawn([], np.zeros((len(sizes), 4), np.int64)), np.array(seeds)
        most_pixels = max(limits.current["image_pixels"], _ALWAYS_ALLOWED_PIXELS)
        for view, (program, length) in enumerate(self._programs):
            drawn.rows.append(rows := np.zeros((len(sizes), length, op.COLUMNS)))
            unsuited = self._kernels.draw(
                program, view, sizes, seeds, most_pixels, rows, drawn.areas
            )
            if unsuited >= 0:
                raise RowError(unsuited, _unsuited(rows[unsuited], sizes[unsuited]))
        return drawn

    def _run_together(
        self, jpegs: OrdinaryJpegs, drawn: _Drawn, places: Ints, targets: Sequence[Target]
    ) -> Mask:
        """Fill the rows that one call can, and return which those are."""
        decoder, run, images = self._kernels.jpegs, self._kernels.run_jpegs, targets[0].images
        if decoder is None or run is None or len(targets) > 1 or images.dtype.hasobject:
            return np.zeros(len(places), bool)
        source = jpegs.data, jpegs.spans, drawn.areas, decoder.memory(), places, drawn.rows[0]
        work, batch = scratch().work.view(np.int32), images.reshape(-1).view(np.uint8)
        return run(*source, work, self._prepared, *self._encodings[0], batch)

    def _writer(self, drawn: _Drawn, places: Ints, targets: Sequence[Target]) -> Any:
        """Return a function of an image's pixels and its row, which writes all its views."""
        run, prepared, work = self._kernels.run, self._prepared, scratch().work.view(np.int32)
        views = []
        for rows, encoding, (images, erasures) in zip(drawn.rows, self._encodings, targets):
            batch = None if images.dtype.hasobject else images.reshape(-1).view(np.uint8)
            views.append((rows, *encoding, batch, images))
            if erasures is not None:
                erasures[rows[:, 0, op.KIND] != op.END] = b""
                for row in np.flatnonzero((rows[..., op.KIND] == op.ERASE).any(1)).tolist():
                    erasures[row] = rows[row, rows[row, :, op.KIND] == op.ERASE].tobytes()

        def write(words: Array, row: int) -> None:
            for rows, tables, item_size, planar, batch, images in views:
                out, slot = batch, row
                if out is None:
                    images[row] = _new_image(rows[row], Encoding(tables, item_size, planar))
                    out, slot = images[row].reshape(-1).view(np.uint8), 0
                run(words, places, rows, row, work, prepared, tables, item_size, planar, out, slot)

        return write


def _words(rgba: Bytes) -> Array:
    return np.ascontiguousarray(rgba).reshape(-1).view(np.int32)


def _new_image(rows: Rows, encoding: Encoding) -> Array:
    end = rows[rows[:, op.KIND].argmin()]
    size, channels = (int(end[op.HEIGHT]), int(end[op.WIDTH])), encoding.tables.shape[1]
    shape = (channels, *size) if encoding.planar else (*size, channels)
    return np.empty(shape, "u1" if encoding.item_size == 1 else f"i{encoding.item_size}")


def _unsuited(rows: Rows, stored: Ints) -> Any:
    """Return the error for an image whose operations end in a failure."""
    failure = rows[rows[:, op.KIND].argmax()].astype(np.int64)
    found, wanted = (" x ".join(map(str, failure[at : at + 2])) for at in (op.HEIGHT, op.INSET))
    if failure[op.KIND] == op.TOO_LARGE:
        return limits.refusal("image_pixels", f"more while resizing {found} to {wanted}")
    if not failure[op.INSET]:
        problem = "which a resize would leave with none. Give it a fixed height and width"
    else:
        problem = f"where it needs {wanted}. Resize or pad before it, as pad_if_needed=True does"
    return FeatureError(
        f"the image of {stored[0]} x {stored[1]} is too small for the transform: a step gets "
        f"{found} pixels, {problem}."
    )

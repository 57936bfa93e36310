"""The stage of `Images(on_device="normalize")`, which runs on the device of a `Loader`.

It turns levels into floats and erases patches, with the values that the host would have given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tfbridge.arrays import Array
from tfbridge.images.augment.drawing import operations as op
from tfbridge.images.augment.outputs import ImageOutput
from tfbridge.images.augment.reading.transform import encoding_of


class FinishOnDevice:
    """Finishes a batch whose first part has, for each view, its uint8 images and their erasures."""

    def __init__(self, views: Sequence[ImageOutput], has_view_list: bool) -> None:
        self._views = views
        self._has_view_list = has_view_list

    def __call__(self, batch: tuple[Any, ...]) -> tuple[Any, ...]:
        unfinished, *others = batch
        images = [
            _finish_view(levels, erasures, view.tables, view.encoding.planar)
            for view, (levels, erasures) in zip(self._views, unfinished)
        ]
        return images if self._has_view_list else images[0], *others

    def __eq__(self, other: object) -> bool:
        """A mixture finishes the images of all its datasets with one stage, so they must agree."""
        return isinstance(other, FinishOnDevice) and self._table_bits() == other._table_bits()

    def _table_bits(self) -> object:
        return [
            (view.tables.dtype, encoding_of(view.tables, planar=True).tables.tobytes())
            for view in self._views
        ]


def _finish_view(levels: Tensor, erasures: Sequence[bytes], tables: Tensor, planar: bool) -> Tensor:
    """Return one view of a batch as [N, C, H, W].

    `levels` is [N, H, W, C] unless `planar`, and the result keeps that order in memory. `erasures`
    has the bytes of each image's `ERASE` operations.
    """
    values = tables.to(levels.device).flatten()
    end = tables.shape[1] * op.TABLE_SIZE
    table_starts = torch.arange(0, end, op.TABLE_SIZE, dtype=torch.int32, device=levels.device)
    if planar:
        table_starts = table_starts.view(-1, 1, 1)
    images = values.index_select(0, (levels + table_starts).flatten()).view(levels.shape)
    if not planar:
        images = images.movedim(3, 1)
    patches = [np.frombuffer(erasure).reshape(-1, op.COLUMNS) for erasure in erasures]
    # An image's patches may overlap, so all first patches are erased, then all second ones.
    for turn in range(max(map(len, patches), default=0)):
        rows = [row for row, image_patches in enumerate(patches) if len(image_patches) > turn]
        operations = np.array([patches[row][turn] for row in rows], np.int64)
        _erase(images, rows, operations, values)
    return images


def _erase(images: Tensor, rows: list[int], operations: Array, values: Tensor) -> None:
    """Put a patch of noise in each of these rows of `images`, as its row of `operations` says."""
    _, num_channels, _, width = images.shape
    heights = operations[:, op.RECT_SIZE]
    widths = operations[:, op.RECT_SIZE + 1]
    areas = heights * widths
    num_pixels = int(areas.sum())
    columns = [
        rows,
        areas,
        areas.cumsum() - areas,
        widths,
        operations[:, op.RECT_START],
        operations[:, op.RECT_START + 1],
        operations[:, op.TABLE],
        operations[:, op.KEY],
        operations[:, op.IS_PER_PIXEL],
    ]
    by_patch = torch.from_numpy(np.array(columns, np.int64)).to(images.device)
    # From here on, there is a value for each erased pixel. No other pixel is touched.
    by_pixel = by_patch.repeat_interleave(by_patch[1], dim=1, output_size=num_pixels)
    row, _, first_pixel, patch_width, top, left, table, key, is_per_pixel = by_pixel
    number = torch.arange(num_pixels, device=images.device) - first_pixel
    y = top + number // patch_width
    x = left + number % patch_width
    channel = torch.arange(num_channels, device=images.device)[:, None]
    position = 3 * (y * width + x) * is_per_pixel + channel
    table_start = (table * num_channels + channel) * op.TABLE_SIZE
    images[row, channel, y, x] = values[table_start + op.noise_index(key, position)]

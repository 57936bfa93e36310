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
    has the bytes of each image's `ERASE` operations. Clips have an axis of frames after the first.
    """
    if levels.ndim == 5:
        num_clips, num_frames = levels.shape[:2]
        frame_erasures = [erasure for erasure in erasures for _ in range(num_frames)]
        frames = _finish_view(levels.flatten(0, 1), frame_erasures, tables, planar)
        return frames.view(num_clips, num_frames, *frames.shape[1:])
    values = tables.to(levels.device).flatten()
    channels = torch.arange(tables.shape[1], device=levels.device).view(-1, 1, 1)
    table_starts = (channels if planar else channels.flatten()).int() * op.TABLE_SIZE
    images = values.index_select(0, (levels + table_starts).flatten()).view(levels.shape)
    if not planar:
        images = images.movedim(3, 1)
    patches = [np.frombuffer(erasure).reshape(-1, op.COLUMNS) for erasure in erasures]
    # An image's patches may overlap, so all first patches are erased, then all second ones.
    for turn in range(max(map(len, patches), default=0)):
        rows = [row for row, image_patches in enumerate(patches) if len(image_patches) > turn]
        operations = np.array([patches[row][turn] for row in rows], np.int64)
        images[rows] = _erase(images[rows], operations, values, channels)
    return images


def _erase(images: Tensor, operations: Array, values: Tensor, channels: Tensor) -> Tensor:
    """Return the images with one patch of noise in each, as its row of `operations` says."""
    height, width = images.shape[2:]
    y = torch.arange(height, device=images.device)[:, None]
    x = torch.arange(width, device=images.device)
    # Indexed by a column, this has a value for each image that broadcasts over its pixels.
    patch = torch.from_numpy(operations).to(images.device).T[..., None, None, None]
    down = y - patch[op.RECT_START]
    across = x - patch[op.RECT_START + 1]
    is_inside = (down >= 0) & (down < patch[op.RECT_SIZE])
    is_inside = is_inside & (across >= 0) & (across < patch[op.RECT_SIZE + 1])
    positions = 3 * (y * width + x) * patch[op.IS_PER_PIXEL] + channels
    table_starts = (patch[op.TABLE] * len(channels) + channels) * op.TABLE_SIZE
    noise = values[table_starts + op.noise_index(patch[op.KEY], positions)]
    return torch.where(is_inside, noise, images)

"""The last steps of `Images` on a loader's device: from levels to floats, and erasing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tfbridge.backends.augment import operations as op


def encoded(levels: Tensor, erasures: Sequence[bytes], tables: Tensor, planar: bool) -> Tensor:
    """Return a batch with the values that the host would give, as [N, C, H, W].

    `levels` is [N, H, W, C] unless `planar`, and the result keeps that order in memory. `erasures`
    has the bytes of each image's `ERASE` rows, and `tables` the values of an `Encoding`.
    """
    values, count = tables.to(levels.device).flatten(), tables.shape[1]
    channels = torch.arange(count, device=levels.device).view(-1, 1, 1)
    starts = (channels if planar else channels.flatten()).int() * op.TABLE_SIZE
    images = values.index_select(0, (levels + starts).flatten()).view(levels.shape)
    images = images if planar else images.movedim(3, 1)

    height, width = images.shape[2:]
    y, x = (torch.arange(side, device=levels.device) for side in (height, width))
    y, patches = y[:, None], [np.frombuffer(own).reshape(-1, op.COLUMNS) for own in erasures]
    for turn in range(max(map(len, patches), default=0)):
        rows = [row for row, own in enumerate(patches) if len(own) > turn]
        chosen = torch.from_numpy(np.array([patches[row][turn] for row in rows], np.int64))
        patch = chosen.to(levels.device).T[..., None, None, None]
        down, across = y - patch[op.INSET_AT], x - patch[op.INSET_AT + 1]
        is_inside = (down >= 0) & (down < patch[op.INSET])
        is_inside = is_inside & (across >= 0) & (across < patch[op.INSET + 1])
        places = 3 * (y * width + x) * patch[op.IS_PER_PIXEL] + channels
        table = (patch[op.TABLE] * count + channels) * op.TABLE_SIZE
        noise = values[table + op.noise_place(patch[op.KEY], places)]
        images[rows] = torch.where(is_inside, noise, images[rows])
    return images

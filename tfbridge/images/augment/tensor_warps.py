"""Warping a tensor with torch, in the steps that torchvision takes. Masks are warped in this way.

Which pixel is nearest can depend on the last bit of a sum, and so on torch's own routines.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from tfbridge.images.augment.drawing.matrices import load_centred
from tfbridge.images.augment.drawing.operations import Rows


def sample_warped(planes: Tensor, row: Rows, mode: str) -> Tensor:
    """Return float32 `planes` of [C, H, W] after the warp in `row`, with 0 outside their edges."""
    _, height, width = planes.shape
    matrix = planes.new_tensor(load_centred(row)).view(2, 3)
    matrix /= planes.new_tensor([[width / 2], [height / 2]])  # The grid goes from -1 to 1.

    centres = planes.new_ones(height, width, 3)
    centres[..., 0] = torch.linspace((1 - width) / 2, (width - 1) / 2, width, device="cpu")
    rows = torch.linspace((1 - height) / 2, (height - 1) / 2, height, device="cpu")
    centres[..., 1] = rows[:, None]
    grid = centres.view(1, -1, 3).bmm(matrix.T[None]).view(1, height, width, 2)
    return torch.nn.functional.grid_sample(planes[None], grid, mode, align_corners=False)[0]


@functools.cache
def fuses_sums() -> bool:
    """Return whether torch adds a grid's products unrounded, which depends on the processor."""
    # Compare a small matrix product with the same one, rounded after each multiplication.
    values = torch.linspace(-1, 1, 3 * 256 + 6, dtype=torch.float32, device="cpu")
    points = values[6:].view(1, -1, 3)
    matrix = (values[:6] * values[-6:] / 3).view(2, 3).T[None]
    products = points[..., None] * matrix
    rounded = products[..., 0, :] + products[..., 1, :] + products[..., 2, :]
    return not torch.equal(points.bmm(matrix), rounded)

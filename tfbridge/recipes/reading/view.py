"""A whole transform, as the code that kernels run and the steps that are left to Python."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import numpy as np
import torch

from tfbridge.backends.augment import operations as op
from tfbridge.backends.augment.code import Code
from tfbridge.recipes.reading import colour, erasing, geometry, policies, timm_policies  # noqa: F401
from tfbridge.recipes.reading.picture import Picture, Size, Unknown
from tfbridge.recipes.reading.steps import flattened, read_step


class View(NamedTuple):
    """What was read of one transform. `picture` is the image that `code` leaves."""

    code: Code
    picture: Picture
    python_steps: list[Any]
    reason: str = ""  # Why the first of those is not known.

    def tables(self, dtype: torch.dtype | None) -> torch.Tensor:
        """Return the values of an `Encoding`'s tables, as `dtype` if that is given."""
        levels = self.picture.levels()
        tables = levels.new_zeros(1 + len(self.picture.erasers), len(levels), op.TABLE_SIZE)
        tables[0, :, :256] = levels
        for table, eraser in zip(tables[1:], self.picture.erasers):
            table[:] = eraser[:, 0]
        return tables.to(dtype or tables.dtype)


def read_view(transform: Any, size: Size | None = None) -> View:
    """Read a transform of images that have this size, or any."""
    code: Code = []
    picture, steps = Picture(size), list(flattened(transform))
    for number, step in enumerate(steps):
        try:
            code += read_step(step, after := copy.copy(picture))
        except Unknown as unknown:
            return View(code, picture, steps[number:], str(unknown))
        picture = after
    return View(code, picture, [])


def encoding_of(tables: torch.Tensor, planar: bool) -> op.Encoding:
    size = tables.element_size()
    bits = tables.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[size]).numpy()
    return op.Encoding(bits.view(f"u{size}").astype(np.uint32), size, planar)

"""The tensors that `Images` gives, as pictures for a contact sheet."""

from __future__ import annotations

from typing import Any

import torch
from PIL import Image

from tfbridge.errors import ArgumentError
from tfbridge.images.augment.recipe import Images, level_tables


def pictures_of(recipe: Images, items: list[Any]) -> list[list[Image.Image]]:
    """Return each item's views. Floats from Python steps are stretched to fill 0 to 255."""
    levels = None if recipe.python_steps else level_tables(recipe)
    views = [item if isinstance(item, (list, tuple)) else [item] for item in items]
    return [[_picture(v, levels and levels[n]) for n, v in enumerate(own)] for own in views]


def _picture(view: Any, levels: Any) -> Image.Image:
    if not (torch.is_tensor(view) and view.ndim == 3 and len(view) in (1, 3)):
        found = f"a tensor of {tuple(view.shape)}" if torch.is_tensor(view) else type(view).__name__
        raise ArgumentError(f"expected the transform to give images to show, found {found}")
    if view.dtype != torch.uint8:
        view = view.float()
        low, high = view.min(), view.max()
        if levels is not None:
            low, high = (levels[:, level, None, None].float() for level in (0, 255))
        view = ((view - low) / (high - low) * 255).nan_to_num().round().clamp(0, 255).byte()
    return Image.fromarray(view.expand(3, -1, -1).permute(1, 2, 0).numpy())

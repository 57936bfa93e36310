"""Converting the tensors that an `Images` recipe gives into images for a contact sheet.

A view is one augmented image. A recipe may give several for each record.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from PIL import Image

from tfbridge.errors import ArgumentError
from tfbridge.images.augment.recipe import Images, level_tables


def render_views(recipe: Images, outputs: Sequence[object]) -> list[list[Image.Image]]:
    """Return the views in each record's output as RGB images.

    Normalisation is undone. Floats from Python steps are scaled to fill 0 to 255 instead.
    """
    tables = None if recipe.python_steps else level_tables(recipe)
    rendered = []
    for output in outputs:
        views = output if isinstance(output, (list, tuple)) else [output]
        images = []
        for index, view in enumerate(views):
            images.append(_render_view(view, tables[index] if tables else None))
        rendered.append(images)
    return rendered


def _render_view(view: object, level_table: torch.Tensor | None) -> Image.Image:
    """Return a view as an image. `level_table` has each channel's value for the levels 0 to 255."""
    if not isinstance(view, torch.Tensor):
        raise _not_an_image_error(type(view).__name__)
    if view.ndim != 3 or len(view) not in (1, 3):
        raise _not_an_image_error(f"a tensor of {tuple(view.shape)}")
    pixels = view
    if view.dtype != torch.uint8:
        pixels = _to_uint8(view.float(), level_table)
    return Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).numpy())


def _to_uint8(view: torch.Tensor, level_table: torch.Tensor | None) -> torch.Tensor:
    black = view.min()
    white = view.max()
    if level_table is not None:
        black = level_table[:, 0, None, None].float()
        white = level_table[:, 255, None, None].float()
    levels = (view - black) / (white - black) * 255
    return levels.nan_to_num().round().clamp(0, 255).byte()


def _not_an_image_error(found: str) -> ArgumentError:
    return ArgumentError(f"expected the transform to give images to show, found {found}")

"""Running a recipe for a contact sheet, and converting its tensors to pictures.

A view is one augmented image. A recipe may give several for each record.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from tfbridge.errors import ArgumentError
from tfbridge.images.augment.drawing.code import BOX_FORMATS
from tfbridge.images.augment.outputs import ImageOutput
from tfbridge.images.augment.reading.image_state import V2
from tfbridge.images.augment.reading.target_state import MASK_KINDS, TargetKind
from tfbridge.images.augment.recipe import Images, targets_of
from tfbridge.images.augment.transform_recipe import TransformRecipe, views_of
from tfbridge.images.clips.recipe import Clips
from tfbridge.images.targets import specs
from tfbridge.tools.inspect.overlays import Picture
from tfbridge.tools.inspect.recognition import Job, Target
from tfbridge.tools.named_transform import NamedTransform

_FRAMES_SHOWN = 3  # Of each clip.


def recipe_for_sheet(named: NamedTransform, key: str, job: Job | None) -> TransformRecipe:
    """Return the recipe that shows a transform, with any targets that it has or can take."""
    transform = named.transform
    if job is None or isinstance(transform, TransformRecipe):
        return named.make_recipe(key)
    if job.kind == "video":
        return Clips(transform, train=False, key=key, label_key=None)
    return _with_recognised_targets(transform, job) or named.make_recipe(key)


def _as_argument(target: Target) -> object:
    """Return a recognised target as a value for `targets=`."""
    if target.spec is None:
        return target.key
    return getattr(specs, target.spec)(target.key, **target.options)


def _with_recognised_targets(transform: Any, job: Job) -> Images | None:
    """Return the recipe for a job's targets, or None if a step may not take them."""
    targets = {
        name: _as_argument(target)
        for name, target in job.targets.items()
        if not target.lacks_format
    }
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            recipe = Images(transform, targets=targets, image_key=job.key)
    except ArgumentError:
        return None
    takes_targets = all(type(step).__module__.startswith(V2) for step in recipe.python_steps)
    return recipe if takes_targets else None


def render_item(recipe: TransformRecipe, item: Sequence[Any]) -> list[Picture]:
    """Return the views in one item of a recipe, with some frames of each if they are clips.

    Normalisation is undone. Floats from Python steps are scaled to fill 0 to 255 instead.
    """
    views = views_of(recipe)
    outputs = item[0] if isinstance(item[0], (list, tuple)) else [item[0]]
    targets: list[object] = [None] * len(outputs)
    if isinstance(recipe, Images) and targets_of(recipe):
        targets = item[1] if isinstance(item[1], list) else [item[1]] * len(outputs)
    pictures = []
    for index, (output, target) in enumerate(zip(outputs, targets)):
        view = views[min(index, len(views) - 1)]  # A Python step may make several images.
        table = None if recipe.python_steps else view.tables[0, :, :256]
        if isinstance(recipe, Clips) and torch.is_tensor(output):
            shown = np.unique(np.linspace(0, len(output) - 1, _FRAMES_SHOWN, dtype=int))
            pictures += [Picture(_render_view(output[frame], table)) for frame in shown]
        else:
            pictures.append(_with_targets(_render_view(output, table), target, view))
    return pictures


def _with_targets(image: Image.Image, target: object, view: ImageOutput) -> Picture:
    if not isinstance(target, Mapping):
        return Picture(image)
    kinds = view.transform.state.targets.kinds
    tensors = {name: value for name, value in target.items() if torch.is_tensor(value)}
    masks = [value.numpy() for name, value in tensors.items() if kinds.get(name) in MASK_KINDS]
    boxes = []
    for name, value in tensors.items():
        if kinds.get(name) is TargetKind.BOXES:
            boxes = _as_corners(value.float(), _box_format(view)).tolist()
    labels = list(map(str, tensors["labels"].flatten().tolist())) if "labels" in tensors else []
    return Picture(image, masks, boxes, labels)


def _box_format(view: ImageOutput) -> str:
    """Return the format that a view's boxes end in."""
    box_format = BOX_FORMATS[view.transform.state.targets.box_format]
    for step in view.transform.python_steps:
        if type(step).__name__ == "ConvertBoundingBoxFormat":
            box_format = str(getattr(step.format, "value", step.format)).upper()
    return box_format


def _as_corners(boxes: torch.Tensor, box_format: str) -> torch.Tensor:
    if box_format == "XYXY":
        return boxes
    sizes = boxes[:, 2:]
    starts = boxes[:, :2] - sizes / 2 if box_format == "CXCYWH" else boxes[:, :2]
    return torch.hstack([starts, starts + sizes])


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

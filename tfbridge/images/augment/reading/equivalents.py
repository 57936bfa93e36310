"""Suggesting stock steps in place of a step that has no kernel, for the warning about it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from typing import Any

from tfbridge.images.augment.reading.image_state import UnsupportedStep, filter_name

# Hugging Face's processors that do no more than resize, crop, rescale and normalise.
_PLAIN_PROCESSOR = re.compile(r"(Bit|Blip|CLIP|ConvNext|DeiT|Siglip|ViT)ImageProcessor(Fast|Pil)?")
_CONVNEXT_UNCROPPED_SIDE = 384  # From this size on, it does not crop.
_LIBRARIES = ("torchvision.transforms", "timm.")


def suggest_steps(step: object) -> str | None:
    """Return sentences that show what to pass in place of a step, if that is known."""
    for held in [step, *_objects_held_by(step)]:
        processor = getattr(held, "image_processor", held)
        if type(processor).__module__.startswith("transformers.") and hasattr(processor, "size"):
            return _suggest_for_processor(processor)
    return _suggest_views(step)


def _objects_held_by(step: object) -> Iterator[object]:
    """Yield what a function or an object refers to, as a wrapper of a processor does."""
    for wrapped in getattr(step, "func", None), getattr(step, "lambd", None), step:
        if inspect.isfunction(wrapped):
            yield from _free_values(wrapped)
        else:
            yield wrapped
            yield getattr(wrapped, "__self__", None)
            yield from getattr(wrapped, "__dict__", {}).values()


def _free_values(function: Any) -> list[object]:
    try:
        variables = inspect.getclosurevars(function)
    except ValueError:  # One of them is not assigned yet.
        return []
    return [*variables.nonlocals.values(), *variables.globals.values()]


def _suggest_for_processor(processor: Any) -> str:
    name = type(processor).__name__
    try:
        steps = _processor_steps(processor) if _PLAIN_PROCESSOR.fullmatch(name) else None
    except (AttributeError, LookupError, TypeError, UnsupportedStep):
        steps = None
    if steps is None:
        return f"docs/images.md shows how to write a {name} as torchvision's steps."
    return f"These steps do what the {name} does, as kernels: v2.Compose([{', '.join(steps)}])"


def _processor_steps(processor: Any) -> list[str]:
    """Return the source code of the v2 steps that equal a processor, with its settings."""
    steps = []
    if processor.do_resize:
        steps += _resize_steps(processor)
    if getattr(processor, "do_center_crop", False):
        crop = dict(processor.crop_size)
        steps.append(f"v2.CenterCrop({(int(crop['height']), int(crop['width']))})")
    if processor.do_rescale and abs(processor.rescale_factor * 255 - 1) > 1e-6:
        raise UnsupportedStep("it rescales by another factor")
    steps += ["v2.ToImage()", f"v2.ToDtype(torch.float32, scale={bool(processor.do_rescale)})"]
    if processor.do_normalize:
        mean = list(map(float, processor.image_mean))
        deviation = list(map(float, processor.image_std))
        steps.append(f"v2.Normalize({mean}, {deviation})")
    return steps


def _resize_steps(processor: Any) -> list[str]:
    size = {name: int(side) for name, side in dict(processor.size).items() if side}
    mode = f"v2.InterpolationMode.{filter_name(processor.resample).upper().replace('-', '_')}"
    if list(size) != ["shortest_edge"]:
        return [f"v2.Resize({(size['height'], size['width'])}, {mode})"]
    side = size["shortest_edge"]
    if not type(processor).__name__.startswith("ConvNext"):
        return [f"v2.Resize({side}, {mode})"]
    if side >= _CONVNEXT_UNCROPPED_SIDE:
        return [f"v2.Resize({(side, side)}, {mode})"]
    return [f"v2.Resize({int(side / processor.crop_pct)}, {mode})", f"v2.CenterCrop({side})"]


def _suggest_views(step: object) -> str | None:
    """Return the advice for an object of the user's that holds whole transforms, as DINO's does."""
    if type(step).__module__.startswith(_LIBRARIES):
        return None
    attributes = {**getattr(step, "__dict__", {}), **getattr(step, "_modules", {})}
    parts = []
    for name, value in attributes.items():
        if name.isidentifier() and _is_stock_sequence(value):
            parts.append(f"step.{name}")
        elif isinstance(value, (list, tuple)) and value and all(map(_is_stock_sequence, value)):
            parts.append(f"*step.{name}")
    if not parts:
        return None
    return (
        "If that step makes several crops, pass a list with a transform for each crop, such as "
        f"[{', '.join(parts)}], and repeat those that it applies more than once."
    )


def _is_stock_sequence(value: object) -> bool:
    return type(value).__name__ == "Compose" and type(value).__module__.startswith(_LIBRARIES)

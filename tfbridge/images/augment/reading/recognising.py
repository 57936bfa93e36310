"""Telling which known class or function a step is, though it may be a subclass or a copy."""

from __future__ import annotations

import dis
import inspect
import re
import sys
from collections.abc import Callable, Collection
from types import FunctionType

from PIL import Image
from torch import nn

from tfbridge.images.augment.reading.image_state import ClassName

# A subclass may have its own of these, as they do not change what a step does.
_HARMLESS_NAMES = {"__init__", "__repr__", "__str__", "extra_repr", "__doc__", "__module__"}
_RANDOM_GEOMETRY = re.compile(
    r"Random\w*(Crop|Flip|Rotation|Affine|Perspective|ZoomOut|Resize|ShortestSize)"
    r"|ScaleJitter|ElasticTransform|AutoAugment|RandAugment|TrivialAugment|AugMix"
)


def find_class(step: object, candidates: Collection[ClassName]) -> ClassName | None:
    """Return the candidate that is the step's class, or a base whose behaviour it leaves alone."""
    known = nearest_base(step, candidates)
    if known is None or overridden_name(step, known):
        return None
    return known


def nearest_base(step: object, candidates: Collection[ClassName]) -> ClassName | None:
    """Return the first candidate among the step's class and that one's bases."""
    for step_class in type(step).__mro__:
        for module, name in candidates:
            if name == step_class.__name__ and _class_named((module, name)) is step_class:
                return module, name
    return None


def overridden_name(step: object, base_name: ClassName) -> str | None:
    """Return a method or an attribute through which the step's class differs from its base."""
    base = _class_named(base_name)
    for step_class in type(step).__mro__:
        if step_class in base.__mro__:
            continue
        for name, value in vars(step_class).items():
            if _changes_behaviour(name, value, base):
                return name
    return None


def _changes_behaviour(name: str, value: object, base: type) -> bool:
    if name in _HARMLESS_NAMES:
        return False
    if name.startswith("__"):  # Python adds some of these, and none of those is a function.
        return inspect.isfunction(value)
    if inspect.isdatadescriptor(value):  # A property can stand in for any option.
        return True
    # v2 gives each subclass its own reference to the same `get_params`.
    return hasattr(base, name) and getattr(value, "__func__", value) is not getattr(base, name)


def attributes_set_by(base_name: ClassName) -> set[str]:
    """Return the names that a class's constructors mention, which takes in all that they set."""
    constructors = [vars(base).get("__init__") for base in _class_named(base_name).__mro__]
    functions = filter(inspect.isfunction, constructors)
    return {name for function in functions for name in function.__code__.co_names}


def is_subclass_of(step: object, base_name: ClassName) -> bool:
    """Return whether the step's class is another than this base of it."""
    return type(step) is not _class_named(base_name)


def _class_named(class_name: ClassName) -> type:
    module, name = class_name
    found: type = getattr(sys.modules.get(module), name, object)
    return found


def is_random_geometry(step: object) -> bool:
    """Return whether a step, or one that it holds, is named as those that move pixels by chance."""
    if any(_RANDOM_GEOMETRY.search(step_class.__name__) for step_class in type(step).__mro__):
        return True
    inner_steps = getattr(step, "transforms", step)
    if isinstance(inner_steps, (list, tuple, nn.ModuleList, nn.Sequential)):
        return any(map(is_random_geometry, inner_steps))
    return False


def _to_rgb(image: Image.Image) -> Image.Image:
    return image.convert("RGB")


def only_converts_to_rgb(step: object) -> bool:
    """Return whether a step is a function with the body of `_to_rgb`, as CLIP's transforms have."""
    return isinstance(step, FunctionType) and _instructions(step) == _instructions(_to_rgb)


def _instructions(function: Callable[..., object]) -> list[tuple[str, object]]:
    """Return a function's bytecode, without what depends on its names and its docstring."""
    return [
        (each.opname, each.arg if each.opcode in dis.haslocal else each.argval)
        for each in dis.get_instructions(function)
    ]

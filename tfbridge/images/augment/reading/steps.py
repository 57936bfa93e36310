"""Finding and calling a step's reader, and reading the steps that hold others or convert values.

A step is one transform object, such as a `Resize`. `image_state` says what a reader is.
"""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import ImageOps

from tfbridge.errors import ArgumentError
from tfbridge.host import upstream
from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading import recognising
from tfbridge.images.augment.reading.image_state import (
    OPEN_CLIP,
    READERS,
    TIMM,
    V1,
    V2,
    ClassName,
    ImageState,
    Sides,
    UnsupportedStep,
    checked_number,
    reads,
    require,
)
from tfbridge.images.augment.reading.target_state import tv_type

_FLOAT_DTYPES = torch.float32, torch.float16, torch.bfloat16
_NO_KERNEL = "there is no kernel for it"
_POLICIES = "AutoAugment", "RandAugment", "TrivialAugmentWide"

_SEQUENCES = [(V1, "Compose"), (V2, "Compose"), ("torch.nn", "Sequential")]
_IDENTITIES = [(V2, "Identity"), ("torch.nn", "Identity")]
# Steps that treat every pixel alike, so that running them on a test image tells all that they do.
_CONVERSIONS = [
    *((V1, name) for name in ("ToTensor", "PILToTensor", "ToPILImage", "ConvertImageDtype")),
    *((V2, name) for name in ("ToTensor", "PILToTensor", "ToPILImage", "ConvertImageDtype")),
    *((V2, name) for name in ("ToImage", "ToDtype", "ToPureTensor", "RGB")),
    *((TIMM, name) for name in ("ToTensor", "MaybeToTensor", "MaybePILToTensor")),
    (OPEN_CLIP, "MaybeToTensor"),
    (V1, "Normalize"),
    (V2, "Normalize"),
    *_IDENTITIES,
]


def flatten_steps(step: Any) -> Iterator[Any]:
    """Yield the steps of a transform, with every `Compose` in it replaced by its own steps."""
    if not recognising.find_class(step, _SEQUENCES) or upstream.is_altered(step):
        yield step
        return
    inner_steps = step if isinstance(step, torch.nn.Sequential) else step.transforms
    for inner_step in inner_steps:
        yield from flatten_steps(inner_step)


def read_step(step: object, state: ImageState) -> Code:
    """Return the code of a step that is not a `Compose`, and advance `state` past it.

    If it raises, the state may be half changed, and must not be used again.
    """
    if inspect.isfunction(step):
        return _read_function(state, step)
    class_name = recognising.nearest_base(step, [*_CONVERSIONS, *READERS])
    if class_name is None:
        raise UnsupportedStep(_NO_KERNEL)
    overridden = recognising.overridden_name(step, class_name)
    require(not overridden, f"it is a subclass with its own {overridden}")
    require(not upstream.is_altered(step), "it has hooks, or methods of its own")
    _require_fit_for_targets(class_name, state)
    module, _ = class_name
    try:
        if module == V2:
            edited = upstream.edited_v2_option(step)
            require(not edited, f"its {edited} was edited after it was created")
        if class_name in _CONVERSIONS:
            _convert(step, state)
            _convert_targets(step, class_name, state)
            return []
        return _call_reader(class_name, step, state)
    except ArgumentError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedStep(f"reading it failed with {error!r}") from None


def _require_fit_for_targets(class_name: ClassName, state: ImageState) -> None:
    """Raise for a step that its library could not call with the targets either."""
    module, name = class_name
    targets = state.targets
    if targets.kinds and module not in (V2, "torch.nn"):
        raise ArgumentError(
            f"{module}.{name} takes only an image, and targets need steps that take them too. Use "
            f"those of {V2}, such as v2.ToImage() and v2.ToDtype(torch.float32, scale=True)."
        )
    if name in _POLICIES and (targets.has_boxes or targets.has_masks):
        raise ArgumentError(
            f"{name} moves pixels, but cannot move the boxes or masks in targets. Use "
            "v2.RandomAffine and v2.RandomPhotometricDistort in its place."
        )


def _call_reader(class_name: ClassName, step: object, state: ImageState) -> Code:
    """Call a class's reader with those attributes of the step that its parameters name."""
    reader = READERS[class_name]
    _, *parameters = inspect.signature(reader).parameters.values()
    names = [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty or hasattr(step, parameter.name)
    ]
    # An option of a later release must not be ignored.
    options = {name for name in vars(step) if not name.startswith("_")}
    if recognising.is_subclass_of(step, class_name):  # Its own attributes have no effect.
        options &= recognising.attributes_set_by(class_name)
    unread = options - {"training", *names}
    if unread:
        raise UnsupportedStep(f"it has the option {min(unread)}")
    return reader(state, **{name: getattr(step, name) for name in names})


def _read_function(state: ImageState, function: object) -> Code:
    if function is ImageOps.exif_transpose:
        return _read_exif_transpose(state)
    require(recognising.only_converts_to_rgb(function), _NO_KERNEL)
    require(not state.targets.kinds, "it takes no targets")
    return read_rgb_conversion(state)


def _read_exif_transpose(state: ImageState) -> Code:
    if state.targets.kinds:
        raise ArgumentError(
            "exif_transpose cannot turn targets, which are taken to match the pixels as they are "
            "stored. Remove it, or turn the images upright before you write them."
        )
    require(state.is_as_stored, "it is not the first step")
    return [(code.UPRIGHT,)]


def read_rgb_conversion(state: ImageState) -> Code:
    """Read a step that calls `convert("RGB")`."""
    require(not state.is_tensor, "it gets a tensor")
    if state.channels != 3:
        state.ramp = state.ramp.convert("RGB")
    return []


@reads("Lambda")
def _read_lambda(state: ImageState, lambd: object, types: Any = object) -> Code:
    require(isinstance(state.ramp, types) and not state.targets.kinds, _NO_KERNEL)
    return _read_function(state, lambd)


def _convert(step: Any, state: ImageState) -> None:
    """Run a conversion on the state's test images. It needs no code, as it ends up in tables."""
    state.ramp = step(copy.deepcopy(state.ramp))
    state.erasers = tuple(step(copy.deepcopy(values)) for values in state.erasers)
    levels = state.levels()
    require(levels.shape in ((1, 256), (3, 256)), "it changes the shape")
    require(not state.is_tensor or state.ramp.shape[1:] == (1, 256), "it changes the shape")
    if levels.dtype not in _FLOAT_DTYPES:
        is_unchanged = levels.dtype == torch.uint8 and (levels == torch.arange(256)).all()
        require(is_unchanged and not state.erasers, f"it gives other levels in {levels.dtype}")


def _convert_targets(step: Any, class_name: ClassName, state: ImageState) -> None:
    """Note what a conversion does to boxes and masks, which most pass over."""
    targets = state.targets
    if not targets.are_tv_tensors:
        return
    if class_name == (V2, "ToPureTensor"):
        targets = replace(targets, are_tv_tensors=False)
    if class_name == (V2, "ToDtype") and isinstance(step.dtype, dict):
        if targets.has_boxes and (dtype := _dtype_for("BoundingBoxes", step.dtype)):
            require(targets.box_dtype in (dtype, "float32"), "it casts the boxes again")
            targets = replace(targets, box_dtype=dtype)
        if targets.has_masks and (dtype := _dtype_for("Mask", step.dtype)):
            holds_all = targets.mask_dtype in (dtype, None, "int32", "int64", "float32")
            require(holds_all, "it casts the masks again")
            targets = replace(targets, mask_dtype=dtype)
    state.targets = targets


def _dtype_for(type_name: str, dtypes: dict[object, torch.dtype | None]) -> str | None:
    """Return the name of what a `ToDtype` casts one of torchvision's types to, if anything."""
    key = tv_type(type_name)
    dtype = dtypes[key] if key in dtypes else dtypes["others"]
    if dtype is None:
        return None
    return str(torch.empty(0, dtype=dtype, device="cpu").numpy().dtype)


def _read_branches(state: ImageState, branches: list[list[object]]) -> list[Code]:
    """Return the code of each list of steps, of which any one may run."""
    size_before = state.size
    ramp_before = state.ramp
    format_before = state.targets.box_format
    state.is_as_stored = False
    bodies = []
    sizes_after = set()
    for transforms in branches:
        state.size = size_before
        body: Code = []
        for transform in transforms:
            for step in flatten_steps(transform):
                body += _read_inner_step(step, state)
        require(state.ramp is ramp_before, "it converts the image only sometimes")
        require(state.targets.box_format == format_before, "it converts boxes only sometimes")
        bodies.append(body)
        sizes_after.add(state.size)
    state.size = sizes_after.pop() if len(sizes_after) == 1 else None
    return bodies


def _read_inner_step(step: object, state: ImageState) -> Code:
    if recognising.find_class(step, _IDENTITIES):
        return []  # Run as a conversion, it would replace the test image.
    try:
        return read_step(step, state)
    except UnsupportedStep as reason:
        raise UnsupportedStep(f"of the {type(step).__name__} in it: {reason}") from None


@reads("RandomApply")
def read_random_apply(state: ImageState, transforms: Iterable[object], p: float) -> Code:
    probability = checked_number(p)
    body, _ = _read_branches(state, [list(transforms), []])
    return code.with_probability(probability, body)


@reads("RandomChoice")
def _read_random_choice(
    state: ImageState, transforms: Sequence[object], p: Sequence[float] | None
) -> Code:
    if p is None:
        p = [1.0] * len(transforms)
    weights = [checked_number(weight, 0) for weight in p]
    require(any(weights) and len(weights) == len(transforms), "of its weights")
    bodies = _read_branches(state, [[transform] for transform in transforms])
    return code.choose_one(bodies, weights)


@reads(*upstream.WEIGHTS_TRANSFORM)
def _read_weights_transform(
    state: ImageState,
    crop_size: Sides,
    resize_size: Sides,
    mean: Sequence[float],
    std: Sequence[float],
    interpolation: object,
    antialias: object,
) -> Code:
    """Read what `weights.transforms()` gives for a classifier, as the steps that it equals."""
    v1 = sys.modules[V1]
    steps = [v1.Resize(resize_size, interpolation, antialias=antialias), v1.CenterCrop(crop_size)]
    if not state.is_tensor:
        steps.append(v1.PILToTensor())
    steps += [v1.ConvertImageDtype(torch.float32), v1.Normalize(mean, std)]
    program: Code = []
    for step in steps:
        program += read_step(step, state)
    return program

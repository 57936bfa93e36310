"""Finding and calling a step's reader, and reading the steps that hold others or convert values.

A step is one transform object, such as a `Resize`. `image_state` says what a reader is.
"""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from tfbridge.host import upstream
from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing.code import Code
from tfbridge.images.augment.reading.image_state import (
    READERS,
    TIMM,
    V1,
    V2,
    ClassName,
    ImageState,
    Reader,
    Sides,
    UnsupportedStep,
    checked_number,
    reads,
    require,
)

_FLOAT_DTYPES = torch.float32, torch.float16, torch.bfloat16
_LIBRARY_PREFIXES = (V1, "timm.")

_SEQUENCES = [(V1, "Compose"), (V2, "Compose"), ("torch.nn", "Sequential")]
_IDENTITIES = [(V2, "Identity"), ("torch.nn", "Identity")]
# Steps that treat every pixel alike, so that running them on a test image tells all that they do.
_CONVERSIONS = [
    *((V1, name) for name in ("ToTensor", "PILToTensor", "ToPILImage", "ConvertImageDtype")),
    *((V2, name) for name in ("ToTensor", "PILToTensor", "ToPILImage", "ConvertImageDtype")),
    *((V2, name) for name in ("ToImage", "ToDtype", "ToPureTensor", "RGB")),
    *((TIMM, name) for name in ("ToTensor", "MaybeToTensor", "MaybePILToTensor")),
    (V1, "Normalize"),
    (V2, "Normalize"),
    *_IDENTITIES,
]


def _find_class(step: object, candidates: Iterable[ClassName]) -> ClassName | None:
    """Return the candidate that is exactly the step's class, if any."""
    step_class = type(step)
    for module, name in candidates:
        if name != step_class.__name__:
            continue
        if getattr(sys.modules.get(module), name, None) is step_class:
            return module, name
    return None


def flatten_steps(step: Any) -> Iterator[Any]:
    """Yield the steps of a transform, with every `Compose` in it replaced by its own steps."""
    if not _find_class(step, _SEQUENCES) or upstream.is_altered(step):
        yield step
        return
    inner_steps = step if isinstance(step, torch.nn.Sequential) else step.transforms
    for inner_step in inner_steps:
        yield from flatten_steps(inner_step)


def read_step(step: object, state: ImageState) -> Code:
    """Return the code of a step that is not a `Compose`, and advance `state` past it.

    If it raises, the state may be half changed, and must not be used again.
    """
    class_name = _find_class(step, [*_CONVERSIONS, *READERS])
    if class_name is None:
        if _is_users_subclass(type(step)):
            raise UnsupportedStep("it is a subclass")
        raise UnsupportedStep("there is no kernel for it")
    require(not upstream.is_altered(step), "it has hooks, or methods of its own")
    module, _ = class_name
    try:
        if module == V2:
            edited = upstream.edited_v2_option(step)
            require(not edited, f"its {edited} was edited after it was created")
        if class_name in _CONVERSIONS:
            _convert(step, state)
            return []
        return _call_reader(READERS[class_name], step, state)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedStep(f"reading it failed with {error!r}") from None


def _is_users_subclass(step_class: type) -> bool:
    """Return whether a class is defined outside the libraries, and its parent inside them."""
    if step_class is object or step_class.__module__.startswith(_LIBRARY_PREFIXES):
        return False
    parent = step_class.__mro__[1]
    return parent.__module__.startswith(_LIBRARY_PREFIXES)


def _call_reader(reader: Reader, step: object, state: ImageState) -> Code:
    """Call a reader with those attributes of the step that its parameters name."""
    _, *parameters = inspect.signature(reader).parameters.values()
    names = [
        parameter.name
        for parameter in parameters
        if parameter.default is parameter.empty or hasattr(step, parameter.name)
    ]
    # An option of a later release must not be ignored.
    public_attributes = {name for name in vars(step) if not name.startswith("_")}
    unread = public_attributes - {"training", *names}
    if unread:
        raise UnsupportedStep(f"it has the option {min(unread)}")
    return reader(state, **{name: getattr(step, name) for name in names})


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


def _read_branches(state: ImageState, branches: list[list[object]]) -> list[Code]:
    """Return the code of each list of steps, of which any one may run."""
    size_before = state.size
    ramp_before = state.ramp
    bodies = []
    sizes_after = set()
    for transforms in branches:
        state.size = size_before
        body: Code = []
        for transform in transforms:
            for step in flatten_steps(transform):
                body += _read_inner_step(step, state)
        require(state.ramp is ramp_before, "it converts the image only sometimes")
        bodies.append(body)
        sizes_after.add(state.size)
    state.size = sizes_after.pop() if len(sizes_after) == 1 else None
    return bodies


def _read_inner_step(step: object, state: ImageState) -> Code:
    if _find_class(step, _IDENTITIES):  # Run as a conversion, it would replace the test image.
        return []
    try:
        return read_step(step, state)
    except UnsupportedStep as reason:
        raise UnsupportedStep(f"of the {type(step).__name__} in it: {reason}") from None


@reads("RandomApply")
def _read_random_apply(state: ImageState, transforms: Iterable[object], p: float) -> Code:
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

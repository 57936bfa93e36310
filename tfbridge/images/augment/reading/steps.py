"""Finding a step's reader; and reading the steps that hold others, or that convert each value."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Iterator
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
    ImageState,
    Unknown,
    number,
    reads,
    require,
)

FLOATS = torch.float32, torch.float16, torch.bfloat16

_SEQUENCES = (V1, "Compose"), (V2, "Compose"), ("torch.nn", "Sequential")
# Steps that treat every pixel alike, so that running them on the ramp tells all that they do.
_CONVERSIONS = [
    *((V1, name) for name in ("ToTensor", "PILToTensor", "ToPILImage", "ConvertImageDtype")),
    *((V2, name) for name in ("ToTensor", "PILToTensor", "ToPILImage", "ConvertImageDtype")),
    *((V2, name) for name in ("ToImage", "ToDtype", "ToPureTensor", "RGB", "Identity")),
    *((TIMM, name) for name in ("ToTensor", "MaybeToTensor", "MaybePILToTensor")),
    (V1, "Normalize"),
    (V2, "Normalize"),
    ("torch.nn", "Identity"),
]


def _class_among(step: Any, classes: Any) -> tuple[str, str] | None:
    """Return the module and name, among `classes`, of exactly the step's class."""
    name = type(step).__name__
    own = (place for place in classes if place[1] == name)
    return next((p for p in own if getattr(sys.modules.get(p[0]), name, None) is type(step)), None)


def flattened(step: Any) -> Iterator[Any]:
    """Yield the steps of a transform, with every `Compose` in it opened."""
    if _class_among(step, _SEQUENCES) and not upstream.is_altered(step):
        for inner in step if isinstance(step, torch.nn.Sequential) else step.transforms:
            yield from flattened(inner)
    else:
        yield step


def read_step(step: Any, picture: ImageState) -> Code:
    """Return the code of a step that is no `Compose`, and bring `picture` past it.

    After `Unknown`, the picture is of no more use.
    """
    place = _class_among(step, [*_CONVERSIONS, *READERS])
    if place is None:
        is_subclass = any(
            own.__module__.startswith((V1, "timm.")) for own in type(step).__mro__[1:2]
        )
        is_users = not type(step).__module__.startswith((V1, "timm."))
        raise Unknown(
            "it is a subclass" if is_subclass and is_users else "there is no kernel for it"
        )
    require(not upstream.is_altered(step), "it has hooks, or methods of its own")
    try:
        edited = upstream.edited_v2_option(step) if place[0] == V2 else None
        require(not edited, f"its {edited} was edited after it was created")
        if place in _CONVERSIONS:
            return _convert(step, picture)
        _, *options = inspect.signature(READERS[place]).parameters.values()
        names = [own.name for own in options if own.default is own.empty or hasattr(step, own.name)]
        # An option of a later release must not be passed over.
        others = {name for name in vars(step) if not name.startswith("_")} - {"training", *names}
        require(not others, f"it has the option {min(others, default='')}")
        return READERS[place](picture, **{name: getattr(step, name) for name in names})
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise Unknown(f"reading it failed with {error!r}") from None


def _convert(step: Any, picture: ImageState) -> Code:
    picture.ramp, *erasers = (step(copy.deepcopy(own)) for own in (picture.ramp, *picture.erasers))
    picture.erasers, levels = tuple(erasers), picture.levels()
    require(levels.shape in ((1, 256), (3, 256)), "it changes the shape")
    require(not picture.is_tensor or picture.ramp.shape[1:] == (1, 256), "it changes the shape")
    if levels.dtype not in FLOATS:
        is_unchanged = levels.dtype == torch.uint8 and (levels == torch.arange(256)).all()
        require(is_unchanged and not erasers, f"it gives other levels in {levels.dtype}")
    return []


def _branches(picture: ImageState, branches: list[list[Any]]) -> list[Code]:
    """Return the code of each list of steps, of which any one may run."""
    bodies, sizes, before = [], set(), (picture.size, picture.ramp)
    for branch in branches:
        picture.size = before[0]
        steps = (step for own in branch for step in flattened(own))
        bodies.append([row for step in steps for row in _inner_step(step, picture)])
        require(picture.ramp is before[1], "it converts the image only sometimes")
        sizes.add(picture.size)
    picture.size = sizes.pop() if len(sizes) == 1 else None
    return bodies


def _inner_step(step: Any, picture: ImageState) -> Code:
    if _class_among(step, [(V2, "Identity"), ("torch.nn", "Identity")]):
        return []
    try:
        return read_step(step, picture)
    except Unknown as unknown:
        raise Unknown(f"of the {type(step).__name__} in it: {unknown}") from None


@reads("RandomApply")
def _random_apply(picture: ImageState, transforms: Any, p: Any) -> Code:
    return code.chance(number(p), _branches(picture, [list(transforms), []])[0])


@reads("RandomChoice")
def _random_choice(picture: ImageState, transforms: Any, p: Any) -> Code:
    weights = [1.0] * len(transforms) if p is None else [number(weight, 0) for weight in p]
    require(any(weights) and len(weights) == len(transforms), "of its weights")
    return code.choice(_branches(picture, [[step] for step in transforms]), weights)


@reads(*upstream.WEIGHTS_TRANSFORM)
def _preset(
    picture: ImageState,
    crop_size: Any,
    resize_size: Any,
    mean: Any,
    std: Any,
    interpolation: Any,
    antialias: Any,
) -> Code:
    library = sys.modules[V1]
    steps = [
        library.Resize(resize_size, interpolation, antialias=antialias),
        library.CenterCrop(crop_size),
        *([] if picture.is_tensor else [library.PILToTensor()]),
        library.ConvertImageDtype(torch.float32),
        library.Normalize(mean, std),
    ]
    return [row for step in steps for row in read_step(step, picture)]

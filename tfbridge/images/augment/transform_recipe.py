"""`TransformRecipe`: what `Images` and `Clips` share, as recipes for the user's transform."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tfbridge.errors import ArgumentError, require_choice, require_int
from tfbridge.features.fields import Leaf
from tfbridge.images.augment.decoder import ImagesDecoder, ImagesOptions
from tfbridge.images.augment.outputs import ImageOutput
from tfbridge.images.augment.reading.target_state import TargetKind
from tfbridge.images.augment.reading.transform import (
    checked_transforms,
    compile_transform,
    snapshot_transforms,
)
from tfbridge.images.features import ItemKeys, dtype_name
from tfbridge.pipeline.recipe import Decoding, Recipe
from tfbridge.pipeline.watch import ChangeWatch

TargetKinds = Mapping[str, TargetKind]


class TransformRecipe(Recipe):
    """A recipe that reads a transform, or a list with one for each view."""

    def _read(self, transform: Any, options: ImagesOptions, target_kinds: TargetKinds) -> None:
        """Read the transform that a constructor was given, and warn of any Python steps."""
        self._options = options
        self._watched_transforms = checked_transforms("transform", transform)
        self._views = _compile_views(self._watched_transforms, options, target_kinds)
        # The steps that were read are copied, so that a pickle of this recipe reads the same.
        left_uncopied = {id(step): step for step in self.python_steps}
        self._transform = copy.deepcopy(transform, left_uncopied)
        for view in self._views:
            if view.transform.python_steps:
                name = type(self).__name__
                warnings.warn(view.transform.python_warning(name), stacklevel=3)
                break

    @property
    def python_steps(self) -> list[Any]:
        """The steps that run as the user's own code. It is empty if all run as kernels."""
        distinct_views = dict.fromkeys(self._views)
        return [step for view in distinct_views for step in view.transform.python_steps]

    def _arguments(self) -> dict[str, Any]:
        """Return what to pickle, so that a later release can read the transform in its own way."""
        options = self._options
        return {
            "transform": self._transform,
            "keys": (options.keys.image, options.keys.label, options.keys.keep),
            "label_offset": options.label_offset,
            "options": {
                "channels_last": options.channels_last,
                "dtype": options.dtype,
                "on_device": "normalize" if options.on_device else None,
            },
        }

    def _restore(self, state: Mapping[str, Any], target_kinds: TargetKinds) -> None:
        """Read the transform in what `_arguments` gave."""
        self._transform = state["transform"]
        self._options = checked_options(
            self._transform, ItemKeys(*state["keys"]), state["label_offset"], **state["options"]
        )
        transforms = checked_transforms("transform", self._transform)
        self._views = _compile_views(transforms, self._options, target_kinds)
        self._watched_transforms = []  # Nobody can edit those of a copy.

    def _decoding(self, decoder: ImagesDecoder, named_leaves: Sequence[Leaf] = ()) -> Decoding:
        """Return a decoder of this recipe with its stages, and with a watch on the transform."""
        kinds = self._views[0].transform.state.targets.kinds
        watch = ChangeWatch(functools.partial(snapshot_transforms, self._watched_transforms, kinds))
        return Decoding(decoder, decoder.stages(), (watch,), [*named_leaves, *decoder.kept_leaves])


def transform_of(recipe: TransformRecipe) -> Any:
    """Return a recipe's `transform` argument, as it was when the recipe was created."""
    return recipe._transform


def views_of(recipe: TransformRecipe) -> list[ImageOutput]:
    """Return what a recipe has made of each of its transforms."""
    return recipe._views


def checked_options(
    transform: object,
    keys: ItemKeys,
    label_offset: int | None,
    channels_last: bool,
    dtype: object,
    on_device: str | None,
) -> ImagesOptions:
    """Check the arguments that `Images` and `Clips` share."""
    require_choice("on_device", on_device, (None, "normalize"))
    if label_offset is not None:
        label_offset = require_int("label_offset", label_offset)
    return ImagesOptions(
        keys=keys,
        label_offset=label_offset,
        channels_last=bool(channels_last),
        dtype=_checked_dtype(dtype),
        on_device=on_device is not None,
        has_view_list=isinstance(transform, (list, tuple)),
    )


def _checked_dtype(dtype: object) -> str | None:
    name = None if dtype is None else dtype_name(dtype)
    if name == "uint8":
        raise ArgumentError(
            'for uint8, end the transform before floats, or use on_device="normalize"'
        )
    require_choice("dtype", name, (None, "float32", "float16", "bfloat16"))
    return name


def _compile_views(
    transforms: list[Any], options: ImagesOptions, target_kinds: TargetKinds
) -> list[ImageOutput]:
    """Return the output of each transform. One that is listed twice is read once."""
    outputs_by_id: dict[int, ImageOutput] = {}
    for transform in transforms:
        if id(transform) not in outputs_by_id:
            outputs_by_id[id(transform)] = ImageOutput(
                compile_transform(transform, targets=target_kinds),
                options.channels_last,
                options.dtype,
                options.on_device,
            )
    views = [outputs_by_id[id(transform)] for transform in transforms]
    if options.on_device:
        _require_fit_for_device(views)
    return views


def _require_fit_for_device(views: list[ImageOutput]) -> None:
    for view in views:
        if view.transform.python_steps:
            raise ArgumentError(
                f"on_device needs known steps, and {view.transform.first_python_step} is not one, "
                f"because {view.transform.reason}"
            )
    if any(view.has_variable_size for view in views):
        raise ArgumentError("on_device needs a transform that crops or resizes to one size")

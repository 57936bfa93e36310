"""`Images`: the recipe that runs the user's own torchvision or timm transform."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tfbridge.errors import ArgumentError, require_choice, require_int
from tfbridge.images.augment.decoder import ImagesOptions, images_decoding
from tfbridge.images.augment.outputs import ImageOutput
from tfbridge.images.augment.reading.transform import checked_transforms, compile_transform
from tfbridge.images.features import IMAGE_KEY, LABEL_KEY, ItemKeys, dtype_name
from tfbridge.pickling import pickled_publicly, require_known_version
from tfbridge.pipeline.recipe import Decoding, Recipe, RecipeContext, build_decoding

_PICKLE_VERSION = 1


@pickled_publicly
class Images(Recipe):
    """The recipe that gives what a torchvision or timm transform would, from kernels on threads.

        train = Images(timm.data.create_transform(224, is_training=True))
        test = Images(weights.transforms(), label_key=None, keep=["image/filename"])

    An item is the tuple `(image, label, kept)`, without the parts that are not asked for. The
    transform is read once, here, so make a new recipe after you edit it. See docs/images.md.

    Args:
        transform: a function of a Pillow image in RGB, as for `ImageFolder`. A list of them gives
            a list of views, from one decode.
        image_key: the feature that holds the encoded image.
        label_key: the feature that holds the label, or None for no label.
        label_offset: the stored label of class 0; by default 1 for the default key, and else 0.
        keep: features to pass along in a dict: their specs by key, or a list of the keys of
            single values.
        channels_last: give batches the memory order of [N, H, W, C].
        dtype: float32, float16 or bfloat16, to cast the result to.
        on_device: with "normalize", images cross to the device of a `Loader` as uint8, and are
            converted, normalised and erased there, to the same values.
    """

    def __init__(
        self,
        transform: Callable[[Any], Any] | Sequence[Callable[[Any], Any]],
        *,
        image_key: str = IMAGE_KEY,
        label_key: str | None = LABEL_KEY,
        label_offset: int | None = None,
        keep: Sequence[str] | Mapping[str, Any] | None = None,
        channels_last: bool = False,
        dtype: Any = None,
        on_device: str | None = None,
    ) -> None:
        require_choice("on_device", on_device, (None, "normalize"))
        if label_offset is not None:
            label_offset = require_int("label_offset", label_offset)
        self._options = ImagesOptions(
            keys=ItemKeys(image_key, label_key, keep),
            label_offset=label_offset,
            channels_last=bool(channels_last),
            dtype=_checked_dtype(dtype),
            on_device=on_device is not None,
            has_view_list=isinstance(transform, (list, tuple)),
        )
        self._watched_transforms = checked_transforms("transform", transform)
        self._views = _compile_views(self._watched_transforms, self._options)
        # The steps that were read are copied, so that a pickle of this recipe reads the same.
        left_uncopied = {id(step): step for step in self.python_steps}
        self._transform = copy.deepcopy(transform, left_uncopied)
        for view in self._views:
            if view.transform.python_steps:
                warnings.warn(view.transform.python_warning("Images"), stacklevel=2)
                break

    @property
    def python_steps(self) -> list[Any]:
        """The steps that run as the user's own code. It is empty if all run as kernels."""
        distinct_views = dict.fromkeys(self._views)
        return [step for view in distinct_views for step in view.transform.python_steps]

    def __getstate__(self) -> dict[str, Any]:
        """Return the arguments, so that a later release can read the transform in its own way."""
        options = self._options
        return {
            "version": _PICKLE_VERSION,
            "transform": self._transform,
            "keys": (options.keys.image, options.keys.label, options.keys.keep),
            "label_offset": options.label_offset,
            "options": {
                "channels_last": options.channels_last,
                "dtype": options.dtype,
                "on_device": "normalize" if options.on_device else None,
            },
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_version("Images", state["version"], _PICKLE_VERSION)
        self._transform = state["transform"]
        self._options = ImagesOptions(
            keys=ItemKeys(*state["keys"]),
            label_offset=state["label_offset"],
            channels_last=bool(state["options"]["channels_last"]),
            dtype=state["options"]["dtype"],
            on_device=state["options"]["on_device"] is not None,
            has_view_list=isinstance(self._transform, (list, tuple)),
        )
        self._views = _compile_views(
            checked_transforms("transform", self._transform), self._options
        )
        self._watched_transforms = []  # Nobody can edit those of a copy.


@build_decoding.register
def _build_images(recipe: Images, context: RecipeContext) -> Decoding:
    options = recipe._options
    if context.declared:  # TFDS counts its labels from 0.
        keys = options.keys.resolved(context.declared, type(recipe).__name__)
        options = replace(options, keys=keys, label_offset=options.label_offset or 0)
    return images_decoding(options, recipe._views, recipe._watched_transforms, context)


def transform_of(recipe: Images) -> Any:
    """Return a recipe's `transform` argument, as it was when the recipe was created."""
    return recipe._transform


def level_tables(recipe: Images) -> list[torch.Tensor]:
    """Return, for each view, the value that the kernels give each level, as [channels, 256]."""
    return [view.tables[0, :, :256] for view in recipe._views]


def _checked_dtype(dtype: object) -> str | None:
    name = None if dtype is None else dtype_name(dtype)
    if name == "uint8":
        raise ArgumentError(
            'for uint8, end the transform before floats, or use on_device="normalize"'
        )
    require_choice("dtype", name, (None, "float32", "float16", "bfloat16"))
    return name


def _compile_views(transforms: list[Any], options: ImagesOptions) -> list[ImageOutput]:
    """Return the output of each transform. One that is listed twice is read once."""
    outputs_by_id: dict[int, ImageOutput] = {}
    for transform in transforms:
        if id(transform) not in outputs_by_id:
            outputs_by_id[id(transform)] = ImageOutput(
                compile_transform(transform),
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

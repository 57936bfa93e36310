"""`ImageNet`: the recipe for TensorFlow's ImageNet preprocessing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbridge.errors import ArgumentError, DefaultInt, require_choice, require_int
from tfbridge.images.features import IMAGE_KEY, LABEL_KEY, ItemKeys, dtype_name
from tfbridge.images.imagenet.annotations import BOX_SIDES
from tfbridge.images.imagenet.decoder import imagenet_decoding
from tfbridge.images.imagenet.old_pickles import upgrade_state
from tfbridge.images.imagenet.options import (
    DEFAULT_LABEL_OFFSET,
    DEFAULT_NUM_CLASSES,
    ImageFormat,
    ImageNetOptions,
    LabelFormat,
)
from tfbridge.images.targets import unmoved
from tfbridge.pickling import pickled_publicly, require_known_version
from tfbridge.pipeline.recipe import Decoding, Recipe, RecipeContext, build_decoding

_PICKLE_VERSION = 1
_DTYPES = "float32", "float16", "bfloat16", "uint8"
# These give way to a dataset's metadata. The same numbers do not, if the user passes them.
_DEFAULT_OFFSET = DefaultInt(DEFAULT_LABEL_OFFSET)
_DEFAULT_CLASSES = DefaultInt(DEFAULT_NUM_CLASSES)


class _Preset(NamedTuple):
    size: int
    short_side: int
    std: tuple[float, float, float]


_MEAN = (123.68, 116.78, 103.94)
_STD = (58.393, 57.12, 57.375)
_PRESETS = {
    "resnet": _Preset(224, 256, _STD),
    "imagenet": _Preset(224, 256, (1.0, 1.0, 1.0)),
    "darknet": _Preset(256, 280, _STD),
}


@pickled_publicly
class ImageNet(Recipe):
    """The recipe that turns ImageNet-style records into `(image, label)`, with TensorFlow's pixels.

    Training takes a random crop that covers some of a bounding box, flips it half the time and
    resizes it. Evaluation resizes the short side and takes the centre. See docs/imagenet.md.

    Args:
        preprocessing: "resnet", "imagenet" (no division by the deviation) or "darknet".
        train: take the random crop for training, and not the centre crop for evaluation.
        layout: "CHW" or "HWC".
        one_hot: give float32 one-hot rows instead of int64 class numbers.
        label_offset: the stored label of class 0.
        num_classes: the number of classes. A label outside them is an error.
        size: the output's side, if not the recipe's own.
        short_side: the short side before the centre crop; by default in proportion to `size`.
        channels_last: keep the shape of "CHW" with the memory order of "HWC".
        dtype: float32, float16, bfloat16 or uint8, as a name or a torch dtype. uint8 is not
            normalised: apply `mean` and `std` later.
        image_key: the feature that holds the encoded image.
        label_key: the feature that holds the label, or None for items of `(image,)`.
        box_prefix: what precedes ymin, xmin, ymax and xmax in the keys; None ignores boxes.
        on_device: with "normalize", images cross to the device of a `Loader` as uint8, and are
            normalised there.
        keep: features to add to each item as a dict, as for `Images`.
        mean, std: one number or three, in levels from 0 to 255; by default the preprocessing's.
    """

    def __init__(
        self,
        preprocessing: str = "resnet",
        *,
        train: bool = False,
        layout: str = "CHW",
        one_hot: bool = False,
        label_offset: int = _DEFAULT_OFFSET,
        num_classes: int = _DEFAULT_CLASSES,
        size: int | None = None,
        short_side: int | None = None,
        channels_last: bool = False,
        dtype: Any = "float32",
        image_key: str = IMAGE_KEY,
        label_key: str | None = LABEL_KEY,
        box_prefix: str | None = "image/object/bbox/",
        on_device: str | None = None,
        keep: Sequence[str] | Mapping[str, Any] | None = None,
        mean: Any = None,
        std: Any = None,
    ) -> None:
        if on_device == "decode":
            raise ArgumentError(
                'on_device="decode" has been removed, because decoding on the host trains faster. '
                'Drop the argument, or use on_device="normalize".'
            )
        require_choice("on_device", on_device, (None, "normalize"))
        require_choice("preprocessing", preprocessing, _PRESETS)
        preset = _PRESETS[preprocessing]
        size = preset.size if size is None else require_int("size", size, 1)
        if short_side is None:
            short_side = round(size * preset.short_side / preset.size)
        uses_boxes = train and box_prefix is not None
        self._options = ImageNetOptions(
            keys=ItemKeys(image_key, label_key, keep),
            image=_image_format(size, layout, dtype_name(dtype), channels_last),
            labels=LabelFormat(
                offset=_if_given("label_offset", label_offset),
                num_classes=_if_given("num_classes", num_classes, minimum=1),
                one_hot=one_hot,
            ),
            train=train,
            short_side=require_int("short_side", short_side, size),
            box_keys=tuple(f"{box_prefix}{side}" for side in BOX_SIDES) if uses_boxes else (),
            on_device=on_device is not None,
        )
        if train:
            unmoved.require_none_kept(self._options.keys, None)
        self._mean = _MEAN if mean is None else _per_channel("mean", mean)
        self._std = preset.std if std is None else _per_channel("std", std)

    @property
    def mean(self) -> tuple[float, ...]:
        """What is subtracted from each channel, in levels. It can be set between passes."""
        return self._mean

    @mean.setter
    def mean(self, values: Any) -> None:
        self._mean = _per_channel("mean", values)

    @property
    def std(self) -> tuple[float, ...]:
        """What each channel is then divided by. It can be set between passes."""
        return self._std

    @std.setter
    def std(self, values: Any) -> None:
        self._std = _per_channel("std", values)

    def __getstate__(self) -> dict[str, Any]:
        """Return the options as built-in types, and any attributes that the user has added."""
        attributes = dict(vars(self))
        return {
            "version": _PICKLE_VERSION,
            "options": attributes.pop("_options").as_dict(),
            "mean": attributes.pop("_mean"),
            "std": attributes.pop("_std"),
            "attributes": attributes,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "version" not in state:
            state = upgrade_state(state)
        require_known_version("ImageNet", state["version"], _PICKLE_VERSION)
        self._options = ImageNetOptions.from_dict(state["options"])
        self._mean = state["mean"]
        self._std = state["std"]
        vars(self).update(state["attributes"])


@build_decoding.register
def _build_imagenet(recipe: ImageNet, context: RecipeContext) -> Decoding:
    options = recipe._options
    if context.declared:
        options = options.resolved(context.declared, type(recipe).__name__)
    if options.train:
        unmoved.require_none_kept(options.keys, context)
    return imagenet_decoding(options, normalization=recipe, context=context)


def _image_format(size: int, layout: str, dtype: str, channels_last: bool) -> ImageFormat:
    require_choice("layout", layout, ("CHW", "HWC"))
    require_choice("dtype", dtype, _DTYPES)
    if channels_last and layout != "CHW":
        raise ArgumentError('channels_last is a memory order for layout="CHW"; drop one of them')
    planar = layout == "CHW" and not channels_last
    return ImageFormat(size, planar, dtype, channels_last)


def _if_given(name: str, value: int, minimum: int | None = None) -> int | None:
    """Return a checked argument, or None if it has its default."""
    return None if isinstance(value, DefaultInt) else require_int(name, value, minimum)


def _per_channel(name: str, values: Any) -> tuple[float, ...]:
    """Return `mean` or `std`, which is one number or three, as three."""
    try:
        checked = np.broadcast_to(np.asarray(values, np.float64).ravel(), 3)
    except (TypeError, ValueError):
        checked = np.full(3, np.nan)
    if not np.isfinite(checked).all() or (name == "std" and checked.min() <= 0):
        kind = "positive number" if name == "std" else "number"
        raise ArgumentError(f"{name} must be one {kind} or three, not {values!r}")
    if checked.min() > 0 and checked.max() < 1:
        raise ArgumentError(f"{name} is in levels from 0 to 255. Multiply {values!r} by 255.")
    return tuple(checked.tolist())

"""The ImageNet recipes: options, labels, and the view of each image that the backend renders."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Array, Ints, UInts
from tfbridge.backends.interface import PIXEL_DTYPES, PixelFormat, Pixels, View
from tfbridge.errors import ArgumentError, among, require_choice, require_int
from tfbridge.features.fields import Field, Leaf
from tfbridge.features.leaves import Variable
from tfbridge.recipes.annotations import BOX_SIDES, checked_boxes, checked_labels
from tfbridge.recipes.labelled import (
    IMAGE_KEY,
    LABEL_KEY,
    ONE_IMAGE,
    ImageRecipe,
    WholeImage,
    dtype_name,
    each,
    naming,
)
from tfbridge.recipes.recipe import Output
from tfbridge.vision import views
from tfbridge.vision.device_source import for_device, require_device_decoder
from tfbridge.vision.rendering import ViewsOf, render_encoded, require_whole


class _Preset(NamedTuple):
    size: int
    short_side: int
    std: tuple[float, float, float]


class _Unchosen(int):
    """A default that gives way to a dataset's metadata, as the same number, passed, does not."""


_LABEL_OFFSET, _NUM_CLASSES = _Unchosen(1), _Unchosen(1000)
_MEAN = (123.68, 116.78, 103.94)
_STD = (58.393, 57.12, 57.375)
_PRESETS = {
    "resnet": _Preset(224, 256, _STD),
    "imagenet": _Preset(224, 256, (1.0, 1.0, 1.0)),
    "darknet": _Preset(256, 280, _STD),
}


class ImageNet(ImageRecipe):
    """The recipe that turns ImageNet-style records into `(image, label)`, with TensorFlow's pixels.

    Training takes a random crop that covers some of a bounding box, flips it half the time and
    resizes it. Evaluation resizes the short side and takes the centre. See docs/imagenet.md.

    Args:
        preprocessing: "resnet", "imagenet" (no division by the deviation) or "darknet".
        train: use the random training view instead of the evaluation view.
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
        on_device: leave work to the device of a `Loader`. With "normalize", images cross as uint8.
            With "decode", they cross as JPEG, and the pixels are close to TensorFlow's, not equal.
        keep: features to add to each item as a dict, as for `Images`.
        mean, std: one number or three, in levels from 0 to 255; by default the preprocessing's.
    """

    _original: ImageNet | None = None  # Of a dataset's copy: the one that its user can still set.
    _other_dtype = f"{ImageRecipe._other_dtype} To ignore boxes, pass box_prefix=None."

    def __init__(
        self,
        preprocessing: str = "resnet",
        *,
        train: bool = False,
        layout: str = "CHW",
        one_hot: bool = False,
        label_offset: int = _LABEL_OFFSET,
        num_classes: int = _NUM_CLASSES,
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
        require_choice("on_device", on_device, (None, "normalize", "decode"))
        if on_device == "decode":
            require_device_decoder()
        require_choice("preprocessing", preprocessing, _PRESETS)
        require_choice("layout", layout, ("CHW", "HWC"))
        dtype = dtype_name(dtype)
        require_choice("dtype", dtype, PIXEL_DTYPES)
        if channels_last and layout != "CHW":
            raise ArgumentError(
                'channels_last is a memory order for layout="CHW"; drop one of them'
            )
        self._set_keys(image_key, label_key, keep)
        preset = _PRESETS[preprocessing]
        size = preset.size if size is None else require_int("size", size, 1)
        if short_side is None:
            short_side = round(size * preset.short_side / preset.size)

        self._mean = _MEAN if mean is None else _per_channel("mean", mean)
        self._std = preset.std if std is None else _per_channel("std", std)
        self._form = size, layout == "CHW" and not channels_last, dtype
        self._on_device, self._finishes_on_device = on_device, on_device is not None
        self._short_side = require_int("short_side", short_side, size)
        self._train, self._one_hot, self._channels_last = train, one_hot, channels_last
        self._label_offset = require_int("label_offset", label_offset)
        self._num_classes = require_int("num_classes", num_classes, 1)
        self._is_offset_chosen = label_offset is not _LABEL_OFFSET
        self._is_count_chosen = num_classes is not _NUM_CLASSES
        self._allows_unlabelled = False
        self._box_keys = [f"{box_prefix}{s}" for s in BOX_SIDES if train and box_prefix is not None]

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_format" in state:  # From before `mean` and `std` could be set.
            state = dict(state)
            state["_form"], _ = tuple(state.pop("_format"))[:3], state.pop("_host_format")
            state["_mean"], state["_std"] = state.pop("mean"), state.pop("std")
        vars(self).update(state)

    @property
    def mean(self) -> tuple[float, ...]:
        """What is subtracted from each channel, in levels. It can be set between passes."""
        return self._original.mean if self._original else self._mean

    @mean.setter
    def mean(self, values: Any) -> None:
        self._mean = _per_channel("mean", values)

    @property
    def std(self) -> tuple[float, ...]:
        """What each channel is then divided by. It can be set between passes."""
        return self._original.std if self._original else self._std

    @std.setter
    def std(self, values: Any) -> None:
        self._std = _per_channel("std", values)

    def _for_tfds(
        self, images: Sequence[str], labels: Sequence[str], counts: Mapping[str, int | None]
    ) -> ImageNet:
        recipe = super()._for_tfds(images, labels, counts)
        recipe._original = self
        if not self._is_offset_chosen:
            recipe._label_offset, recipe._allows_unlabelled = 0, True
        if not self._is_count_chosen:
            recipe._num_classes = counts.get(recipe._label_key or "") or self._num_classes
        return recipe

    def _format(self, on_host: bool) -> PixelFormat:
        side, planar, dtype = self._form
        dtype = "uint8" if on_host and self._on_device else dtype
        mean, std = ((0, 0, 0), (1, 1, 1)) if dtype == "uint8" else (self.mean, self.std)
        return PixelFormat(side, planar, dtype, np.array(mean, "f4"), np.array(std, "f4"))

    def _leaves(self) -> dict[str, Leaf]:
        return {**super()._leaves(), **{key: Variable(key, "float32") for key in self._box_keys}}

    def _cached_leaves(self) -> dict[str, Leaf] | None:
        whole = WholeImage(self._image_key, ONE_IMAGE)
        return None if self._on_device == "decode" else {**self._leaves(), "image": whole}

    def _assignable_values(self) -> object:
        return self.mean, self.std

    def _is_random(self) -> bool:
        return self._train

    def _layout(self) -> Hashable:
        finishing = self._on_device and (self._on_device, self._form, self.mean, self.std)
        return super()._layout(), self._channels_last, finishing

    def _outputs(self) -> Sequence[Output]:
        side, planar, dtype, *_ = self._format(on_host=True)
        label = Output((self._num_classes,), "float32") if self._one_hot else Output((), "int64")
        labels = [label] * (self._label_key is not None)
        if self._on_device == "decode":  # Each image's source, and its view.
            return Output((), "object"), Output((len(View._fields),), "int64"), *labels
        return Output((3, side, side) if planar else (side, side, 3), dtype), *labels

    def _assemble(self, tensors: Sequence[Any]) -> Any:
        return tuple(tensors) if self._on_device else self._item(*tensors)

    def _require_device(self, device_type: str) -> None:
        """Raise unless a device of this kind can do the work that is left to it."""
        if self._on_device == "decode":
            require_device_decoder(device_type)

    def _finish(self, batch: Any) -> Any:
        from tfbridge.vision import on_device  # It loads torch.

        (levels, *others), form = batch, self._format(on_host=False)
        if self._on_device == "decode":
            own_views = others.pop(0)
            levels = on_device.resized(on_device.decoded(levels, own_views.device), own_views, form)
        return self._item(on_device.normalised(levels, form), *others)

    def _item(self, image: Any, *others: Any) -> Any:
        return image.movedim(-1, -3) if self._channels_last else image, *others

    def _fill(
        self,
        outputs: Sequence[Array],
        fields: Mapping[str, Field],
        seeds: UInts,
        pixels: Pixels,
    ) -> None:
        if self._label_key is not None:
            rules = self._label_offset, self._num_classes, self._allows_unlabelled
            labels = checked_labels(self._label_key, fields["label"].values, *rules)
            outputs[-1][...] = labels[:, None] == np.arange(rules[1]) if self._one_hot else labels
        images, stored, form = outputs[0], fields["image"], self._format(on_host=True)
        views_of = self._views_of(fields, seeds, pixels)
        with naming(self._image_key):
            if stored.data is None:  # Whole images, from a cache.
                sizes = np.array([image.shape[:2] for image in stored.values])
                for image, view, out in zip(stored.values, views_of(slice(None), sizes), images):
                    pixels.render(image, view, form, out)
            elif self._on_device == "decode":
                images[:] = sent = each(for_device, stored)
                jpegs = np.flatnonzero([isinstance(own.content, bytearray) for own in sent])
                with among(jpegs):  # nvJPEG would make up the rest of one that is truncated.
                    require_whole(stored.data, stored.values[jpegs], pixels)
                outputs[1][:] = views_of(slice(None), np.array([(s.height, s.width) for s in sent]))
            else:
                render_encoded(stored.data, stored.values, views_of, form, pixels, images)

    def _views_of(self, fields: Mapping[str, Field], seeds: UInts, pixels: Pixels) -> ViewsOf:
        side = self._form[0]
        if not self._train:
            return lambda _, sizes: views.centred(sizes, self._short_side, side)
        boxes, cuts = checked_boxes({key: fields[key] for key in self._box_keys}, len(seeds))
        # One bit of a record's seed decides the flip, and the others seed the crop.
        flips = (seeds & np.uint64(1)).astype(bool)
        crop_seeds = np.zeros((len(seeds), 2), np.uint64)
        crop_seeds[:, 0] = seeds >> np.uint64(1)

        def views_of(rows: slice, sizes: Ints) -> Ints:
            crops = pixels.sample_crops(sizes, boxes, cuts[rows.start :], crop_seeds[rows])
            return views.cropped(crops, flips[rows], side)

        return views_of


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

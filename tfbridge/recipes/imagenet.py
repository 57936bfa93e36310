"""The ImageNet recipes: options, labels, and the view of each image that the backend renders."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbridge.arrays import Array, Ints, UInts
from tfbridge.backends.interface import PIXEL_DTYPES, PixelFormat, Pixels, View
from tfbridge.errors import (
    ArgumentError,
    CorruptRecordError,
    RowError,
    among,
    require_choice,
    require_int,
)
from tfbridge.example.specs import FixedLen
from tfbridge.features.fields import Field, Form, Leaf, Parsed
from tfbridge.features.leaves import Dense, InPlace, Variable
from tfbridge.recipes.annotations import BOX_SIDES, checked_boxes, checked_labels
from tfbridge.recipes.recipe import Output, Recipe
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
_IMAGE_KEY, _LABEL_KEY = "image/encoded", "image/class/label"
_ONE_IMAGE = FixedLen((), "bytes")
_MEAN = (123.68, 116.78, 103.94)
_STD = (58.393, 57.12, 57.375)
_PRESETS = {
    "resnet": _Preset(224, 256, _STD),
    "imagenet": _Preset(224, 256, (1.0, 1.0, 1.0)),
    "darknet": _Preset(256, 280, _STD),
}


class ImageNet(Recipe):
    """The recipe that turns ImageNet-style records into `(image, label)`, with TensorFlow's pixels.

    Training takes a random crop that covers some of a bounding box, flips it half the time and
    resizes it. Evaluation resizes the short side and takes the centre. See docs/images.md.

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
        label_key: the feature that holds the label.
        box_prefix: what precedes ymin, xmin, ymax and xmax in the keys; None ignores boxes.
        on_device: leave work to the device of a `Loader`. With "normalize", images cross as uint8.
            With "decode", they cross as JPEG, and the pixels are close to TensorFlow's, not equal.
    """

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
        image_key: str = _IMAGE_KEY,
        label_key: str = _LABEL_KEY,
        box_prefix: str | None = "image/object/bbox/",
        on_device: str | None = None,
    ) -> None:
        require_choice("on_device", on_device, (None, "normalize", "decode"))
        if on_device == "decode":
            require_device_decoder()
        require_choice("preprocessing", preprocessing, _PRESETS)
        require_choice("layout", layout, ("CHW", "HWC"))
        dtype = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        dtype = "float16" if dtype == "half" else dtype
        require_choice("dtype", dtype, PIXEL_DTYPES)
        if channels_last and layout != "CHW":
            raise ArgumentError(
                'channels_last is a memory order for layout="CHW"; drop one of them'
            )
        if not (
            isinstance(image_key, str) and isinstance(label_key, str) and image_key != label_key
        ):
            raise ArgumentError(
                f"image_key and label_key must be two different str, not {image_key!r} and "
                f"{label_key!r}"
            )
        preset = _PRESETS[preprocessing]
        size = preset.size if size is None else require_int("size", size, 1)
        if short_side is None:
            short_side = round(size * preset.short_side / preset.size)

        self.mean, self.std = _MEAN, preset.std
        planar = layout == "CHW" and not channels_last
        self._format = self._pixel_format(size, planar, dtype)
        self._host_format = self._pixel_format(size, planar, "uint8" if on_device else dtype)
        self._on_device, self._finishes_on_device = on_device, on_device is not None
        self._short_side = require_int("short_side", short_side, size)
        self._train, self._one_hot, self._channels_last = train, one_hot, channels_last
        self._label_offset = require_int("label_offset", label_offset)
        self._num_classes = require_int("num_classes", num_classes, 1)
        self._is_offset_chosen = label_offset is not _LABEL_OFFSET
        self._is_count_chosen = num_classes is not _NUM_CLASSES
        self._allows_unlabelled = False
        self._image_key, self._label_key = image_key, label_key
        self._box_keys = [f"{box_prefix}{s}" for s in BOX_SIDES if train and box_prefix is not None]

    def _for_tfds(
        self, images: Sequence[str], labels: Sequence[str], counts: Mapping[str, int | None]
    ) -> ImageNet:
        """A copy whose defaults follow the dataset's image keys, label keys and class counts."""
        recipe = copy.copy(self)
        recipe._image_key = _chosen("image_key", self._image_key, _IMAGE_KEY, images)
        recipe._label_key = _chosen("label_key", self._label_key, _LABEL_KEY, labels)
        if not self._is_offset_chosen:
            recipe._label_offset, recipe._allows_unlabelled = 0, True
        if not self._is_count_chosen:
            recipe._num_classes = counts.get(recipe._label_key) or self._num_classes
        return recipe

    def _pixel_format(self, side: int, planar: bool, dtype: str) -> PixelFormat:
        mean, std = ((0, 0, 0), (1, 1, 1)) if dtype == "uint8" else (self.mean, self.std)
        return PixelFormat(side, planar, dtype, np.array(mean, "f4"), np.array(std, "f4"))

    def _leaves(self) -> dict[str, Leaf]:
        return {
            "image": InPlace(self._image_key, _ONE_IMAGE),
            "label": Dense(self._label_key, FixedLen((), "int64")),
            **{key: Variable(key, "float32") for key in self._box_keys},
        }

    def _cached_leaves(self) -> dict[str, Leaf] | None:
        whole = _WholeImage(self._image_key, _ONE_IMAGE)
        return None if self._on_device == "decode" else {**self._leaves(), "image": whole}

    def _layout(self) -> Hashable:
        return super()._layout(), self._channels_last

    def _outputs(self) -> Sequence[Output]:
        side, planar, dtype, *_ = self._host_format
        label = Output((self._num_classes,), "float32") if self._one_hot else Output((), "int64")
        if self._on_device == "decode":  # Each image's source, and its view.
            return Output((), "object"), Output((len(View._fields),), "int64"), label
        return Output((3, side, side) if planar else (side, side, 3), dtype), label

    def _assemble(self, tensors: Sequence[Any]) -> Any:
        return tuple(tensors) if self._on_device else self._item(*tensors)

    def _finish(self, batch: Any) -> Any:
        from tfbridge.vision import on_device  # It loads torch.

        if self._on_device == "decode":
            sources, own_views, labels = batch
            images = on_device.decoded(sources, labels.device)
            levels = on_device.resized(images, own_views, self._format)
        else:
            levels, labels = batch
        return self._item(on_device.normalised(levels, self._format), labels)

    def _item(self, image: Any, label: Any) -> Any:
        return image.movedim(-1, -3) if self._channels_last else image, label

    def _fill(
        self,
        outputs: Sequence[Array],
        fields: Mapping[str, Field],
        seeds: UInts,
        pixels: Pixels,
    ) -> None:
        label_rules = self._label_offset, self._num_classes, self._allows_unlabelled
        labels = checked_labels(self._label_key, fields["label"].values, *label_rules)
        outputs[-1][...] = labels[:, None] == np.arange(label_rules[1]) if self._one_hot else labels
        images, stored, form = outputs[0], fields["image"], self._host_format
        views_of = self._views_of(fields, seeds, pixels)
        with _naming(self._image_key):
            if stored.data is None:  # Whole images, from a cache.
                sizes = np.array([image.shape[:2] for image in stored.values])
                for image, view, out in zip(stored.values, views_of(slice(None), sizes), images):
                    pixels.render(image, view, form, out)
            elif self._on_device == "decode":
                images[:] = sent = _each(for_device, stored)
                jpegs = np.flatnonzero([isinstance(own.content, bytearray) for own in sent])
                with among(jpegs):  # nvJPEG would make up the rest of one that is truncated.
                    require_whole(stored.data, stored.values[jpegs], pixels)
                outputs[1][:] = views_of(slice(None), np.array([(s.height, s.width) for s in sent]))
            else:
                render_encoded(stored.data, stored.values, views_of, form, pixels, images)

    def _views_of(self, fields: Mapping[str, Field], seeds: UInts, pixels: Pixels) -> ViewsOf:
        side = self._format.side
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


class Unlabelled(ImageNet):
    """`ImageNet` with one label for all, for tools: labels cost little, and may be anywhere."""

    def _leaves(self) -> dict[str, Leaf]:
        unused_key = f"{self._image_key}/"
        return {**super()._leaves(), "label": Dense(unused_key, FixedLen((), "int64", 1))}


class _WholeImage(InPlace):
    """An image as RGBA pixels, which is how a cache keeps it."""

    form = Form("uint8", (None, None, 4))

    def read(self, parsed: Parsed) -> Field:
        stored = super().read(parsed)
        with _naming(self.key):
            return Field(_each(lambda encoded: parsed.decode_image(encoded, 4, "uint8"), stored))


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except RowError as failure:
        error = CorruptRecordError(f"feature {key!r}: {failure.error}")
        raise RowError(failure.row, error) from None


def _each(decode: Callable[[memoryview], Any], stored: Field) -> Array:
    results = np.empty(len(stored.values), object)
    for row, (start, end) in enumerate(stored.values.tolist()):
        try:
            results[row] = decode(stored.data[start:end])
        except CorruptRecordError as error:
            raise RowError(row, error) from None
    return results


def _chosen(argument: str, key: str, default: str, candidates: Sequence[str]) -> str:
    if key != default or key in candidates:
        return key
    if len(candidates) != 1:
        found = f"has {list(candidates)}" if candidates else "declares none"
        raise ArgumentError(f"ImageNet needs {argument}, because the dataset {found}")
    return candidates[0]

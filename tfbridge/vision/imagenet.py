"""The ImageNet recipes: options, labels, and the view of each image that the backend renders."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfbridge.backends.interface import PIXEL_DTYPES, Column, PixelFormat, Pixels, View
from tfbridge.backends.recipe import Output, Recipe
from tfbridge.errors import ArgumentError, CorruptRecordError, RowError, require_choice, require_int
from tfbridge.example.specs import FixedLen, Spec, VarLen
from tfbridge.vision.annotations import BOX_SIDES, boxes_by_row, checked_labels
from tfbridge.vision.decode import decode_with
from tfbridge.vision.device_source import device_source, require_device_decoder
from tfbridge.vision.jpeg import decode_top
from tfbridge.vision.jpeg_header import MAGIC, read_jpeg


class _Preset(NamedTuple):
    size: int
    short_side: int
    std: tuple[float, float, float]


class _Unchosen(int):
    """A default that gives way to a dataset's metadata, as the same number, passed, does not."""


_LABEL_OFFSET, _NUM_CLASSES = _Unchosen(1), _Unchosen(1000)
_IMAGE_KEY, _LABEL_KEY = "image/encoded", "image/class/label"
_MEAN = (123.68, 116.78, 103.94)
_STD = (58.393, 57.12, 57.375)
_PRESETS = {
    "resnet": _Preset(224, 256, _STD),
    "imagenet": _Preset(224, 256, (1.0, 1.0, 1.0)),
    "darknet": _Preset(256, 280, _STD),
}

# Decoding into fresh memory would pay for a page fault every thousand pixels.
_SCRATCH_BYTES = 16 << 20
_per_thread = threading.local()


class ImageNet(Recipe):
    """Turns ImageNet-style records into `(image, label)`, with TensorFlow's pixels.

    Training takes a random crop that covers some of a bounding box, flips it half the time and
    resizes it. Evaluation resizes the short side and takes the centre. See docs/images.md.

    Args:
        preprocessing: "resnet", "imagenet" (no division by the deviation) or "darknet".
        layout: "CHW" or "HWC".
        one_hot: give float32 one-hot rows instead of int64 class numbers.
        label_offset: the stored label of class 0.
        size: the output's side, if not the recipe's own.
        short_side: the short side before the centre crop; by default in proportion to `size`.
        channels_last: keep the shape of "CHW" with the memory order of "HWC".
        dtype: float32, float16, bfloat16 or uint8, as a name or a torch dtype. uint8 is not
            normalised: apply `mean` and `std` later.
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

    def _features(self) -> dict[str, Spec]:
        return {
            self._image_key: FixedLen((), "bytes"),
            self._label_key: FixedLen((), "int64"),
            **dict.fromkeys(self._box_keys, VarLen("float32")),
        }

    def _outputs(self) -> Sequence[Output]:
        side, planar, dtype, *_ = self._host_format
        label = Output((self._num_classes,), "float32") if self._one_hot else Output((), "int64")
        if self._on_device == "decode":  # Each image's source, and its view.
            return Output((), "object"), Output((len(View._fields),), "int64"), label
        return Output((3, side, side) if planar else (side, side, 3), dtype), label

    def _assemble(self, tensors: Sequence[Any]) -> Any:
        return tuple(tensors) if self._on_device else self._item(*tensors)

    def _finish(self, batch: Any, device: Any) -> Any:
        from tfbridge.vision import on_device  # It loads torch.

        if self._on_device == "decode":
            sources, views, labels = batch
            levels = on_device.resized(on_device.decoded(sources, device), views, self._format)
        else:
            levels, labels = batch
        return self._item(on_device.normalised(levels, self._format), labels)

    def _item(self, image: Any, label: Any) -> Any:
        return image.movedim(-1, -3) if self._channels_last else image, label

    def _fill(
        self,
        outputs: Sequence[NDArray[Any]],
        data: memoryview,
        columns: dict[str, Column],
        seeds: NDArray[np.uint64],
        pixels: Pixels,
    ) -> None:
        images, labels = outputs[0], outputs[-1]
        stored = columns[self._label_key].values
        classes = checked_labels(
            self._label_key, stored, self._label_offset, self._num_classes, self._allows_unlabelled
        )
        labels[...] = classes[:, None] == np.arange(self._num_classes) if self._one_hot else classes

        boxes = boxes_by_row({key: columns[key] for key in self._box_keys}, len(seeds))
        # One bit of a record's seed decides the flip, and the others seed the crop.
        flips = (seeds & np.uint64(1)).astype(bool).tolist()
        crop_seeds = np.zeros((len(seeds), 2), np.uint64)
        crop_seeds[:, 0] = seeds >> np.uint64(1)

        def view_of(row: int, height: int, width: int) -> View:
            if not self._train:
                return self._centre(height, width)
            crop = pixels.sample_crop(height, width, boxes[row], crop_seeds[row])
            return View(*crop, flips[row], self._format.side, self._format.side, 0, 0)

        stored_images = columns[self._image_key]
        for row, image in enumerate(stored_images.values.tolist()):
            view_for = functools.partial(view_of, row)
            try:
                if stored_images.dtype == "pixels":
                    pixels.render(image, view_for(*image.shape[:2]), self._host_format, images[row])
                elif self._on_device == "decode":
                    images[row] = source = device_source(data[slice(*image)])
                    outputs[1][row] = view_for(source.height, source.width)
                else:
                    rgba, view = self._decoded(data[slice(*image)], view_for, pixels)
                    pixels.render(rgba, view, self._host_format, images[row])
            except CorruptRecordError as error:
                raise self._undecodable(row, error) from None

    @property
    def _cached_key(self) -> str | None:
        return None if self._on_device == "decode" else self._image_key

    def _whole_images(self, data: memoryview, column: Column, pixels: Pixels) -> NDArray[Any]:
        images = np.empty(len(column.values), object)
        for row, (start, end) in enumerate(column.values.tolist()):
            try:
                images[row] = decode_with(data[start:end], 4, "uint8", pixels)
            except CorruptRecordError as error:
                raise self._undecodable(row, error) from None
        return images

    def _undecodable(self, row: int, error: CorruptRecordError) -> RowError:
        return RowError(row, CorruptRecordError(f"feature {self._image_key!r}: {error}"))

    def _decoded(
        self, encoded: memoryview, view_for: Callable[[int, int], View], pixels: Pixels
    ) -> tuple[NDArray[np.uint8], View]:
        if encoded[:3] != MAGIC or pixels.decode is not None:
            rgba = decode_with(encoded, 4, "uint8", pixels)
            return rgba, view_for(*rgba.shape[:2])
        jpeg = read_jpeg(encoded)
        view = view_for(jpeg.height, jpeg.width)
        return decode_top(jpeg, self._rows_needed(view), _scratch()), view

    def _centre(self, height: int, width: int) -> View:
        side = self._format.side
        # float32 and truncation, as in TensorFlow: the short side sometimes comes out one less.
        scale = np.float32(self._short_side) / np.float32(min(height, width))
        rows = max(int(np.float32(height) * scale), side)
        columns = max(int(np.float32(width) * scale), side)
        return View(
            0, 0, height, width, False, rows, columns, (rows - side) // 2, (columns - side) // 2
        )

    def _rows_needed(self, view: View) -> int:
        last = (view.keep_top + self._format.side - 1) * view.height // view.resized_height
        # The row below it is blended in, and one more allows for rounding in float32.
        return view.top + min(last + 3, view.height)


def _chosen(argument: str, key: str, default: str, candidates: Sequence[str]) -> str:
    if key != default or key in candidates:
        return key
    if len(candidates) != 1:
        found = f"has {list(candidates)}" if candidates else "declares none"
        raise ArgumentError(f"ImageNet needs {argument}, because the dataset {found}")
    return candidates[0]


def _scratch() -> NDArray[np.uint8]:
    if not hasattr(_per_thread, "scratch"):
        # Misaligned on purpose. libjpeg-turbo writes aligned rows past the processor's cache, and
        # we read them straight back.
        _per_thread.scratch = np.empty(_SCRATCH_BYTES, np.uint8)[4:]
    scratch: NDArray[np.uint8] = _per_thread.scratch
    return scratch

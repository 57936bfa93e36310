"""What the arguments `resize`, `augment` and `optional_images` of `Frames` mean for each key.

A view is the image that one transform of `augment` makes. A list of transforms gives a list of
views. Python steps are the steps of a transform, from the first that has no kernel on.
"""

from __future__ import annotations

import functools
import random
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from PIL import Image
from torch.utils.data import default_collate

from tfbridge import limits
from tfbridge.batches.seeding import SeededFunction
from tfbridge.episodes.batches.windows import checked_keys, require_keys
from tfbridge.episodes.table import StepSpec
from tfbridge.errors import ArgumentError, require_int
from tfbridge.images.augment.outputs import ImageOutput, channels_first
from tfbridge.images.augment.reading.image_state import Size
from tfbridge.images.augment.reading.transform import checked_transforms, compile_transform
from tfbridge.tfds.info import Shape

T = TypeVar("T")

_ABSENT_CAMERA = StepSpec("uint8", (None, None, 3), readers=(None,))


class FrameImageOutput(ImageOutput):
    """One view of `augment`. What would be a Pillow image has its channels last, as frames do."""

    def __init__(self, transform: object, size: Size | None) -> None:
        compiled = compile_transform(transform, size)
        channels_last = not compiled.state.is_tensor
        super().__init__(compiled, channels_last, dtype=None, on_device=False)

    def finish_window(self, images: torch.Tensor, seed: int) -> Any:
        """Apply the Python steps to an image, or to each of a window with the same draws."""
        if images.ndim > 3:
            return default_collate([self.finish_window(image, seed) for image in images])
        image = channels_first(images.as_subclass(torch.Tensor), self.dtype, self.encoding.planar)
        return self._seeded_python_steps(seed, image)

    @functools.cached_property
    def _seeded_python_steps(self) -> SeededFunction:
        return SeededFunction(self.apply_python_steps)

    def _to_final_tensor(self, image: Any) -> torch.Tensor:
        tensor = super()._to_final_tensor(image)
        if isinstance(image, Image.Image):
            return tensor.movedim(0, -1).contiguous()
        return tensor


class ImageOptions(NamedTuple):
    """What is done to a key's values after decoding. Every key has one, image or not.

    Attributes:
        spec: the type of the values once they are resized, and before they are augmented.
        size: what they are resized to, if anything.
        views: one for each transform that augments them.
        has_view_list: whether a frame has a list of views in place of one image.
        is_optional: whether a value may be missing.
    """

    spec: StepSpec
    size: Size | None
    views: tuple[FrameImageOutput, ...]
    has_view_list: bool
    is_optional: bool

    @property
    def is_colour(self) -> bool:
        return _is_colour_image(self.spec)

    @property
    def needs_decoding(self) -> bool:
        """Whether the values are more than numbers to copy from the table."""
        return bool(self.spec.readers or self.size or self.views)

    @property
    def is_large(self) -> bool:
        """Whether the values are worth dividing among threads: all but numbers and text."""
        if self.size or self.views:
            return True
        return any(
            reader is None or reader.column.leaf.form.dtype != "bytes"
            for reader in self.spec.readers
        )

    @property
    def has_python_steps(self) -> bool:
        return any(view.transform.python_steps for view in self.views)


class _Augmentation(NamedTuple):
    """What `augment` says for one key."""

    transforms: list[Any]
    is_list: bool


class _PerKeyArgument(Generic[T]):
    """An argument that is None, a dict by key, or one value for every key that it suits."""

    def __init__(self, name: str, given: object, check: Callable[[object], T]) -> None:
        self._name = name
        self._shared: T | None = None
        self._by_key: dict[str, T | None] = {}
        if isinstance(given, Mapping):
            for key, value in given.items():
                self._by_key[key] = None if value is None else check(value)
        elif given is not None:
            self._shared = check(given)

    def values(self) -> list[T]:
        """Return the values that were given."""
        return [value for value in (self._shared, *self._by_key.values()) if value is not None]

    def resolve(
        self, specs: Mapping[str, StepSpec], location: str, suits: Callable[[StepSpec], bool]
    ) -> Mapping[str, T | None]:
        """Return the value for each key that has one. Errors name `location`."""
        if self._shared is None:
            require_keys(self._name, self._by_key, specs, location)
            return self._by_key
        suited_keys = [key for key, spec in specs.items() if suits(spec)]
        if not suited_keys:
            raise ArgumentError(
                f"{location}: {self._name} is for images of uint8, and the keys {', '.join(specs)} "
                "have none. Drop it, or name the keys in a dict."
            )
        return dict.fromkeys(suited_keys, self._shared)


class ImageArguments:
    """The arguments `resize`, `augment` and `optional_images` of `Frames`, checked."""

    def __init__(self, resize: object, augment: object, optional_images: object) -> None:
        self._resize = _PerKeyArgument("resize", resize, _checked_size)
        self._augment = _PerKeyArgument("augment", augment, _checked_augmentation)
        self.optional_keys = checked_keys("optional_images", optional_images)

    @property
    def transforms(self) -> list[Any]:
        """The user's objects in `augment`."""
        transforms = []
        for augmentation in self._augment.values():
            transforms += augmentation.transforms
        return transforms

    def options_by_key(
        self, table_specs: Mapping[str, StepSpec], location: str
    ) -> dict[str, ImageOptions]:
        """Return the options of each key of a table, and of each optional key that it lacks."""
        specs = dict(table_specs)
        for key in self.optional_keys:
            specs.setdefault(key, _ABSENT_CAMERA)
        sizes = self._resize.resolve(specs, location, _is_resized_by_default)
        augmentations = self._augment.resolve(specs, location, _is_colour_image)
        by_key = {
            key: self._make_options(key, spec, sizes.get(key), augmentations.get(key))
            for key, spec in specs.items()
        }
        all_views = [view for options in by_key.values() for view in options.views]
        for view in all_views:
            if view.transform.python_steps:
                warnings.warn(view.transform.python_warning("augment"), stacklevel=3)
                break
        return by_key

    def _make_options(
        self, key: str, spec: StepSpec, size: Size | None, augmentation: _Augmentation | None
    ) -> ImageOptions:
        is_optional = key in self.optional_keys
        if size:
            if _is_label_map(spec):
                raise _unsuitable_key("resize", key, "a map of labels")
            if spec.is_text or len(spec.shape) not in (2, 3) or spec.dtype == "bool":
                raise _unsuitable_key("resize", key, spec)
            spec = spec._replace(shape=(*size, *spec.shape[2:]))
        if augmentation is not None and not _is_colour_image(spec):
            raise _unsuitable_key("augment", key, spec)
        if is_optional and (spec.is_text or not spec.readers):
            raise _unsuitable_key("optional_images", key, spec)
        if is_optional and None in spec.shape:
            raise ArgumentError(
                f"the key {key!r} of optional_images needs a size for its black images, in resize="
            )
        if augmentation is None:
            return ImageOptions(spec, size, (), has_view_list=False, is_optional=is_optional)
        height, width, _ = spec.shape
        known_size = None
        if height is not None and width is not None:
            known_size = (height, width)
        views = [FrameImageOutput(transform, known_size) for transform in augmentation.transforms]
        return ImageOptions(spec, size, tuple(views), augmentation.is_list, is_optional)


@dataclass(frozen=True)
class PythonSteps:
    """Applies the Python steps of `augment` to one frame. `options` has the keys with any."""

    options: Mapping[str, ImageOptions]

    def __call__(self, frame: dict[str, Any]) -> dict[str, Any]:
        # All are drawn first, as each image then seeds the generators anew.
        seeds = {}
        for key, options in self.options.items():
            seeds[key] = [random.getrandbits(64) for _ in options.views]
        for key, options in self.options.items():
            for name in frame.keys() & {key, f"goal/{key}"}:
                if options.has_view_list:
                    frame[name] = list(map(_finish_view, options.views, frame[name], seeds[key]))
                else:
                    frame[name] = _finish_view(options.views[0], frame[name], seeds[key][0])
        return frame


def _finish_view(view: FrameImageOutput, images: torch.Tensor, seed: int) -> Any:
    if view.transform.python_steps:
        return view.finish_window(images, seed)
    return images


def _checked_size(given: object) -> Size:
    sides = given if isinstance(given, (list, tuple)) else [given, given]
    if len(sides) != 2:
        raise ArgumentError(f"resize must be a side, or a height and a width, not {given!r}")
    height, width = (require_int("a side in resize", side, 1) for side in sides)
    if height * width > limits.current["image_pixels"]:
        refusal = limits.exceeded_error("image_pixels", f"{height} x {width}")
        raise ArgumentError(f"resize: {refusal}")
    return height, width


def _checked_augmentation(given: object) -> _Augmentation:
    return _Augmentation(checked_transforms("augment", given), isinstance(given, (list, tuple)))


def _is_image(spec: StepSpec, channel_counts: Shape) -> bool:
    return spec.dtype == "uint8" and len(spec.shape) == 3 and spec.shape[2] in channel_counts


def _is_colour_image(spec: StepSpec) -> bool:
    return _is_image(spec, (3,))


def _is_label_map(spec: StepSpec) -> bool:
    return any(reader is not None and reader.column.item.num_classes for reader in spec.readers)


def _is_resized_by_default(spec: StepSpec) -> bool:
    return _is_image(spec, (None, 1, 3, 4)) and not _is_label_map(spec)


def _unsuitable_key(argument: str, key: str, found: object) -> ArgumentError:
    return ArgumentError(f"{argument} cannot take the key {key!r}, which is {found}. Leave it out.")

"""What `resize`, `augment` and `optional_images` ask of each key, and the values that result."""

from __future__ import annotations

import functools
import random
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch.utils.data import default_collate

from tfbridge import limits
from tfbridge.batches.seeding import SeededFunction
from tfbridge.episodes.batches.windows import names, require_keys
from tfbridge.episodes.table import StepSpec
from tfbridge.errors import ArgumentError, require_int
from tfbridge.images.augment.outputs import ImageOutput, channels_first
from tfbridge.images.augment.reading.image_state import Size
from tfbridge.images.augment.reading.transform import checked_transforms, compile_transform
from tfbridge.tfds.info import Shape


class Augmented(ImageOutput):
    """A view of `augment`. What would be a Pillow image has its channels last, as frames do."""

    def __init__(self, transform: Any, size: Size | None) -> None:
        view = compile_transform(transform, size)
        super().__init__(view, not view.state.is_tensor, None, False)

    def of_window(self, images: torch.Tensor, seed: int) -> Any:
        """The result of the Python steps for images that the kernels made, with the same draws."""
        if images.ndim > 3:
            return default_collate([self.of_window(own, seed) for own in images])
        return self._seeded(
            seed, channels_first(images.as_subclass(torch.Tensor), self.dtype, self.encoding.planar)
        )

    @functools.cached_property
    def _seeded(self) -> SeededFunction:
        return SeededFunction(self.apply_python_steps)

    def _to_final_tensor(self, image: Any) -> torch.Tensor:
        tensor = super()._to_final_tensor(image)
        return tensor.movedim(0, -1).contiguous() if isinstance(image, Image.Image) else tensor


class ImageOptions(NamedTuple):
    """What is done to a key's values after decoding. `key` has their type before `views`."""

    key: StepSpec
    size: Size | None
    views: tuple[Augmented, ...]
    has_views: bool  # Whether the frame has a list of them.
    is_optional: bool

    @property
    def is_colour(self) -> bool:
        return _is_image(self.key, (3,))

    @property
    def needs_decoding(self) -> bool:
        """Whether the values are more than numbers to copy from the table."""
        return bool(self.key.readings or self.size or self.views)

    @property
    def is_large(self) -> bool:
        """Whether the values are worth dividing among threads: all but numbers and text."""
        stored_as_bytes = (
            reader is not None and reader.column.leaf.form.dtype == "bytes"
            for reader in self.key.readings
        )
        return bool(self.size or self.views) or not all(stored_as_bytes)

    @property
    def has_python_steps(self) -> bool:
        return any(view.transform.python_steps for view in self.views)


class Pictures:
    """A dataset's `resize`, `augment` and `optional_images`, checked."""

    def __init__(self, resize: Any, augment: Any, optional_images: Any) -> None:
        self._resize, self._augment = (
            _by_key(resize, _checked_size),
            _by_key(augment, _checked_views),
        )
        self.optional = names("optional_images", optional_images)

    @property
    def transforms(self) -> list[Any]:
        """The user's objects in `augment`."""
        views = self._augment.values() if isinstance(self._augment, dict) else [self._augment]
        return [transform for transforms, _ in filter(None, views) for transform in transforms]

    def treatments(self, stored: Mapping[str, StepSpec], where: str) -> dict[str, ImageOptions]:
        """The treatment of each key of a table, and of each optional one that it lacks."""
        absent = StepSpec("uint8", (None, None, 3), (None,))
        keys = {**stored, **{name: absent for name in self.optional if name not in stored}}
        sizes = _chosen("resize", self._resize, keys, where, _is_resized_by_default)
        views = _chosen("augment", self._augment, keys, where, lambda key: _is_image(key, (3,)))
        found = {
            name: self._treatment(name, key, sizes.get(name), views.get(name))
            for name, key in keys.items()
        }
        slow = (
            own.transform
            for one in found.values()
            for own in one.views
            if own.transform.python_steps
        )
        if view := next(slow, None):
            warnings.warn(view.python_warning("augment"), stacklevel=3)
        return found

    def _treatment(self, name: str, key: StepSpec, size: Size | None, augment: Any) -> ImageOptions:
        is_optional = name in self.optional
        if size:
            if (
                key.is_text
                or len(key.shape) not in (2, 3)
                or key.dtype == "bool"
                or _is_labels(key)
            ):
                raise _unfit("resize", name, "a map of labels" if _is_labels(key) else key)
            key = key._replace(shape=(*size, *key.shape[2:]))
        if augment and not _is_image(key, (3,)):
            raise _unfit("augment", name, key)
        if is_optional and (key.is_text or not key.readings):
            raise _unfit("optional_images", name, key)
        if is_optional and None in key.shape:
            raise ArgumentError(
                f"the key {name!r} of optional_images needs a size for its black images, in resize="
            )
        transforms, has_views = augment or ((), False)
        known: Any = None if None in key.shape else key.shape[:2]
        views = tuple(Augmented(own, known) for own in transforms)
        return ImageOptions(key, size, views, has_views, is_optional)


@dataclass(frozen=True)
class PythonSteps:
    """The function that completes a frame's images, for the keys whose `augment` has such steps."""

    treatments: Mapping[str, ImageOptions]

    def __call__(self, frame: dict[str, Any]) -> dict[str, Any]:
        # Drawn first, as each image then seeds the generators anew.
        seeds = {k: [random.getrandbits(64) for _ in t.views] for k, t in self.treatments.items()}
        for key, treatment in self.treatments.items():
            for name in frame.keys() & {key, f"goal/{key}"}:
                images = frame[name] if treatment.has_views else [frame[name]]
                made = [
                    view.of_window(own, seed) if view.transform.python_steps else own
                    for view, own, seed in zip(treatment.views, images, seeds[key])
                ]
                frame[name] = made if treatment.has_views else made[0]
        return frame


def _by_key(given: Any, checked: Callable[[Any], Any]) -> Any:
    if isinstance(given, Mapping):
        return {key: None if own is None else checked(own) for key, own in given.items()}
    return None if given is None else checked(given)


def _chosen(
    argument: str,
    given: Any,
    keys: Mapping[str, StepSpec],
    where: str,
    suits: Callable[[StepSpec], bool],
) -> dict[str, Any]:
    """An argument's value for each key: as its dict says, or the same for each that it suits."""
    if given is None or isinstance(given, dict):
        require_keys(argument, given or {}, keys, where)
        return given or {}
    if not (found := {name: given for name, key in keys.items() if suits(key)}):
        raise ArgumentError(
            f"{where}: {argument} is for images of uint8, and the keys {', '.join(keys)} have "
            "none. Drop it, or name the keys in a dict."
        )
    return found


def _checked_size(given: Any) -> Size:
    sides = list(given) if isinstance(given, (list, tuple)) else [given, given]
    if len(sides) != 2:
        raise ArgumentError(f"resize must be a side, or a height and a width, not {given!r}")
    height, width = (require_int("a side in resize", own, 1) for own in sides)
    if height * width > limits.current["image_pixels"]:
        raise ArgumentError(f"resize: {limits.refusal('image_pixels', f'{height} x {width}')}")
    return height, width


def _checked_views(given: Any) -> tuple[list[Any], bool]:
    return checked_transforms("augment", given), isinstance(given, (list, tuple))


def _is_image(key: StepSpec, channels: Shape) -> bool:
    return key.dtype == "uint8" and len(key.shape) == 3 and key.shape[2] in channels


def _is_labels(key: StepSpec) -> bool:
    return any(own is not None and own.column.item.num_classes for own in key.readings)


def _is_resized_by_default(key: StepSpec) -> bool:
    return _is_image(key, (None, 1, 3, 4)) and not _is_labels(key)


def _unfit(argument: str, name: str, found: object) -> ArgumentError:
    return ArgumentError(
        f"{argument} cannot take the key {name!r}, which is {found}. Leave it out."
    )

"""`Images`: the recipe that runs the user's own torchvision or timm transform."""

from __future__ import annotations

import copy
import hashlib
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Ints, UInts
from tfbridge.backends.augment.code import may_draw
from tfbridge.backends.selection import Backend
from tfbridge.errors import ArgumentError, FeatureError, RowError, require_choice, require_int
from tfbridge.features.fields import Field, Leaf, Parsed
from tfbridge.features.leaves import InPlace
from tfbridge.recipes.image_outputs import Collation, ImageOutput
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
from tfbridge.recipes.reading.view import View, read_view
from tfbridge.recipes.recipe import Output
from tfbridge.vision.augmenting import Augmenter, Target
from tfbridge.vision.decode import decode_like_pillow
from tfbridge.vision.encoding_on_device import encoded
from tfbridge.vision.metadata import read_metadata

_STATE_VERSION = 1


class Images(ImageRecipe):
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

    _users_transforms: Sequence[Any] = ()  # A pickle has only a copy of them.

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
        dtype = None if dtype is None else dtype_name(dtype)
        if dtype == "uint8":
            raise ArgumentError(
                'for uint8, end the transform before floats, or use on_device="normalize"'
            )
        require_choice("dtype", dtype, (None, "float32", "float16", "bfloat16"))
        self._set_keys(image_key, label_key, keep)
        is_given = label_offset is not None
        self._label_offset = require_int("label_offset", label_offset) if is_given else None
        self._options = {"channels_last": channels_last, "dtype": dtype, "on_device": on_device}
        self._read(transform)
        self._users_transforms = checked_transforms("transform", transform)
        # What is read is copied, so that a pickle of this recipe reads the same.
        self._transform = copy.deepcopy(transform, {id(own): own for own in self.python_steps})
        if slow := next((own.view for own in self._images if own.view.python_steps), None):
            if on_device:
                name, reason = _first_in_python(slow), slow.reason
                raise ArgumentError(
                    f"on_device needs known steps, and {name} is not one, because {reason}"
                )
            warnings.warn(python_warning("Images", slow), stacklevel=2)

    def _read(self, transform: Any) -> None:
        self._has_views = isinstance(transform, (list, tuple))
        transforms = checked_transforms("transform", transform)
        unique = {id(own): own for own in transforms}
        images = {key: ImageOutput(read_view(own), **self._options) for key, own in unique.items()}
        self._images = [images[id(own)] for own in transforms]
        self._python_steps = [step for own in images.values() for step in own.view.python_steps]
        self._has_metadata = any(image.gives_pillow_image for image in self._images)
        self._finishes_on_device = self._options["on_device"] is not None
        self._is_loose = any(own.view.picture.size is None for own in self._images)
        if self._is_loose and self._finishes_on_device and not self._python_steps:
            raise ArgumentError("on_device needs a transform that crops or resizes to one size")

    @property
    def python_steps(self) -> list[Any]:
        """The steps that run as the user's own code. It is empty if all run as kernels."""
        return list(self._python_steps)

    def __getstate__(self) -> dict[str, Any]:
        """The arguments, so that a later release can read the transform in its own way."""
        keys = self._image_key, self._label_key, self._keep
        arguments = {"keys": keys, "label_offset": self._label_offset, "options": self._options}
        return {"version": _STATE_VERSION, "transform": self._transform, **arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _STATE_VERSION:
            raise ArgumentError("this Images was saved by a later tfbridge. Upgrade to open it.")
        self._set_keys(*state["keys"])
        self._label_offset, self._options = state["label_offset"], state["options"]
        self._transform = state["transform"]
        self._read(self._transform)

    def _for_tfds(
        self, images: Sequence[str], labels: Sequence[str], counts: Mapping[str, int | None]
    ) -> Images:
        recipe = super()._for_tfds(images, labels, counts)
        recipe._label_offset = self._label_offset or 0
        recipe._users_transforms = self._users_transforms
        return recipe

    def _live_transforms(self) -> Sequence[Any]:
        return self._users_transforms

    def _leaves(self) -> dict[str, Leaf]:
        leaves = super()._leaves()
        if self._has_metadata:
            leaves["metadata"] = _Metadata(self._image_key, ONE_IMAGE)
        return leaves

    def _cached_leaves(self) -> dict[str, Leaf] | None:
        return {**self._leaves(), "image": _PillowImage(self._image_key, ONE_IMAGE)}

    def _kernels(self, backend: Backend) -> Augmenter:
        views = [(own.view.code, own.encoding) for own in self._images]
        return Augmenter(backend, views)

    def _outputs(self) -> Sequence[Output]:
        erasures = [Output((), "object")] * (len(self._images) * self._finishes_on_device)
        label = [Output((), "int64")] * (self._label_key is not None)
        metadata = [Output((), "object")] * self._has_metadata
        images = [image.output for image in self._images]
        return [*images, *erasures, *metadata, *label]

    def _is_random(self) -> bool:
        return any(may_draw(own.view.code) for own in self._images)

    def _layout(self) -> Hashable:
        tables = b"".join(own.finishing_key() for own in self._images if self._finishes_on_device)
        options = tuple(self._options.values())
        return super()._layout(), self._has_views, options, hashlib.sha256(tables).digest()

    def _fill(
        self,
        outputs: Sequence[Array],
        fields: Mapping[str, Field],
        seeds: UInts,
        pixels: Augmenter,
    ) -> None:
        if self._label_key is not None:
            outputs[-1][...] = self._labels(fields["label"].values)
        count, stored = len(self._images), fields["image"]
        if self._has_metadata:  # A dataset that version 0.1 pickled does not read it.
            outputs[count][...] = fields["metadata"].values if "metadata" in fields else b""
        erasures = outputs[count:] if self._finishes_on_device else [None] * count
        targets = list(map(Target, outputs[:count], erasures))
        with naming(self._image_key):
            if stored.data is None:  # Whole images, from a cache.
                pixels.from_pixels(dict(enumerate(stored.values)), seeds, targets)
            else:
                pixels.from_encoded(stored.data, stored.values, seeds, targets)

    def _labels(self, stored: Ints) -> Ints:
        offset = self._label_offset
        offset = int(self._label_key == LABEL_KEY) if offset is None else offset
        # With no offset, a negative label is the file's own mark for an unlabelled image.
        if offset and (is_below := stored < offset).any():
            row = int(is_below.argmax())
            problem = (
                f"feature {self._label_key!r}: expected a label of at least {offset}, found "
                f"{stored[row]}. Set label_offset to the first label."
            )
            raise RowError(row, FeatureError(problem))
        return np.subtract(stored, offset)

    def _assemble(self, tensors: Sequence[Any]) -> Any:
        count = len(self._images)
        if self._finishes_on_device:
            return list(zip(tensors, tensors[count : 2 * count])), *tensors[2 * count :]
        images = [own.tensor(made) for own, made in zip(self._images, tensors)]
        return self._item(images, tensors[count:])

    def _finish(self, batch: Any) -> Any:
        views = zip(self._images, batch[0])
        images = [encoded(a, b, own.tables, own.encoding.planar) for own, (a, b) in views]
        return self._item(images, batch[1:])

    def _item(self, images: list[Any], others: Sequence[Any]) -> tuple[Any, ...]:
        return images if self._has_views else images[0], *others

    def _levels(self) -> list[Any]:
        """For each view, the value that the kernels give each level, as [channels, 256]."""
        return [own.tables[0, :, :256] for own in self._images]

    def _in_python(self) -> Callable[[Any], Any] | None:
        return self._completed if self._python_steps else None

    def _completed(self, item: tuple[Any, ...]) -> Any:
        images = item[0] if self._has_views else [item[0]]
        others = list(item[1:])
        metadata = others.pop(0) if self._has_metadata else b""
        views = [view.completed(image, metadata) for view, image in zip(self._images, images)]
        return self._item(views, others)

    def _collation(self) -> Callable[[list[Any]], Any] | None:
        is_one_by_one = self._is_loose or self._python_steps
        return Collation(bool(self._options["channels_last"])) if is_one_by_one else None


def checked_transforms(argument: str, given: Any) -> list[Any]:
    """The transform of each view, from an argument that is one transform or a list of them."""
    transforms = list(given) if isinstance(given, (list, tuple)) else [given]
    if not transforms or not all(callable(t) and not isinstance(t, type) for t in transforms):
        raise ArgumentError(
            f"{argument} must be a function of an image, such as Compose([...]) or "
            f"weights.transforms(), or a list of them for several views, not {given!r}"
        )
    return transforms


def python_warning(runner: str, view: View) -> str:
    """The warning that a view has steps which are left to Python."""
    return (
        f"{runner} runs {_first_in_python(view)} and the steps after it in Python, because "
        f"{view.reason}. That is slower: put such a step as late as you can, or add DataLoader "
        "workers."
    )


def _first_in_python(view: View) -> str:
    return getattr(view.python_steps[0], "__name__", type(view.python_steps[0]).__name__)


class _PillowImage(WholeImage):
    def decoded(self, encoded: memoryview, parsed: Parsed) -> Array:
        return decode_like_pillow(encoded)


class _Metadata(InPlace):
    def read(self, parsed: Parsed) -> Field:
        return Field(each(read_metadata, super().read(parsed)))

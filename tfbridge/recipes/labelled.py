"""What the two image recipes share: the keys of an item's parts, and the leaves that read them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import ArgumentError, CorruptRecordError, FeatureError, RowError
from tfbridge.example.specs import FixedLen
from tfbridge.features.fields import Field, Form, Leaf, Parsed
from tfbridge.features.keeping import checked_keep
from tfbridge.features.leaves import Dense, InPlace
from tfbridge.recipes.recipe import Recipe

IMAGE_KEY, LABEL_KEY = "image/encoded", "image/class/label"
ONE_IMAGE = FixedLen((), "bytes")

Self = TypeVar("Self", bound="ImageRecipe")


class ImageRecipe(Recipe):
    """A recipe whose item is an image, then a label unless there is no key for one."""

    _other_dtype = (
        "name another key in the recipe. A target that is no integer goes in keep=, with "
        "label_key=None, and a spec in keep= needs the dtype that is stored."
    )

    def _set_keys(self, image_key: str, label_key: str | None, keep: Any) -> None:
        is_label_sound = label_key is None or isinstance(label_key, str)
        if not (isinstance(image_key, str) and is_label_sound and image_key != label_key):
            raise ArgumentError(
                f"image_key and label_key must be two different str, not {image_key!r} and "
                f"{label_key!r}. For no label, pass label_key=None."
            )
        self._image_key, self._label_key, self._keep = image_key, label_key, checked_keep(keep)

    def _for_tfds(
        self: Self, images: Sequence[str], labels: Sequence[str], counts: Mapping[str, int | None]
    ) -> Self:
        """A copy whose defaults follow the dataset's image keys, label keys and class counts."""
        recipe = copy.copy(self)
        recipe._image_key = self._chosen("image_key", self._image_key, IMAGE_KEY, images)
        if self._label_key is not None:
            recipe._label_key = self._chosen("label_key", self._label_key, LABEL_KEY, labels)
        return recipe

    def _chosen(self, argument: str, key: str, default: str, candidates: Sequence[str]) -> str:
        if key != default or key in candidates:
            return key
        if len(candidates) != 1:
            found = f"has {list(candidates)}" if candidates else "declares none"
            otherwise = ". For no label, pass label_key=None." * (argument == "label_key")
            raise ArgumentError(
                f"{type(self).__name__} needs {argument}, because the dataset {found}{otherwise}"
            )
        return candidates[0]

    @property
    def _gives_pairs(self) -> bool:
        return self._label_key is not None and self._keep is None

    def _leaves(self) -> dict[str, Leaf]:
        leaves: dict[str, Leaf] = {"image": _EncodedImage(self._image_key, ONE_IMAGE)}
        if self._label_key is not None:
            leaves["label"] = _Label(self._label_key, FixedLen((), "int64"))
        return leaves


class _EncodedImage(InPlace):
    if_absent = if_misshapen = "Name the feature that holds one image with image_key="


class _Label(Dense):
    if_absent = "Name the right one with label_key=, or pass label_key=None for no label"
    if_misshapen = "For several labels, pass label_key=None, and give keep= a spec for this key"


class WholeImage(_EncodedImage):
    """An image as RGBA pixels, which is how a cache keeps it. These are TensorFlow's."""

    form = Form("uint8", (None, None, 4))

    def decoded(self, encoded: memoryview, parsed: Parsed) -> Array:
        return parsed.decode_image(encoded, 4, "uint8")

    def read(self, parsed: Parsed) -> Field:
        stored = super().read(parsed)
        with naming(self.key):
            return Field(each(lambda encoded: self.decoded(encoded, parsed), stored))


@contextlib.contextmanager
def naming(key: str) -> Iterator[None]:
    """Put a feature's key into the message of a `RowError`."""
    try:
        yield
    except RowError as failure:
        kind = FeatureError if isinstance(failure.error, FeatureError) else CorruptRecordError
        raise RowError(failure.row, kind(f"feature {key!r}: {failure.error}")) from None


def each(decode: Callable[[memoryview], Any], stored: Field) -> Array:
    """Return `decode` of each row's bytes, as an array of objects, or raise `RowError`."""
    results = np.empty(len(stored.values), object)
    for row, (start, end) in enumerate(stored.values.tolist()):
        try:
            results[row] = decode(stored.data[start:end])
        except (CorruptRecordError, FeatureError) as error:
            raise RowError(row, error) from None
    return results


def dtype_name(dtype: Any) -> str:
    """Return a `dtype=` argument, which may be a name or torch's or NumPy's dtype, as a name."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    return "float16" if name == "half" else name

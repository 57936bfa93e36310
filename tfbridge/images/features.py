"""The features that `Images` and `ImageNet` read: their keys, and the leaves that read them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfbridge.arrays import Array
from tfbridge.errors import (
    ArgumentError,
    CorruptRecordError,
    FeatureError,
    RowError,
    prefix_message,
)
from tfbridge.example.specs import FixedLen
from tfbridge.features.fields import Field, Leaf, Parsed, TensorSpec
from tfbridge.features.keeping import Keep, normalize_keep
from tfbridge.features.leaves import Dense, InPlace
from tfbridge.pipeline.recipe import DeclaredFeatures

IMAGE_KEY = "image/encoded"
LABEL_KEY = "image/class/label"
ONE_IMAGE = FixedLen((), "bytes")


@dataclass(frozen=True)
class ItemKeys:
    """Where the parts of an item `(image, label, kept)` are stored. None leaves a part out."""

    image: str
    label: str | None
    keep: Keep | None

    def __post_init__(self) -> None:
        is_label_valid = self.label is None or isinstance(self.label, str)
        if not (isinstance(self.image, str) and is_label_valid and self.image != self.label):
            raise ArgumentError(
                f"image_key and label_key must be two different str, not {self.image!r} and "
                f"{self.label!r}. For no label, pass label_key=None."
            )
        object.__setattr__(self, "keep", normalize_keep(self.keep))

    def resolved(self, declared: DeclaredFeatures, recipe_name: str) -> ItemKeys:
        """Return a copy in which a default key gives way to the one that the dataset declares."""
        image = self.image
        if image == IMAGE_KEY:
            image = declared_key(recipe_name, "image_key", image, declared.image_keys)
        label = self.label
        if label == LABEL_KEY:
            label = declared_key(recipe_name, "label_key", label, declared.label_keys)
        return replace(self, image=image, label=label)

    def leaves(self) -> dict[str, Leaf]:
        """Return the leaves "image", which is still encoded, and "label"."""
        leaves: dict[str, Leaf] = {"image": _EncodedImage(self.image, ONE_IMAGE)}
        if self.label is not None:
            leaves["label"] = _Label(self.label, FixedLen((), "int64"))
        return leaves


def declared_key(recipe_name: str, argument: str, default: str, candidates: Sequence[str]) -> str:
    """Return the key that a dataset declares for an argument that was left at its default."""
    if default in candidates:
        return default
    if len(candidates) == 1:
        return candidates[0]
    found = f"has {list(candidates)}" if candidates else "declares none"
    problem = f"{recipe_name} needs {argument}, because the dataset {found}"
    if argument == "label_key":
        problem += ". For no label, pass label_key=None."
    raise ArgumentError(problem)


class _EncodedImage(InPlace):
    if_absent = if_misshapen = "Name the feature that holds one image with image_key="


class _Label(Dense):
    if_absent = "Name the right one with label_key=, or pass label_key=None for no label"
    if_misshapen = "For several labels, pass label_key=None, and give keep= a spec for this key"


class DecodedImage(_EncodedImage):
    """The leaf of an image as RGBA pixels, which is how a cache keeps it. They are TensorFlow's."""

    form = TensorSpec("uint8", (None, None, 4))

    def decode(self, encoded: memoryview, parsed: Parsed) -> Array:
        return parsed.image_codecs.decode(encoded, 4, "uint8")

    def read(self, parsed: Parsed) -> Field:
        stored = super().read(parsed)
        with name_feature_in_errors(self.key):
            return Field(decode_each(lambda encoded: self.decode(encoded, parsed), stored))


@contextlib.contextmanager
def name_feature_in_errors(key: str) -> Iterator[None]:
    """Put a feature's key in front of the message of a `RowError`."""
    try:
        yield
    except RowError as failure:
        raise RowError(failure.row, prefix_message(failure.error, f"feature {key!r}")) from None


def decode_each(decode: Callable[[memoryview], Any], stored: Field) -> Array:
    """Return `decode` of each row's bytes, as an array of objects, or raise `RowError`."""
    results = np.empty(len(stored.values), object)
    for row, (start, end) in enumerate(stored.values.tolist()):
        try:
            results[row] = decode(stored.data[start:end])
        except (CorruptRecordError, FeatureError) as error:
            raise RowError(row, error) from None
    return results


def dtype_name(dtype: object) -> str:
    """Return a `dtype=` argument, which may be a name or torch's or NumPy's dtype, as a name."""
    name: str = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    return "float16" if name == "half" else name

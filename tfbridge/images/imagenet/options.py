"""The arguments of `ImageNet`, checked."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from tfbridge.images.features import ItemKeys
from tfbridge.images.imagenet.protocols import PixelFormat
from tfbridge.pipeline.recipe import DeclaredFeatures

# The label convention of TensorFlow's ImageNet shards.
DEFAULT_LABEL_OFFSET = 1
DEFAULT_NUM_CLASSES = 1000


class Normalization(Protocol):
    """The mean and the deviation of each channel. The user may change them between passes."""

    @property
    def mean(self) -> tuple[float, ...]: ...

    @property
    def std(self) -> tuple[float, ...]: ...


@dataclass(frozen=True)
class ImageFormat:
    """The shape and the dtype of the images that users get."""

    side: int
    planar: bool  # Whether the memory is in CHW order.
    dtype: str
    channels_last: bool  # Whether memory in HWC order is presented with the shape of CHW.

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        return (3, self.side, self.side) if self.planar else (self.side, self.side, 3)

    def pixel_format(self, normalization: Normalization) -> PixelFormat:
        """Return what the kernels need to render such images. uint8 is not normalised."""
        if self.dtype == "uint8":
            mean = np.zeros(3, np.float32)
            std = np.ones(3, np.float32)
        else:
            mean = np.array(normalization.mean, np.float32)
            std = np.array(normalization.std, np.float32)
        return PixelFormat(self.side, self.planar, self.dtype, mean, std)


@dataclass(frozen=True)
class LabelFormat:
    """How stored labels become classes. None means that the user has left the default."""

    offset: int | None
    num_classes: int | None
    one_hot: bool
    allows_unlabelled: bool = False


@dataclass(frozen=True)
class ImageNetOptions:
    """Everything about an `ImageNet` that cannot change."""

    keys: ItemKeys
    image: ImageFormat
    labels: LabelFormat
    train: bool
    short_side: int
    box_keys: tuple[str, ...]  # Empty if boxes are ignored.
    on_device: bool

    def as_dict(self) -> dict[str, Any]:
        """Return the form that pickles hold. Renaming a field needs a new version of that."""
        groups = {name: dict(vars(getattr(self, name))) for name in ("keys", "image", "labels")}
        return {**vars(self), **groups}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> ImageNetOptions:
        """Return the options that `as_dict` gave."""
        groups = {
            "keys": ItemKeys(**stored["keys"]),
            "image": ImageFormat(**stored["image"]),
            "labels": LabelFormat(**stored["labels"]),
        }
        return cls(**{**stored, **groups})

    def resolved(self, declared: DeclaredFeatures, recipe_name: str) -> ImageNetOptions:
        """Return a copy whose defaults follow what the dataset declares."""
        keys = self.keys.resolved(declared, recipe_name)
        labels = self.labels
        if labels.offset is None:  # TFDS counts from 0, and marks an unlabelled example with -1.
            labels = replace(labels, offset=0, allows_unlabelled=True)
        if labels.num_classes is None and keys.label is not None:
            labels = replace(labels, num_classes=declared.num_classes.get(keys.label) or None)
        return replace(self, keys=keys, labels=labels)

"""Making items and batches of images with their targets, and running Python steps on them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import default_collate

from tfbridge.errors import ArgumentError
from tfbridge.host import upstream
from tfbridge.images.augment.decoder import ImagesAssembler, Item, PythonSteps
from tfbridge.images.augment.outputs import ImageOutput, map_images, stack_images
from tfbridge.images.targets.sizes import FinalSize, OpenSize, mixed_size
from tfbridge.pipeline.outputs import Collate, DecodedBatch, MixableCollate, mixed_collate


@dataclass(frozen=True)
class CollateTargets(MixableCollate):
    """Collates the items `(image, target, kept)`.

    Attributes:
        sizes: that of each view's images.
        has_objects: whether there are boxes or instance masks, so that the targets stay a list.
    """

    sizes: tuple[FinalSize, ...]
    has_objects: bool
    has_view_list: bool
    channels_last: bool

    def __call__(self, samples: list[Any]) -> Any:
        images, targets, *other_parts = map(list, zip(*samples))
        if self.has_view_list:
            views = map(self._collate_view, self.sizes, zip(*images), zip(*targets))
            image_batch, target_batch = map(list, zip(*views))
        else:
            image_batch, target_batch = self._collate_view(self.sizes[0], images, targets)
        return image_batch, target_batch, *map(default_collate, other_parts)

    def mixed_with(self, other: Collate) -> Collate:
        if not isinstance(other, CollateTargets) or len(other.sizes) != len(self.sizes):
            return default_collate
        sizes = tuple(map(mixed_size, self.sizes, other.sizes))
        return replace(self, sizes=sizes, has_objects=self.has_objects or other.has_objects)

    def _collate_view(
        self, size: FinalSize, images: Sequence[Any], targets: Sequence[Any]
    ) -> tuple[Any, Any]:
        stacks = size is not OpenSize.VARIES and _have_one_shape(images)
        batch = stack_images(list(images), self.channels_last) if stacks else list(images)
        if self.has_objects:
            return batch, list(targets)
        if not isinstance(targets[0], Mapping):  # A user's step may give just the mask.
            return batch, _batched(targets, stacks)
        columns = {name: [target[name] for target in targets] for name in targets[0]}
        return batch, {name: _batched(column, stacks) for name, column in columns.items()}


def _have_one_shape(values: Iterable[Any]) -> bool:
    shapes = {value.shape if torch.is_tensor(value) else None for value in values}
    return len(shapes) == 1 and None not in shapes


def _batched(column: Sequence[Any], stacks: bool) -> Any:
    """Return one target of each sample as a tensor, if they can be one, or else as a list."""
    return torch.stack(list(column)) if stacks and _have_one_shape(column) else list(column)


class _ItemWithTargets(tuple[Any, ...]):
    """An item that tells `default_collate` how to batch it. It pickles as a plain tuple."""

    collate: CollateTargets

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, (tuple(self),)


def _with_collate(item: Item, collate: CollateTargets) -> Item:
    item_with_targets = _ItemWithTargets(item)
    item_with_targets.collate = collate
    return item_with_targets


def _collate_items(items: Sequence[_ItemWithTargets], **_: object) -> Any:
    collates = {getattr(item, "collate", default_collate) for item in items}
    collate = functools.reduce(mixed_collate, collates)  # The items of a `Mix` may differ.
    return list(collate([tuple(item) for item in items]))


upstream.collation_registry()[_ItemWithTargets] = _collate_items


@dataclass(frozen=True)
class TargetsAssembler(ImagesAssembler):
    """Makes the items `(image, target, kept)`. The arrays end with each view's targets in turn."""

    names: tuple[str, ...]
    collate: CollateTargets

    @property
    def sample_collate(self) -> Collate:
        return self.collate

    def make_item(self, tensors: list[Any]) -> Item:
        num_targets = len(self.names)
        first = len(tensors) - num_targets * len(self.view_formats)
        starts = range(first, len(tensors), num_targets)
        targets = [dict(zip(self.names, tensors[start:])) for start in starts]
        return *super().make_item(tensors[:first]), targets if self.has_view_list else targets[0]

    def make_samples(self, decoded: DecodedBatch) -> Iterable[Any]:
        return [_with_collate(item, self.collate) for item in super().make_samples(decoded)]

    def make_batch(self, decoded: DecodedBatch) -> Any:
        images, columns, *kept = super().make_batch(decoded)
        if self.has_view_list:
            return images, list(map(self._arranged, columns, self.collate.sizes)), *kept
        return images, self._arranged(columns, self.collate.sizes[0]), *kept

    def _arranged(self, columns: dict[str, Any], size: FinalSize) -> Any:
        """Return a view's targets as a batch has them, given all values of each."""
        if self.collate.has_objects:
            return [dict(zip(columns, values)) for values in zip(*columns.values())]
        stacks = size is not OpenSize.VARIES
        return {
            name: column if torch.is_tensor(column) else _batched(column, stacks)
            for name, column in columns.items()
        }


@dataclass(frozen=True)
class PythonStepsWithTargets(PythonSteps):
    """Applies the steps that have no kernel to each view of one item and its targets together."""

    collate: CollateTargets

    def __call__(self, item: Item) -> Item:
        return _with_collate(self._transformed(item), self.collate)

    def _transformed(self, item: Item) -> Item:
        images, *others = item
        metadata = others.pop(0) if self.has_metadata else b""
        targets, *kept = others
        if not self.has_view_list:
            return *_apply_steps(self.views[0], images, targets, metadata), *kept
        pairs = [_apply_steps(*parts, metadata) for parts in zip(self.views, images, targets)]
        return [image for image, _ in pairs], [target for _, target in pairs], *kept


def _apply_steps(
    view: ImageOutput, image: torch.Tensor, target: Any, metadata: bytes
) -> tuple[Any, Any]:
    transform = view.transform
    if not transform.python_steps:
        return image, target
    target = transform.state.targets.wrap(target, (image.shape[1], image.shape[2]))
    pair = view.python_input(image, metadata), target
    for step in transform.python_steps:
        pair = step(*pair)
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
            raise ArgumentError(
                f"expected {getattr(step, '__name__', type(step).__name__)} to return (image, "
                f"target), found {type(pair).__name__}. With targets, each step takes and gives "
                "both."
            )
    return view.python_output(pair[0]), map_images(_as_plain_tensor, pair[1])


def _as_plain_tensor(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if torch.is_tensor(value) else value

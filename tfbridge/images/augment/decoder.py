"""The decoder of `Images`, and the stages that may follow it.

A view is the image that one transform makes of a record. A list of transforms gives several. The
decoders for targets and for clips build on this one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfbridge import moved
from tfbridge.arrays import Array, Ints, UInts
from tfbridge.errors import FeatureError, RowError
from tfbridge.features.fields import Field, Leaf, Parsed, TensorSpec
from tfbridge.features.leaves import InPlace
from tfbridge.images.augment.augmenter import Augmenter, Destination
from tfbridge.images.augment.drawing.code import may_draw
from tfbridge.images.augment.draws import Annotations, Draws
from tfbridge.images.augment.on_device import FinishOnDevice
from tfbridge.images.augment.outputs import ImageOutput, StackImages, channels_first
from tfbridge.images.codecs.decode import IMAGE_INFLATION, decode_like_pillow
from tfbridge.images.codecs.metadata import read_metadata, read_orientation
from tfbridge.images.decoder import FillImages, ImageAssembler, ImageDecoder
from tfbridge.images.features import (
    LABEL_KEY,
    ONE_IMAGE,
    DecodedImage,
    ItemKeys,
    decode_each,
    name_feature_in_errors,
)
from tfbridge.pipeline.outputs import ArraySpec, Collate, OutputSpec, Randomness
from tfbridge.pipeline.protocols import PassContext
from tfbridge.pipeline.stages import RunsOn, Stage
from tfbridge.plan.schedule import BatchIndices

Item = tuple[Any, ...]

_FLOAT_INFLATION = 3 * IMAGE_INFLATION


@dataclass(frozen=True)
class ImagesOptions:
    """The arguments of `Images` beside its transform, checked."""

    keys: ItemKeys
    label_offset: int | None
    channels_last: bool
    dtype: str | None
    on_device: bool
    has_view_list: bool  # Whether an item has a list of views in place of one image.


def image_leaves(keys: ItemKeys, views: Sequence[ImageOutput]) -> dict[str, Leaf]:
    """Return the leaves of the image, of the label, and of what the views need beside pixels."""
    leaves = keys.leaves()
    if any(view.gives_pillow_image for view in views):
        leaves["metadata"] = _Metadata(keys.image, ONE_IMAGE)
    if any(view.transform.turns_upright for view in views):
        leaves["orientation"] = _Orientation(keys.image, ONE_IMAGE)
    return leaves


@dataclass(frozen=True)
class ImagesAssembler(ImageAssembler):
    """Makes items of the arrays that `ImagesDecoder` fills."""

    view_formats: tuple[tuple[str, bool], ...]  # The dtype of each, and whether it is planar.
    has_view_list: bool
    on_device: bool

    def make_item(self, tensors: list[Any]) -> Item:
        num_views = len(self.view_formats)
        views = tensors[:num_views]
        others = tensors[num_views:]
        if self.on_device:  # `FinishOnDevice` takes each view with its erasures.
            return list(zip(views, others)), *others[num_views:]
        images = [channels_first(view, *format) for view, format in zip(views, self.view_formats)]
        return images if self.has_view_list else images[0], *others


@dataclass(frozen=True)
class ImagesDecoder(ImageDecoder):
    """A `Decoder[Payloads]` that runs the kernels of `Images`.

    Its arrays are: one for each view; with `on_device`, the erasures of each view; the files'
    metadata, if a Python step gets a Pillow image; and the labels, if there are any.
    """

    options: ImagesOptions
    views: Sequence[ImageOutput]

    @property
    def has_metadata(self) -> bool:
        return any(view.gives_pillow_image for view in self.views)

    @property
    def has_python_steps(self) -> bool:
        return any(view.transform.python_steps for view in self.views)

    @property
    def has_variable_size(self) -> bool:
        return any(view.has_variable_size for view in self.views)

    @property
    def output(self) -> OutputSpec:
        arrays = self.view_specs()
        if self.options.on_device:
            arrays += [ArraySpec("erasures", "object")] * len(self.views)
        if self.has_metadata:
            arrays.append(ArraySpec("metadata", "object"))
        return OutputSpec(
            self.assembler(),
            (*arrays, *self.label_specs(), *self.kept_specs),
            collate=self.collate(),
            has_fixed_shapes=self.has_fixed_shapes(),
            randomness=Randomness.SEEDS if self.is_random() else Randomness.NONE,
        )

    def view_specs(self) -> list[ArraySpec]:
        return [ArraySpec("view", view.dtype, view.shape) for view in self.views]

    def label_specs(self) -> list[ArraySpec]:
        return [] if self.keys.label is None else [ArraySpec("label", "int64")]

    def assembler(self) -> ImagesAssembler:
        return ImagesAssembler(
            has_label=self.keys.label is not None,
            kept=self.kept,
            view_formats=tuple((view.dtype, view.encoding.planar) for view in self.views),
            has_view_list=self.options.has_view_list,
            on_device=self.options.on_device,
        )

    def collate(self) -> Collate | None:
        """Return the function that batches the items, or None if the assembler does that."""
        if self.has_variable_size or self.has_python_steps:
            return StackImages(self.options.channels_last)
        return None

    def has_fixed_shapes(self) -> bool:
        return self.has_fixed_kept_shapes and not (self.has_variable_size or self.has_python_steps)

    def is_random(self) -> bool:
        return any(may_draw(view.transform.code) for view in self.views)

    def stages(self) -> tuple[Stage, ...]:
        """Return a stage for whatever the decoder leaves to Python or to a device."""
        if self.has_python_steps:
            return (Stage("transform", self.python_steps(), per_sample=True),)
        if self.options.on_device:
            finish = FinishOnDevice(self.views, self.options.has_view_list)
            return (Stage("normalize", finish, RunsOn.DEVICE),)
        return ()

    def python_steps(self) -> Callable[[Item], Item]:
        """Return the function that applies the steps that have no kernel to one item."""
        return PythonSteps(self.views, self.options.has_view_list, self.has_metadata)

    def split_for_device(self) -> tuple[ImagesDecoder, Stage] | None:
        """Return the decoder and the stage of `on_device="normalize"`, if the images are floats."""
        gives_floats = all(view.tables.is_floating_point() for view in self.views)
        is_one_by_one = self.has_variable_size or self.has_python_steps
        if self.options.on_device or is_one_by_one or not gives_floats:
            return None
        options = replace(self.options, on_device=True)
        views = [
            ImageOutput(view.transform, options.channels_last, options.dtype, on_device=True)
            for view in self.views
        ]
        decoder = replace(self, options=options, views=views)
        (stage,) = decoder.stages()
        return decoder, stage

    def decoded_image_leaf(self) -> Leaf:
        return _PillowImage(self.keys.image, ONE_IMAGE)

    def variable_size_bytes(self, indices: BatchIndices) -> int:
        if not self.has_variable_size:
            return 0
        resized_bytes = sum(view.typical_bytes for view in self.views if view.has_variable_size)
        # Without a resize, the images may be as large as the stored ones.
        return max(resized_bytes * indices.num_rows, _FLOAT_INFLATION * indices.num_bytes)

    def load_augmenter(self) -> Augmenter:
        return Augmenter(self.parser.backend, [view.program for view in self.views])

    def load_fill(self, context: PassContext) -> FillImages:
        return functools.partial(self.fill, self.load_augmenter())

    def fill(
        self, augmenter: Augmenter, arrays: list[Array], fields: Mapping[str, Field], seeds: UInts
    ) -> None:
        """Fill the arrays for some rows, given the fields of their records by name."""
        self.fill_labels(arrays, fields)
        draws = augmenter.new_draws(seeds, annotations_in(fields, len(seeds)))
        with name_feature_in_errors(self.keys.image):
            self.fill_views(augmenter, arrays, fields, draws)

    def fill_views(
        self, augmenter: Augmenter, arrays: list[Array], fields: Mapping[str, Field], draws: Draws
    ) -> None:
        """Make the `draws`, and fill the arrays that come before the labels."""
        num_views = len(self.views)
        if self.has_metadata:
            arrays[num_views][...] = fields["metadata"].values
        if self.options.on_device:
            destinations = list(map(Destination, arrays[:num_views], arrays[num_views:]))
        else:
            destinations = list(map(Destination, arrays[:num_views]))
        stored = fields["image"]
        if stored.data is None:  # A cache has decoded the whole images.
            augmenter.from_pixels(dict(enumerate(stored.values)), draws, destinations)
        else:
            augmenter.from_encoded(stored.data, stored.values, draws, destinations)

    def fill_labels(self, arrays: list[Array], fields: Mapping[str, Field]) -> None:
        if self.keys.label is not None:
            arrays[-1][...] = self._labels(fields["label"].values)

    def _labels(self, stored: Ints) -> Ints:
        offset = self.options.label_offset
        if offset is None:  # TensorFlow's ImageNet shards count from 1.
            offset = 1 if self.keys.label == LABEL_KEY else 0
        # With no offset, a negative label is the file's own mark for an unlabelled image.
        is_too_low = stored < offset
        if offset and is_too_low.any():
            row = int(is_too_low.argmax())
            problem = (
                f"feature {self.keys.label!r}: expected a label of at least {offset}, found "
                f"{stored[row]}. Set label_offset to the first label."
            )
            raise RowError(row, FeatureError(problem))
        return np.subtract(stored, offset)


def annotations_in(fields: Mapping[str, Field], num_images: int) -> Annotations:
    """Return the annotations of images without boxes."""
    annotations = Annotations.none(num_images)
    if "orientation" in fields:
        return annotations._replace(orientations=np.array(fields["orientation"].values, np.int64))
    return annotations


@dataclass(frozen=True)
class PythonSteps:
    """Applies the steps that have no kernel to the views of one item."""

    views: Sequence[ImageOutput]
    has_view_list: bool
    has_metadata: bool

    def __call__(self, item: Item) -> Item:
        first, *others = item
        images = first if self.has_view_list else [first]
        metadata = others.pop(0) if self.has_metadata else b""
        results = [self.apply(view, image, metadata) for view, image in zip(self.views, images)]
        return results if self.has_view_list else results[0], *others

    def apply(self, view: ImageOutput, image: Any, metadata: bytes) -> Any:
        return view.apply_python_steps(image, metadata)


class _PillowImage(DecodedImage):
    def decode(self, encoded: memoryview, parsed: Parsed) -> Array:
        return decode_like_pillow(encoded)


class _Metadata(InPlace):
    def read(self, parsed: Parsed) -> Field:
        return Field(decode_each(read_metadata, super().read(parsed)))


class _Orientation(InPlace):
    form = TensorSpec("int64")

    def read(self, parsed: Parsed) -> Field:
        return Field(decode_each(read_orientation, super().read(parsed)).astype(np.int64))


moved.keep_old_names(__name__)

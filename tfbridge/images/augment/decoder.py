"""The decoder of `Images`, and the stages that may follow it.

A view is the image that one transform makes of a record. A list of transforms gives several.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Ints, UInts
from tfbridge.errors import FeatureError, RowError
from tfbridge.features.fields import Field, Leaf, Parsed
from tfbridge.features.leaves import InPlace
from tfbridge.images.augment.augmenter import Augmenter, Target
from tfbridge.images.augment.drawing.code import may_draw
from tfbridge.images.augment.on_device import FinishOnDevice
from tfbridge.images.augment.outputs import ImageOutput, StackImages, channels_first
from tfbridge.images.augment.reading.transform import snapshot_transforms
from tfbridge.images.codecs.decode import decode_like_pillow
from tfbridge.images.codecs.metadata import read_metadata
from tfbridge.images.decoder import FillImages, ImageAssembler, ImageDecoder, image_parser
from tfbridge.images.features import (
    LABEL_KEY,
    ONE_IMAGE,
    DecodedImage,
    ItemKeys,
    decode_each,
    name_feature_in_errors,
)
from tfbridge.pipeline.outputs import ArraySpec, OutputSpec, Randomness
from tfbridge.pipeline.recipe import Decoding, RecipeContext
from tfbridge.pipeline.stages import RunsOn, Stage
from tfbridge.pipeline.watch import ChangeWatch


@dataclass(frozen=True)
class ImagesOptions:
    """The arguments of `Images` beside its transform, checked."""

    keys: ItemKeys
    label_offset: int | None
    channels_last: bool
    dtype: str | None
    on_device: bool
    has_view_list: bool  # Whether an item has a list of views in place of one image.


def images_decoding(
    options: ImagesOptions,
    views: Sequence[ImageOutput],
    watched_transforms: Sequence[Any],
    context: RecipeContext,
) -> Decoding:
    """Build the decoder, and a stage for whatever it leaves to Python or to a device."""
    leaves = options.keys.leaves()
    has_metadata = any(view.gives_pillow_image for view in views)
    if has_metadata:
        leaves["metadata"] = _Metadata(options.keys.image, ONE_IMAGE)
    parser = image_parser(leaves, options.keys, context)
    decoder = ImagesDecoder(parser, options.keys, options, views, has_metadata)
    stages = []
    if any(view.transform.python_steps for view in views):
        python_steps = _PythonSteps(views, options.has_view_list, has_metadata)
        stages.append(Stage("transform", python_steps, per_sample=True))
    if options.on_device:
        stages.append(_finishing_stage(views, options))
    watch = ChangeWatch(functools.partial(snapshot_transforms, watched_transforms))
    return Decoding(decoder, tuple(stages), (watch,), decoder.kept_leaves)


def _finishing_stage(views: Sequence[ImageOutput], options: ImagesOptions) -> Stage:
    return Stage("normalize", FinishOnDevice(views, options.has_view_list), RunsOn.DEVICE)


@dataclass(frozen=True)
class _ImagesAssembler(ImageAssembler):
    view_formats: tuple[tuple[str, bool], ...]  # The dtype of each, and whether it is planar.
    has_view_list: bool
    on_device: bool

    def make_item(self, tensors: list[Any]) -> tuple[Any, ...]:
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
    has_metadata: bool

    @property
    def output(self) -> OutputSpec:
        options = self.options
        has_label = self.keys.label is not None
        arrays = [ArraySpec("view", view.dtype, view.shape) for view in self.views]
        if options.on_device:
            arrays += [ArraySpec("erasures", "object")] * len(self.views)
        if self.has_metadata:
            arrays.append(ArraySpec("metadata", "object"))
        if has_label:
            arrays.append(ArraySpec("label", "int64"))
        formats = tuple((view.dtype, view.encoding.planar) for view in self.views)
        is_one_by_one = any(
            view.has_variable_size or view.transform.python_steps for view in self.views
        )
        is_random = any(may_draw(view.transform.code) for view in self.views)
        return OutputSpec(
            _ImagesAssembler(
                has_label, self.kept, formats, options.has_view_list, options.on_device
            ),
            (*arrays, *self.kept_specs),
            collate=StackImages(options.channels_last) if is_one_by_one else None,
            has_fixed_shapes=self.has_fixed_kept_shapes and not is_one_by_one,
            randomness=Randomness.SEEDS if is_random else Randomness.NONE,
        )

    def split_for_device(self) -> tuple[ImagesDecoder, Stage] | None:
        """Return the decoder and the stage of `on_device="normalize"`, if the images are floats."""
        gives_floats = all(view.tables.is_floating_point() for view in self.views)
        if self.options.on_device or self.output.collate or not gives_floats:
            return None
        options = replace(self.options, on_device=True)
        views = [
            ImageOutput(view.transform, options.channels_last, options.dtype, on_device=True)
            for view in self.views
        ]
        return replace(self, options=options, views=views), _finishing_stage(views, options)

    def decoded_image_leaf(self) -> Leaf:
        return _PillowImage(self.keys.image, ONE_IMAGE)

    def load_fill(self) -> FillImages:
        programs = [(view.transform.code, view.encoding) for view in self.views]
        return functools.partial(self._fill, Augmenter(self.parser.backend, programs))

    def _fill(
        self, augmenter: Augmenter, arrays: list[Array], fields: Mapping[str, Field], seeds: UInts
    ) -> None:
        num_views = len(self.views)
        if self.keys.label is not None:
            arrays[-1][...] = self._labels(fields["label"].values)
        if self.has_metadata:
            arrays[num_views][...] = fields["metadata"].values
        if self.options.on_device:
            targets = list(map(Target, arrays[:num_views], arrays[num_views:]))
        else:
            targets = list(map(Target, arrays[:num_views]))
        stored = fields["image"]
        with name_feature_in_errors(self.keys.image):
            if stored.data is None:  # A cache has decoded the whole images.
                augmenter.from_pixels(dict(enumerate(stored.values)), seeds, targets)
            else:
                augmenter.from_encoded(stored.data, stored.values, seeds, targets)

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


@dataclass(frozen=True)
class _PythonSteps:
    """Applies the steps that have no kernel to the views of one item."""

    views: Sequence[ImageOutput]
    has_view_list: bool
    has_metadata: bool

    def __call__(self, item: tuple[Any, ...]) -> tuple[Any, ...]:
        first, *others = item
        images = first if self.has_view_list else [first]
        metadata = others.pop(0) if self.has_metadata else b""
        results = [
            view.apply_python_steps(image, metadata) for view, image in zip(self.views, images)
        ]
        return results if self.has_view_list else results[0], *others


class _PillowImage(DecodedImage):
    def decode(self, encoded: memoryview, parsed: Parsed) -> Array:
        return decode_like_pillow(encoded)


class _Metadata(InPlace):
    def read(self, parsed: Parsed) -> Field:
        return Field(decode_each(read_metadata, super().read(parsed)))

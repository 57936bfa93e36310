"""The decoder of `ImageNet`: it checks the labels, chooses each crop, and has it rendered."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfbridge.arrays import Array, Ints, UInts
from tfbridge.features.fields import Field, Leaf
from tfbridge.features.leaves import Variable
from tfbridge.host.counters import TRANSFORM, timed
from tfbridge.images.decoder import FillImages, ImageAssembler, ImageDecoder, image_parser
from tfbridge.images.features import ONE_IMAGE, DecodedImage, name_feature_in_errors
from tfbridge.images.imagenet import crops
from tfbridge.images.imagenet.annotations import validate_boxes, validate_labels
from tfbridge.images.imagenet.on_device import NormalizeOnDevice
from tfbridge.images.imagenet.options import (
    DEFAULT_LABEL_OFFSET,
    DEFAULT_NUM_CLASSES,
    ImageFormat,
    ImageNetOptions,
    Normalization,
)
from tfbridge.images.imagenet.protocols import ImageNetKernels, load_imagenet_kernels
from tfbridge.images.imagenet.rendering import ChooseCrops, render_encoded
from tfbridge.pipeline.outputs import ArraySpec, OutputSpec, Randomness
from tfbridge.pipeline.protocols import PassContext
from tfbridge.pipeline.recipe import Decoding, RecipeContext
from tfbridge.pipeline.stages import RunsOn, Stage
from tfbridge.pipeline.watch import ChangeWatch


def imagenet_decoding(
    options: ImageNetOptions, normalization: Normalization, context: RecipeContext
) -> Decoding:
    """Build the decoder, and with `on_device` the stage that finishes its batches."""
    leaves = options.keys.leaves()
    leaves.update({key: Variable(key, "float32") for key in options.box_keys})
    parser = image_parser(leaves, options.keys, context)
    decoder = ImageNetDecoder(parser, options.keys, options, normalization)
    stages = []
    if options.on_device:
        finish = NormalizeOnDevice(options.image, normalization)
        stages.append(Stage("normalize", finish, RunsOn.DEVICE))
    watch = ChangeWatch(settings=functools.partial(_mean_and_std, normalization))
    return Decoding(decoder, tuple(stages), (watch,), decoder.kept_leaves)


def _mean_and_std(normalization: Normalization) -> object:
    return normalization.mean, normalization.std


@dataclass(frozen=True)
class _ImageNetAssembler(ImageAssembler):
    channels_last: bool

    def make_item(self, tensors: list[Any]) -> tuple[Any, ...]:
        image, *label = tensors
        if self.channels_last:
            image = image.movedim(-1, -3)
        return image, *label


@dataclass(frozen=True)
class ImageNetDecoder(ImageDecoder):
    """A `Decoder[Payloads]` whose arrays are the images, and then the labels if there are any."""

    options: ImageNetOptions
    normalization: Normalization

    advice_for_wrong_dtype = (
        f"{ImageDecoder.advice_for_wrong_dtype} To ignore boxes, pass box_prefix=None."
    )

    @property
    def output(self) -> OutputSpec:
        image = self._host_format
        has_label = self.keys.label is not None
        arrays = [ArraySpec("image", image.dtype, image.memory_shape)]
        if has_label and self.options.labels.one_hot:
            arrays.append(ArraySpec("label", "float32", (self._num_classes,)))
        elif has_label:
            arrays.append(ArraySpec("label", "int64"))
        return OutputSpec(
            _ImageNetAssembler(has_label, self.kept, image.channels_last),
            (*arrays, *self.kept_specs),
            has_fixed_shapes=self.has_fixed_kept_shapes,
            randomness=Randomness.SEEDS if self.options.train else Randomness.NONE,
        )

    def decoded_image_leaf(self) -> Leaf:
        return DecodedImage(self.keys.image, ONE_IMAGE)

    def load_fill(self, context: PassContext) -> FillImages:
        return functools.partial(self._fill, load_imagenet_kernels(self.parser.backend))

    @functools.cached_property
    def _host_format(self) -> ImageFormat:
        """The format in which images are rendered. A device may still have to finish them."""
        if self.options.on_device:
            return replace(self.options.image, dtype="uint8", channels_last=False)
        return self.options.image

    @property
    def _num_classes(self) -> int:
        return self.options.labels.num_classes or DEFAULT_NUM_CLASSES

    def _fill(
        self,
        kernels: ImageNetKernels,
        arrays: list[Array],
        fields: Mapping[str, Field],
        seeds: UInts,
    ) -> None:
        if self.keys.label is not None:
            arrays[1][...] = self._labels(self.keys.label, fields["label"].values)
        images = arrays[0]
        stored = fields["image"]
        pixel_format = self._host_format.pixel_format(self.normalization)
        choose_crops = self._crop_chooser(kernels, fields, seeds)
        with name_feature_in_errors(self.keys.image):
            if stored.data is not None:
                render_encoded(
                    stored.data, stored.values, choose_crops, pixel_format, kernels, images
                )
                return
            # A cache has decoded the whole images.
            sizes = np.array([rgba.shape[:2] for rgba in stored.values])
            with timed(TRANSFORM):
                for rgba, crop, out in zip(stored.values, choose_crops(slice(None), sizes), images):
                    kernels.render(rgba, crop, pixel_format, out)

    def _labels(self, key: str, stored: Ints) -> Array:
        rules = self.options.labels
        offset = DEFAULT_LABEL_OFFSET if rules.offset is None else rules.offset
        classes = validate_labels(key, stored, offset, self._num_classes, rules.allows_unlabelled)
        if rules.one_hot:
            return np.equal(classes[:, None], np.arange(self._num_classes))
        return classes

    def _crop_chooser(
        self, kernels: ImageNetKernels, fields: Mapping[str, Field], seeds: UInts
    ) -> ChooseCrops:
        side = self.options.image.side
        if not self.options.train:
            return lambda rows, sizes: crops.evaluation_specs(sizes, self.options.short_side, side)
        box_sides = {key: fields[key] for key in self.options.box_keys}
        boxes, box_bounds = validate_boxes(box_sides, len(seeds))
        # One bit of a record's seed decides the flip, and the others seed the crop.
        flips = (seeds & np.uint64(1)).astype(bool)
        crop_seeds = np.zeros((len(seeds), 2), np.uint64)
        crop_seeds[:, 0] = seeds >> np.uint64(1)

        def choose_crops(rows: slice, sizes: Ints) -> Ints:
            areas = kernels.sample_crops(sizes, boxes, box_bounds[rows.start :], crop_seeds[rows])
            return crops.training_specs(areas, flips[rows], side)

        return choose_crops

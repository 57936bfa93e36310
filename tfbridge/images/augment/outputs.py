"""Converting kernel output to tensors, and then applying the remaining Python transforms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from tfbridge.errors import ArgumentError, FeatureError
from tfbridge.images.augment.drawing import code
from tfbridge.images.augment.drawing.operations import Encoding
from tfbridge.images.augment.reading.transform import CompiledTransform, encoding_of
from tfbridge.images.codecs.metadata import unpack_metadata, without_orientation
from tfbridge.images.features import dtype_name


class ImageOutput:
    """The images that one transform gives, under a recipe's options.

    Attributes:
        transform: the compiled transform.
        tables: the final value of each level, whether the host or a device looks it up.
        encoding: how the kernels write an image on the host.
        dtype, shape: those of an image that the kernels write. A size that varies is None.
    """

    _code_version = 1  # That of an object that was pickled before the attribute was set.

    def __init__(
        self, transform: CompiledTransform, channels_last: bool, dtype: str | None, on_device: bool
    ) -> None:
        state = transform.state
        self.transform = transform
        self._code_version = code.VERSION
        self._final_dtype = getattr(torch, dtype) if dtype else None
        if transform.python_steps:  # They get what the step before them would have given.
            planar = state.is_tensor
            self.tables = transform.tables(None)
        else:
            planar = not channels_last
            self.tables = transform.tables(self._final_dtype)
        host_tables = self.tables[:1].to(torch.uint8) if on_device else self.tables
        self.encoding = encoding_of(host_tables, planar)
        self.dtype = dtype_name(host_tables.dtype)
        size = state.size or (None, None)
        self.shape = (state.channels, *size) if planar else (*size, state.channels)

    @property
    def program(self) -> tuple[code.Code, Encoding]:
        """What the kernels need to make these images."""
        if self._code_version != code.VERSION:
            raise ArgumentError(
                "this dataset was pickled by another tfbridge, whose kernels differ. Create it "
                "again. A Loader's state_dict() from that version still resumes it."
            )
        return self.transform.code, self.encoding

    @property
    def has_variable_size(self) -> bool:
        return None in self.shape

    @functools.cached_property
    def typical_pixels(self) -> int:
        """About how many pixels an image has, or 0 if no step sets its size."""
        size = self.transform.state.size
        return size[0] * size[1] if size else code.typical_pixels(self.transform.code)

    @property
    def typical_bytes(self) -> int:
        return self.typical_pixels * self.transform.state.channels * self.encoding.item_size

    @property
    def gives_pillow_image(self) -> bool:
        """Whether there are Python steps, and the first of them gets a Pillow image."""
        return bool(self.transform.python_steps) and not self.transform.state.is_tensor

    def apply_python_steps(self, image: torch.Tensor, metadata: bytes = b"") -> Any:
        """Return the result of the Python steps for one [C, H, W] image that the kernels made."""
        if not self.transform.python_steps:
            return image
        result = self.python_input(image, metadata)
        for step in self.transform.python_steps:
            result = step(result)
        return self.python_output(result)

    def python_input(self, image: torch.Tensor, metadata: bytes) -> Any:
        """Return an image that the kernels made in the type that the first Python step gets."""
        state = self.transform.state
        if state.is_tensor:
            return image.as_subclass(type(state.ramp))  # torchvision's v2 marks its images.
        pillow_image = Image.fromarray(image.movedim(0, -1).squeeze(-1).numpy())
        info = unpack_metadata(metadata)
        if self.transform.turns_upright:
            info = without_orientation(info)
        pillow_image.info.update(info)
        return pillow_image

    def python_output(self, result: Any) -> Any:
        """Return what the last Python step gave, with each image in it as a plain tensor."""
        return map_images(self._to_final_tensor, result)

    def _to_final_tensor(self, image: Any) -> torch.Tensor:
        if isinstance(image, Image.Image):
            image = torch.from_numpy(np.atleast_3d(np.array(image))).movedim(-1, 0).contiguous()
        plain: torch.Tensor = image.as_subclass(torch.Tensor)
        # A tensor of another kind, such as a mask or the places of patches, keeps its type.
        is_image = plain.dtype == torch.uint8 or plain.is_floating_point()
        return plain.to(self._final_dtype) if self._final_dtype and is_image else plain


def channels_first(images: Any, dtype: str, planar: bool) -> Any:
    """Return an image or a batch from the kernels as a tensor with channels before height.

    An image of variable size arrives as an array that holds the bits of its values. A batch of
    those is a list, and stays one.
    """
    if isinstance(images, list):
        return [channels_first(image, dtype, planar) for image in images]
    if isinstance(images, np.ndarray):
        images = torch.from_numpy(images).view(getattr(torch, dtype))
    tensor: torch.Tensor = images
    return tensor if planar else tensor.movedim(-1, -3)


@dataclass(frozen=True)
class StackImages:
    """Collates items whose images were made one by one."""

    channels_last: bool

    def __call__(self, items: list[Any]) -> Any:
        images, *other_parts = map(list, zip(*items))
        views = zip(*images) if isinstance(images[0], list) else [images]
        for view in views:
            shapes = {tuple(image.shape) for image in view if torch.is_tensor(image)}
            if len(shapes) > 1:
                raise FeatureError(
                    f"expected images of one shape to stack, found {min(shapes)} and {max(shapes)}."
                    " End the transform with a crop or a fixed size, or give a collate_fn."
                )
        return stack_images(images, self.channels_last), *map(default_collate, other_parts)


def stack_images(images: list[Any], channels_last: bool) -> Any:
    """Stack images or clips of one shape, which a user's step may have nested."""
    stacked = default_collate(images)
    return map_images(_with_channels_last, stacked) if channels_last else stacked


def _with_channels_last(batch: torch.Tensor) -> torch.Tensor:
    if batch.ndim < 4:
        return batch
    return batch.movedim(-3, -1).contiguous().movedim(-1, -3)


def map_images(change: Callable[[Any], torch.Tensor], result: Any) -> Any:
    """Apply `change` to each image or tensor in what a user's step gave, which may nest them."""
    if isinstance(result, (Image.Image, torch.Tensor)):
        return change(result)
    if type(result) in (list, tuple):
        return type(result)(map_images(change, value) for value in result)
    if type(result) is dict:
        return {key: map_images(change, value) for key, value in result.items()}
    return result

"""The way of a view of `Images` from the kernels to the user: its array, then any Python steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate

from tfbridge.errors import FeatureError
from tfbridge.recipes.labelled import dtype_name
from tfbridge.recipes.reading.view import View, encoding_of
from tfbridge.recipes.recipe import Output
from tfbridge.vision.metadata import unpack_metadata


class ImageOutput:
    """A view under a recipe's options.

    The kernels fill an `output` by the `encoding`. `tables` has the values that come out, on the
    host or on the device. `form` is one image's dtype and shape, with None for a size that varies.
    """

    def __init__(
        self, view: View, channels_last: bool, dtype: str | None, on_device: str | None
    ) -> None:
        self.view, self._dtype = view, getattr(torch, dtype) if dtype else None
        picture, is_complete = view.picture, not view.python_steps
        planar = not channels_last if is_complete else picture.is_tensor
        self.tables = view.tables(self._dtype if is_complete else None)
        on_host = self.tables[:1].to(torch.uint8) if on_device else self.tables
        self.encoding, self._host_dtype = encoding_of(on_host, planar), on_host.dtype
        size, channels = picture.size or (None, None), picture.channels
        shape: Any = (channels, *size) if planar else (*size, channels)
        self.form = dtype_name(on_host.dtype), shape
        self.output = Output(shape, self.form[0]) if picture.size else Output((), "object")

    @property
    def gives_pillow_image(self) -> bool:
        """Whether there are Python steps, and the first of them gets a Pillow image."""
        return bool(self.view.python_steps) and not self.view.picture.is_tensor

    def finishing_key(self) -> bytes:
        """Bytes that are equal for views which a device finishes alike."""
        return encoding_of(self.tables, True).tables.tobytes() + str(self.tables.dtype).encode()

    def tensor(self, made: Any) -> Any:
        """Return a batch or an image of `output`, with its channels before its height."""
        if isinstance(made, np.ndarray):
            made = torch.from_numpy(made).view(self._host_dtype)
        return made if self.encoding.planar else made.movedim(-1, -3)

    def completed(self, image: torch.Tensor, metadata: bytes = b"") -> Any:
        """Return the result of the Python steps for one image that `tensor` gave."""
        if not self.view.python_steps:
            return image
        picture = self.view.picture
        if picture.is_tensor:
            result: Any = image.as_subclass(type(picture.ramp))  # v2 marks its images.
        else:
            result = Image.fromarray(image.movedim(0, -1).squeeze(-1).numpy())
            result.info.update(unpack_metadata(metadata))
        for step in self.view.python_steps:
            result = step(result)
        return _each_image(self._finished, result)

    def _finished(self, image: Any) -> torch.Tensor:
        if isinstance(image, Image.Image):
            image = torch.from_numpy(np.atleast_3d(np.array(image))).movedim(-1, 0).contiguous()
        plain: torch.Tensor = image.as_subclass(torch.Tensor)
        # A tensor of another kind, such as a mask or the places of patches, keeps its type.
        is_image = plain.dtype == torch.uint8 or plain.is_floating_point()
        return plain.to(self._dtype) if self._dtype and is_image else plain


def _each_image(change: Any, result: Any) -> Any:
    """Apply `change` to each image or tensor in what a user's step gave, which may nest them."""
    if isinstance(result, (Image.Image, torch.Tensor)):
        return change(result)
    if type(result) in (list, tuple):
        return type(result)(_each_image(change, own) for own in result)
    if type(result) is dict:
        return {key: _each_image(change, own) for key, own in result.items()}
    return result


@dataclass(frozen=True)
class Collation:
    """The function that makes a batch of items whose images were made one by one."""

    channels_last: bool

    def __call__(self, items: list[Any]) -> Any:
        images, *others = map(list, zip(*items))
        for view in zip(*images) if isinstance(images[0], list) else [images]:
            if len(shapes := {tuple(own.shape) for own in view if torch.is_tensor(own)}) > 1:
                raise FeatureError(
                    f"expected images of one shape to stack, found {min(shapes)} and {max(shapes)}."
                    " End the transform with a crop or a fixed size, or give a collate_fn."
                )
        return _each_image(self._ordered, default_collate(images)), *map(default_collate, others)

    def _ordered(self, batch: Any) -> Any:
        is_wanted = self.channels_last and batch.ndim == 4
        return batch.contiguous(memory_format=torch.channels_last) if is_wanted else batch

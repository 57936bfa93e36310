"""The stage of `ImageNet(on_device="normalize")`, which runs on the device of a `Loader`."""

from __future__ import annotations

from typing import Any

import torch

from tfbridge.images.imagenet.options import ImageFormat, Normalization


class NormalizeOnDevice:
    """Turns the uint8 images of a batch into the values that the host would have given."""

    def __init__(self, image_format: ImageFormat, normalization: Normalization) -> None:
        self._format = image_format
        self._normalization = normalization

    def __call__(self, batch: tuple[Any, ...]) -> tuple[Any, ...]:
        levels, *others = batch
        pixel_format = self._format.pixel_format(self._normalization)
        channel_shape = (3, 1, 1) if pixel_format.planar else (3,)
        mean = torch.from_numpy(pixel_format.mean).to(levels.device).view(channel_shape)
        std = torch.from_numpy(pixel_format.std).to(levels.device).view(channel_shape)
        images = (levels - mean).div_(std)
        images = images.to(getattr(torch, pixel_format.dtype)).contiguous()
        if self._format.channels_last:
            images = images.movedim(-1, -3)
        return images, *others

    def __eq__(self, other: object) -> bool:
        """A mixture finishes the images of all its datasets with one stage, so they must agree."""
        return isinstance(other, NormalizeOnDevice) and self._settings() == other._settings()

    def _settings(self) -> object:
        return self._format, self._normalization.mean, self._normalization.std

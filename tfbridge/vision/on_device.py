"""The steps of `ImageNet` that can run on the loader's device, in device-neutral torch."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from tfbridge.backends.interface import PixelFormat
from tfbridge.errors import CorruptRecordError, RowError
from tfbridge.vision.decode import decode_image
from tfbridge.vision.device_source import SentImage


def normalised(levels: Tensor, form: PixelFormat) -> Tensor:
    """Return a batch of pixel values from 0 to 255 normalised, and cast to `form.dtype`.

    `levels` is already in `form`'s order of axes.
    """
    shape = (3, 1, 1) if form.planar else (3,)
    mean, std = (torch.from_numpy(v).to(levels.device).view(shape) for v in (form.mean, form.std))
    images = (levels - mean).div_(std)
    images = images.round_() if form.dtype == "uint8" else images
    return images.to(getattr(torch, form.dtype)).contiguous()


def decoded(sources: Sequence[SentImage], device: torch.device) -> list[Tensor]:
    """Decode each source to a [3, H, W] tensor on `device`.

    Whatever the device's decoder refuses goes to ours, which has the last word on whether it is
    damaged.
    """
    jpegs = {row: s.content for row, s in enumerate(sources) if isinstance(s.content, bytearray)}
    images = {
        row: image
        for row, image in zip(jpegs, _decode_jpegs(list(jpegs.values()), device))
        if image is not None and image.shape == (3, sources[row].height, sources[row].width)
    }
    return [
        images[row] if row in images else _from_host(row, source).to(device).permute(2, 0, 1)
        for row, source in enumerate(sources)
    ]


def _decode_jpegs(jpegs: list[bytearray], device: torch.device) -> Sequence[Tensor | None]:
    from torchvision.io import ImageReadMode, decode_jpeg

    encoded = [torch.frombuffer(jpeg, dtype=torch.uint8) for jpeg in jpegs]
    # One refusal fails the whole batch, and torchvision before 0.19 takes no batch at all.
    with contextlib.suppress(RuntimeError, TypeError, ValueError):
        return list(decode_jpeg(encoded, ImageReadMode.RGB, device))
    images: list[Tensor | None] = []
    for data in encoded:
        try:
            images.append(decode_jpeg(data, ImageReadMode.RGB, device))
        except RuntimeError as error:
            if device.type == "cuda":  # nvJPEG may still be writing to memory that is now free.
                torch.cuda.synchronize(device)
            images.append(None)
            message = f"decoding a JPEG on the host, which is slow, as {device} refused it: {error}"
            warnings.warn(message, stacklevel=1)
    return images


def _from_host(row: int, source: SentImage) -> Tensor:
    content = source.content
    try:
        pixels = decode_image(bytes(content)) if isinstance(content, bytearray) else content
    except CorruptRecordError as error:
        raise RowError(row, error) from None
    return torch.tensor(pixels)


def resized(images: list[Tensor], views: Tensor, form: PixelFormat) -> Tensor:
    """Return the batch of each image's view, rendered as the backends do, but unnormalised.

    `views` has a row of `View` fields for each image. The images are laid end to end, so that the
    number of kernels does not grow with the batch.
    """
    top, left, height, width, flip, rows, columns, keep_top, keep_left = views.T[..., None]
    pixels = torch.cat([image.flatten(1) for image in images], 1)
    shapes = torch.tensor([image.shape[1:] for image in images]).to(views.device)
    areas, strides = shapes.prod(1, keepdim=True), shapes[:, 1:]
    origins = areas.cumsum(0) - areas + top * strides + left

    above, below, down = _taps(height, rows, keep_top, form.side)
    *sides, across = _taps(width, columns, keep_left, form.side)
    sides = [torch.where(flip > 0, width - 1 - side, side)[:, None] for side in sides]

    def along(lines: Tensor) -> Tensor:
        starts = (origins + lines * strides)[..., None]
        first, second = (pixels[:, starts + side].float() for side in sides)
        return _blend(first, second, across[:, None])

    planes = _blend(along(above), along(below), down[..., None])
    return planes.movedim(0, 1 if form.planar else 3)


def _taps(size: Tensor, resized: Tensor, first: Tensor, count: int) -> tuple[Tensor, ...]:
    position = (first + torch.arange(count, device=size.device)) * (size.float() / resized.float())
    low, high = position.floor(), torch.minimum(position.ceil().long(), size - 1)
    return torch.minimum(low.long(), high), high, position - low


def _blend(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    return end.sub_(start).mul_(weight).add_(start)

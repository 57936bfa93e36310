"""Drawing masks and boxes over an image, for a contact sheet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from tfbridge.arrays import Array

_COLOURS = np.array(
    [
        (255, 0, 0),
        (0, 220, 0),
        (0, 90, 255),
        (255, 220, 0),
        (255, 0, 255),
        (0, 230, 230),
        (255, 130, 0),
        (150, 70, 255),
    ],
    np.uint8,
)
_LINE_WIDTH = 2


class Picture(NamedTuple):
    """An image for a sheet, and what to draw over it.

    Attributes:
        masks: each is [H, W] of classes, or [N, H, W] of instances. 0 is left clear.
        boxes: the left, top, right and bottom of each, in the image's pixels.
        labels: the text for each box, if there is one for each.
    """

    image: Image.Image
    masks: Sequence[Array] = ()
    boxes: Sequence[Sequence[float]] = ()
    labels: Sequence[str] = ()

    def draw(self, max_side: int | None = None) -> Image.Image:
        """Return the image with its masks and boxes, scaled so that its long side is `max_side`."""
        image = self.image
        for mask in self.masks:
            image = _tinted(image, mask)
        scale = 1.0 if max_side is None else max_side / max(image.size)
        width = max(round(image.width * scale), 1)
        height = max(round(image.height * scale), 1)
        resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS
        image = image.resize((width, height), resampling)
        canvas = ImageDraw.Draw(image)
        for number, box in enumerate(self.boxes):
            left, top, right, bottom = (side * scale for side in box)
            if not (left < right and top < bottom):  # A crop has left nothing of it.
                continue
            colour = tuple(_COLOURS[number % len(_COLOURS)].tolist())
            corners = left, top, max(right - 1, left), max(bottom - 1, top)
            canvas.rectangle(corners, outline=colour, width=_LINE_WIDTH)
            if len(self.labels) == len(self.boxes):
                text_corner = left + 2 * _LINE_WIDTH, top + _LINE_WIDTH
                canvas.text(text_corner, self.labels[number], colour)
        return image


def _tinted(image: Image.Image, mask: Array) -> Image.Image:
    """Return the image with each class, or each instance, half covered by a colour."""
    if mask.shape[-2:] != (image.height, image.width):  # A user's step may shrink a mask.
        return image
    if mask.ndim == 2:
        numbers = mask.astype(np.int64)
    else:
        numbers = np.zeros(mask.shape[-2:], np.int64)
        for number, instance in enumerate(mask, 1):
            numbers[instance != 0] = number
    pixels = np.array(image)
    is_covered = numbers != 0
    colours = _COLOURS[(numbers[is_covered] - 1) % len(_COLOURS)]
    pixels[is_covered] = pixels[is_covered] // 2 + colours // 2
    return Image.fromarray(pixels)

"""Generate JPEGs like ImageNet's: about as many pixels and bytes, and detail at every scale."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

SIZES = [(500, 375), (500, 333), (375, 500), (640, 480), (400, 300), (500, 500)]
OCTAVES = 8
MID_GREY = 128


def make_photograph(number: int) -> Image.Image:
    """Add up layers of mostly grey noise, each twice as fine as the last and a little fainter."""
    rng = np.random.default_rng(number)
    width, height = SIZES[number % len(SIZES)]
    fading = rng.uniform(0.68, 0.88)
    pixels = np.full((height, width, 3), MID_GREY, np.float32)
    for octave in range(OCTAVES):
        shape = [max(side >> (OCTAVES - 1 - octave), 2) for side in (height, width)]
        grey = rng.integers(0, 192, (*shape, 1))
        colour = rng.integers(0, 64, (*shape, 3))
        noise = Image.fromarray((grey + colour).astype(np.uint8))
        layer = np.asarray(noise.resize((width, height), Image.BILINEAR), np.float32)
        pixels += (layer - MID_GREY) * (0.7 * fading**octave)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_photographs(folder: Path, count: int) -> Path:
    """Write `count` JPEGs, the same each time, named for ten classes. Return the folder."""
    folder.mkdir()
    for number in range(count):
        subsampling = "4:2:0" if number % 5 == 0 else "4:4:4"
        path = folder / f"{number % 10}_{number}.jpg"
        make_photograph(number).save(path, quality=93, subsampling=subsampling)
    return folder

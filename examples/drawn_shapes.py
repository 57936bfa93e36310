"""A small labelled JPEG set, drawn on the spot and stored the way ImageNet shards are."""

from __future__ import annotations

import io
import random
from pathlib import Path

from PIL import Image, ImageDraw

from tfbridge import RecordWriter

SHAPES = ("disc", "ring", "square", "frame", "triangle", "cross")
# Odd counts, so that the last step does not divide evenly among ranks.
SPLITS = {"train": (4001, 4), "validation": (601, 1)}
SHAPE_SIDE, CELL_SIDE = 18, 26


def write_shards(directory: Path) -> None:
    """Write train-* and validation-*. Every call writes the same records."""
    rng = random.Random(0)
    for split, (num_records, num_shards) in SPLITS.items():
        for shard in range(num_shards):
            with RecordWriter(directory / f"{split}-{shard:05d}-of-{num_shards:05d}") as writer:
                for record in range(shard, num_records, num_shards):
                    label = record % len(SHAPES)
                    jpeg = draw_picture(SHAPES[label], rng)
                    writer.write({"image/encoded": jpeg, "image/class/label": label + 1})


def draw_picture(shape: str, rng: random.Random) -> bytes:
    """Scatter one shape over the picture, so that any random crop shows it."""
    width, height = rng.randint(64, 96), rng.randint(64, 96)
    picture = Image.new("RGB", (width, height), tuple(rng.randint(0, 90) for _ in "RGB"))
    pen = ImageDraw.Draw(picture)
    for left in range(-rng.randrange(CELL_SIDE), width, CELL_SIDE):
        for top in range(-rng.randrange(CELL_SIDE), height, CELL_SIDE):
            draw_shape(pen, shape, left, top, tuple(rng.randint(130, 255) for _ in "RGB"))
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=85)
    return encoded.getvalue()


def draw_shape(
    pen: ImageDraw.ImageDraw, shape: str, left: int, top: int, colour: tuple[int, ...]
) -> None:
    right, bottom = left + SHAPE_SIDE, top + SHAPE_SIDE
    x, y = left + SHAPE_SIDE // 2, top + SHAPE_SIDE // 2
    fill = None if shape in ("ring", "frame") else colour
    if shape in ("disc", "ring"):
        pen.ellipse((left, top, right, bottom), fill, colour, width=4)
    elif shape in ("square", "frame"):
        pen.rectangle((left, top, right, bottom), fill, colour, width=4)
    elif shape == "triangle":
        pen.polygon([(x, top), (right, bottom), (left, bottom)], fill)
    else:
        pen.line((left, y, right, y), fill, width=5)
        pen.line((x, top, x, bottom), fill, width=5)

"""Make records for detection, segmentation and video from a folder of photographs.

The objects are random blobs, as many as COCO has on average. The videos pan across a photograph at
the size that Kinetics is usually stored in.
"""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from generating.images import IMAGE, find_jpegs

Record = dict[str, Any]

BOXES = "image/object/bbox"
SIDES = [f"{BOXES}/{side}" for side in ("xmin", "ymin", "xmax", "ymax")]
LABELS = "image/object/class/label"
INSTANCES = "image/object/mask"
CLASSES = "image/segmentation/class/encoded"
CLIP_LABEL = "clip/label/index"
MEAN_OBJECTS = 7
FRAME_SIZE = (340, 256)
_NUM_CLASSES = 21
_BLOB_CORNERS = 24


def _encoded(image: Image.Image, file_format: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def _blob(size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Return the corners of a ragged outline inside an image of this width and height."""
    angles = np.linspace(0, 2 * np.pi, _BLOB_CORNERS, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    radii = rng.uniform(0.03, 0.3, 2) * rng.uniform(0.7, 1, (_BLOB_CORNERS, 1))
    return (rng.uniform(0.1, 0.9, 2) + circle * radii).clip(0, 1) * size


def make_scene(jpeg: bytes, num_objects: int, rng: np.random.Generator) -> Record:
    """Return a record with boxes, labels, a mask for each object, and a mask of their classes."""
    size = Image.open(io.BytesIO(jpeg)).size
    labels = rng.integers(1, _NUM_CLASSES, num_objects)
    classes = Image.new("P", size)
    classes.putpalette(rng.bytes(3 * 256))
    boxes = []
    instances = []
    for label in labels.tolist():
        outline = _blob(size, rng)
        boxes.append([*outline.min(axis=0) / size, *outline.max(axis=0) / size])
        instance = Image.new("L", size)
        ImageDraw.Draw(instance).polygon(outline.ravel().tolist(), 1)
        ImageDraw.Draw(classes).polygon(outline.ravel().tolist(), label)
        instances.append(_encoded(instance, "PNG"))
    sides = dict(zip(SIDES, np.array(boxes, np.float32).T.copy()))
    masks = {INSTANCES: instances, CLASSES: _encoded(classes, "PNG")}
    return {IMAGE: jpeg, LABELS: labels, **sides, **masks}


def make_scenes(folder: Path, count: int, num_objects: int | None = None) -> list[Record]:
    """Return a scene for each of the first photographs. By default, their objects vary."""
    rng = np.random.default_rng(0)
    return [
        make_scene(path.read_bytes(), num_objects or int(rng.integers(1, 2 * MEAN_OBJECTS)), rng)
        for path in find_jpegs(folder)[:count]
    ]


def make_videos(folder: Path, count: int, num_frames: int) -> list[Record]:
    """Return a video for each of the first photographs, with a JPEG for each frame."""
    width, height = FRAME_SIZE
    videos = []
    for label, path in enumerate(find_jpegs(folder)[:count]):
        photograph = Image.open(path).convert("RGB").resize((width * 3 // 2, height * 3 // 2))
        frames = []
        for share in np.linspace(0, 0.5, num_frames):
            left = round(share * width)
            top = round(share * height)
            frame = photograph.crop((left, top, left + width, top + height))
            frames.append(_encoded(frame, "JPEG", quality=90))
        videos.append({IMAGE: frames, CLIP_LABEL: label})
    return videos

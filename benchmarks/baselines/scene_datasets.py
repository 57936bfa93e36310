"""The datasets for detection, segmentation and video that a user of torchvision would write.

Their records are in memory, so they pay nothing to read or parse. Each decodes with Pillow, or with
torchvision into the uint8 tensors on which v2 is at its fastest.
"""

from __future__ import annotations

import io
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from generating.images import IMAGE
from generating.scenes import CLASSES, CLIP_LABEL, INSTANCES, LABELS, SIDES, Record
from PIL import Image
from torch.utils.data import Dataset, default_collate
from torchvision import tv_tensors
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms.v2 import functional

Transform = Callable[..., Any]


def _as_tensor(file: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(file), dtype=torch.uint8)


def _decode(file: bytes, uses_tensors: bool) -> Any:
    if uses_tensors:
        return tv_tensors.Image(decode_image(_as_tensor(file), ImageReadMode.RGB))
    image = Image.open(io.BytesIO(file))
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode_mask(file: bytes) -> torch.Tensor:
    return torch.from_numpy(np.array(Image.open(io.BytesIO(file))))


class Scenes(Dataset):
    """Images with those of the targets "boxes", "labels", "masks" and "mask" that are named."""

    def __init__(
        self, records: list[Record], transform: Transform, names: Sequence[str], uses_tensors: bool
    ) -> None:
        self.records = records
        self.transform = transform
        self.names = names
        self.uses_tensors = uses_tensors

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        record = self.records[index]
        image = _decode(record[IMAGE], self.uses_tensors)
        height, width = functional.get_size(image)
        target = {}
        if "boxes" in self.names:
            fractions = np.stack([record[side] for side in SIDES], axis=1)
            corners = fractions * np.array([width, height] * 2, np.float32)
            size = height, width
            target["boxes"] = tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=size)
            target["labels"] = torch.from_numpy(record[LABELS])
        if "masks" in self.names:
            target["masks"] = tv_tensors.Mask(torch.stack([*map(_decode_mask, record[INSTANCES])]))
        if "mask" in self.names:
            target["mask"] = tv_tensors.Mask(_decode_mask(record[CLASSES]))
        return self.transform(image, target)

    def collate(self, samples: list[Any]) -> Any:
        if "boxes" not in self.names:
            return default_collate(samples)
        images, targets = zip(*samples)
        return default_collate(images), list(targets)


class Videos(Dataset):
    """Clips from a random start. Only their frames are decoded, and all get the same draws."""

    collate = staticmethod(default_collate)

    def __init__(
        self, records: list[Record], transform: Transform, num_frames: int, uses_tensors: bool
    ) -> None:
        self.records = records
        self.transform = transform
        self.num_frames = num_frames
        self.uses_tensors = uses_tensors

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Any:
        record = self.records[index]
        start = random.randint(0, len(record[IMAGE]) - self.num_frames)
        files = record[IMAGE][start : start + self.num_frames]
        frames = [_decode(file, self.uses_tensors) for file in files]
        # Frame by frame is faster than as one `Video`, as each stays in the processor's cache.
        return torch.stack(self.transform(frames)), record[CLIP_LABEL]

"""Train a detector on Object Detection API records, whose images and box counts vary in size.

    python examples/detection.py
    torchrun --standalone --nproc-per-node 8 examples/detection.py 'DIR/train.record*' --classes 90

It needs torchvision. Without paths, the script draws a small set of its own.
"""

from __future__ import annotations

import argparse
import io
import os
import random
import tempfile
from typing import Any

import drawn_shapes
import torch
from PIL import Image, ImageDraw
from ranks import among_ranks, report
from torch.nn.parallel import DistributedDataParallel
from torchvision.models.detection import ssdlite320_mobilenet_v3_large
from torchvision.transforms import v2

from tfbridge import Boxes, Images, Loader, RecordWriter, TFRecordShards

IMAGE_KEY = "image/encoded"
BOX_KEY = "image/object/bbox"
LABEL_KEY = "image/object/class/label"
AUGMENT = v2.Compose(
    [
        v2.RandomZoomOut(side_range=(1.0, 1.5)),
        v2.RandomIoUCrop(min_scale=0.6),
        v2.RandomHorizontalFlip(),
        v2.ClampBoundingBoxes(),
        v2.SanitizeBoundingBoxes(),  # It drops what the crop has cut off, and those labels.
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
    ]
)
RECIPE = Images(AUGMENT, targets={"boxes": Boxes(BOX_KEY), "labels": LABEL_KEY})


def train(args: argparse.Namespace, paths: list[str], device: torch.device) -> None:
    dataset = TFRecordShards(
        paths, transform=RECIPE, batch_size=args.batch_size, shuffle=True, remainder="drop"
    )
    # A batch is a list of images and a list of targets, as torchvision's detectors take them.
    loader = Loader(dataset, args.workers, device)

    torch.manual_seed(0)
    # Stored labels count from 1, and torchvision keeps 0 for the background.
    detector = ssdlite320_mobilenet_v3_large(num_classes=args.classes + 1, weights_backbone=None)
    model = DistributedDataParallel(detector.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    for epoch in range(args.epochs):
        total_loss = torch.zeros((), device=device)
        num_boxes = 0
        for images, targets in loader:
            loss = sum(model(images, targets).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total_loss += loss.detach()
            num_boxes += sum(len(target["boxes"]) for target in targets)
        report(f"epoch {epoch + 1}: loss {total_loss / len(loader):.3f}, {num_boxes} boxes")


def draw_record(rng: random.Random) -> dict[str, Any]:
    width, height, side = rng.randint(48, 96), rng.randint(48, 96), drawn_shapes.SHAPE_SIDE
    picture = Image.new("RGB", (width, height), "navy")
    side_keys = [f"{BOX_KEY}/{name}" for name in ("xmin", "ymin", "xmax", "ymax")]
    record: dict[str, Any] = {key: [] for key in (LABEL_KEY, *side_keys)}
    for _ in range(rng.randrange(4)):
        label = rng.randrange(len(drawn_shapes.SHAPES))
        left, top = rng.randrange(width - side), rng.randrange(height - side)
        shape = drawn_shapes.SHAPES[label]
        drawn_shapes.draw_shape(ImageDraw.Draw(picture), shape, left, top, (255, 220, 90))
        box = left / width, top / height, (left + side) / width, (top + side) / height
        for values, value in zip(record.values(), (label + 1, *box)):
            values.append(value)
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG")
    return {IMAGE_KEY: encoded.getvalue(), **record}


def write_drawn_records(directory: str) -> str:
    path, rng = os.path.join(directory, "train.record"), random.Random(0)
    with RecordWriter(path) as writer:
        for _ in range(48):
            writer.write(draw_record(rng))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="*", help="files, directories or globs")
    parser.add_argument("--classes", type=int, default=90, help="the highest stored label")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=4, help="on each rank")
    parser.add_argument("--workers", type=int, default=0, help="on each rank; threads are enough")
    parser.add_argument("--lr", type=float, default=0.001)
    args = parser.parse_args()
    with among_ranks() as device, tempfile.TemporaryDirectory(prefix="tfbridge-demo-") as directory:
        if not args.paths:
            os.environ["TFBRIDGE_CACHE"] = directory  # Its index goes away with it.
        train(args, args.paths or [write_drawn_records(directory)], device)


if __name__ == "__main__":
    main()

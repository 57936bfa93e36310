"""The arguments, data and model that the training examples have in common."""

from __future__ import annotations

import argparse
import contextlib
import glob
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import drawn_shapes
from torch import nn


def new_parser(
    description: str, model_help: str = "a torchvision model (default: a small network)"
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--data", help="a directory of train-* and validation-* shards")
    parser.add_argument("--model", help=model_help)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=32, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.005, help="the peak learning rate")
    parser.add_argument("--size", type=int, help="the images' side (default with --data: 224)")
    parser.add_argument("--classes", type=int, help="default with --data: 1000")
    parser.add_argument("--label-offset", type=int, default=1, help="the first stored label")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    args.size = args.size or (224 if args.data else 48)
    args.classes = args.classes or (1000 if args.data else len(drawn_shapes.SHAPES))
    return args


@contextlib.contextmanager
def shard_patterns(data: str | None) -> Iterator[list[str]]:
    """Globs for the training and validation shards in `data`, or in a set drawn for this run."""
    with contextlib.ExitStack() as cleanup:
        if data is None:
            # Every rank draws the same set, so that hosts need no shared directory.
            data = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tfbridge-demo-"))
            os.environ["TFBRIDGE_CACHE"] = data  # Its indexes go away with it.
            drawn_shapes.write_shards(Path(data))
        yield [os.path.join(glob.escape(data), f"{split}-*") for split in ("train", "validation")]


def build_model(name: str | None, num_classes: int) -> nn.Module:
    if name is not None:
        try:
            from torchvision.models import get_model
        except ImportError:
            raise SystemExit("--model needs torchvision: pip install torchvision") from None
        return get_model(name, num_classes=num_classes)
    layers: list[nn.Module] = []
    for inputs, outputs in (3, 16), (16, 32), (32, 64):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, num_classes))

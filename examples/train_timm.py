"""Train a timm model as DeiT does, with RandAugment, erasing, MixUp and CutMix, and resume it.

    torchrun --standalone --nproc-per-node 2 examples/train_timm.py
    torchrun --standalone --nproc-per-node 8 examples/train_timm.py --data DIR \\
        --model deit_small_patch16_224 --epochs 300 --batch-size 128 --checkpoint run.pt

DIR holds ImageNet-style shards named train-* and validation-*. Without it, the script draws a
small set of its own. If the checkpoint exists, the run goes on from the batch after it. It needs
timm, which `pip install timm` installs.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.distributed as dist
from classification import new_parser, parse, shard_patterns
from ranks import among_ranks, report
from timm.data import Mixup, create_transform
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tfbridge import Images, Loader, TFRecordShards


def loaders(args: argparse.Namespace, files: list[str], device: torch.device) -> list[Loader]:
    """The transforms are timm's own objects, as a script on `ImageFolder` would have them."""
    augment = create_transform(
        args.size,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )
    centre = create_transform(args.size, interpolation="bicubic")
    training, validation = (
        Images(own, label_offset=args.label_offset, channels_last=True) for own in (augment, centre)
    )
    size = args.batch_size
    datasets = (
        TFRecordShards(
            files[0], transform=training, batch_size=size, shuffle=True, remainder="drop"
        ),
        TFRecordShards(files[1], transform=validation, batch_size=size, remainder="mask"),
    )
    return [Loader(dataset, device=device) for dataset in datasets]


def train(args: argparse.Namespace, files: list[str], device: torch.device) -> None:
    training, validation = loaders(args, files, device)
    torch.manual_seed(0)
    name = args.model or ("deit_small_patch16_224" if args.data else "test_resnet")
    sizing = {"img_size": args.size} if name.startswith(("deit", "vit")) else {}
    network = timm.create_model(name, num_classes=args.classes, drop_path_rate=0.1, **sizing)
    model = DistributedDataParallel(network.to(device, memory_format=torch.channels_last))
    optimizer = create_optimizer_v2(network, "adamw", args.lr, weight_decay=0.05)
    steps = args.epochs * len(training)
    schedule = CosineLRScheduler(optimizer, steps, warmup_t=steps // 20, warmup_lr_init=1e-6)
    mixup = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=args.classes)

    parts = {"model": network, "optimizer": optimizer, "loader": training}
    if args.checkpoint and args.checkpoint.exists():
        for key, state in torch.load(args.checkpoint, map_location="cpu").items():
            parts[key].load_state_dict(state)
        report(f"resuming at epoch {training.epoch + 1}, step {training.step}")

    for epoch in range(training.epoch, args.epochs):
        model.train()
        for step, (images, labels) in enumerate(training, epoch * len(training) + training.step):
            # MixUp and dropped paths draw from these, so a resumed run draws what this one would.
            np.random.seed([step, dist.get_rank()])
            torch.manual_seed(np.random.randint(2**31))
            schedule.step(step)
            images, targets = mixup(images, labels)
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = nn.functional.cross_entropy(model(images), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if args.checkpoint and ((step + 1) % args.save_every == 0 or step + 1 == steps):
                save(parts, args.checkpoint)
        correct, seen = evaluate(model, validation, device)
        report(f"epoch {epoch + 1}: validation accuracy {correct / seen:.1%} ({correct} of {seen})")


def save(parts: dict[str, Any], path: Path) -> None:
    """The loader's state is the same on every rank, so one rank writes for all."""
    if dist.get_rank() == 0:
        torch.save({key: part.state_dict() for key, part in parts.items()}, f"{path}.unfinished")
        os.replace(f"{path}.unfinished", path)


@torch.no_grad()
def evaluate(model: nn.Module, loader: Loader, device: torch.device) -> list[int]:
    model.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    for (images, labels), valid in loader:
        counts += torch.stack([((model(images).argmax(1) == labels) & valid).sum(), valid.sum()])
    dist.all_reduce(counts)
    return counts.tolist()


def main() -> None:
    parser = new_parser(__doc__, "a timm model (default with --data: deit_small_patch16_224)")
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    parser.set_defaults(lr=None)
    args = parse(parser)
    args.lr = args.lr or (0.001 if args.data else 0.005)
    if args.batch_size % 2:
        parser.error("MixUp pairs the images of a batch, so --batch-size must be even")
    with among_ranks() as device, shard_patterns(args.data) as patterns:
        train(args, patterns, device)


if __name__ == "__main__":
    main()

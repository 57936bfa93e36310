"""Train an image classifier from TFRecord shards with DistributedDataParallel.

    torchrun --standalone --nproc-per-node 2 examples/train_ddp.py
    torchrun --standalone --nproc-per-node 8 examples/train_ddp.py --data DIR --model resnet50

DIR holds ImageNet-style shards named train-* and validation-*. Without it, the script draws a
small set of its own.
"""

from __future__ import annotations

import argparse
import glob
import os
import tempfile
import time
from pathlib import Path

import drawn_shapes
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from tfbridge import ImageNet, TFBridgeError, TFRecordShards


def train(args: argparse.Namespace, data: str, device: torch.device) -> None:
    options = {"size": args.size, "num_classes": args.classes, "label_offset": args.label_offset}
    training = TFRecordShards(
        os.path.join(glob.escape(data), "train-*"),
        transform=ImageNet(train=True, **options),
        batch_size=args.batch_size,
        shuffle=True,
        remainder="drop",
    )
    validation = TFRecordShards(
        os.path.join(glob.escape(data), "validation-*"),
        transform=ImageNet(**options),
        batch_size=args.batch_size,
        remainder="mask",  # Equal steps on every rank, with each image counted once.
    )
    # The datasets batch, shard and prefetch by themselves: no sampler and no workers.
    on_gpu = device.type == "cuda"
    training_batches = DataLoader(training, batch_size=None, pin_memory=on_gpu)
    validation_batches = DataLoader(validation, batch_size=None, pin_memory=on_gpu)

    torch.manual_seed(0)
    model = DistributedDataParallel(build_model(args.model, args.classes).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, args.epochs * len(training))
    report(
        f"{training.num_records} training and {validation.num_records} validation images, "
        f"{dist.get_world_size()} rank(s) on {device.type}; chance is {1 / args.classes:.1%}"
    )

    for epoch in range(args.epochs):
        started = time.perf_counter()
        training.set_epoch(epoch)
        model.train()
        total_loss = torch.zeros((), device=device)
        for images, labels in training_batches:
            logits = model(images.to(device, non_blocking=True))
            loss = nn.functional.cross_entropy(logits, labels.to(device, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total_loss += loss.detach()
        correct, seen = evaluate(model, validation_batches, device)
        report(
            f"epoch {epoch + 1}: loss {total_loss / len(training):.3f}, validation accuracy "
            f"{correct / seen:.1%} ({correct} of {seen}), {time.perf_counter() - started:.1f} s"
        )


@torch.no_grad()
def evaluate(model: nn.Module, batches: DataLoader, device: torch.device) -> tuple[int, int]:
    model.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    for (images, labels), valid in batches:
        hits = model(images.to(device, non_blocking=True)).argmax(1).cpu() == labels
        counts += torch.stack([hits[valid].sum(), valid.sum()]).to(device)
    dist.all_reduce(counts)
    correct, seen = counts.tolist()
    return correct, seen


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


def join_ranks() -> torch.device:
    if "RANK" not in os.environ:  # Started without torchrun.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    else:
        alone = {}
    # NCCL refuses ranks that share a GPU.
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo", **alone)
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", **alone)
    return device


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="a directory of train-* and validation-* shards")
    parser.add_argument("--model", help="a torchvision model (default: a small network)")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=32, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.005, help="the peak learning rate")
    parser.add_argument("--size", type=int, help="the images' side (default with --data: 224)")
    parser.add_argument("--classes", type=int, help="default with --data: 1000")
    parser.add_argument("--label-offset", type=int, default=1, help="the first stored label")
    args = parser.parse_args()
    args.size = args.size or (224 if args.data else 48)
    args.classes = args.classes or (1000 if args.data else len(drawn_shapes.SHAPES))
    return args


def main() -> None:
    args = parse_arguments()
    device = join_ranks()
    try:
        if args.data:
            train(args, args.data, device)
        else:
            # Every rank draws the same set, so that hosts need no shared directory.
            with tempfile.TemporaryDirectory(prefix="tfbridge-demo-") as directory:
                os.environ["TFBRIDGE_CACHE"] = directory  # Its indexes go away with it.
                drawn_shapes.write_shards(Path(directory))
                train(args, directory, device)
    except TFBridgeError as error:
        raise SystemExit(f"error: {error}") from None
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

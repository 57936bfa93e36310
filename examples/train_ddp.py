"""Train an image classifier from TFRecord shards with DistributedDataParallel.

    torchrun --standalone --nproc-per-node 2 examples/train_ddp.py
    torchrun --standalone --nproc-per-node 8 examples/train_ddp.py --data DIR --model resnet50

DIR holds ImageNet-style shards named train-* and validation-*. Without it, the script draws a
small set of its own.
"""

from __future__ import annotations

import argparse
import time

import torch
import torch.distributed as dist
from classification import build_model, new_parser, parse, shard_patterns
from ranks import among_ranks, report
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tfbridge import ImageNet, Loader, TFRecordShards


def train(
    args: argparse.Namespace, training_files: str, validation_files: str, device: torch.device
) -> None:
    options = {"size": args.size, "num_classes": args.classes, "label_offset": args.label_offset}
    training = TFRecordShards(
        training_files,
        transform=ImageNet(train=True, **options),
        batch_size=args.batch_size,
        shuffle=True,
        remainder="drop",
    )
    validation = TFRecordShards(
        validation_files,
        transform=ImageNet(**options),
        batch_size=args.batch_size,
        remainder="mask",  # Equal steps on every rank, with each image counted once.
    )
    # The datasets batch, shard and prefetch by themselves: no sampler and no workers.
    # A Loader pins and moves each batch on a thread of its own, while the model works on the last.
    training_batches = Loader(training, device=device)
    validation_batches = Loader(validation, device=device)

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
        model.train()
        total_loss = torch.zeros((), device=device)
        for images, labels in training_batches:
            loss = nn.functional.cross_entropy(model(images), labels)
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
def evaluate(model: nn.Module, batches: Loader, device: torch.device) -> tuple[int, int]:
    model.eval()
    counts = torch.zeros(2, dtype=torch.int64, device=device)
    for (images, labels), valid in batches:
        hits = model(images).argmax(1) == labels
        counts += torch.stack([(hits & valid).sum(), valid.sum()])
    dist.all_reduce(counts)
    correct, seen = counts.tolist()
    return correct, seen


def main() -> None:
    args = parse(new_parser(__doc__))
    with among_ranks() as device, shard_patterns(args.data) as patterns:
        train(args, *patterns, device)


if __name__ == "__main__":
    main()

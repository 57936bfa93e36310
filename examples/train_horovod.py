"""Train an image classifier from TFRecord shards with Horovod, resuming on any number of ranks.

    horovodrun -np 2 python examples/train_horovod.py --checkpoint run.pt
    mpirun -np 8 python examples/train_horovod.py --data DIR --model resnet50 --checkpoint run.pt

DIR holds ImageNet-style shards named train-* and validation-*. Without it, the script draws a
small set of its own.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import horovod.torch as hvd
import torch
from classification import build_model, new_parser, parse, shard_patterns
from torch import nn

from tfbridge import ImageNet, Loader, TFBridgeError, TFRecordShards


def train(args: argparse.Namespace, training_files: str, validation_files: str) -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", hvd.local_rank()) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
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
        remainder="mask",
    )
    loader = Loader(training, device=device)
    report(f"{training.num_records} training images; {training.rank_info}")

    torch.manual_seed(0)
    model = build_model(args.model, args.classes).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    restore(parts, args.checkpoint)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    report(f"starting at epoch {loader.epoch + 1}, step {loader.step} of {len(loader)}")

    for epoch in range(loader.epoch, args.epochs):
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            if loader.step % args.save_every == 0:  # An epoch's last batch brings it back to 0.
                save(parts, args.checkpoint)
        correct, seen = evaluate(model, Loader(validation, device=device))
        report(f"epoch {epoch + 1}: validation accuracy {correct / seen:.1%} ({correct} of {seen})")


@torch.no_grad()
def evaluate(model: nn.Module, loader: Loader) -> tuple[int, int]:
    model.eval()
    counts = sum(
        torch.stack([((model(images).argmax(1) == labels) & valid).sum(), valid.sum()])
        for (images, labels), valid in loader
    )
    correct, seen = hvd.allreduce(counts, op=hvd.Sum).tolist()
    return correct, seen


def save(parts: dict, path: Path | None) -> None:
    # The loader's state is the same on every rank, so one copy serves all.
    if path and hvd.rank() == 0:
        unfinished = path.with_name(f"{path.name}.tmp")
        torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
        os.replace(unfinished, path)


def restore(parts: dict, path: Path | None) -> None:
    is_here = path and hvd.rank() == 0 and path.exists()
    states = hvd.broadcast_object(torch.load(path, map_location="cpu") if is_here else {})
    for name, state in states.items():
        parts[name].load_state_dict(state)


def report(line: str) -> None:
    if hvd.rank() == 0:
        print(f"{line}\n", end="", flush=True)  # horovodrun puts the rank before every write.


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    parser.add_argument("--save-every", type=int, default=500, help="in steps")
    args = parse(parser)
    hvd.init()
    if "OMP_NUM_THREADS" not in os.environ:  # Unlike torchrun, MPI leaves it at every core.
        torch.set_num_threads(1)
    try:
        with shard_patterns(args.data) as patterns:
            train(args, *patterns)
    except TFBridgeError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()

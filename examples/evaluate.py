"""Count exactly how many images a pretrained classifier gets right, on any number of ranks.

    torchrun --standalone --nproc-per-node 8 examples/evaluate.py 'DIR/validation-*'

The shards are ImageNet-style. Models come from the Hugging Face Hub through timm, which
`pip install timm` installs.
"""

from __future__ import annotations

import argparse

import torch
import torch.distributed as dist
from ranks import join_ranks, report
from torch import nn

from tfbridge import ImageNet, Loader, TFBridgeError, TFRecordShards


@torch.no_grad()
def evaluate(args: argparse.Namespace, device: torch.device) -> tuple[int, int]:
    model = load_model(args.model, args.weights).to(device).eval()
    config = model.pretrained_cfg
    size = config["input_size"][-1]
    recipe = ImageNet(
        size=size,
        short_side=max(int(size / config["crop_pct"]), size),
        dtype="uint8",  # A quarter of the bytes to copy, and each model has its own normalisation.
        num_classes=model.num_classes,
        label_offset=args.label_offset,
    )
    mean, std = (torch.tensor(config[key], device=device)[:, None, None] for key in ("mean", "std"))
    dataset = TFRecordShards(
        args.paths, transform=recipe, batch_size=args.batch_size, remainder="mask"
    )

    counts = torch.zeros(2, dtype=torch.int64, device=device)
    for (images, labels), valid in Loader(dataset, device=device):
        hits = model((images / 255 - mean) / std).argmax(1) == labels
        counts += torch.stack([(hits & valid).sum(), valid.sum()])
    dist.all_reduce(counts)
    correct, seen = counts.tolist()
    return correct, seen


def load_model(name: str, weights: str | None) -> nn.Module:
    try:
        import timm
    except ImportError:
        raise SystemExit("this example needs timm: pip install timm") from None
    return timm.create_model(name, pretrained=weights is None, checkpoint_path=weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", help="files, directories or globs")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm model")
    parser.add_argument("--weights", help="a local file to load in place of the Hub's weights")
    parser.add_argument("--batch-size", type=int, default=32, help="on each rank")
    parser.add_argument("--label-offset", type=int, default=1, help="the first stored label")
    args = parser.parse_args()
    device = join_ranks()
    try:
        correct, seen = evaluate(args, device)
        report(f"top-1 accuracy {correct / seen:.2%} ({correct} of {seen})")
    except TFBridgeError as error:
        raise SystemExit(f"error: {error}") from None
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Count exactly how many images a pretrained classifier gets right, on any number of ranks.

    torchrun --standalone --nproc-per-node 8 examples/evaluate.py 'DIR/validation-*'

The shards are ImageNet-style, and the images get the model's own preprocessing. Models come from
the Hugging Face Hub through timm, which `pip install timm` installs. For a test set:

    python examples/evaluate.py 'DIR/test-*' --no-labels --predictions predictions.csv

With --embeddings PREFIX, all ranks write each image's name and embedding to one set of shards.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import os

import torch
import torch.distributed as dist
from ranks import among_ranks, report
from torch import nn

from tfbridge import Images, Loader, ShardedWriter, TFRecordShards

SHARD_BYTES = 128 << 20

Prediction = tuple[str, int]


@torch.no_grad()
def evaluate(
    args: argparse.Namespace, device: torch.device, writer: ShardedWriter | None
) -> tuple[list[int], list[Prediction]]:
    """Return the counts of right and of all images, and this rank's predictions by name."""
    model = load_model(args.model, args.weights).to(device).eval()
    from timm.data import create_transform, resolve_model_data_config

    recipe = Images(
        create_transform(**resolve_model_data_config(model)),
        label_key=None if args.no_labels else "image/class/label",
        label_offset=args.label_offset,
        keep=[args.name_key] if args.predictions or writer else [],
    )
    dataset = TFRecordShards(
        args.paths, transform=recipe, batch_size=args.batch_size, remainder="mask"
    )

    counts, predictions = torch.zeros(2, dtype=torch.int64, device=device), []
    for (images, *labels, kept), valid in Loader(dataset, device=device):
        features = model.forward_features(images)
        guesses = model.forward_head(features).argmax(1)
        if writer:
            embeddings = model.forward_head(features, pre_logits=True)
            writer.write_batch({"name": kept[args.name_key], "embedding": embeddings}, valid)
        if labels:
            counts[0] += ((guesses == labels[0]) & valid).sum()
            if (largest := int(labels[0].max())) >= model.num_classes:
                raise SystemExit(f"error: the model has no class {largest}. Check --label-offset.")
        counts[1] += valid.sum()
        for name, guess, is_real in zip(
            kept.get(args.name_key, ()), guesses.tolist(), valid.tolist()
        ):
            if is_real:  # The others only fill the last batch.
                text = os.fsdecode(name) if isinstance(name, bytes) else str(name.item())
                predictions.append((text, guess))
    dist.all_reduce(counts)
    return counts.tolist(), predictions


def open_writer(
    args: argparse.Namespace,
) -> contextlib.AbstractContextManager[ShardedWriter | None]:
    """Return the writer of the embeddings, which all ranks share, if those are wanted."""
    if not args.embeddings:
        return contextlib.nullcontext()
    return ShardedWriter(
        args.embeddings,
        max_shard_bytes=SHARD_BYTES,
        overwrite=args.overwrite,
        group=dist.group.WORLD,
    )


def write_predictions(own: list[Prediction], path: str) -> None:
    """Write all ranks' predictions in one file, sorted by name."""
    gathered: list[list[Prediction]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(gathered, own)
    if dist.get_rank() == 0:
        with open(path, "w", newline="", encoding="utf-8", errors="surrogateescape") as file:
            rows = sorted(row for rank in gathered for row in rank)
            csv.writer(file).writerows([("filename", "prediction"), *rows])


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
    parser.add_argument("--no-labels", action="store_true", help="the records have none")
    parser.add_argument("--predictions", metavar="CSV", help="write each image's class, from 0")
    parser.add_argument("--embeddings", metavar="PREFIX", help="write each image's embedding")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier embeddings")
    parser.add_argument("--name-key", default="image/filename", help="names the images in both")
    args = parser.parse_args()
    if args.no_labels and not (args.predictions or args.embeddings):
        parser.error(
            "--no-labels leaves nothing to count, so it needs --predictions or --embeddings"
        )
    with among_ranks() as device:
        with open_writer(args) as writer:
            (correct, seen), predictions = evaluate(args, device, writer)
        if writer:
            report(f"wrote {seen} embeddings to {len(writer.paths)} shard(s) at {args.embeddings}")
        if args.predictions:
            write_predictions(predictions, args.predictions)
            report(f"wrote {seen} predictions to {args.predictions}")
        if not args.no_labels:
            report(f"top-1 accuracy {correct / seen:.2%} ({correct} of {seen})")


if __name__ == "__main__":
    main()

"""Train a small causal language model on the output of `tfbridge windows`.

    python examples/train_lm.py
    torchrun --standalone --nproc-per-node 8 examples/train_lm.py TRAIN_DIR VALIDATION_DIR

Without directories, the script makes a small corpus of its own.
"""

from __future__ import annotations

import argparse
import os
import tempfile

import numpy as np
import torch
import torch.distributed as dist
from ranks import among_ranks, report
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tfbridge import Loader, TFRecordShards, Tokens, write_windows

DEMO_VOCABULARY, DEMO_LENGTH = 64, 32
DEMO_TOKENS = {"train": 100_000, "validation": 5020}


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int = 64) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The summed loss. Padding is on the right, so the causal mask hides it too."""
        length = input_ids.shape[1]
        future = torch.ones(length, length, dtype=torch.bool, device=input_ids.device).triu(1)
        hidden = self.tokens(input_ids) + self.places.weight
        for layer in self.layers:
            hidden = layer(hidden, future, is_causal=True)
        logits = self.head(hidden[:, :-1]).flatten(0, 1)
        return nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum")


def train(args: argparse.Namespace, directories: list[str], device: torch.device) -> None:
    options = {"transform": Tokens(args.seq_length), "batch_size": args.batch_size}
    training = Loader(TFRecordShards(directories[0], shuffle=True, **options), device=device)
    validation = Loader(TFRecordShards(directories[1], remainder="mask", **options), device=device)

    torch.manual_seed(0)
    model = DistributedDataParallel(LanguageModel(args.vocab_size, args.seq_length).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    for epoch in range(args.epochs):
        for batch in training:
            loss = model(batch["input_ids"], batch["labels"]) / batch["attention_mask"].sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss, tokens = evaluate(model, validation, device)
        report(f"epoch {epoch + 1}: validation loss {loss / tokens:.3f} over {tokens:.0f} tokens")


@torch.no_grad()
def evaluate(model: nn.Module, loader: Loader, device: torch.device) -> list[float]:
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    for batch, valid in loader:
        labels = batch["labels"].masked_fill(~valid[:, None], -100)
        totals[0] += model(batch["input_ids"], labels)
        totals[1] += (labels[:, 1:] != -100).sum()
    dist.all_reduce(totals)
    return totals.tolist()


def write_demo_corpus(scratch: str) -> list[str]:
    """A random walk that goes up by 1 or 2, so the best possible loss is ln 2."""
    rng, directories = np.random.default_rng(0), []
    for split, size in DEMO_TOKENS.items():
        directories.append(os.path.join(scratch, split))
        np.save(f"{directories[-1]}.npy", rng.integers(1, 3, size).cumsum() % DEMO_VOCABULARY)
        write_windows(f"{directories[-1]}.npy", directories[-1], DEMO_LENGTH, DEMO_LENGTH)
    return directories


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directories", nargs="*", help="of training and of validation windows")
    parser.add_argument("--seq-length", type=int, default=128)
    parser.add_argument("--vocab-size", type=int, default=50264)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.003)
    args = parser.parse_args()
    if len(args.directories) not in (0, 2):
        parser.error("name a training and a validation directory, or neither")
    with among_ranks() as device, tempfile.TemporaryDirectory(prefix="tfbridge-demo-") as scratch:
        if not args.directories:
            os.environ["TFBRIDGE_CACHE"] = scratch  # Its indexes go away with it.
            args.vocab_size, args.seq_length = DEMO_VOCABULARY, DEMO_LENGTH
        train(args, args.directories or write_demo_corpus(scratch), device)


if __name__ == "__main__":
    main()

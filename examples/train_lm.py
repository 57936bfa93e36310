"""Train a small causal language model on raw text, which is tokenized and packed as it loads.

    python examples/train_lm.py
    torchrun --standalone --nproc-per-node 8 examples/train_lm.py 'c4-train.*' 'c4-validation.*' \\
        --tokenizer openai-community/gpt2

Without paths, the script makes a small corpus of its own. Text needs the `tokenizers` extra.
Without --tokenizer the records hold ids, as those of `tfbridge windows` do.
"""

from __future__ import annotations

import argparse
import os
import random
import tempfile
from pathlib import Path

import made_up_text
import torch
import torch.distributed as dist
from ranks import among_ranks, report
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tfbridge import Loader, TFRecordShards, Tokens

IGNORED = -100  # The label of padding, and of each document's first token.
HEADS = 4
DEMO_LENGTH = 32
DEMO_WORDS = 20  # In each document.
DEMO_DOCUMENTS = {"train": 5000, "validation": 240}


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int = 64) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, HEADS, 4 * width, 0.0, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(
        self, input_ids: torch.Tensor, position_ids: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        """Return the summed loss. A token attends only to the earlier ones of its document."""
        columns = torch.arange(input_ids.shape[1], device=input_ids.device)
        distances = columns[:, None] - columns
        is_hidden = (distances < 0) | (distances > position_ids[:, :, None])
        mask = is_hidden.repeat_interleave(HEADS, dim=0)
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        for layer in self.layers:
            hidden = layer(hidden, mask)
        logits = self.head(hidden[:, :-1]).flatten(0, 1)
        return nn.functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum")


def train(args: argparse.Namespace, device: torch.device) -> None:
    training_paths, validation_paths = args.paths
    recipe = Tokens(args.seq_length, tokenizer=args.tokenizer)
    options = {"transform": recipe, "batch_size": args.batch_size}
    training_rows = TFRecordShards(training_paths, shuffle=True, **options).packed()
    validation_rows = TFRecordShards(validation_paths, remainder="mask", **options).packed()
    training = Loader(training_rows, device=device)
    validation = Loader(validation_rows, device=device)

    torch.manual_seed(0)
    model = DistributedDataParallel(LanguageModel(args.vocab_size, args.seq_length).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    for epoch in range(args.epochs):
        for batch in training:
            num_learned = (batch["labels"] != IGNORED).sum().clamp(min=1)
            loss = model(**batch) / num_learned
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss, tokens = evaluate(model, validation, device)
        report(f"epoch {epoch + 1}: validation loss {loss / tokens:.3f} over {tokens:.0f} tokens")


@torch.no_grad()
def evaluate(model: nn.Module, loader: Loader, device: torch.device) -> list[float]:
    """Return the summed loss of all ranks, and the number of tokens that it is over."""
    totals = torch.zeros(2, dtype=torch.float64, device=device)
    for batch, valid in loader:
        batch["labels"][~valid] = IGNORED
        totals[0] += model(**batch)
        totals[1] += (batch["labels"] != IGNORED).sum()
    dist.all_reduce(totals)
    return totals.tolist()


def use_demo_corpus(args: argparse.Namespace, scratch: Path) -> None:
    """Write a corpus and its tokenizer, and name them in `args`. Every rank makes the same."""
    os.environ["TFBRIDGE_CACHE"] = str(scratch)  # Its indexes go away with it.
    rng = random.Random(0)
    for split, count in DEMO_DOCUMENTS.items():
        made_up_text.write_documents(scratch / split, [DEMO_WORDS] * count, rng)
        args.paths.append(scratch / split)
    args.tokenizer = scratch / "tokenizer.json"
    made_up_text.write_tokenizer(args.tokenizer)
    args.vocab_size = len(made_up_text.VOCABULARY)
    args.seq_length = DEMO_LENGTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="*", help="of the training and of the validation shards")
    parser.add_argument("--tokenizer", help="a Hugging Face name or a tokenizer.json")
    parser.add_argument("--seq-length", type=int, default=128)
    parser.add_argument("--vocab-size", type=int, default=50264)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="on each rank")
    parser.add_argument("--lr", type=float, default=0.003)
    args = parser.parse_args()
    if len(args.paths) not in (0, 2):
        parser.error("name the training and the validation shards, or neither")
    with among_ranks() as device, tempfile.TemporaryDirectory(prefix="tfbridge-demo-") as scratch:
        if not args.paths:
            use_demo_corpus(args, Path(scratch))
        train(args, device)


if __name__ == "__main__":
    main()

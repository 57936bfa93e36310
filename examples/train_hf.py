"""Fine-tune a causal language model on packed windows, with Hugging Face's Trainer.

    python examples/train_hf.py
    tfbridge windows corpus.jsonl.zst train/ --tokenizer distilbert/distilgpt2
    torchrun --standalone --nproc-per-node 8 examples/train_hf.py train/ --output run/

Without a directory, the script makes a small corpus of its own. Run again with the same --output,
it resumes from the last checkpoint there. It needs transformers and accelerate.
"""

from __future__ import annotations

import argparse
import os
import random
import tempfile

import torch

# Imported once a process group exists, this would hold that group for good.
import torch.distributed.nn
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from tfbridge import TFBridgeError, TFRecordShards, Tokens, write_windows

DEMO_LENGTH, DEMO_DOCUMENTS, VALIDATION_SHARE = 32, 400, 20


def train(args: argparse.Namespace, directory: str, output: str) -> None:
    settings = TrainingArguments(
        output,
        num_train_epochs=args.epochs,
        max_steps=args.max_steps,
        per_device_train_batch_size=args.batch_size,
        per_device_eval_batch_size=args.batch_size,
        learning_rate=args.lr,
        save_strategy="steps" if args.output else "no",
        save_steps=args.save_steps,
        save_total_limit=2,
        use_cpu=torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        dataloader_pin_memory=False,  # With no workers, the training thread would do the pinning.
        ddp_find_unused_parameters=False,
        prediction_loss_only=True,
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(args.model)
    # With eos_id, each document in a window has its own positions, and attends to itself alone.
    recipe = Tokens(args.seq_length, eos_id=model.config.eos_token_id)
    windows = TFRecordShards(directory, transform=recipe)
    is_held_out = torch.arange(windows.num_records) % VALIDATION_SHARE == 0
    # Trainer shuffles, shards and batches by itself, so it is given indexed datasets.
    trainer = Trainer(
        model,
        settings,
        train_dataset=windows.select(~is_held_out).indexed(),
        eval_dataset=windows.select(is_held_out).indexed(),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output))
    after = trainer.evaluate()["eval_loss"]
    if args.output:
        trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"validation loss {before:.3f} before, and {after:.3f} after", flush=True)
    trainer.accelerator.end_training()


def write_demo_corpus(tokenizer: str, scratch: str) -> str:
    """Short documents of one pattern, several to a window. Every rank makes the same ones."""
    choose, text = random.Random(0).choice, os.path.join(scratch, "corpus.txt")
    with open(text, "w") as file:
        for _ in range(DEMO_DOCUMENTS):
            animal, place = choose(["cat", "dog", "fox", "owl"]), choose(["barn", "wood", "town"])
            print(f"Seen: one {animal}, near the {place}. Only the {animal}.", file=file)
    directory = os.path.join(scratch, "windows")
    write_windows(text, directory, DEMO_LENGTH, tokenizer=tokenizer, input_format="text")
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", nargs="?", help="of windows, made with the model's tokenizer")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--output", help="gets the checkpoints and the model")
    parser.add_argument("--seq-length", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--max-steps", type=int, default=-1, help="in place of --epochs")
    parser.add_argument("--save-steps", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=8, help="on each rank")
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tfbridge-demo-") as scratch:
        if not args.directory:
            os.environ["TFBRIDGE_CACHE"] = scratch  # Its indexes go away with it.
            args.seq_length = DEMO_LENGTH
        os.makedirs(output := args.output or scratch, exist_ok=True)
        try:
            train(args, args.directory or write_demo_corpus(args.model, scratch), output)
        except TFBridgeError as error:
            raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()

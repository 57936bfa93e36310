"""Runs Hugging Face's Trainer on each kind of dataset, and records what it saw, or the error."""

import json
import sys
from pathlib import Path

import torch
from torch.utils.data import default_collate
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from tfbridge import Mix, TFRecordShards, Tokens

EOS = 1


def trained(dataset, output, resume=None, collator=None, **settings):
    """The first token of each row that the model was given, and the weights at the end."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=EOS, eos_token_id=EOS))
    seen = []
    model.register_forward_pre_hook(
        lambda _, __, given: seen.extend(given["input_ids"][:, 0].tolist()), with_kwargs=True
    )
    usual = {"num_train_epochs": 3, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    usual.update(use_cpu=True, save_strategy="no", disable_tqdm=True)
    arguments = TrainingArguments(output, **{**usual, **settings})
    try:
        Trainer(model, arguments, collator, train_dataset=dataset).train(resume)
    except ValueError as error:
        return {"error": str(error)}
    return {
        "seen": seen,
        "weights": torch.cat([weight.flatten() for weight in model.parameters()]).tolist(),
    }


def main(data, output):
    def windows(length=12, **options):
        return TFRecordShards(data, transform=Tokens(length, eos_id=EOS), **options)

    saving = {"save_strategy": "steps", "save_steps": 4}
    alone = {"rank": 0, "world_size": 1}
    results = {"unbroken": trained(windows().indexed(), output / "run", **saving)}
    torch.distributed.barrier()
    for step in 4, 12:
        checkpoint = str(output / "run" / f"checkpoint-{step}")
        results[f"from {step}"] = trained(windows().indexed(), output / "other", checkpoint)
    others = {
        "workers": (windows().indexed(), {"dataloader_num_workers": 1}),
        "longest": (windows(None).indexed(), {"collator": default_collate}),
        "iterable": (windows(), {}),
        "batched": (windows(batch_size=4), {}),
        "stream": (windows(shuffle="stream", **alone), {}),
        "mix": (Mix([windows()], [1], **alone), {}),
    }
    for name, (dataset, settings) in others.items():
        results[name] = trained(dataset, output / "other", **settings)
    (output / f"rank-{torch.distributed.get_rank()}").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""`Tokens` under Hugging Face's models and its Trainer."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import ROOT, plain, torchrun, write
from torch.utils.data import default_collate

from tfbridge import TFRecordShards, Tokens

EOS, FIRST_TOKENS = 1, list(range(2, 50))
DOCUMENTS = [[5, 6, 7, EOS], [8, EOS], [EOS], [9, 10, 11, 12, 13, EOS], [14, 15, 16]]
SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16, "vocab_size": 20}
MODELS = {
    "gpt2": transformers.GPT2Config(**SIZES, bos_token_id=EOS, eos_token_id=EOS),
    "llama": transformers.LlamaConfig(**SIZES, intermediate_size=16),
}


def packed(tmp_path, length):
    path = write(tmp_path / "f", [{"input_ids": np.concatenate(DOCUMENTS)}])
    (batch,) = TFRecordShards(path, transform=Tokens(length, eos_id=EOS), batch_size=1)
    return batch


@pytest.mark.parametrize("length", [None, 20])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_of_a_packed_row_is_that_of_its_documents(tmp_path, name, attention, length):
    torch.manual_seed(0)
    make = transformers.AutoModelForCausalLM.from_config
    model = make(MODELS[name], attn_implementation=attention).eval().requires_grad_(False)
    for weights in model.parameters():  # Large enough that what a token attends to matters.
        weights.normal_(0, 0.5)
    rows = [torch.tensor([document]) for document in DOCUMENTS if len(document) > 1]
    counts = [row.shape[1] - 1 for row in rows]
    apart = np.average([model(row, labels=row).loss for row in rows], weights=counts)
    batch = packed(tmp_path, length)
    assert model(**batch, use_cache=False).loss.item() == pytest.approx(apart, rel=1e-5)
    settings = transformers.TrainingArguments(tmp_path / "run", use_cpu=True)
    dataset = TFRecordShards(tmp_path / "f", transform=Tokens(length, eos_id=EOS)).indexed()
    evaluated = transformers.Trainer(model, settings).evaluate(dataset)
    assert evaluated["eval_loss"] == pytest.approx(apart, rel=1e-5)
    # Why the batch has no mask.
    masked = model(**batch, use_cache=False, attention_mask=torch.ones_like(batch["labels"]))
    assert masked.loss.item() != pytest.approx(apart, rel=1e-3)


def test_a_packed_row_is_that_of_hugging_faces_collator(tmp_path):
    expected = transformers.DataCollatorWithFlattening()([{"input_ids": d} for d in DOCUMENTS])
    assert plain(packed(tmp_path, None)) == plain(dict(expected))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    output, rng = tmp_path_factory.mktemp("output"), np.random.default_rng(0)
    records = ({"input_ids": [n, *rng.integers(1, 5, 4 + n % 8)]} for n in FIRST_TOKENS)
    data, script = (
        write(output / "data", records),
        Path(__file__).parent / "jobs" / "trainer_job.py",
    )
    torchrun(2, script, data, output, env={"TFBRIDGE_CACHE": str(output)})
    return [json.loads((output / f"rank-{rank}").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", ["unbroken", "workers", "longest", "stream", "mix"])
def test_each_record_is_seen_once_an_epoch(ranks, name):
    epochs = np.hstack([np.reshape(rank[name]["seen"], (3, -1)) for rank in ranks]).tolist()
    assert list(map(sorted, epochs)) == [FIRST_TOKENS] * 3
    assert epochs[0] != epochs[1] != epochs[2]


@pytest.mark.parametrize("step", [4, 12], ids=["inside an epoch", "between epochs"])
def test_a_resume_gives_the_weights_of_an_unbroken_run(ranks, step):
    for results in ranks:
        resumed, unbroken = results[f"from {step}"], results["unbroken"]
        assert resumed["seen"] == unbroken["seen"][4 * step :]
        assert resumed["weights"] == unbroken["weights"] != results["stream"]["weights"]


@pytest.mark.parametrize("name", ["iterable", "batched"])
def test_a_dataset_that_shards_itself_is_refused_on_every_rank(ranks, name):
    for results in ranks:
        assert "Give it dataset.indexed()" in results[name]["error"]


def test_one_process_refuses_batches_with_the_same_advice(tmp_path):
    path = write(tmp_path / "f", [{"input_ids": [2, 3]}] * 4)
    dataset = TFRecordShards(path, transform=Tokens(2), batch_size=2)
    model = transformers.AutoModelForCausalLM.from_config(MODELS["gpt2"])
    settings = transformers.TrainingArguments(tmp_path / "run", use_cpu=True, save_strategy="no")
    with pytest.raises(ValueError, match=r"Give it dataset\.indexed\(\)"):
        transformers.Trainer(model, settings, train_dataset=dataset).train()
    trainer = transformers.Trainer(model, settings, default_collate, dataset.indexed())
    assert trainer.train().global_step == 3


def test_the_example_fine_tunes_distilgpt2():
    flags = "--max-steps", 6, "--batch-size", 2
    printed = torchrun(2, ROOT / "examples" / "train_hf.py", *flags).stdout
    before, after = re.search(r"loss (\S+) before, and (\S+) after", printed).groups()
    assert float(after) < float(before) / 2

"""Packed rows of real text, under real tokenizers and Hugging Face's models."""

import inspect
import pydoc_data.topics
import re

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from packing import documents_in, packed, split_rows, write_documents
from support import ROOT, plain

from tfbridge.text.tokenizing import DocumentTokenizer

GPT2 = "openai-community/gpt2"
# Python's reference manual, some source code, and other scripts than Latin.
TEXTS = [
    *pydoc_data.topics.topics.values(),
    inspect.getsource(inspect),
    "It's  a test,\tof 12345 naïve   words - and 🐕 more.<|endoftext|> \n\n" * 80,
    "学而时习之。不亦说乎" * 500,
]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("texts"), TEXTS, 3)


@pytest.mark.parametrize(
    ("name", "end"),
    [(GPT2, "<|endoftext|>"), ("FacebookAI/roberta-base", "</s>"), ("google-t5/t5-small", "</s>")],
)
def test_rows_are_the_tokenizers_own_output(texts, name, end, monkeypatch):
    tokenizer = tokenizers.Tokenizer.from_pretrained(name)
    documents = [tokenizer.encode(text).ids for text in TEXTS]
    if name == GPT2:  # The others end a text with it themselves.
        documents = [[*ids, tokenizer.token_to_id(end)] for ids in documents]
    expected = split_rows(documents, 1024)
    dataset = packed(texts, 1024, recipe={"tokenizer": name, "eos_token": end})
    assert plain(list(dataset)) == expected

    sizes = []
    real = DocumentTokenizer._ids_of
    monkeypatch.setattr(
        DocumentTokenizer, "_ids_of", lambda *a: sizes.extend(map(len, a[1])) or real(*a)
    )
    indexed = dataset.indexed()
    assert plain([indexed[row] for row in range(len(indexed))]) == expected
    assert sum(sizes) < 1.4 * sum(map(len, TEXTS))


def test_a_tokenizer_of_transformers(texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer(TEXTS[:2], truncation=True, max_length=5)  # It stays set to truncate.
    rows = [packed(texts[0], 512, recipe={"tokenizer": given}) for given in (tokenizer, GPT2)]
    assert plain(list(rows[0])) == plain(list(rows[1]))


@pytest.fixture(scope="module")
def model():
    loaded = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return loaded.eval().requires_grad_(False)


def loss_one_by_one(model, row):
    losses, counts = [], []
    for ids, labels in zip(documents_in(row), documents_in(row, "labels")):
        if count := sum(label != -100 for label in labels[1:]):
            losses.append(model(torch.tensor([ids]), labels=torch.tensor([labels])).loss)
            counts.append(count)
    assert len(losses) > 1
    return np.average(losses, weights=counts)


SENTENCES = [" ".join(text.replace("!", "").split()[:12]) for text in TEXTS[:30]]  # "!" is id 0.


@pytest.mark.parametrize("split", [True, False])
def test_the_loss_of_a_row_of_text_is_that_of_its_documents(tmp_path, model, split):
    dataset = packed(write_documents(tmp_path, SENTENCES), 100, split, {"tokenizer": GPT2})
    for row in list(dataset)[:3]:
        batch = {key: values[None] for key, values in row.items()}
        loss = model(**batch, use_cache=False).loss.item()
        assert loss == pytest.approx(loss_one_by_one(model, row), rel=1e-4)


def test_trainer_gives_packed_chats_the_loss_of_their_answers(tmp_path, model):
    tokenizer = tokenizers.Tokenizer.from_pretrained(GPT2)
    chats = []
    for question, answer in zip(SENTENCES[:6:2], SENTENCES[1::2]):
        asked, answered = (
            tokenizer.encode(f"{turn}<|endoftext|>").ids for turn in (question, answer)
        )
        chats.append({"input_ids": asked + answered, "labels": [-100] * len(asked) + answered})
    dataset = packed(write_documents(tmp_path / "chats", chats), 256, split=False).indexed()
    assert len(dataset) == 1
    assert documents_in(dataset[0], "labels") == [chat["labels"] for chat in chats]
    settings = transformers.TrainingArguments(tmp_path / "run", use_cpu=True)
    evaluated = transformers.Trainer(model, settings).evaluate(dataset)
    assert evaluated["eval_loss"] == pytest.approx(loss_one_by_one(model, dataset[0]), rel=1e-4)


def test_the_manuals_cu_seqlens_are_those_of_transformers(tmp_path):
    manual = (ROOT / "docs" / "language-models.md").read_text()
    (snippet,) = re.findall(r"```python\n([^`]*cu_seqlens =[^`]*)```", manual)
    documents = [[1, 2, 3], [4], [5, 6], [7, 8, 9, 10, 11, 12]]
    (batch,) = packed(write_documents(tmp_path, documents), 6, batch_size=2)
    found = {"batch": batch, "torch": torch}
    exec(snippet, found)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    expected = collate([{"input_ids": ids} for ids in documents])
    assert torch.equal(found["cu_seqlens"], expected["cu_seq_lens_q"])
    assert found["cu_seqlens"].dtype == torch.int32
    assert found["max_seqlen"] == expected["max_length_q"]

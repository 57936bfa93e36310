"""The work for a long document is in proportion to its length."""

import numpy as np
import pytest
from packing import in_any_order, own_ids, packed, prose, save_bpe, split_rows, write_documents
from support import plain

from tfbridge import FeatureError, TFRecordShards, Tokens
from tfbridge.records.sources.fetch import Fetcher
from tfbridge.text.packing import split_rows as planning
from tfbridge.text.tokenizing import DocumentTokenizer

IDS = np.random.default_rng(0).integers(1, 50_000, 60_000).tolist()


@pytest.fixture
def work(monkeypatch):
    """The bytes that are read, and the characters that are tokenized."""
    totals = {"bytes": 0, "characters": 0}
    real_fill, real_encode = Fetcher.fill, DocumentTokenizer.encode

    def fill(fetcher, buffer, runs):
        totals["bytes"] += len(buffer)
        return real_fill(fetcher, buffer, runs)

    def encode(tokenizer, pieces, with_context=False):
        totals["characters"] += sum(len(piece.text) for piece in pieces)
        return real_encode(tokenizer, pieces, with_context)

    monkeypatch.setattr(Fetcher, "fill", fill)
    monkeypatch.setattr(DocumentTokenizer, "encode", encode)
    return totals


def row_by_row(dataset):
    indexed = dataset.indexed()
    return plain([indexed[row] for row in range(len(indexed))])


@pytest.mark.parametrize("kind", ["metaspace", "llama", "phrases"])
@pytest.mark.parametrize("gaps", [("", " ", ", "), ("", "", ","), ("",)])
def test_a_row_reads_and_tokenizes_little_more_than_its_text(tmp_path, work, kind, gaps):
    tokenizer = save_bpe(tmp_path / "tokenizer.json", kind)
    texts = ["ta", prose(100_000, gaps=gaps), "ko"]
    (path,) = write_documents(tmp_path / "texts", texts)
    dataset = packed(path, 2048, recipe={"tokenizer": tokenizer})
    # Counting takes two passes. Finding inexact cuts takes four more, and trying the rest two.
    assert work["characters"] < 9 * len(texts[1])
    work.update(bytes=0, characters=0)
    assert row_by_row(dataset) == split_rows(own_ids(tokenizer, texts), 2048)
    assert len(texts[1]) < work["characters"] < 2 * len(texts[1])
    assert path.stat().st_size < work["bytes"] < 4 * path.stat().st_size


@pytest.mark.parametrize("marks", [{}, {"attention_mask": [1] * len(IDS), "labels": IDS}])
def test_a_row_reads_little_more_than_its_ids(tmp_path, work, marks):
    documents = [[1, 2], IDS, [-5] * 4000, [3]]
    records = [*documents[:1], {"input_ids": IDS, **marks}, *documents[2:]]
    paths = write_documents(tmp_path, records)
    dataset = packed(paths, 2000)
    work.update(bytes=0)
    assert row_by_row(dataset) == split_rows(documents, 2000)
    assert 3 * len(IDS) < work["bytes"] < 12 * len(IDS)
    streamed = packed(paths, 2000, shuffle="stream", shuffle_window=4)
    assert in_any_order(streamed) == in_any_order(split_rows(documents, 2000))


@pytest.mark.parametrize("recipe", [{}, {"labels_key": "loss_mask"}])
@pytest.mark.parametrize("learned", [0, 1])
def test_a_long_record_keeps_its_labels(tmp_path, recipe, learned):
    mask = [learned] * 30_000 + [1] * 30_000
    paths = write_documents(tmp_path, [{"input_ids": IDS, "loss_mask": mask}])
    rows = row_by_row(packed(paths, 10_000, recipe=recipe))
    expected = np.where(mask, IDS, -100).reshape(6, -1)
    assert [row["labels"][1:] for row in rows] == expected[:, 1:].tolist()


def test_a_record_that_cannot_be_cut_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "MAX_PASSAGE_TOKENS", 50_000)
    paths = write_documents(tmp_path, [IDS, {"input_ids": IDS, "loss_mask": [0, 1] * 30_000}])
    dataset = TFRecordShards(paths, transform=Tokens(2048))
    with pytest.raises(FeatureError, match=r"record 1 .* at most 50000 tokens .* found 60000"):
        dataset.packed()
    assert dataset.select([0]).packed().num_records == 30
    assert packed(paths, 7500).num_records == 16  # It is in so few rows that the cost is low.

"""`Tokens(tokenizer=...)`, with and without packing."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from corpora import windows_in
from packing import (
    BOS,
    EOS,
    TOKENIZER_KINDS,
    in_any_order,
    own_ids,
    packed,
    prose,
    row_of,
    save_bpe,
    split_rows,
    write_documents,
)
from prepared import node, prepare, tensor
from support import BACKENDS, fork_code, plain, saved_as_people_do, write_unchecked
from torch.utils.data import DataLoader

from tfbridge import FeatureError, TFDSDataset, TFRecordShards, Tokens, write_windows
from tfbridge.errors import ArgumentError
from tfbridge.text.packing import segments

SIZES = 40, 0, 3000, 7, 1600, 40_000, 300, 9000
TEXTS = [*(prose(size, seed) for seed, size in enumerate(SIZES)), " \n\t"]
TEXTS += [
    "ta\0ko",
    prose(5000, gaps=("", "", "", ",")),
    prose(5000, gaps=("",)),
    "ta" + " " * 5000 + "ko",
]


@pytest.fixture
def tokenizer(tmp_path):
    return save_bpe(tmp_path / "tokenizer.json")


def text_rows(paths, tokenizer, length=None, **recipe):
    dataset = TFRecordShards(paths, transform=Tokens(length, tokenizer=tokenizer, **recipe))
    return [row["input_ids"][row["attention_mask"] == 1].tolist() for row in dataset]


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
@pytest.mark.parametrize("length", [61, 1000])
def test_rows_are_the_tokenizers_own_output(tmp_path, monkeypatch, kind, length):
    monkeypatch.setattr(segments, "_CUTS_AT_ONCE", 7)
    recipe = {"tokenizer": save_bpe(tmp_path / "tokenizer.json", kind)}
    paths = write_documents(tmp_path / "texts", TEXTS, 3)
    expected = split_rows(own_ids(recipe["tokenizer"], TEXTS), length)
    assert plain(list(packed(paths, length, recipe=recipe))) == expected
    indexed = packed(paths, length, recipe=recipe).indexed()  # Each row is then read by itself.
    assert plain([indexed[row] for row in range(len(indexed))]) == expected


@pytest.mark.parametrize("options", [{"shuffle": True}, {"shuffle": "stream"}, {"cache": 1 << 20}])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_long_texts_in_any_order_and_storage(tmp_path, tokenizer, options, compression):
    paths = write_documents(tmp_path / "texts", TEXTS, 3, compression)
    dataset = packed(paths, 500, recipe={"tokenizer": tokenizer}, batch_size=1, **options)
    rows = [{key: values[0] for key, values in batch.items()} for batch in dataset]
    assert in_any_order(rows) == in_any_order(split_rows(own_ids(tokenizer, TEXTS), 500))


@pytest.mark.parametrize("numbers", [[2, 5, 7], [7, 5, 0, 5, 2]])
def test_texts_are_selected_before_packing(tmp_path, tokenizer, numbers):
    paths = write_documents(tmp_path / "texts", TEXTS, 3)
    dataset = TFRecordShards(paths, transform=Tokens(900, tokenizer=tokenizer))
    indexed = dataset.select(numbers).packed().indexed()
    expected = split_rows(own_ids(tokenizer, [TEXTS[number] for number in numbers]), 900)
    assert plain([indexed[row] for row in range(len(indexed))]) == expected


def test_segments_without_tokens_shift_nothing(tmp_path):
    tokenizer = save_bpe(tmp_path / "tokenizer.json", "words")
    texts = [" " * 3000 + prose(2000) + " " * 3000 + prose(2000) + " " * 3000, "ta"]
    recipe = {"tokenizer": tokenizer, "eos_token": ""}
    indexed = packed(write_documents(tmp_path / "texts", texts), 50, recipe=recipe).indexed()
    expected = split_rows([ids[:-1] for ids in own_ids(tokenizer, texts)], 50)
    assert plain([indexed[row] for row in range(len(indexed))]) == expected


@pytest.mark.parametrize("special", [{}, {"bos_token": ""}, {"eos_token": "<unk>"}])
def test_the_tokens_are_those_of_the_windows_command(tmp_path, special):
    tokenizer = save_bpe(tmp_path / "tokenizer.json", "llama")
    records = [*TEXTS[:5], {"text": ["tako", " ", "mi ne"]}, {"text": None}]
    paths = write_documents(tmp_path / "texts", records)
    report = write_windows(paths, tmp_path / "out", 4, tokenizer=tokenizer, **special)
    length = report["tokens"]
    write_windows(paths, tmp_path / "all", length, num_output=1, tokenizer=tokenizer, **special)
    (row,) = packed(paths, length, recipe={"tokenizer": tokenizer, **special})
    assert [row["input_ids"].tolist()] == windows_in(tmp_path / "all")
    assert (row["input_ids"][0] == BOS) == ("bos_token" not in special)


@pytest.mark.parametrize("backend", BACKENDS)
def test_unpacked_text_is_padded(tmp_path, tokenizer, backend):
    paths = write_documents(tmp_path / "texts", ["tako mi", "", "a"])
    long, _, short = own_ids(tokenizer, ["tako mi", "", "a"])
    recipe = Tokens(5, tokenizer=tokenizer, pad_id=9)
    (batch,) = plain(list(TFRecordShards(paths, transform=recipe, batch_size=3, backend=backend)))
    assert batch["input_ids"] == [long + [9] * (5 - len(long)), [9] * 5, [*short, 9, 9, 9]]
    assert batch["labels"][2] == [*short, -100, -100, -100]
    assert short[-1] == EOS


def test_long_text_is_refused_or_truncated(tmp_path, tokenizer):
    texts = [*TEXTS, " " * 9000 + "ta ko " * 9]
    paths = write_documents(tmp_path / "texts", texts)
    with pytest.raises(FeatureError, match=r"record 2 .* at most 64 tokens.*packed\(\)"):
        text_rows(paths, tokenizer, 64)
    starts = [ids[:64] for ids in own_ids(tokenizer, texts)]
    assert text_rows(paths, tokenizer, 64, truncate=True) == starts
    rows = packed(paths, 64, False, {"tokenizer": tokenizer, "truncate": True})
    full = [row_of([ids], 64) for ids in starts if len(ids) == 64]
    assert [row for row in plain(list(rows)) if row["position_ids"][-1] == 63] == full


@pytest.mark.parametrize(
    "bad",
    [
        b"caf\xe9",
        b"\xed\xa0\x80",
        "tako".encode("utf-16"),
        "tako".encode("utf-16-le"),
        np.array([5, 6, 7], "<i4").tobytes(),
    ],
)
def test_bytes_that_are_not_utf8_name_their_record(tmp_path, tokenizer, bad):
    paths = write_documents(tmp_path / "texts", [{"text": ["ta", "a"]}, "ko", bad, "mi"])
    message = r"part-0: record 2 .*'text': expected UTF-8 text"
    with pytest.raises(FeatureError, match=message):
        text_rows(paths, tokenizer)
    with pytest.raises(FeatureError, match=message):
        packed(paths, 8, recipe={"tokenizer": tokenizer})
    dataset = packed(paths, 99, recipe={"tokenizer": tokenizer}, on_error="skip")
    ta, a, ko, mi = own_ids(tokenizer, ["ta", "a", "ko", "mi"])
    assert plain(list(dataset)) == [row_of([ta + a, ko, mi], 99)]


@pytest.mark.parametrize("size", [1, 2000])
def test_text_that_the_tokenizer_refuses_names_its_record(tmp_path, size):
    model = {"type": "WordLevel", "vocab": {"</s>": 0, "ta": 1}, "unk_token": "none"}
    saved = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps({**saved, "added_tokens": []}))
    paths = write_documents(tmp_path / "texts", ["", "ta " * size, "ta " * size + "ko"])
    with pytest.raises(FeatureError, match=r"record 2 .*refuses the text"):
        packed(paths, 8, recipe={"tokenizer": tmp_path})


def test_a_tokenizer_is_a_file_a_folder_or_an_object(tmp_path, tokenizer):
    paths = write_documents(tmp_path / "texts", TEXTS[:1])
    expected = own_ids(tokenizer, TEXTS[:1])
    loaded = tokenizers.Tokenizer.from_file(tokenizer)
    for given in tokenizer, tmp_path, loaded:
        recipe = pickle.loads(pickle.dumps(Tokens(None, tokenizer=given)))
        assert [
            row["input_ids"].tolist() for row in TFRecordShards(paths, transform=recipe)
        ] == expected
    pretty = json.dumps(json.loads(Path(tokenizer).read_text()), indent=1, ensure_ascii=False)
    for way in "BOM", "UTF-16", "UTF-16 without a mark", "CRLF":
        Path(tokenizer).write_bytes(saved_as_people_do(pretty)[way])
        assert text_rows(paths, tokenizer) == expected, way


def test_labels_beside_text_are_not_dropped_in_silence(tmp_path, tokenizer):
    chat = {"text": "ta ko", "input_ids": [5, 6], "labels": [-100, 6], "attention_mask": [1, 1]}
    paths = write_documents(tmp_path / "chats", [chat])
    with pytest.raises(FeatureError, match='labels_key="text"'):
        text_rows(paths, tokenizer)
    expected = own_ids(tokenizer, ["ta ko"])
    assert text_rows(paths, tokenizer, labels_key="text") == expected
    reviews = write_documents(tmp_path / "reviews", [{"text": "ta ko", "labels": 1}])
    assert text_rows(reviews, tokenizer) == expected


def test_the_wrong_kind_of_feature_gets_advice(tmp_path, tokenizer):
    path = write_unchecked(tmp_path / "records", [{"text": "ta", "input_ids": [1]}])
    with pytest.raises(FeatureError, match="For text, give it a tokenizer"):
        packed(path, 4, recipe={"key": "text"})
    with pytest.raises(FeatureError, match="For stored ids, drop its tokenizer"):
        packed(path, 4, recipe={"key": "input_ids", "tokenizer": tokenizer})


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"tokenizer": len}, "tokenizer must be"),
        ({"tokenizer": "missing.json"}, "cannot load the tokenizer missing.json"),
        ({"tokenizer": None, "eos_token": "</s>"}, "need a tokenizer"),
        ({"eos_token": 2}, "eos_token must be a str"),
        ({"eos_token": "<end>"}, r"no token '<end>'.*eos_token="),
        ({"labels_key": "mask"}, "cannot be matched"),
    ],
)
def test_wrong_arguments_are_refused(tmp_path, tokenizer, recipe, message):
    paths = write_documents(tmp_path / "texts", ["ta"])
    with pytest.raises(ArgumentError, match=message):
        TFRecordShards(paths, transform=Tokens(4, **{"tokenizer": tokenizer, **recipe}))


def test_a_random_tokenizer_cannot_be_packed(tmp_path, tokenizer):
    saved = json.loads(Path(tokenizer).read_text())
    saved["model"]["dropout"] = 0.1
    Path(tokenizer).write_text(json.dumps(saved))
    with pytest.raises(ArgumentError, match="dropout"):
        packed(write_documents(tmp_path / "texts", ["ta"]), 4, recipe={"tokenizer": tokenizer})


@pytest.mark.slow
def test_forked_workers_do_not_wait_for_the_parents_threads(tmp_path, tokenizer):
    texts = [prose(50, seed) for seed in range(400)]
    write_documents(tmp_path / "texts", texts)
    code = """
        import sys
        from packing import packed
        from torch.utils.data import DataLoader

        dataset = packed(sys.argv[1], 64, recipe={"tokenizer": sys.argv[2]}, batch_size=32)
        options = {"num_workers": 1, "timeout": 60, "multiprocessing_context": "fork"}
        loader = DataLoader(dataset, None, **options)
        print(sum(int(batch["input_ids"].sum()) for batch in loader))
    """
    env = {"TOKENIZERS_PARALLELISM": "true"}
    printed = fork_code(code, tmp_path / "texts", tokenizer, env=env).stdout
    assert int(printed) == np.concatenate(own_ids(tokenizer, texts)).sum()


@pytest.mark.slow
def test_spawned_workers_need_no_tokenizer_file(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("tfbridge.host.shared_array.MAX_PRIVATE", 0)
    dataset = packed(
        write_documents(tmp_path / "texts", TEXTS), 500, recipe={"tokenizer": tokenizer}
    )
    expected = split_rows(own_ids(tokenizer, TEXTS), 500)
    Path(tokenizer).unlink()
    loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="spawn")
    assert plain(list(loader)) == expected


@pytest.mark.parametrize("shuffle", [False, "stream"])
def test_a_split_of_a_tfds_dataset(tmp_path, tokenizer, shuffle):
    records = [{"text": text, "label": 1} for text in TEXTS]
    features = {"text": node("Text", "text"), "label": tensor("int64")}
    directory = prepare(
        tmp_path / "toy" / "1.0.0",
        features,
        {"train": [records[:4], records[4:]]},
        supervisedKeys={"input": "text", "output": "label"},
    )
    recipe = Tokens(700, tokenizer=tokenizer)
    split = "train[2:8]+train[:1]"
    dataset = TFDSDataset(directory, split=split, shuffle=shuffle, transform=recipe).packed()
    expected = split_rows(own_ids(tokenizer, TEXTS[2:8] + TEXTS[:1]), 700)
    assert in_any_order(dataset) == in_any_order(expected)
    assert dataset.info.name == "toy"
    with pytest.raises(ArgumentError, match="packed rows have no"):
        dataset.read_single_image()

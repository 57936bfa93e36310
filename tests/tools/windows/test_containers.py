"""The forms in which a corpus reaches `windows`, and the tokens around its documents."""

import io
import json
import pickle
import random
import sys
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from corpora import (
    COMPRESSORS,
    DOCUMENTS,
    JSON_LINES,
    TEXT,
    WORDS,
    as_parquet,
    piped,
    save_tokenizer,
    windows_in,
    word_ids,
)
from support import contents, framed

from tfbridge import write_windows
from tfbridge.tools.inputs import decoding, pipes
from tfbridge.tools.windows import documents, tokenizing

_rng = random.Random(0)
CORPUS = [" ".join(_rng.choices(WORDS[4:], k=_rng.randrange(40))) for _ in range(300)]
LINES = "".join(json.dumps({"id": n, "text": t}) + "\n" for n, t in enumerate(CORPUS)).encode()
PLAIN = "".join(f"{text}\n" for text in CORPUS).encode()
RECORDS = b"".join(framed({"text": text}) for text in CORPUS)
CONTAINERS = {
    "a.txt": PLAIN,
    **{f"a.txt.{ending}": pack(PLAIN) for ending, pack in COMPRESSORS.items()},
    **{f"a.jsonl.{ending}": pack(LINES) for ending, pack in COMPRESSORS.items()},
    "a.json.zstd": COMPRESSORS["zst"](LINES),
    "a.json.gz": COMPRESSORS["gz"](json.dumps([{"text": t} for t in CORPUS], indent=1).encode()),
    "a.tfrecord": RECORDS,
    "a.tfrecord.gz": COMPRESSORS["gz"](RECORDS),
    "a.parquet": as_parquet({"id": range(300), "text": CORPUS}, write_page_checksum=True),
    "groups.parquet": as_parquet({"text": pa.array(CORPUS, pa.large_string())}, row_group_size=7),
    "nameless": as_parquet({"text": pa.array(CORPUS).dictionary_encode()}, compression="zstd"),
}
FLAGS = "--tokenizer", "tokenizer.json", "--seq-length", 16, "--stride", 16, "--overwrite"
STARTS_WITH_S = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [3], "tokens": ["<s>"]}},
}


@pytest.fixture(autouse=True)
def tokenizer(cli, monkeypatch):
    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 1000)
    save_tokenizer("tokenizer.json")


@pytest.fixture
def shards_of_json_lines(cli):
    Path("plain.jsonl").write_bytes(LINES)
    cli("windows", "plain.jsonl", "expected", *FLAGS)
    tokens = [n for text in CORPUS if text for n in [*word_ids(text), 0]]
    assert tokens[16:32] in windows_in("expected")
    return contents(Path("expected"))


def tokens_of(*inputs, **options):
    """All the tokens, in order."""
    options = {"tokenizer": "tokenizer.json", "overwrite": True, **options}
    count = write_windows(inputs, "out", 1, 1, **options)["tokens"]
    write_windows(inputs, "out", count, count, **options)
    return windows_in()[0]


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_shards(cli, monkeypatch, shards_of_json_lines, name):
    Path(name).write_bytes(CONTAINERS[name])
    flags = [*FLAGS, "--input-format", "text"] if ".txt" in name else FLAGS
    fsspec.filesystem("memory").pipe_file(f"corpus/{name}", CONTAINERS[name])
    for source in name, f"memory://corpus/{name}":
        cli("windows", source, "out", *flags)
        assert contents(Path("out")) == shards_of_json_lines, source
    for is_named in False, True:
        with piped(monkeypatch, CONTAINERS[name]) as pipe:
            cli("windows", pipe if is_named else "-", "out", *flags)
        assert contents(Path("out")) == shards_of_json_lines


def test_a_pipe_is_streamed_past_what_it_keeps(monkeypatch, cli, shards_of_json_lines):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 64)
    monkeypatch.setattr(pipes, "_KEPT_BYTES", 1 << 19)
    padded = LINES.replace(b"\n", b" " * 4000 + b"\n")
    with piped(monkeypatch, padded):
        cli("windows", "-", "out", *FLAGS)
    assert contents(Path("out")) == shards_of_json_lines
    with piped(monkeypatch, padded):
        (pipe,) = pipes.find_inputs("-")
        assert pipe.open().read() == padded
        with pytest.raises(Exception, match="standard input would have to be read twice"):
            pipe.open().read()


@pytest.mark.parametrize("kind", ["raw", "npy", "pickle"])
def test_token_ids_on_standard_input(cli, monkeypatch, kind):
    np.save(saved := io.BytesIO(), ids := np.arange(128, dtype="<u2"))
    data = {"raw": ids.tobytes(), "npy": saved.getvalue(), "pickle": pickle.dumps(ids.tolist())}
    with piped(monkeypatch, data[kind]):
        cli("windows", "-", "out", *["--dtype", "uint16"] * (kind == "raw"))
    assert windows_in() == [ids.tolist()]
    assert 'give "-" once' in cli("windows", "-", "-", "other", code=2)


@pytest.mark.parametrize("name", [name for name in CONTAINERS if name.startswith("a.")][1:])
def test_a_cut_or_damaged_file_is_named_and_nothing_is_published(cli, monkeypatch, name):
    whole, middle = CONTAINERS[name], len(CONTAINERS[name]) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 0x55]) + whole[middle + 1 :]
    Path("good.txt").write_text(TEXT, "utf-8")
    for data in whole[:middle], whole[:-1], flipped:
        Path(name).write_bytes(data)
        assert f"{name}: " in cli("windows", "good.txt", name, "out", *FLAGS, code=1)
        with piped(monkeypatch, data):
            assert "standard input: " in cli("windows", "-", "out", *FLAGS, code=1)
        assert contents(Path("out")) == {}
    for size in (1, 5) if "tfrecord" in name else (0, 1, 5):  # A shard may have no records.
        Path(name).write_bytes(whole[:size])
        assert f"{name}: " in cli("windows", "good.txt", name, "out", *FLAGS, code=1)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"content": ["a"]},
            "expected the key 'text' or 'input_ids', found ['content']. Name the one",
        ),
        ({"text": [[1.5]]}, "row 0: expected a string"),
    ],
)
def test_parquet_without_text(cli, columns, message):
    Path("a.parquet").write_bytes(as_parquet(columns))
    assert message in cli("windows", "a.parquet", "out", *FLAGS, code=1)


def test_another_column_and_a_missing_extra(cli, monkeypatch):
    Path("a.parquet").write_bytes(as_parquet({"content": ["the cat"]}))
    assert tokens_of("a.parquet", text_key="content") == [*word_ids("the cat"), 0]
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "pip install pyarrow" in cli("windows", "a.parquet", "out", *FLAGS, code=2)


@pytest.mark.parametrize("piece", [12, 1 << 18])
def test_a_whole_file_is_one_document_with_its_line_breaks(monkeypatch, piece):
    monkeypatch.setattr(documents, "_MAX_PIECE", piece)
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 7)
    breaks = {"type": "Replace", "pattern": {"String": "\n"}, "content": " ! "}
    save_tokenizer("tokenizer.json", normalizer=breaks)
    Path("src").mkdir()
    files = {"__init__.py": "cat\n", "a.py": "the cat \r\n\r\n sat on the mat", "empty.py": " \n"}
    for name, text in files.items():
        Path("src", name).write_bytes(text.encode())
    expected = word_ids("<s> cat ! <|endoftext|> <s> the cat ! ! sat on the mat <|endoftext|>")
    assert tokens_of("src", input_format="document", bos_token="<s>") == expected
    assert tokens_of("src", bos_token="<s>") == expected
    assert tokens_of("src/a.py", input_format="text") == word_ids(
        "the cat <|endoftext|> sat on the mat <|endoftext|>"
    )


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_the_start_token(monkeypatch, name):
    monkeypatch.setattr(documents, "_MAX_PIECE", 19)
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 7)
    save_tokenizer("tokenizer.json", post_processor=STARTS_WITH_S)
    Path(name).write_text(TEXT if name == "a.txt" else JSON_LINES, "utf-8")

    def between(start):
        return [n for text in DOCUMENTS for n in [*word_ids(f"{start} {text}"), 0]]

    lines = {"input_format": "text"} if name == "a.txt" else {}
    for given, start in (None, "<s>"), ("auto", "<s>"), ("!", "!"), ("", ""):
        assert tokens_of(name, bos_token=given, **lines) == between(start)


def test_the_start_token_of_a_vocabulary_with_no_unknown_token():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "absent"}
    save_tokenizer("tokenizer.json", post_processor=STARTS_WITH_S, model=model)
    Path("a.txt").write_text("cat")
    assert tokens_of("a.txt") == word_ids("<s> cat <|endoftext|>")


def test_a_start_token_in_the_text_is_not_doubled():
    save_tokenizer("tokenizer.json", post_processor=STARTS_WITH_S)
    Path("a.json").write_text(json.dumps(["<s> cat", "mat"]))
    assert tokens_of("a.json") == word_ids("<s> cat <|endoftext|> <s> mat <|endoftext|>")


def test_a_start_token_that_the_tokenizer_lacks(cli):
    Path("a.txt").write_text(TEXT, "utf-8")
    printed = cli("windows", "a.txt", "out", *FLAGS)
    assert "warning" not in printed and "eos_id=0" in printed
    for token, problem in ("auto", "no start token of its own"), ("<b>", "no token '<b>'"):
        assert problem in cli("windows", "a.txt", "out", *FLAGS, "--bos-token", token, code=2)

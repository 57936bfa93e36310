import gzip
import hashlib
import lzma
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from corpora import DOCUMENTS, JSON_LINES, TEXT, save_tokenizer, windows_in, word_ids
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import contents, original_windows, saved_as_people_do

from tfbridge import write_windows
from tfbridge.tools.inputs import decoding
from tfbridge.tools.windows import documents

TOKENS = list(range(65000, 65100))


@pytest.fixture
def convert(cli):
    def run(*arguments, length=8, code=0):
        flags = "--output-file-path", "out", "--seq-length", length, "--stride", length
        printed = cli("windows", *flags, "--overwrite", "--input-file-path", *arguments, code=code)
        return printed if code else sorted(windows_in())

    return run


def test_the_defaults_are_the_originals(cli):
    Path("wikicorpus_en_one_article_per_line2.pkl").write_bytes(pickle.dumps(list(range(1290))))
    assert "Wrote 10 records to 4 files" in cli("windows")
    files = sorted(Path("tfrecords_50264_128").iterdir())
    assert [file.name for file in files] == [f"data_{n}.tfrecord" for n in range(4)]
    assert [len(windows_in(file)) for file in files] == [3, 3, 2, 2]


def test_the_defaults_write_the_bytes_of_the_first_release(cli):
    np.save("a.npy", np.arange(100_003) ** 2 % 50_257)
    cli("windows", "a.npy", "out")
    digest = hashlib.sha256(b"".join(contents(Path("out")).values())).hexdigest()
    assert digest == "ce9cf362e8b8c4d296bf998359a7e6745d79a48c9a07063b5b86704809c815df"


@pytest.mark.parametrize("length", [64, 1024])
def test_each_token_is_written_once_by_default(cli, length):
    np.save("a.npy", np.arange(7, 7 + 10_240))
    printed = cli("windows", "a.npy", "out", "--seq-length", length)
    assert sorted(np.concatenate(windows_in())) == list(range(7, 7 + 10_240))
    assert "0.0% dropped, 0.0% repeated" in printed and "Ids: 7 to 10,246" in printed


@given(st.integers(1, 60), st.integers(1, 12), st.integers(1, 14))
@settings(max_examples=100)
def test_the_report_counts_what_is_dropped_and_repeated(tmp_path, size, length, stride):
    assume(size > length // 2)
    np.save(tmp_path / "a.npy", np.arange(size))
    report = write_windows(tmp_path / "a.npy", tmp_path / "o", length, stride, 1, overwrite=True)
    times = np.bincount(np.concatenate(windows_in(tmp_path / "o")), minlength=size)
    assert (report["tokens"], report["tokens_written"]) == (size, times.sum())
    assert report["dropped_share"] == pytest.approx((times == 0).mean())
    assert report["repeated_share"] == pytest.approx((times > 1).mean())


@pytest.mark.parametrize(
    "arguments",
    [
        "a.npy b.npy out",
        "--seed 0 a.npy b.npy out",
        "a.npy b.npy --output-file-path out",
        "--input-file-path a.npy b.npy -- out",
        "out --input-file-path a.npy b.npy",
    ],
)
def test_paths_by_position(cli, arguments):
    np.save("a.npy", np.arange(100))
    np.save("b.npy", np.arange(100, 128))
    cli("windows", *arguments.split())
    assert windows_in() == [list(range(128))]


def test_an_input_is_not_taken_for_the_output(cli):
    for name in "ab":
        np.save(f"{name}.npy", np.arange(128))
    for last in "b.npy", "b*", "-":
        assert "the last path is the output directory" in cli("windows", "a.npy", last, code=2)
    assert "tfrecords_50264_128" in cli("windows", "a.npy")


def test_the_shuffle_follows_the_seed(cli):
    np.save("a.npy", np.arange(6400))
    for name, seed in ("x", 1), ("y", 1), ("z", 2):
        cli("windows", "--input_file_path", "a.npy", "--output_file_path", name, "--seed", seed)
    assert contents(Path("x")) == contents(Path("y"))
    assert sorted(windows_in("x")) == sorted(windows_in("z")) != windows_in("x") != windows_in("z")


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize(
    "corpus",
    [
        TOKENS,
        np.array(TOKENS, np.uint16),
        np.array(TOKENS, ">i4"),
        np.asfortranarray(np.reshape(TOKENS, (4, 25))),
        list(np.array(TOKENS)),
        [TOKENS[:30], [], np.array(TOKENS[30:70]), tuple(TOKENS[70:])],
    ],
)
def test_pickles(convert, corpus, protocol):
    Path("a.PKL").write_bytes(pickle.dumps(corpus, protocol))
    assert convert("a.PKL") == original_windows(TOKENS, 8, 8)


def test_several_inputs_of_several_kinds_are_joined(convert):
    Path("a.pkl.gz").write_bytes(gzip.compress(pickle.dumps([1, 2]) + pickle.dumps([3])))
    np.save("b.npy", np.array([[4, 5], [6, -7]], ">i2"))
    np.array([8, 2**32 - 1], "<u4").tofile("c.bin")
    Path("d.bin").touch()
    found = convert("a.pkl.gz", "b.npy", "*.bin", "--dtype", "uint32", length=9)
    assert found == [[1, 2, 3, 4, 5, 6, -7, 8, 2**32 - 1]]


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32"])
def test_raw_ids_that_start_like_gzip(convert, dtype):
    tokens = [0x8B1F, 8, *TOKENS]
    np.array(tokens, dtype).tofile("train.bin")
    assert convert("train.bin", "--dtype", dtype) == sorted(original_windows(tokens, 8, 8))


class MakesADirectory:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ([1, MakesADirectory()], "mkdir, which could run code"),
        (np.array([MakesADirectory()]), "an array of type 'O8'"),
        (np.ones(9), "an array of type 'f8'"),
        ([1.5] * 9, "type float"),
        (["a"] * 9, "type str"),
        ({"input_ids": TOKENS}, "type dict"),
        ([2**64] * 9, "too large"),
    ],
)
def test_pickles_of_anything_else_are_refused(convert, corpus, message):
    Path("a.pkl").write_bytes(pickle.dumps(corpus))
    assert message in convert("a.pkl", code=1)
    assert not Path("made").exists()
    assert contents(Path("out")) == {}


@pytest.mark.parametrize(
    ("name", "data", "flags", "code", "message"),
    [
        ("a.pkl", pickle.dumps(TOKENS)[:-9], [], 1, "truncated"),
        ("a.bin", bytes(40), [], 2, "Pass --dtype"),
        ("a.bin", bytes(41), ["--dtype", "uint16"], 1, "found 41 bytes"),
        ("a.bin.gz", gzip.compress(bytes(40), mtime=0), ["--dtype", "uint16"], 1, "gunzip"),
        ("a.bin.xz", lzma.compress(bytes(40)), ["--dtype", "uint16"], 1, "unxz"),
        ("a.npy", b"\x93NUMPY\x01", [], 1, "whole .npy"),
        ("a.txt", b"some text.", [], 2, "pass --tokenizer"),
        ("a.txt", b"some text.", ["--dtype", "uint16"], 2, "pass --tokenizer"),
        ("a.txt", b"text", ["--tokenizer", "none.json"], 2, "cannot load the tokenizer none.json"),
    ],
)
def test_bad_token_files(convert, name, data, flags, code, message):
    Path(name).write_bytes(data)
    assert message in convert(name, *flags, code=code)


@pytest.fixture
def tokenizer(cli):
    save_tokenizer("tokenizer.json")


@pytest.fixture
def tokenize(convert, tokenizer):
    def run(name, data, *flags, code=0):
        Path(name).write_bytes(data)
        return convert(name, "--tokenizer", "tokenizer.json", *flags, length=1, code=code)

    return run


@pytest.fixture
def expected(tokenizer):
    return [n for document in DOCUMENTS for n in [*word_ids(document), 0]]


@pytest.mark.parametrize(
    ("name", "text"), [("A.TXT", TEXT), ("A.JSONL", JSON_LINES)], ids=["text", "jsonl"]
)
def test_text_however_it_is_saved(convert, expected, name, text):
    flags = ["--input-format", "text"] if name == "A.TXT" else []
    for way, data in {"clean": text.encode(), **saved_as_people_do(text)}.items():
        Path(name).write_bytes(data)
        found = convert(name, "--tokenizer", "tokenizer.json", *flags, length=len(expected))
        assert found == [expected], way


def test_the_format_is_named_by_the_ending_before_the_compressions(tokenize, expected):
    found = tokenize("a.jsonl.xz", lzma.compress(JSON_LINES.encode()))
    assert found == sorted([number] for number in expected)


def test_a_line_longer_than_any_buffer(convert, tokenizer, monkeypatch):
    monkeypatch.setattr(documents, "_MAX_PIECE", 40)
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 61)
    line = " ".join(DOCUMENTS * 9)
    Path("a.txt").write_bytes(f"{line}\r\n{line}".encode())
    expected = [*word_ids(line), 0] * 2
    assert convert("a.txt", "--tokenizer", ".", "--input-format", "text", length=len(expected)) == [
        expected
    ]


def test_options_for_text(tokenize, tokenizer):
    def each(text):
        return sorted([number] for number in word_ids(text))

    assert tokenize(
        "a", "café".encode("cp1252"), "--encoding", "cp1252", "--eos-token", ""
    ) == each("café")
    found = tokenize("a.jsonl", b'{"body": "cat"}', "--text-key", "body", "--eos-token", "!")
    assert found == each("cat !")
    assert "no token '</s>'" in tokenize("a", b"cat", "--eos-token", "</s>", code=2)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "ok\ncafé\n".encode("cp1252"), "a.txt: line 2: expected utf-8 text"),
        ("a.txt", b"ok\n\nso\0 on, and on", "line 3: expected text, found a NUL"),
        ("a.txt.gz", gzip.compress(b"cat\n", mtime=0)[:-3], "gzip stream is damaged"),
        ("a.txt", JSON_LINES.encode(), "seems to be JSON Lines"),
        ("a.csv", b"text\ncat\n", "seems to be a table"),
        ("a.pt", b"PK\x03\x04...", "zip archive"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: expected the key 'text'"),
        ("a.jsonl", b'{"text": 5}', "line 1: expected a string or a list of token ids, found 5"),
    ],
)
def test_bad_text_names_its_cause(tokenize, name, data, message):
    assert message in tokenize(name, data, code=1)


def test_a_small_pickle_cannot_claim_much_memory(cli):
    nested = [1]
    for _ in range(60):
        nested = [nested, nested]
    for data, cause in [
        (pickle.dumps(nested), "refer to each other too many times"),
        (b"\x80\x02]r\xff\xff\xff\x7f.", "a memo index of 2147483647"),
        (b"\x80\x05\x96" + (2**40).to_bytes(8, "little"), "only 0 remain"),
    ]:
        Path("ids.pkl").write_bytes(data)
        assert cause in cli("windows", "--input-file-path", "ids.pkl", code=1)

"""`windows` on corpora that other programs stored: shards, TFDS, token files and JSON."""

import json
import zipfile
from pathlib import Path

import numpy as np
import prepared
import pytest
from corpora import as_parquet, save_tokenizer, windows_in, word_ids
from support import contents, write

from tfbridge import TFBridgeError, write_records, write_windows

END = "<|endoftext|>"
TOKENIZER = {"tokenizer": "tokenizer.json"}
IDS = np.random.default_rng(0).integers(300, 50_000, 1000)


@pytest.fixture(autouse=True)
def tokenizer(cli):
    save_tokenizer("tokenizer.json")


def tokens_of(inputs, **options):
    """All the tokens, in order."""
    count = write_windows(inputs, "out", 1, overwrite=True, **options)["tokens"]
    write_windows(inputs, "out", count, overwrite=True, **options)
    return windows_in()[0]


def test_a_directory_of_shards_is_read_without_its_sidecars(tool_backend):
    Path("c4").mkdir()
    write("c4/x-00000-of-00002", [{"text": "the cat", "url": "a"}], "gzip")
    write("c4/x-00001-of-00002", [{"text": ["sat", "on"]}, {"url": "b"}])
    Path("c4/stats.json").write_text('{"text": "mat"}')
    for name in "c4", "c4/*", "c4/x@2":
        assert tokens_of(name, **TOKENIZER) == word_ids(f"the cat {END} sat {END} on {END}")
    assert write_windows("c4", "o", 1, **TOKENIZER)["null_documents"] == 1
    Path("c4/README.md").write_text("the cat sat on the mat")
    with pytest.raises(TFBridgeError, match=r"README.md: .*expected a TFRecord file"):
        tokens_of("c4", **TOKENIZER)
    Path("c4/x-00000-of-00002").unlink()
    with pytest.raises(TFBridgeError, match="number 0 is missing"):
        tokens_of("c4", **TOKENIZER)


def test_a_tfds_directory_gives_one_split(cli):
    def shard(text):
        return [{"text": word} for word in text.split()]

    splits = {"train": [shard("the cat"), shard("sat on")], "validation": [shard("mat")]}
    directory = prepared.prepare(Path("toy/1.0.0"), None, splits)
    options = {**TOKENIZER, "eos_token": ""}
    assert tokens_of(directory, **options) == word_ids("the cat sat on")
    assert tokens_of(directory, split="train[1:3]+validation", **options) == word_ids("cat sat mat")
    printed = cli("windows", directory, "o", "--tokenizer", ".", "--seq-length", 2)
    assert "Read the split 'train'" in printed
    assert "--split is for" in cli("windows", "out", "p", "--split", "train", code=2)
    write(directory / "toy-train.tfrecord-00001-of-00002", shard("sat"))
    with pytest.raises(TFBridgeError, match="expected 2 records"):
        tokens_of(directory, **options)


def test_a_tfds_directory_without_its_shards_says_so():
    directory = prepared.prepare(Path("toy/1.0.0"))
    for shard in directory.glob("*.tfrecord*"):
        shard.unlink()
    with pytest.raises(TFBridgeError, match="00000-of-00002 is missing"):
        tokens_of(directory, **TOKENIZER)


def test_stored_ids_are_taken_as_they_are_without_their_padding(tool_backend):
    rows = [
        {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "text": "cat"},
        {"input_ids": [0, 70_000], "attention_mask": None, "text": "mat"},
    ]
    write("a.tfrecord", rows)
    Path("a.json").write_text(json.dumps(rows))
    Path("a.parquet").write_bytes(as_parquet({key: [row[key] for row in rows] for key in rows[0]}))
    for name in "a.tfrecord", "a.json", "a.parquet":
        assert (
            tokens_of(name)
            == tokens_of(name, text_key="input_ids", **TOKENIZER)
            == [5, 6, 0, 70_000]
        )
        assert tokens_of(name, **TOKENIZER) == word_ids(f"cat {END} mat {END}")


@pytest.mark.parametrize("value", [[5, 6, 7], [[5], [], [6, 7]]])
def test_a_json_array_of_ids(value):
    Path("a.json").write_text(json.dumps(value))
    assert tokens_of("a.json") == [5, 6, 7]


def test_ids_that_are_stored_as_bytes_need_their_dtype():
    files = write_records([{"input_ids": IDS.astype("<i4")}], "in/x")["files"]
    for options in {}, TOKENIZER, {"dtype": "uint16"}:
        with pytest.raises(TFBridgeError, match="--dtype"):
            tokens_of(files, **options)
    assert tokens_of(files, dtype="int32") == IDS.tolist()


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (
            [{"body": "cat"}],
            r"expected the key 'text' or 'input_ids', found \['body'\].*--text-key",
        ),
        ([{"text": "cat"}, {"text": b"\xe9"}], "record 1: expected text in the feature 'text'"),
        ([{"text": 0.5}], "holds floats"),
        ([{"input_ids": [2**40]}], "expected ids that fit in int32"),
        ([{"input_ids": [1, 2], "input_mask": [1]}], "record 0: .*one value for each id"),
    ],
)
def test_records_that_hold_no_documents(records, message):
    with pytest.raises(TFBridgeError, match=message):
        tokens_of(write("a", records), **TOKENIZER)


def llm_c(magic, dtype, count=1000):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, count
    return header.tobytes() + IDS.astype(dtype).tobytes()


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "uint16"), (20240801, "uint32")])
def test_llm_c_files_state_their_own_width(magic, dtype):
    for name in "a.bin", "b":
        Path(name).write_bytes(llm_c(magic, dtype))
    assert tokens_of("a.bin") == tokens_of("b", dtype=dtype) == IDS.tolist()
    assert tokens_of(["a.bin", "b"], **TOKENIZER) == IDS.tolist() * 2
    with pytest.raises(TFBridgeError, match=f"{dtype} ids. Leave out --dtype"):
        tokens_of("a.bin", dtype="int32" if dtype == "uint16" else "uint16")
    for data in llm_c(magic, dtype, 1001), llm_c(magic, dtype) * 2, llm_c(magic, dtype)[:6]:
        Path("a.bin").write_bytes(data)
        with pytest.raises(TFBridgeError, match=r"its llm\.c header counts"):
            tokens_of("a.bin")


@pytest.mark.parametrize("vocabulary", [5, 65, 50_257, 262_144])
@pytest.mark.parametrize("written", ["uint16", "uint32", "int64"])
@pytest.mark.parametrize("named", ["uint16", "uint32", "int32"])
def test_raw_ids_are_read_only_at_their_own_width(vocabulary, written, named):
    # Frequent tokens have small ids.
    ids = (vocabulary ** np.random.default_rng(0).random(500)).astype(int).astype(written)
    ids.tofile("a.bin")
    if np.dtype(written).itemsize == np.dtype(named).itemsize:
        assert tokens_of("a.bin", dtype=named) == ids.tolist()
        return
    advice = "If they are int64" if written == "int64" else f"Pass --dtype {written}"
    with pytest.raises(TFBridgeError, match=advice):
        tokens_of("a.bin", dtype=named)


def test_an_archive_is_not_raw_ids():
    with zipfile.ZipFile("a.bin", "w") as archive:
        archive.writestr("ids", IDS.tobytes())
    with pytest.raises(TFBridgeError, match="a zip archive"):
        tokens_of("a.bin", dtype="uint16")


def test_odd_documents_are_mended_or_left_out_and_counted(cli):
    replaced = {"type": "Replace", "pattern": {"String": "\ufffd"}, "content": " ! "}
    save_tokenizer("tokenizer.json", normalizer=replaced)
    texts = ["cat \ud83d", None, "\udc15🐕\ud83d", "mat"]
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    write("a.tfrecord", [{"text": text and text.encode(errors="surrogatepass")} for text in texts])
    expected = f"cat ! {END} ! 🐕 ! {END} mat {END}"
    for name in "a.jsonl", "a.tfrecord":
        assert tokens_of(name, **TOKENIZER) == word_ids(expected)
        printed = cli("windows", name, "out", "--tokenizer", ".", "--seq-length", 3, "--overwrite")
        assert "Left out 1 null document" in printed and "In 2 document(s), half a" in printed
        assert "Documents: 3; eos_id=0" in printed and f"Starts with: {expected!r}" in printed
    Path("a.parquet").write_bytes(as_parquet({"text": [None, "mat"]}))
    assert write_windows("a.parquet", "o", 2, **TOKENIZER)["null_documents"] == 1


def test_a_tokenizer_shows_a_sample_of_stored_ids():
    np.save("a.npy", [-100, *word_ids("the cat sat")])
    report = write_windows("a.npy", "out", 4, **TOKENIZER)
    assert (report["sample"], report["min_id"], report["eos_id"]) == ("the cat sat", -100, None)
    assert write_windows("a.npy", "o", 4)["sample"] is None


def test_an_array_in_a_json_object(cli):
    Path("a.json").write_text(json.dumps({"data": [{"text": "cat"}, {"text": "mat"}]}))
    assert "--array-key data" in cli("windows", "a.json", "out", "--tokenizer", ".", code=1)
    assert tokens_of("a.json", array_key="data", **TOKENIZER) == word_ids(f"cat {END} mat {END}")


def test_the_splits_in_a_directory_are_not_joined(cli):
    Path("text").mkdir()
    Path("shards").mkdir()
    for split in "train", "test":
        Path(f"text/wiki.{split}.raw").write_text("the cat")
        write(f"shards/{split}.tfrecord", [{"text": "the cat"}])
    for name in "text", "shards":
        assert "give the glob" in cli("windows", name, "o", "--tokenizer", ".", code=2)
        assert tokens_of(f"{name}/*", **TOKENIZER) == word_ids(f"the cat {END}") * 2
    assert "give the glob" in cli(
        "rebalance", "--input-path", "shards", "--output-path", "o/x", code=2
    )
    assert contents(Path("o")) == {}
